"""How work grows with ranks, leaves and tensors, as counts."""

import sys

import numpy as np
import pytest

import collectives
from collectives.core.rules import build_call
from collectives.lists import planner
from collectives.runtime import overlap
from collectives.testing import oracle
from tests.groups.ranks import DEADLINE, assert_same, members
from tests.groups.test_links import run


def test_a_barrier_of_64_takes_six_exchanges_with_one_peer_each_way():
    def count(world):
        link = world._communicator.link
        world.barrier(), world.barrier()
        return link.exchanges, link.messages

    assert set(run(count, 64)) == {(2 * 6, 2 * 6)}


@pytest.mark.parametrize("size", [9, 13, 16])
def test_frames_of_any_lengths_are_passed_on(size):
    def check(world):
        for lengths in (lambda rank: 3, lambda rank: 800 * (rank % 3 == 1), lambda rank: 900):
            xs = members(world, lengths)
            assert_same(world.all_gather(xs[world.rank]), np.concatenate(xs))

    run(check, size)


def test_python_plans_a_ragged_all_to_all_in_steps_linear_in_the_ranks():
    def steps(size):
        def count(world):
            sizes = [[(i * j) % 3 for j in range(size)] for i in range(size)]
            xs, lines = members(world, lambda rank: sum(sizes[rank])), []

            def note(*_):
                lines.append(1)
                return note

            world.algorithm = "all_to_all_v"
            sys.settrace(note if world.is_main else None)
            world.explain("all_to_all", xs[world.rank], sizes=sizes[world.rank])
            sys.settrace(None)
            result = world.all_to_all(xs[world.rank], sizes=sizes[world.rank])
            if world.is_main:
                assert_same(result, oracle.all_to_all(xs, sizes=sizes)[0])
            return len(lines)

        return collectives.launch(count, size, timeout=DEADLINE)[0]

    assert steps(64) < 4.4 * steps(16)


def test_a_very_large_plan_outlasts_the_calls_between_its_uses(monkeypatch):
    planned, dispatch = [], collectives.Dispatcher()
    monkeypatch.setattr(planner, "build_call", lambda *a: planned.append(a) or build_call(*a))
    monkeypatch.setattr(planner, "_weight", lambda call: 10**6 * len(call.leaves) - 999_999)
    for length in range(1, 4):
        for count in (2, 3):
            dispatch.all_reduce([[np.ones(1)] * count] * 2)
        dispatch.all_reduce([np.ones(length)], dtype="float32")
    assert len(planned) == 2 + 3


@pytest.mark.parametrize("step", [1, 3])
def test_the_columns_of_a_matrix_are_told_apart_without_trying_each_pair(monkeypatch, step):
    tried, overlaps = [], overlap.Region.overlaps
    monkeypatch.setattr(overlap.Region, "overlaps", lambda *a: tried.append(a) or overlaps(*a))
    matrix = np.ones((4, 1000 * step))
    columns = [matrix[::-1, k : k + step] for k in range(0, 1000 * step, step)]
    collectives.dispatch.all_reduce(columns, out=columns)
    assert (matrix == 1000).all() and len(tried) < 1000
    row = matrix[2, 5 : 5 + 4 * step].reshape(4, step)
    with pytest.raises(collectives.ArgumentError, match="share memory"):
        collectives.dispatch.all_reduce(columns, out=[*columns[:-1], row])
