"""Real processes fail, hang and die, and their peers get an error that names them."""

import itertools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import collectives
from collectives import MismatchError, PeerError
from collectives.groups.group import kept_subgroup
from tests.network.processes import PROMPTLY, blamed, finished, mpiexec, state
from tests.support.soak import always

SMALL, LARGE = 4, 4 << 20


def total(length=SMALL):
    return lambda rank: state.world.all_reduce(np.ones(length, np.float32))[-1]


def for_ever(length):
    def work(rank):
        while True:
            total(length)(rank)

    return work


def test_sizes_that_would_abort_the_engine_are_an_error_and_the_group_goes_on(joined):
    ranks = joined(3)
    errors = ranks.attempt(lambda rank: total(LARGE + rank)(rank))
    assert all(isinstance(error, MismatchError) for error in errors)
    assert ranks.run(total(LARGE)) == [3, 3, 3]


def test_a_timeout_names_the_rank_that_never_entered_and_the_group_fails_fast(joined):
    ranks = joined(3, timeout=2)
    ranks.run(lambda rank: setattr(state.world, "timeout", 60), [1])
    errors = ranks.attempt(total(), [0, 1], PROMPTLY)
    assert blamed(errors) == [(2,), (2,)]
    assert all("rank 2 did not come within 2 s" in str(error) for error in errors)
    assert "failed earlier" in str(ranks.attempt(total(), [0])[0])
    assert blamed(ranks.attempt(total(), [2], PROMPTLY)) == [(2,)]


def test_a_rank_that_raises_tells_its_peers_why(joined):
    def fail(rank):
        with state.world:
            raise KeyError("no such batch")

    ranks = joined(3)
    ranks.start(total(), [0, 2])
    ranks.attempt(fail, [1])
    errors = ranks.outcomes([0, 2], PROMPTLY)
    assert blamed(errors) == [(1,), (1,)]
    assert all("KeyError: 'no such batch'" in str(error) for error in errors)


def test_a_rank_that_leaves_fails_only_those_who_wait_for_it(joined):
    def talk(rank):
        if rank == 1:
            return state.world.recv(0)
        time.sleep(1.5)  # until rank 1 has heard that rank 2 is gone
        return state.world.send(7, 1)

    ranks = joined(3)
    ranks.run(lambda rank: state.world.close(), [2])
    assert ranks.run(talk, [0, 1]) == [None, 7]
    errors = ranks.attempt(total(), [0, 1], PROMPTLY)
    assert blamed(errors) == [(2,), (2,)]
    assert "rank 2 left the group" in str(errors[0])


def test_what_a_rank_sent_before_it_left_arrives(joined):
    def work(rank):
        with state.world as world:
            return world.broadcast(np.arange(LARGE) if rank == 0 else None)[-1]

    assert joined(3).run(work) == [LARGE - 1] * 3


def test_ctrl_c_ends_a_wait_at_once_and_reaches_the_peers(joined):
    def interrupted(rank):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        total()(rank)

    ranks = joined(3)
    ranks.start(total(), [1])
    assert isinstance(ranks.attempt(interrupted, [0], PROMPTLY)[0], KeyboardInterrupt)
    assert blamed(ranks.outcomes([1], PROMPTLY)) == [(0,)]


def test_an_error_reaches_whoever_waits_for_a_non_blocking_call(joined):
    ranks = joined(3, timeout=1)
    errors = ranks.attempt(lambda rank: state.world.barrier(async_op=True).result(), [0])
    assert blamed(errors) == [(1, 2)]


def test_a_member_that_never_asks_for_a_subgroup_is_named(joined):
    ranks = joined(3, timeout=1)
    assert blamed(ranks.attempt(lambda rank: kept_subgroup(state.world, (2, 0)), [0])) == [(2,)]


