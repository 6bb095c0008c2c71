"""`shift(..., fill=)`, on lists and on groups."""

import numpy as np
import pytest
import torch

import collectives
from collectives import ArgumentError, dispatch
from tests.advice.following import plain
from tests.groups.ranks import DEADLINE


def on_group(members, *args, out=None, async_op=False, **options):
    def rank(world):
        own = out and out[world.rank]
        result = world.shift(members[world.rank], *args, out=own, async_op=async_op, **options)
        return result.result() if async_op else result

    return collectives.launch(rank, len(members), timeout=DEADLINE)


def later(*args, **options):
    return on_group(*args, async_op=True, **options)


shifts = pytest.mark.parametrize("shift", [dispatch.shift, on_group, later])


@shifts
@pytest.mark.parametrize(
    ("offset", "expected"), [(1, [[9], [1], [2]]), (-2, [[3], [9], [9]]), (5, [[9]] * 3)]
)
def test_a_member_with_no_sender_gets_the_fill_in_its_own_framework(shift, offset, expected):
    members = [torch.tensor([1]), np.array([2]), torch.tensor([3])]
    results = shift(members, offset, wrap=False, fill=9)
    assert (plain(results), list(map(type, results))) == (expected, list(map(type, members)))


@shifts
def test_trees_in_place_and_casts(shift):
    members = [{"x": np.full(2, rank + 1.0), "n": rank + 1} for rank in range(2)]
    cast = shift([tree["x"] for tree in members], wrap=False, fill=-1, dtype="int8")
    assert plain(cast) == [[-1, -1], [1, 1]] and cast[0].dtype == np.int8
    shift(members, wrap=False, fill=0, out=members)
    assert plain(members) == [{"x": [0, 0], "n": 0}, {"x": [1, 1], "n": 1}]


@shifts
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fill": 0}, "goes with wrap=False"),
        ({"fill": -1, "wrap": False}, "uint8 cannot hold"),
        ({"fill": 0.5, "wrap": False}, "uint8 cannot hold"),
        ({"fill": "0", "wrap": False}, "must be a number"),
    ],
)
def test_refusals(shift, options, words):
    with pytest.raises(ArgumentError, match=words):
        shift([np.ones(1, "u1")] * 2, **options)
