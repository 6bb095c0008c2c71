import copy
import pickle

import numpy as np

import collectives
from collectives import ArgumentError, PeerError
from collectives.groups.group import kept_subgroup
from tests.groups.ranks import DEADLINE, assert_usable, error_of


def test_a_world_describes_itself(ranks):
    def describe(world):
        error_of(lambda: pickle.dumps(world), collectives.UnsupportedError)
        assert copy.deepcopy({"group": world})["group"] is world is copy.copy(world)
        world.synchronize(np.ones(2))
        facts = world.rank, world.size, world.ranks, world.local_rank, world.is_main
        return *facts, 2 in world, 3 in world, world.transport, str(world.device)

    facts = ranks(3).run(describe)
    assert facts[0][4] and facts[1] == (
        1,
        3,
        (0, 1, 2),
        1,
        False,
        True,
        False,
        ranks.transport,
        "numpy",
    )


def test_a_subgroup_keeps_the_order_given(ranks):
    def check(world):
        sub = world.new_group([3, 1, 2])
        if sub is None:
            return None
        with sub:
            assert sub.ranks == (3, 1, 2) and 3 in sub and 0 not in sub
            assert sub.timeout == world.timeout and sub.local_rank == world.local_rank
            assert sub.all_gather(10 * world.rank, stack=True).tolist() == [30, 10, 20]
            assert sub.broadcast(10 * world.rank) == 30
            assert (sub.all_reduce(np.full(300_000, world.rank)) == 6).all()
            inner = sub.new_group([2, 0])
        if inner:  # it outlives the group that it came from
            assert inner.ranks == (2, 3) and inner.shift(world.rank) == 5 - world.rank
            inner.close()
        return sub.rank

    assert ranks(5).run(check) == [None, 1, 2, 0, None]


def test_split_orders_by_key_and_its_groups_work_side_by_side(ranks):
    def check(world):
        sub = world.split([7, -1, 7, None, -1][world.rank], key=-world.rank)
        again = world.split(world.rank % 2 == 1)
        totals = [group and group.all_reduce(world.rank) for group in (sub, world, again)]
        for group in filter(None, (sub, again)):
            group.close()
        return sub and sub.ranks, totals

    assert ranks(5).run(check) == [
        ((2, 0), [2, 10, 6]),
        ((4, 1), [5, 10, 4]),
        ((2, 0), [2, 10, 6]),
        (None, [None, 10, 4]),
        ((4, 1), [5, 10, 6]),
    ]


def test_members_can_make_a_subgroup_without_the_others(ranks):
    def check(world):
        if world.rank == 1:
            return None
        assert kept_subgroup(world, (2, 0)) is kept_subgroup(world, (2, 0))
        before, world.timeout = world.timeout, 77
        assert kept_subgroup(world, (2, 0)).timeout == 77
        world.timeout = before
        return kept_subgroup(world, (2, 0)).broadcast(world.rank)

    assert ranks(3).run(check) == [2, None, 2]


def test_a_timeout_names_the_world_rank_and_spares_other_groups(ranks):
    def check(world):
        sub = world.new_group([2, 0, 1])
        sub.barrier()
        if world.rank != 2:
            sub.timeout = 0.5
            assert 2 in error_of(sub.barrier, PeerError).ranks
            sub.timeout = DEADLINE
            assert "failed earlier" in str(error_of(sub.barrier, PeerError))
        assert_usable(world)
        sub.close()

    ranks(3).run(check)


def test_a_closed_group_says_so(ranks):
    def check(world):
        sub = world.split(0)
        sub.barrier()
        sub.close()
        sub.close()
        for call in (
            sub.barrier,
            lambda: sub.send(1, 1 - sub.rank),
            lambda: sub.recv(1 - sub.rank),
        ):
            assert "closed" in str(error_of(call, ArgumentError))

    ranks(2).run(check)