def test_a_failed_subgroup_leaves_the_world_usable(joined):
    def work(rank):
        pair = state.world.new_group([2, 0])
        if rank == 0:
            pair.timeout = 0.5
            with pytest.raises(PeerError) as caught:
                pair.barrier()
            assert caught.value.ranks == (0, 2)  # which waits for it in the world
        return total()(rank)

    assert joined(3).run(work) == [3, 3, 3]


def test_a_late_message_does_not_land_in_out_after_the_error(joined):
    def receive(rank):
        state.out = np.zeros(LARGE, np.uint8)
        state.world._communicator.guarded(
            lambda: state.world._communicator.link.exchange([], [(1, state.out)], 0.3, 1)
        )

    def send(rank):
        state.world._communicator.link.exchange([(0, np.ones(LARGE, np.uint8))], [], 5, 1)

    ranks = joined(3)
    assert blamed(ranks.attempt(receive, [0])) == [(1,)]
    assert blamed(ranks.attempt(send, [1])) == [(1,)]
    assert ranks.run(lambda rank: state.out.any(), [0]) == [False]


@pytest.mark.parametrize(
    ("size", "length"),
    always([(2, SMALL), (3, LARGE)], itertools.product([2, 3, 5], [SMALL, LARGE])),
)
def test_a_rank_killed_in_mid_call_is_named_by_all(on_gloo, size, length):
    ranks, victim = on_gloo(size), size // 3
    ranks.run(total(length))
    ranks.start(for_ever(length))
    time.sleep(0.2)
    ranks.signal(victim, signal.SIGKILL)
    others = [rank for rank in ranks.ranks if rank != victim]
    assert blamed(ranks.outcomes(others, PROMPTLY)) == [(victim,)] * len(others)


def test_a_death_is_heard_while_another_rank_is_still_computing(on_gloo):
    ranks = on_gloo(3)
    ranks.start(total(), [0])
    time.sleep(0.2)
    ranks.signal(2, signal.SIGKILL)
    assert blamed(ranks.outcomes([0], PROMPTLY)) == [(2,)]


@pytest.mark.parametrize(
    ("size", "length"), always([(3, SMALL)], [(2, LARGE), (3, SMALL), (5, LARGE)])
)
def test_a_suspended_rank_is_among_the_suspects(on_gloo, size, length):
    ranks, others = on_gloo(size), range(size - 1)
    ranks.run(total(length))
    ranks.run(lambda rank: setattr(state.world, "timeout", 3))
    ranks.start(for_ever(length))
    time.sleep(0.2)
    ranks.signal(size - 1, signal.SIGSTOP)
    assert all(size - 1 in suspects for suspects in blamed(ranks.outcomes(others, PROMPTLY)))


@pytest.mark.parametrize("moment", ["gloo_start.GatheringStore.get", "gloo.GlooLink.starting"])
@pytest.mark.parametrize(("victim", "survivor"), always([(1, 2)], [(1, 2), (2, 1)]))
def test_a_rank_that_dies_while_a_subgroup_connects_is_named(on_gloo, moment, victim, survivor):
    def work(rank):
        if rank == victim:
            pytest.MonkeyPatch().setattr(f"collectives_torch.{moment}", lambda *_: os._exit(1))
        state.world.new_group([2, 1])

    ranks = on_gloo(3)
    ranks.start(work)
    assert blamed(ranks.outcomes([survivor], PROMPTLY)) == [(victim,)]


def test_ctrl_c_ends_gloos_own_collective(on_gloo):
    ranks = on_gloo(2)
    ranks.run(total(LARGE))
    ranks.start(for_ever(LARGE))
    time.sleep(0.2)
    ranks.signal(1, signal.SIGSTOP)
    time.sleep(0.2)
    ranks.signal(0, signal.SIGINT)
    assert isinstance(ranks.outcomes([0], PROMPTLY)[0], KeyboardInterrupt)
    ranks.signal(1, signal.SIGCONT)
    assert blamed(ranks.outcomes([1], PROMPTLY)) == [(0,)]


