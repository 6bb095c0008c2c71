"""Ranks that take turns. tests/groups runs the suite of all transports on them too."""

import concurrent.futures
import random
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import collectives
from collectives import PeerError
from tests.groups.ranks import DEADLINE, error_of


def simulate(fn, size, timeout=None):
    return collectives.launch(fn, size, "simulated", timeout)


def test_the_order_is_the_same_on_every_run_and_no_two_ranks_run_at_once():
    def run(world):
        pair = world.split(world.rank // 2)
        for step in range(5):
            total = world.all_reduce(np.ones(10**5), async_op=True)
            total.add_done_callback(lambda _: events.append((world.rank, "callback")))
            posted = pair.recv(1 - pair.rank, step, async_op=True)
            events.append((world.rank, step))
            time.sleep(jitter.random() / 1000)
            assert events[-1] == (world.rank, step)
            pair.send(step, 1 - pair.rank, step)
            events.append((world.rank, posted.result(), total.done()))

    runs, jitter = [], random.SystemRandom()
    for _ in range(3):
        runs.append(events := [])
        simulate(run, 4)
    assert len(runs[0]) == 60 and runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize("timeout", [None, 3600])
@pytest.mark.parametrize("way", ["blocking", "result", "wait", "poll", "synchronize"])
def test_a_deadlock_is_an_error_at_once(timeout, way):
    def run(world):
        if way == "blocking":
            return world.recv(1 - world.rank)
        world.timeout = 5 if way == "poll" else timeout  # a rank that polls can always go on
        future = world.recv(1 - world.rank, async_op=True)
        if way == "wait":
            concurrent.futures.wait([future])
        while way == "poll" and not future.done():
            pass
        return world.synchronize() if way == "synchronize" else future.result()

    with pytest.raises(PeerError, match="deadlock: "):
        simulate(run, 2, timeout)


def test_a_rank_that_is_slow_times_nobody_out():
    assert simulate(lambda w: time.sleep(0.1 * w.rank) or w.all_reduce(1), 2, 0.01) == [2, 2]


def test_a_wait_with_a_timeout_of_its_own_ends_first():
    def run(world):
        posted = world.recv(1 - world.rank, async_op=True)
        error_of(lambda: posted.result(3600), TimeoutError)
        world.barrier()
        world.send(world.rank, 1 - world.rank)
        return [each.result() for each in concurrent.futures.as_completed([posted])]

    assert simulate(run, 2) == [[1], [0]]


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def seed(number):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


def test_each_rank_has_its_own_generators_and_the_caller_keeps_its():
    def run(world):
        unseeded = draws()
        seed(world.rank + 10)
        return unseeded, [world.barrier() or draws() for _ in range(2)]

    expected = [seed(number) or [draws(), draws()] for number in (10, 11, 5)]
    seed(5)
    first, second = simulate(run, 2), simulate(run, 2)
    assert [seeded for _, seeded in first] == expected[:2] and draws() == expected[2][0]
    assert first == second and len({*first[0][0], *first[1][0]}) == 6


def test_dropout_under_checkpointing_gets_its_own_mask_again():
    def run(world):
        def block(x):
            return torch.nn.functional.dropout(world.all_reduce(x, grad="replicated"))

        x = torch.ones(64, requires_grad=True)
        y = checkpoint(block, x, use_reentrant=False)
        y.sum().backward()
        assert torch.equal(x.grad != 0, y != 0)
        return tuple(x.grad.tolist())

    assert len(set(simulate(run, 3))) == 3


@pytest.mark.soak
def test_256_ranks():
    def run(world):
        row = world.split(world.rank // 16)
        return world.all_reduce(1, async_op=True).result(), row.shift(world.rank)

    assert simulate(run, 256) == [(256, rank - 1 + 16 * (rank % 16 == 0)) for rank in range(256)]


def test_a_rank_may_make_calls_from_threads_of_its_own():
    def run(world):
        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            posted = threads.submit(world.recv, 1 - world.rank)
            threads.submit(world.send, world.rank, 1 - world.rank).result()
            return posted.result(), world.all_reduce(1)

    assert simulate(run, 2, DEADLINE) == [(1, 2), (0, 2)]


def test_a_wait_that_the_library_cannot_see_is_an_error_with_advice():
    def run(world):
        return ready.set() if world.rank else ready.wait(DEADLINE)

    ready = threading.Event()
    with pytest.raises(PeerError, match=r"outside the library .*simulated.py:\d+.* 'threads'"):
        simulate(run, 2, 0.2)
    ready = threading.Event()
    assert collectives.launch(run, 2, "threads") == [True, None]


def test_breakpoint_works_in_any_rank():
    script = (
        "import collectives\n"
        "def run(world):\n"
        "    total = world.all_reduce(world.rank)\n"
        "    if world.rank: breakpoint()\n"
        "    return world.all_reduce(total)\n"
        "print(collectives.launch(run, 3, 'simulated', 0.001))"
    )
    typed = "p 'at', world.rank, total\nc\n" * 2
    output = subprocess.run(
        [sys.executable, "-c", script],
        input=typed,
        text=True,
        capture_output=True,
        timeout=DEADLINE,
    ).stdout
    assert "('at', 1, 3)" in output and "('at', 2, 3)" in output and "[9, 9, 9]" in output


def test_workers_and_the_fixture_take_it(run_ranks):
    assert run_ranks(lambda world: world.all_reduce(1), 3, "simulated").operations == ["all_reduce"]
    before = set(threading.enumerate())
    with collectives.Workers(2, transport="simulated") as workers:
        workers.run(lambda worker: torch.manual_seed(1) and None)
        assert len(set(workers.run(lambda worker: torch.rand(1).item()))) == 1
    assert set(threading.enumerate()) <= before
