"""Schedules between places drawn at random, against slices of the whole array."""

import math

import numpy as np
import pytest
import torch

from collectives import Mesh
from collectives.layers import Junction, Place, Schedule

SHAPES = [[(4,), (2, 2), (1, 4)], [(2, 3), (3, 2), (6,)], [(2, 2, 2), (2, 4), (4, 1, 2)]]
SETTLED = ["R", "S0", "S0", "S1", "S2"]


def part_of(whole, shape, placements, shares, position):
    """What a position holds. The terms of a sum differ, and are whole numbers."""
    blocks = np.arange(len(shares))
    for size, placement, index in zip(shape, placements, np.unravel_index(position, shape)):
        if placement == "S0":
            blocks = np.split(blocks, size)[index]
        elif placement == "P":
            whole = whole * (index + 1 if index else 2 - size * (size + 1) // 2)
        elif placement != "R":
            whole = np.array_split(whole, size, axis=int(placement[1]))[index]
    return whole[sum(shares[: blocks[0]]) : sum(shares[: blocks[-1] + 1])]


def draw(rng, shapes, words):
    shape = shapes[rng.integers(len(shapes))]
    return shape, rng.choice(words, len(shape)).tolist()


def mix(x, residual):
    """Wrong unless it gets the same whole rows of both, with no sum pending."""
    return x * x + residual.sum((1, 2), keepdims=True), x - residual


def sum_and_mix(x, residual, group):
    return mix(group.all_reduce(x), residual)


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("cases", [40, pytest.param(300, marks=pytest.mark.soak)])
@pytest.mark.timeout(400)
def test_the_value_and_the_residual_arrive(run_ranks, shapes, cases):
    def job(world):
        def place(shape, placements):
            return Place(Mesh(shape, group=world), placements)

        rng = np.random.default_rng(cases)
        for case in range(cases):
            source, kept = (draw(rng, shapes, [*SETTLED, "P", "P"]) for _ in range(2))
            target, shares = draw(rng, shapes, SETTLED), rng.choice([0, 0, 1, 2, 5], world.size)
            x, residual = rng.integers(-9, 9, (2, sum(shares), 11, 3))
            own_x = part_of(x, *source, shares, world.rank)
            places = {"takes": place(*source), "gives": place(*target)}
            if case % 2:
                schedule = Schedule([], **places)
                got, _ = schedule(own_x, counts=shares)
            else:
                schedule = Schedule([Junction(mix, sum_and_mix)], **places, residual=place(*kept))
                own_residual = part_of(residual, *kept, shares, world.rank)
                got, own_residual = schedule(own_x, counts=shares, residual=own_residual)
                x, residual = mix(x, residual)
                assert np.array_equal(own_residual, residual[schedule.final_residual.rows(shares)])
            expected = part_of(x, *target, shares, world.rank)
            np.testing.assert_array_equal(got, expected, f"{source} to {target}", strict=True)

    run_ranks(job, math.prod(shapes[0]))


def test_a_sum_that_stays_pending_arrives(run_ranks):
    def job(world):
        rng = np.random.default_rng(0)
        for _ in range(40):
            source, target = (draw(rng, [(2, 2)], SETTLED) for _ in range(2))
            pending, shares = rng.integers(2), rng.choice([0, 1, 3], 4)
            source[1][pending] = target[1][pending] = "P"
            x = rng.integers(-9, 9, (sum(shares), 5, 3))
            takes, gives = (Place(Mesh(s, group=world), each) for s, each in (source, target))
            schedule = Schedule([], takes=takes, gives=gives)
            got, _ = schedule(part_of(x, *source, shares, world.rank), counts=shares)
            assert np.array_equal(got, part_of(x, *target, shares, world.rank))

    run_ranks(job, 4)


def test_backward_is_the_adjoint(run_ranks):
    def job(world):
        rng, own_rng = np.random.default_rng(0), np.random.default_rng(world.rank)
        for _ in range(30):
            source, target = draw(rng, SHAPES[0], [*SETTLED, "P"]), draw(rng, SHAPES[0], SETTLED)
            takes, gives = (Place(Mesh(s, group=world), each) for s, each in (source, target))
            shares = rng.choice([0, 0, 1, 3], 4)
            shape = part_of(np.zeros((sum(shares), 5, 3)), *source, shares, world.rank).shape
            x = torch.tensor(own_rng.standard_normal(shape), requires_grad=True)
            y, _ = Schedule([], takes=takes, gives=gives)(x, counts=shares)
            weights = torch.tensor(own_rng.standard_normal(y.shape))
            (gradient,) = torch.autograd.grad(y, x, weights)
            forward, backward = world.all_reduce(
                [(y * weights).sum().item(), (x * gradient).sum().item()]
            )
            assert forward == pytest.approx(backward, abs=1e-10)

    run_ranks(job, 4)
