"""The plans themselves, which need no data."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collectives import Mesh, Shard, ShardSpec, plan_redistribute
from collectives.sharding import steps
from collectives.sharding.lowering import lower_step
from collectives.sharding.moves import plan_move
from tests.sharding import strategies
from tests.sharding.reference import lacking


def plan(mesh_shape, source, target, shape=(48, 48, 48)):
    mesh = Mesh(mesh_shape)
    return plan_redistribute(*(ShardSpec(shape, "uint8", mesh, p) for p in (source, target)))


@pytest.mark.parametrize(
    ("mesh_shape", "source", "target", "steps", "tensors_moved"),
    [
        (4, "R", "R", [], 0),
        (4, "S[0]", "S[0]", [], 0),
        (4, "P", "P", [], 0),
        (4, "R", "S[1]", ["slice 0"], 0),
        (4, "R", "P", ["to_partial 0"], 0),
        (4, "S[1]", "P", ["to_partial 0"], 0),
        (4, "S[0]", "R", ["all_gather 0"], 3),
        (4, "S[0]", "S[1]", ["all_to_all 0"], 3 / 4),
        (4, "P", "R", ["all_reduce 0"], 6),
        (4, "P", "S[1]", ["reduce_scatter 0"], 3),
        (4, "P", "P[max]", ["reduce_scatter 0", "to_partial 0"], 3),
        (4, "S[0]", "P[mean]", ["all_gather 0", "to_partial 0"], 3),
        (2, "S[0]", "S[0, (12, 36)]", ["exchange 0"], 1 / 4),
        ((1, 4), "P, S[0]", "S[1], S[0]", [], 0),
        ((2, 2), "P, P", "R, R", ["all_reduce 0 1"], 6),
        ((2, 2), "P, P", "P, S[0]", ["reduce_scatter 1"], 2),
        ((2, 2), "P, R", "R, R", ["all_reduce 0"], 4),
        ((2, 2), "P, R", "S[0], S[1]", ["slice 1", "reduce_scatter 0"], 1),
        ((2, 2), "R, S[1]", "S[0], R", ["slice 0", "all_gather 1"], 1),
        ((2, 2), "S[0], S[0]", "S[1], S[1]", ["all_to_all 0 1"], 3 / 4),
        ((4, 2), "S[0], S[1]", "R, R", ["all_gather 1", "all_gather 0"], 7),
        ((4, 4), "S[0], S[1]", "S[1], S[0]", ["exchange 0 1"], 3 / 4),
        ((2, 2, 3), "S[0], S[1], R", "S[1], S[0], R", ["exchange 0 1"], 3 / 2),
    ],
)
def test_the_steps_chosen(mesh_shape, source, target, steps, tensors_moved):
    move = plan(mesh_shape, source, target)
    assert [" ".join([step.operation, *map(str, step.axes)]) for step in move.steps] == steps
    assert move.bytes_moved == tensors_moved * 48**3


def test_of_plans_that_move_as_much_the_one_that_holds_least_wins():
    assert plan(4, "P", "R").peak_bytes == 48**3  # and not a share beside the whole
    assert plan((4, 2), "S[0], S[1]", "R, R").peak_bytes == 48**3 * 5 // 4


def test_a_plan_prints_its_steps_with_their_bytes():
    first, second = Mesh(2, names="dp", ranks=[0, 1]), Mesh(1, ranks=[2])
    source = {"w": ShardSpec([1000], "f32", first, "P"), "b": ShardSpec([], "f32", first, "R")}
    target = {key: ShardSpec(spec.shape, "f32", second, "R") for key, spec in source.items()}
    assert str(plan_redistribute(source, target)).splitlines() == [
        "2 tensors: 8,004 bytes moved",
        "  1.  ['b'] exchange        between the meshes              4 bytes",
        "  2.  ['w'] reduce_scatter  sum, split dim 0, along dp  4,000 bytes",
        "  3.  ['w'] exchange        between the meshes          4,000 bytes",
    ]


@settings(max_examples=200)
@given(st.data(), strategies.shapes, strategies.mesh_shapes, strategies.mesh_shapes)
def test_between_meshes_targets_receive_just_what_they_lack(data, shape, first, second):
    ranks = [data.draw(st.permutations(range(27)))[: math.prod(each)] for each in (first, second)]
    sides = [
        (each, data.draw(strategies.placements(shape, each, False))) for each in (first, second)
    ]
    specs = [ShardSpec(shape, "int8", Mesh(s, ranks=r), p) for (s, p), r in zip(sides, ranks)]
    twins = [ranks[0].index(rank) if rank in ranks[0] else None for rank in ranks[1]]
    assert plan_redistribute(*specs).bytes_moved == lacking(shape, *sides, twins)


def test_a_large_mesh_is_planned_without_listing_its_pieces(monkeypatch):
    monkeypatch.delattr(steps, "lower_step")
    move = plan((16, 16, 16), "S[0], S[0], S[0]", "S[2], S[1], S[1]", (4096, 4096, 4096))
    assert move.bytes_moved == 4096**3 - 4096**2


def test_a_rank_derives_only_its_own_pieces():
    meshes = Mesh(4096, ranks=range(4096)), Mesh(4096, ranks=range(4096, 8192))
    ends = (ShardSpec((4096, 4096), "int8", mesh, Shard(dim)) for dim, mesh in enumerate(meshes))
    (step,) = plan_move(*ends).steps
    for rank in (5, 5000):
        assert len(lower_step(step, np.dtype("int8"), rank, 0).transfers) == 4096


def test_plans_are_cached():
    first, second = (ShardSpec([4], "f32", Mesh(2), "P") for _ in range(2))
    target = ShardSpec([4], "f32", Mesh(2), "R")
    assert plan_move(first, target).steps is plan_move(second, target).steps
