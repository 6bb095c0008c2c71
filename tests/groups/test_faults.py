"""Real ranks that raise, leave, hang, and are killed or suspended. They import NumPy alone."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
import traceback

import numpy as np
import pytest

import collectives
from collectives import PeerError
from tests.groups.ranks import DEADLINE, error_of, wait_until
from tests.support.soak import always

TRANSPORTS = ["threads", "shm"]


def witness(folder, world, call):
    """Note the PeerError that `call` ends in, and that the group then fails fast."""
    error = error_of(call, PeerError)
    assert "failed earlier" in str(error_of(world.barrier, PeerError))
    (folder / str(world.rank)).write_text(json.dumps([error.ranks, str(error)]))


def assert_all_blame(folder, size, culprit, words):
    for rank in set(range(size)) - {culprit}:
        ranks, message = json.loads((folder / str(rank)).read_text())
        assert ranks == [culprit] and words in message, message


def forever(world, length=500_000):
    x = np.zeros(length, "f4")
    while True:
        world.all_reduce(x, out=x)


def is_inside(function, frame):
    return any(each.f_code.co_name == function for each, _ in traceback.walk_stack(frame))


def signal_self_soon(number, seconds=0.05):
    threading.Timer(seconds, os.kill, (os.getpid(), number)).start()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_rank_that_raises_is_the_cause_that_launch_reports(transport, tmp_path):
    def run(world):
        sub = world.split(0)
        world.barrier()
        if world.rank == 1:
            raise KeyError("no such layer")
        error_of(lambda: sub.recv(2 - world.rank), PeerError)
        witness(tmp_path, world, world.barrier)
        world.barrier()

    with pytest.raises(KeyError, match="Raised on rank 1") as caught:
        collectives.launch(run, 3, transport, DEADLINE)
    assert 'raise KeyError("no such layer")' in str(caught.getrepr()) + str(caught.value.__notes__)
    assert_all_blame(tmp_path, 3, 1, "KeyError: 'no such layer'")


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("call", ["all_reduce", "recv", "send"])
def test_a_rank_that_returns_early_is_missed_at_once(transport, call, tmp_path):
    def run(world):
        arguments = {"all_reduce": [1], "recv": [2], "send": [np.ones(10**6), 2]}[call]
        if world.rank != 2:
            witness(tmp_path, world, lambda: getattr(world, call)(*arguments))

    collectives.launch(run, 3, transport, timeout=None)
    assert_all_blame(tmp_path, 3, 2, "rank 2 left the group")


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_rank_that_hangs_is_named_at_the_timeout(transport, tmp_path):
    def run(world):
        world.barrier()
        while world.rank == 1:
            time.sleep(0.01)
        world.timeout = 1.5
        error = error_of(world.all_reduce(1, async_op=True).result, PeerError)
        (tmp_path / str(world.rank)).write_text(json.dumps([error.ranks, str(error)]))
        raise error

    before = set(threading.enumerate())
    with pytest.raises(PeerError, match=r"rank 1 did not come within 1\.5 s"):
        collectives.launch(run, 3, transport, DEADLINE)
    assert_all_blame(tmp_path, 3, 1, "did not come")
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("size", always([3], [2, 3, 5]))
def test_a_rank_that_is_killed_mid_call(size, tmp_path):
    def run(world):
        world.barrier()
        if world.rank == size - 2:
            signal_self_soon(signal.SIGKILL)
        witness(tmp_path, world, lambda: forever(world))

    with pytest.raises(PeerError, match=f"rank {size - 2} was killed by signal 9") as caught:
        collectives.launch(run, size, "shm", timeout=None)
    assert caught.value.ranks == (size - 2,)
    assert_all_blame(tmp_path, size, size - 2, "died")


@pytest.mark.parametrize("size", always([3], [2, 3, 5]))
def test_a_rank_that_is_suspended_mid_call(size, tmp_path):
    def run(world):
        pids = world.all_gather(os.getpid(), stack=True)
        world.timeout = 1.5
        if world.rank == 1:
            signal_self_soon(signal.SIGSTOP)
        witness(tmp_path, world, lambda: forever(world))
        if world.is_main:
            os.kill(pids[1], signal.SIGCONT)

    collectives.launch(run, size, "shm", DEADLINE)
    assert_all_blame(tmp_path, size, 1, "rank 1 did not come")
    assert json.loads((tmp_path / "1").read_text())[0] == [1]  # it too learns what happened


@pytest.mark.parametrize(("leave", "status"), [(sys.exit, 3), (os._exit, 0)])
def test_a_rank_that_exits(leave, status, tmp_path):
    def run(world):
        if world.rank == 0:
            leave(status)
        witness(tmp_path, world, world.barrier)

    with pytest.raises(PeerError, match=f"rank 0 exited with status {status}"):
        collectives.launch(run, 2, "shm", timeout=None)
    assert_all_blame(tmp_path, 2, 0, "rank 0")


def test_a_forked_child_neither_uses_the_group_nor_hides_its_parents_death(tmp_path):
    def run(world):
        if world.rank == 0:
            return witness(tmp_path, world, lambda: world.recv(1)), (tmp_path / "over").touch()
        if os.fork() == 0:
            (tmp_path / "child").write_text(str(error_of(world.barrier, PeerError)))
            deadline = time.monotonic() + DEADLINE
            while not (tmp_path / "over").exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            os._exit(0)
        while not (tmp_path / "child").exists():
            time.sleep(0.01)
        return os._exit(1)

    with pytest.raises(PeerError, match="rank 1 exited"):
        collectives.launch(run, 2, "shm", DEADLINE / 2)
    assert_all_blame(tmp_path, 2, 1, "died")
    assert "forked" in (tmp_path / "child").read_text()


def test_on_threads_a_send_waits_for_its_recv():
    def run(world):
        world.send(1, 1 - world.rank)
        world.recv(1 - world.rank)

    with pytest.raises(PeerError, match="ranks 0 and 1 wait for each other"):
        collectives.launch(run, 2, "threads", timeout=0.5)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_bad_argument_is_reported_from_the_rank_that_passed_it(transport):
    with pytest.raises(collectives.ArgumentError, match=r"^all_reduce: op is 'summ'(.|\n)*rank 1"):
        collectives.launch(
            lambda w: w.all_reduce(1, ["sum", "summ"][w.rank]), 2, transport, DEADLINE
        )


def test_a_signal_handler_cannot_take_the_place_of_the_call_that_it_interrupts(tmp_path):
    def run(world):
        def handle(number, frame):
            if is_inside("share", frame) and not refused.exists():
                refused.write_text(str(error_of(lambda: world.all_reduce(100))))

        refused = tmp_path / "refused"
        if world.is_main:
            signal.signal(signal.SIGALRM, handle)
            signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        else:
            wait_until(refused.exists)
        total = world.all_reduce(world.rank + 1)
        signal.setitimer(signal.ITIMER_REAL, 0)
        return total

    assert collectives.launch(run, 2, "shm", DEADLINE) == [3, 3]
    assert "inside another call" in (tmp_path / "refused").read_text()


def test_exiting_with_status_0_is_no_failure():
    def run(world):
        sub = world.split(0)
        if world.rank == 2:
            with contextlib.suppress(SystemExit), sub:
                sys.exit(0)
        world.barrier()
        if world.rank < 2:
            return sub.recv(0) if world.rank else sub.send(7, 1)
        return None

    assert collectives.launch(run, 3, "threads", DEADLINE) == [None, 7, None]


def test_ctrl_c_ends_a_wait_and_tells_the_peers(tmp_path):
    def run(world):
        if world.rank == 1:
            return witness(tmp_path, world, lambda: world.recv(0))
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupt_once_inside():
            wait_until(
                lambda: is_inside("share", sys._current_frames()[threading.main_thread().ident])
            )
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt_once_inside).start()
        error_of(world.barrier, KeyboardInterrupt)
        return None

    collectives.launch(run, 2, "shm", timeout=None)
    assert_all_blame(tmp_path, 2, 0, "rank 0 failed with KeyboardInterrupt")


def test_a_rank_that_is_killed_mid_message(tmp_path):
    def run(world):
        def relay():
            while True:
                x = np.zeros(10**6) if world.is_main else world.recv(world.rank - 1)
                if world.rank < 2:
                    world.send(x, world.rank + 1)

        world.barrier()
        if world.rank == 1:
            signal_self_soon(signal.SIGKILL)
        witness(tmp_path, world, relay)

    with pytest.raises(PeerError, match="rank 1 was killed"):
        collectives.launch(run, 3, "shm", timeout=None)
    assert_all_blame(tmp_path, 3, 1, "died")


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_call_that_meets_the_link_closed_by_another_blames_the_first_cause(transport):
    def run(world):
        if world.rank == 2:
            return None
        if world.rank == 1:
            return error_of(lambda: world.recv(0), PeerError)
        link, entered, failed = world._communicator.link, threading.Event(), threading.Event()
        exchange = link.exchange

        def held_back(sends, receives, *arguments, **options):
            if any(peer == 1 for peer, _ in receives):
                entered.set()
                assert failed.wait(DEADLINE)
            return exchange(sends, receives, *arguments, **options)

        link.exchange = held_back
        pending = world.recv(1, async_op=True)
        assert entered.wait(DEADLINE)
        first = error_of(lambda: world.recv(2), PeerError)
        failed.set()
        return first.ranks, error_of(pending.result, PeerError).ranks

    assert collectives.launch(run, 3, transport, DEADLINE)[0] == ((2,), (2,))
