"""Trees and Python numbers as members."""

import enum
import math
from collections import OrderedDict, namedtuple

import numpy as np
import pytest

from collectives.testing import oracle
from tests.groups.ranks import assert_same, error_of, values

Pair = namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED")


@pytest.mark.parametrize("large", [5, 200_000])
def test_trees_match_by_key_and_keep_their_containers(ranks, large):
    def tree(rank):
        leaves = [(f"w{i}", values(9 * rank + i, i % 4, ("f4", "i2")[i % 2])) for i in range(40)]
        leaves += [("big", values(rank, large)), ("more", Pair(rank, [None, np.float32(rank)]))]
        return OrderedDict(leaves[::-1]) if rank == 1 else dict(leaves)

    def check(world):
        trees = [tree(rank) for rank in range(3)]
        own = trees[world.rank]
        for _ in range(2):
            total = world.all_reduce(own, deterministic=True)
            assert type(total) is type(own) and list(total) == list(own)
            assert total.pop("more") == Pair(3, [None, 3.0])
            flat = {key: own[key] for key in total}
            joined, sizes = world.all_gather(flat, return_sizes=True)
            traded = world.all_to_all(flat)
            for key in total:
                xs = [each[key] for each in trees]
                assert_same(total[key], oracle.fold(xs))
                assert_same(joined[key], oracle.gather(xs))
                assert_same(traded[key], oracle.all_to_all(xs)[world.rank])
                assert sizes[key] == [len(own[key])] * 3

    ranks(3).run(check)


def test_a_tree_in_place_with_numbers_gaps_and_tied_leaves(ranks):
    def check(world):
        for _ in range(2):
            tied = np.full(2, world.rank + 1.0)
            state = {"a": tied, "b": tied, "steps": world.rank}
            assert world.all_reduce(state, out=state) is state
            assert state["steps"] == 3 and tied.tolist() == [6, 6]
            out = {"a": np.zeros(2), "b": None, "steps": None}
            result = world.broadcast(state if world.is_main else None, out=out)
            assert result["a"] is out["a"] and result["b"].tolist() == [6, 6]
            assert result["steps"] == 3
        untied = {"a": np.zeros(2), "b": np.ones(2)}
        if world.is_main:
            return world.broadcast(untied) and None
        return str(error_of(lambda: world.broadcast(out={"a": tied, "b": tied})))

    assert "their results differ" in ranks(3).run(check)[1]


def test_a_receiver_need_not_know_the_keys(ranks):
    def check(world):
        sent = {"z": Pair(1.5, None), 3: [np.arange(2), (True,)], ("a", 1): OrderedDict(b=1j, a=2)}
        for order in (list(sent), list(sent)[::-1]):
            got = world.broadcast({key: sent[key] for key in order} if world.is_main else None)
            assert list(got) == order and repr(got["z"]) == repr(sent["z"])
            assert got[3][0].tolist() == [0, 1] and got[3][1] == (True,)
            assert repr(got["a", 1]) == repr(sent["a", 1])
        assert world.broadcast({} if world.is_main else None) == {}
        odd = {Colour.RED: world.rank}
        assert world.all_reduce(odd) == {Colour.RED: 1} and world.broadcast(odd) == {Colour.RED: 0}
        assert "cannot be sent" in str(
            error_of(lambda: world.broadcast(None if world.rank else odd))
        )

    ranks(2).run(check)


def test_a_container_that_is_registered_with_optree(ranks):
    def check(world):
        import optree

        @optree.dataclasses.dataclass(namespace="collectives")
        class State:
            weight: np.ndarray
            bias: np.ndarray

            def __post_init__(self):
                assert self.weight.ndim == 1

        state = State(np.full(2, world.rank + 1.0), np.array(10.0 * world.rank))
        for _ in range(2):
            total = world.all_reduce(state)
            assert type(total) is State and (total.weight.tolist(), total.bias) == ([3, 3], 10)
        assert world.broadcast(state, 1).bias == 10
        got = world.broadcast(state if world.rank else None, 1)
        assert type(got) is State if world.rank else list(got) == ["weight", "bias"]

    ranks(2).run(check)


def test_a_container_that_is_registered_with_jax_meets_a_dict(ranks):
    def check(world):
        if world.rank != 1:
            tree = {"params": {"b": None, "w": [np.ones(2, "f4")]}, "step": 10}
            return world.all_reduce(tree)["params"]["w"][0].tolist()
        from tests.lists.test_containers import state

        return world.all_reduce(state(2)).step

    assert ranks(3).run(check) == [[4, 4], 22, [4, 4]]


def test_a_header_and_a_note_longer_than_any_frame(ranks):
    def check(world):
        keys = [f"{'layer' * 200}{i}" for i in range(400)]
        for step in range(2):
            total = world.all_reduce({key: i + step + world.rank for i, key in enumerate(keys)})
            assert total == {key: 2 * (i + step) + 1 for i, key in enumerate(keys)}
            assert world.all_reduce(1 << 1_200_000) == 1 << 1_200_001

    ranks(2).run(check)


def test_python_numbers_behave_as_in_python(ranks):
    def check(world):
        rank = world.rank
        for _ in range(2):
            assert repr(world.all_reduce([1, 2.5, True][rank])) == "4.5"
            assert repr(world.all_reduce(rank, "mean")) == "1.0"
            assert world.all_reduce(2**62 + rank) == 3 * 2**62 + 3
            assert world.all_reduce(rank == 1, "any") is True
            assert world.all_reduce(1j * rank) == 3j
            assert math.isnan(world.all_reduce([1.0, math.nan, 2.0][rank], "max"))
            assert world.all_gather(rank / 2, stack=True).tolist() == [0, 0.5, 1]
            assert world.shift(10 * rank) == [20, 0, 10][rank]
            assert world.reduce(rank, root=1) == [None, 3, None][rank]
            assert world.all_reduce([1.0, np.float64(2), np.array(4.0)][rank]) == 7
            assert_same(world.broadcast(7, device="numpy"), np.array(7))

    ranks(3).run(check)
