"""Meeting at a path, and what a segment holds. Most of these ranks are threads."""

import os
import resource
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import collectives
from collectives import ArgumentError, MismatchError, PeerError, UnsupportedError
from collectives.transports.shm.segment import Layout
from tests.groups.ranks import DEADLINE, assert_same, error_of, wait_until
from tests.support.scripts import run_python


def meet(address, ranks_and_sizes, then=lambda world: world.all_reduce(1), timeout=DEADLINE):
    """Each rank's result, or its error."""

    def rank(rank, size):
        try:
            with collectives.connect(address, rank, size, timeout, "shm") as world:
                return then(world)
        except collectives.CollectiveError as error:
            return error

    with ThreadPoolExecutor(len(ranks_and_sizes)) as threads:
        return list(threads.map(rank, *zip(*ranks_and_sizes)))


PAIR = [(1, 2), (0, 2)]


def segments():
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "memfd:collectives" in line]
    return [int(stop, 16) - int(start, 16) for start, stop in spans]


def test_separately_started_processes_meet_at_a_path(tmp_path):
    script = f"""
import sys, collectives
with collectives.connect({str(tmp_path / "here")!r}, int(sys.argv[1]), 2, timeout=60) as world:
    print(world.transport, world.all_reduce(world.rank + 1))
"""
    command = [sys.executable, "-c", script]
    children = [subprocess.Popen([*command, r], stdout=subprocess.PIPE, text=True) for r in "10"]
    assert [child.communicate(timeout=90)[0] for child in children] == ["shm 3\n"] * 2
    assert not list(tmp_path.iterdir())


def test_any_path_will_do_and_may_be_used_again(tmp_path):
    deep = tmp_path / ("long" * 30)
    deep.mkdir()
    (tmp_path / "file").write_text("kept")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stale:
        stale.bind(str(tmp_path / "stale.sock"))
    for address in (deep / "x", deep, tmp_path / "file", tmp_path / "stale", tmp_path / "stale"):
        assert meet(address, PAIR) == [2, 2]
    assert (tmp_path / "file").read_text() == "kept"
    assert {path.name for path in tmp_path.rglob("*")} == {deep.name, "file"}


def test_a_path_that_cannot_be_used_says_so(tmp_path):
    (tmp_path / "taken.sock").write_text("kept")
    for address in (tmp_path / "no" / "folder", tmp_path / "taken"):
        with pytest.raises(ArgumentError, match="cannot meet"):
            collectives.connect(address, 0, 2, transport="shm")
    assert (tmp_path / "taken.sock").read_text() == "kept"


def test_those_who_came_learn_who_did_not(tmp_path):
    errors = meet(tmp_path / "x", [(0, 3), (2, 3)], timeout=1.5)
    assert [(type(error), error.ranks) for error in errors] == [(PeerError, (1,))] * 2
    assert meet(tmp_path / "x", [(1, 2)], timeout=0.1)[0].ranks == (0,)
    assert not list(tmp_path.iterdir())


def test_a_rank_that_gave_up_waiting_can_be_started_again(tmp_path):
    address = tmp_path / "x"
    with ThreadPoolExecutor(1) as thread:
        host = thread.submit(meet, address, [(0, 3)])
        wait_until(lambda: meet(address, [(1, 3)], timeout=0.2)[0].ranks == (2,))
        assert meet(address, [(1, 3), (2, 3)]) + host.result() == [3] * 3


@pytest.mark.parametrize(
    ("ranks_and_sizes", "words"),
    [([(0, 2), (1, 3)], "rank 1 passed size=3"), ([(0, 3), (1, 3), (1, 3)], "two processes")],
)
def test_ranks_that_do_not_fit_together(tmp_path, ranks_and_sizes, words):
    for error in meet(tmp_path / "x", ranks_and_sizes):
        assert isinstance(error, MismatchError) and words in str(error)


def test_a_segment_is_small_nameless_private_and_gone_once_closed():
    def run(world):
        sub = world.split(0)
        assert_same(world.all_reduce(np.ones(20 << 20, "u1")), np.full(20 << 20, 2, "u1"))
        links = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
        held = [path.stat() for path in links if "memfd:collectives" in os.readlink(path)]
        sizes = segments()
        sub.close()
        world.close()
        return sizes, {(stat.st_mode & 0o777, stat.st_nlink) for stat in held}, segments()

    for sizes, modes, left in collectives.launch(run, 2, "shm", DEADLINE):
        assert len(sizes) == 2 and max(sizes) <= 2 * (4 << 20)
        assert modes == {(0o600, 0)} and left == []
    assert all(Layout(size).nbytes <= size * (4 << 20) for size in range(1, 129))


def test_too_little_space_is_an_error_at_the_start():
    script = """
        import resource, collectives
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        try:
            collectives.launch(print, 2, "shm", 60)
        except collectives.CollectiveError as error:
            print(error)
    """
    assert "there is no space for" in run_python(script).stdout


def test_running_out_of_descriptors_says_so():
    def run(world):
        if world.rank == 1:
            resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
        return str(error_of(lambda: [world.split(0) for _ in range(40)]))

    for message in collectives.launch(run, 2, "shm", DEADLINE):
        assert "ulimit -n" in message


def test_a_platform_without_it_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("collectives.transports.shm.find_spec", lambda name: None)
    with pytest.raises(UnsupportedError, match=r"without a C\+\+17 compiler"):
        collectives.connect(tmp_path / "x", 0, 1, transport="shm")


@pytest.mark.parametrize("entry", [(0, 9), (2**32 - 4, 8)])
def test_offsets_and_lengths_in_a_segment_are_checked(tmp_path, entry):
    def run(world):
        link = world._communicator.link
        if world.is_main:
            return error_of(lambda: link.borrow([], [(1, np.empty(8, "u1"))], DEADLINE), PeerError)
        directory = link._segment.directories[link._rounds.next & 1][1]
        directory[0], directory[1] = entry
        return link.share(0, DEADLINE) and None

    _, error = meet(tmp_path / "x", PAIR, run)
    assert error.ranks == (1,) and "where 8 were expected" in str(error)


def test_subnormals_survive_a_thread_that_flushes_them(tmp_path):
    import torch

    def run(world):
        x = np.ones(500_000, "u4").view("f4")
        torch.set_flush_denormal(True)
        return set(world.all_reduce(x).view("u4").tolist())

    assert meet(tmp_path / "x", PAIR, run) == [{2}, {2}]


def test_eight_ranks_make_progress_on_one_core():
    def run(world):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        totals = {world.all_reduce(np.full(3, step))[0] - 8 * step for step in range(300)}
        return totals | set(world.all_reduce(np.zeros(10**6, "i4")).tolist())

    assert collectives.launch(run, 8, "shm", DEADLINE) == [{0}] * 8
