"""A hang says who is stuck on which line. tests/network runs the same programs on gloo and MPI."""

import json
import os
import signal
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import collectives
from collectives import ArgumentError, MismatchError, PeerError
from collectives.groups.hangs.report import table
from collectives.groups.hangs.status import CallStatus, Status, read_status, write_status
from collectives.groups.hangs.waits import WaitGraph
from collectives.transports.wire import reading
from tests.groups import hangs
from tests.groups.hangs import has_line, site
from tests.groups.ranks import DEADLINE, error_of, wait_until


@pytest.mark.parametrize("transport", ["threads", "simulated", "shm"])
@pytest.mark.parametrize("case", hangs.SIZES, ids=lambda case: case.__name__)
def test_programs_that_hang(transport, case, tmp_path):
    if transport == "simulated" and case in (hangs.a_chain, hangs.a_bystander):
        pytest.skip("no rank can sleep while the others run")
    collectives.launch(hangs.program(case, tmp_path), hangs.SIZES[case], transport, DEADLINE)


def test_a_report_of_128_ranks_fits_a_screen():
    def run(world):
        row = world.split(world.rank // 8)
        if world.rank == 77:
            world.recv(3)
        row.all_reduce(1)
        world.barrier()

    error = error_of(lambda: collectives.launch(run, 128, "simulated"), PeerError)
    assert error.ranks == (3, 72, 73, 74, 75, 76, 77, 78, 79)
    assert len(str(error).splitlines()) == 5
    has_line(error, f"rank 77 {site(run, 'recv')} recv of the world, waits for rank 3")
    has_line(error, "ranks 0, 1, 2, 4 to 71 and 80 to 127 .* barrier #2 of the world, wait for .*")


def test_a_rank_that_is_suspended_in_another_group_is_named(tmp_path):
    def run(world):
        pids = world.all_gather(os.getpid(), stack=True)
        row, column = hangs.grid(world)
        if world.rank == 3:
            return os.kill(os.getpid(), signal.SIGSTOP)
        error = hangs.told(world, tmp_path, lambda: (row.barrier(), column.barrier()))
        hangs.stay_away(world, tmp_path)
        os.kill(pids[3], signal.SIGCONT)
        has_line(error, "rank 3 did not answer: suspended.*")
        return error.ranks

    assert collectives.launch(run, 4, "shm", DEADLINE) == [(3,), (3,), (3,), None]


def test_the_line_is_the_users_under_a_mesh_and_in_a_backward_pass():
    import torch

    def run(world):
        y = world.all_reduce(torch.ones(1, requires_grad=True))
        mesh = collectives.Mesh(2, group=world.split(0))
        x = collectives.distribute(np.ones(4), mesh, "S[0]")
        if world.is_main:
            y.backward()
        x.full()

    error = error_of(lambda: collectives.launch(run, 2, "simulated"), PeerError)
    has_line(error, f"rank 0 {site(run, 'y.backward')} backward #3 of the world, waits for rank 1")
    has_line(error, rf"rank 1 {site(run, 'full')} \w+ #\d of group \(0, 1\), waits for rank 0")


def test_a_long_wait_is_logged_once_and_goes_on(monkeypatch, caplog):
    def run(world):
        if world.rank == 1:
            wait_until(lambda: caplog.records)
            time.sleep(0.5)
        return world.all_reduce(1)

    monkeypatch.setenv("COLLECTIVES_WARN_AFTER", " 0.1 ")
    assert collectives.launch(run, 2, "threads", DEADLINE) == [2, 2]
    (message,) = caplog.messages
    assert message.startswith("rank 0 has waited for 0.1 s in all_reduce")
    has_line(message, "rank 1 in no call, and has made none")
    has_line(message, f"rank 0 {site(run, 'all_reduce')} all_reduce #1 of the world, .* rank 1")


@pytest.mark.parametrize("async_op", [False, True])
def test_calls_from_different_lines_can_be_told_apart(monkeypatch, async_op):
    def run(world):
        for _ in range(3):
            assert world.all_reduce(1.0) == 2
        if world.is_main:
            loss = world.all_reduce(0.5, async_op=async_op)
            return loss.result() if async_op else loss
        return world.all_reduce(8.0)

    monkeypatch.setenv("COLLECTIVES_CHECK_CALL_SITES", "1")
    error = error_of(lambda: collectives.launch(run, 2), MismatchError)
    assert f"rank 0 called all_reduce at {site(run, '0.5')}, but" in str(error)
    assert f"rank 1 called all_reduce at {site(run, '8.0')}." in str(error)
    assert "unset COLLECTIVES_CHECK_CALL_SITES" in str(error)
    monkeypatch.delenv("COLLECTIVES_CHECK_CALL_SITES")
    assert collectives.launch(run, 2) == [8.5, 8.5]


@pytest.mark.parametrize(
    ("name", "bad", "good"), [("WARN_AFTER", "30s", "30"), ("CHECK_CALL_SITES", "2", "1")]
)
def test_a_switch_with_a_bad_value_is_refused(monkeypatch, name, bad, good):
    monkeypatch.setenv(f"COLLECTIVES_{name}", bad)
    with pytest.raises(ArgumentError, match=f"COLLECTIVES_{name} is '{bad}', but .* {good}"):
        collectives.launch(lambda world: world.barrier(), 2)
    monkeypatch.setenv(f"COLLECTIVES_{name}", good)
    collectives.launch(lambda world: world.barrier(), 2)


def test_a_receive_is_given_up_although_its_peer_stays(caplog):
    def run(world):
        if world.rank == 1:
            return left.wait(DEADLINE)
        posted = world.recv(1, async_op=True)
        world.close()
        left.set()
        return posted.exception(0) is not None

    left = threading.Event()
    assert collectives.launch(run, 2, timeout=None) == [True, True]
    assert f"no send matched, posted at {site(run, 'recv')}" in caplog.text


def test_a_callback_of_one_receive_may_wait_for_another(ranks):
    def check(world):
        if not world.is_main:
            world.barrier()
            world.send(1, 0, tag=1), world.send(np.ones(10**6), 0, tag=2)
            return world.recv(0)
        first, second = (world.recv(1, tag, async_op=True) for tag in (1, 2))
        first.add_done_callback(lambda _: world.send(len(second.result()), 1, async_op=False))
        world.barrier()
        return first.result(DEADLINE)

    assert ranks(2).run(check) == [1, 10**6]


def test_a_receive_whose_message_is_there_passes_one_that_waits(ranks):
    def check(world):
        if not world.is_main:
            world.send(1, 0, tag=1), world.send(2, 0, tag=2)
            return world.barrier(), world.send(3, 0, tag=3)
        last = world.recv(1, 3, async_op=True)
        assert world.recv(1, 2) == 2
        assert world.recv(1, 1, async_op=True).result(DEADLINE) == 1
        return world.barrier(), last.result(DEADLINE)

    assert ranks(2).run(check)[0] == (None, 3)


CALL = CallStatus("recv", "a.py:1", "key", (0, 1), 0, (1,), True, True, ())
STATUS = Status((CALL,), CALL, ((1,), "text"), (("key", 1),), False)
SCALARS = st.none() | st.booleans() | st.integers(-2, 1 << 70) | st.text("a\n\x1b", max_size=200)


@given(st.lists(st.integers(0, 8), max_size=4), st.recursive(SCALARS, st.lists, max_leaves=4))
def test_any_change_to_a_status_is_refused_or_harmless(path, value):
    holder = [json.loads(write_status(STATUS))]
    node, index = holder, 0
    for step in path:
        if isinstance(node[index], list) and node[index]:
            node, index = node[index], step % len(node[index])
    node[index] = value
    try:
        with reading(0):
            status = read_status(json.dumps(holder[0]).encode(), 2)
    except PeerError:
        return
    graph = WaitGraph({0: status}, 2)
    lines = table(graph, graph.root_causes([0])).split("\n")
    assert len(lines) <= 3 and all(line.isprintable() and len(line) < 800 for line in lines)
