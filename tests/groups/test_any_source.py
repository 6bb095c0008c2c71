"""Receives from any rank."""

import time

import numpy as np
import pytest

import collectives
from collectives import ArgumentError, PeerError
from tests.groups.ranks import DEADLINE, LARGE, SMALL, assert_same, error_of, values

IN_ONE_PROCESS = pytest.mark.parametrize("transport", ["threads", "simulated"])


@pytest.mark.parametrize("length", [SMALL, LARGE])
def test_each_message_comes_once_and_in_its_senders_order(ranks, length):
    def check(world):
        if world.rank:
            return [world.send(values(10 * world.rank + k, length), 0, 3) for k in range(3)]
        posted = [world.recv(None, 3, return_source=True, async_op=True) for _ in range(3)]
        later = [world.recv(None, 3, return_source=True) for _ in range(3)]
        counts = [0] * 3
        for x, source in [future.result() for future in posted] + later:
            assert_same(x, values(10 * source + counts[source], length))
            counts[source] += 1
        return counts

    assert ranks(3).run(check)[0] == [0, 3, 3]


def test_other_tags_and_named_receives_keep_their_messages(ranks):
    def check(world):
        if world.is_main:
            named = world.recv(1, async_op=True)
        world.barrier()
        if world.rank == 1:
            for x, tag in (10, 7), (11, 0), (12, 0):
                world.send(x, 0, tag)
        if world.is_main:
            assert world.recv(None, return_source=True) == (12, 1)
            assert (named.result(), world.recv(1, 7)) == (11, 10)
        world.barrier()
        for step in range(5):  # rank 2 is still being listened to, and these get replayed
            if world.rank == 2:
                world.send(np.full(2, step), 0)
            if world.is_main:
                x, source = world.recv(2, return_source=True)
                assert (x.tolist(), source) == ([step] * 2, 2)

    ranks(3).run(check)


def test_a_message_that_does_not_fit_out_stays(ranks):
    def check(world):
        if world.rank:
            return world.send(np.arange(3), 0)
        error_of(lambda: world.recv(None, out=np.zeros(2, int)))
        return world.recv(None).tolist()

    assert ranks(2).run(check)[0] == [0, 1, 2]


def test_a_peer_that_stays_silent_fails_nothing_until_it_is_waited_for():
    def silent(world):
        world.barrier()
        if world.is_main:
            world.timeout = 0.5
            assert world.recv(None) == 1
            time.sleep(1)
            world.timeout = DEADLINE
        elif world.rank == 1:
            world.send(1, 0)
        world.barrier()
        if world.is_main:
            world.timeout = 0.2
            return error_of(lambda: world.recv(2), PeerError).ranks
        return error_of(world.barrier, PeerError).ranks

    assert collectives.launch(silent, 3, timeout=DEADLINE)[0] == (0, 2)


@IN_ONE_PROCESS
def test_a_timeout_gives_a_report(transport):
    with pytest.raises(PeerError, match="ranks 0 and 1 wait for each other"):
        collectives.launch(lambda world: world.recv(None), 2, transport, 0.3)


@IN_ONE_PROCESS
def test_it_waits_only_while_some_peer_is_left(transport):
    def check(world):
        if world.rank:
            return world.rank == 2 and world.send(5, 0)
        return world.recv(None), error_of(lambda: world.recv(None), PeerError).ranks

    assert collectives.launch(check, 3, transport, None)[0] == (5, (1, 2))


@IN_ONE_PROCESS
def test_ranks_leave_with_one_posted(transport, caplog):
    futures = collectives.launch(lambda w: w.recv(None, async_op=True), 2, transport, None)
    assert all(future.exception(DEADLINE) for future in futures)
    assert "no send matched" in caplog.text


def test_a_rank_that_is_alone_is_refused():
    with pytest.raises(ArgumentError, match="no other rank"):
        collectives.launch(lambda world: world.recv(None), 1)