def test_a_suspended_mpi_rank_is_among_the_suspects(on_mpi):
    ranks = on_mpi(4)
    ranks.run(total(LARGE))
    ranks.run(lambda rank: setattr(state.world, "timeout", 3))
    ranks.start(for_ever(LARGE))
    time.sleep(0.2)
    ranks.signal(3, signal.SIGSTOP)
    try:
        assert all(3 in suspects for suspects in blamed(ranks.outcomes(range(3), PROMPTLY)))
    finally:
        ranks.signal(3, signal.SIGCONT)
    assert blamed(ranks.outcomes([3], PROMPTLY))


def test_closing_leaves_no_thread_or_descriptor(processes, address):
    def work(rank):
        counts = []
        for _ in range(4):
            with collectives.connect(address, rank, 2, 60, "gloo") as world:
                time.sleep(0.1 * rank)  # so that rank 0 starts its watchers
                world.split(0).barrier()
            counts.append((threading.active_count(), len(os.listdir("/dev/fd"))))
        return counts

    for first, *_, last in processes(2).run(work):
        assert last == first and last[0] == 1


def test_launch_names_a_killed_rank():
    def work(world):
        if world.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        world.barrier()

    with pytest.raises(PeerError, match="rank 1 was killed") as caught:
        collectives.launch(work, 2, "gloo")
    assert caught.value.ranks == (1,)


def test_an_uncaught_error_ends_an_mpi_job_even_if_a_rank_hangs():
    program = (
        "import collectives, time; world = collectives.init('mpi'); world.barrier();"
        "[lambda: 1 / 0, world.barrier, lambda: time.sleep(600)][world.rank]()"
    )
    status, output = finished(mpiexec(3, "-c", program))
    assert status != 0
    assert "ZeroDivisionError" in output


def test_a_call_after_mpi_has_ended_is_an_error_and_no_abort():
    program = (
        "import collectives; from mpi4py import MPI; world = collectives.init('mpi');"
        "MPI.Finalize(); world.barrier()"
    )
    assert finished(mpiexec(2, "-c", program))[1].count("barrier: MPI has been finalized") == 2


def test_an_uncaught_error_on_gloo_reaches_the_peer_and_neither_aborts_at_exit(tmp_path):
    program = (
        "import collectives, sys, time; rank = int(sys.argv[1]);"
        "world = collectives.connect(sys.argv[2], rank, 2, 60, 'gloo');"
        "[world.barrier, lambda: time.sleep(0.2) or 1 / 0][rank]()"
    )
    commands = [[sys.executable, "-c", program, rank, tmp_path] for rank in "01"]
    with ThreadPoolExecutor(2) as threads:
        (first, heard), (second, _) = threads.map(finished, commands)
    assert (first, second) == (1, 1)
    assert "barrier: rank 1 failed with ZeroDivisionError" in heard.splitlines()[-1]


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_hundred_kills_at_random_moments(on_gloo):
    random = np.random.default_rng(0)
    for _ in range(100):
        ranks, victim = on_gloo(3), int(random.integers(3))
        ranks.start(for_ever(int(2 ** random.uniform(0, 23))))
        time.sleep(random.uniform(0, 0.2))
        ranks.signal(victim, signal.SIGKILL)
        others = [rank for rank in range(3) if rank != victim]
        assert blamed(ranks.outcomes(others, PROMPTLY)) == [(victim,)] * 2
        for rank in others:
            ranks.signal(rank, signal.SIGKILL)


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_kills_while_subgroups_come_and_go(on_gloo):
    def churn(rank):
        while True:
            with state.world.split(0, key=-rank) as group:
                group.barrier()

    random = np.random.default_rng(0)
    for _ in range(40):
        ranks, victim = on_gloo(3), int(random.integers(3))
        ranks.start(churn)
        time.sleep(random.uniform(0, 0.2))
        ranks.signal(victim, signal.SIGKILL)
        others = [rank for rank in range(3) if rank != victim]
        assert all(victim in suspects for suspects in blamed(ranks.outcomes(others, PROMPTLY)))
        for rank in others:
            ranks.signal(rank, signal.SIGKILL)
