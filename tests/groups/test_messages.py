import numpy as np
import pytest

import collectives
from collectives import ArgumentError, MismatchError, OutOfRangeError, UnsupportedError
from tests.groups.ranks import (
    DEADLINE,
    LARGE,
    MIXED,
    assert_same,
    assert_usable,
    error_of,
    values,
    wait_until,
)


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2), (700,), (300, 401), (LARGE,)])
def test_a_value_goes_round_a_ring_of_frameworks(ranks, shape):
    def check(world):
        x, device = values(0, shape, "bfloat16").T, MIXED[world.rank]
        if world.is_main:
            world.send(x, 1)
        got = world.recv((world.rank - 1) % 3, device=device)
        assert_same(got, x, device)
        if not world.is_main:
            world.send(got, (world.rank + 1) % 3)

    ranks(3).run(check)


def test_trees_numbers_and_out(ranks):
    def check(world):
        tree = {"z": values(0, 50_000), "n": 2**70, "a": [values(1, 3, "i2"), 0.5, values(2, 9)]}
        if world.is_main:
            for x in (tree, tree, tree["z"], 7):
                world.send(x, 1)
            return
        out = {"n": 0, "a": [np.zeros(3, "i2"), 0.0, None], "z": np.zeros(100_000, "f4")[::2]}
        for got in (world.recv(0), world.recv(0, out=out)):
            assert (got["n"], got["a"][1]) == (2**70, 0.5)
            assert_same(got["z"], tree["z"])
            assert_same(got["a"][0], tree["a"][0])
            assert_same(got["a"][2], tree["a"][2])
        assert got["z"] is out["z"]
        flat = np.zeros(50_000, "f4")
        assert world.recv(0, out=flat) is flat and world.recv(0) == 7
        assert_same(flat, tree["z"])

    ranks(2).run(check)


def test_tags_pick_messages_and_order_holds_within_one(ranks):
    def check(world):
        sent = [(5, values(0, 100_000)), (-1, values(1, 2)), (5, values(2, 3)), (9, values(3, 4))]
        if world.is_main:
            for future in [world.send(x, 1, tag, async_op=True) for tag, x in sent]:
                future.result()
            return
        for index in (3, 0, 1, 2):
            assert_same(world.recv(0, sent[index][0]), sent[index][1])

    ranks(2).run(check)


@pytest.mark.parametrize("length", [3, 100_000])
def test_a_pending_receive_holds_up_no_other_tag(ranks, length):
    def check(world):
        tags = range(6)
        if world.is_main:
            for tag in reversed(tags):
                world.send(values(tag, length), 1, tag)
                world.send(values(tag + 9, length), 1, tag)
                assert world.recv(1) == tag
            return
        futures = {tag: world.recv(0, tag, async_op=True) for tag in tags[:-1]}
        for tag in reversed(tags):
            first = futures[tag].result(DEADLINE) if tag in futures else world.recv(0, tag)
            assert_same(first, values(tag, length))
            assert_same(world.recv(0, tag), values(tag + 9, length))
            world.send(tag, 0)

    ranks(2).run(check)


def test_many_receives_at_once_get_their_own_messages(ranks):
    def check(world):
        chance = np.random.default_rng(0)
        tags, lengths = chance.integers(5, size=60), chance.choice([1, 900, 20_000, 90_000], 60)
        if world.is_main:
            for index, tag in enumerate(tags):
                world.send(values(index, lengths[index]), 1, tag)
            return
        order = np.argsort(-tags, kind="stable")
        futures = {index: world.recv(0, tags[index], async_op=True) for index in order}
        for index, future in futures.items():
            assert_same(future.result(DEADLINE), values(index, lengths[index]))

    ranks(2).run(check)


def test_a_pending_send_holds_up_neither_receives_nor_collectives(ranks):
    def check(world):
        peer = 1 - world.rank
        sending = world.send(values(world.rank, LARGE), peer, async_op=True)
        assert_usable(world)
        assert_same(world.recv(peer), values(peer, LARGE))
        assert sending.result() is None

    ranks(2).run(check)


def test_a_bad_out_does_not_lose_the_message(ranks):
    def check(world):
        x = values(0, 100_000)
        if world.is_main:
            return world.send(x, 1)
        error_of(lambda: world.recv(0, out=np.zeros(3, "f4")), MismatchError)
        return assert_same(world.recv(0), x)

    ranks(2).run(check)


def test_a_bad_value_reaches_the_receiver_as_an_error(ranks):
    def check(world):
        for peer, kind in ((world.rank, ArgumentError), (2, OutOfRangeError)):
            error_of(lambda peer=peer: world.send(1, peer), kind)
            error_of(lambda peer=peer: world.recv(peer), kind)
        if world.is_main:
            error_of(lambda: world.send(object(), 1), UnsupportedError)
            return world.send(3, 1)
        assert "rank 0 could not" in str(error_of(lambda: world.recv(0), UnsupportedError))
        with collectives.trace() as calls:
            return world.recv(0), [(call.operation, call.received) for call in calls]

    assert ranks(2).run(check) == [None, (3, [("recv", 8)])]


def test_a_new_tag_at_every_step_leaves_nothing_behind():
    def run(world):
        for step in range(200):
            call = (
                world.send(step, 1, step, async_op=True)
                if world.is_main
                else world.recv(0, step, async_op=True)
            )
            assert call.result(DEADLINE) == (None if world.is_main else step)
        del call  # a future keeps its queue
        wait_until(
            lambda: (
                not world._communicator.queues._of_messages
                and not world._communicator.queues.unheard
            )
        )

    collectives.launch(run, 2, timeout=DEADLINE)
