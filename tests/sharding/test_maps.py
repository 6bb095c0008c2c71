"""`local_map` and `global_map`."""

import jax
import numpy as np
import pytest

import collectives
from collectives import Mesh, distribute, global_map, local_map
from tests.sharding.reference import assert_holds, counting, on_ranks

MESH = Mesh(2, ["numpy", "torch:cpu"])


@pytest.mark.parametrize("ranks", [False, True])
def test_a_tensor_parallel_mlp_needs_one_all_reduce(ranks):
    x, w1, w2 = np.random.default_rng(0).normal(size=(3, 128, 128)).astype(np.float32) / 8

    def mlp(x, w1, w2):
        return jax.nn.gelu(x @ w1) @ w2

    def run(world):
        mesh = Mesh(2, ["jax:cpu:0", "jax:cpu:1"], group=world)
        declared = ["R", "S[1]", "S[0]"]
        inputs = [distribute(each, mesh, how) for each, how in zip((x, w1, w2), declared)]
        with collectives.trace() as calls:
            y = local_map(mlp, "P", declared)(*inputs).redistribute("R")
        assert [call.operation for call in calls] == ["all_reduce"]
        return y.shards[-1]

    for y in on_ranks(run, 2) if ranks else [run(None)]:
        np.testing.assert_allclose(y, mlp(x, w1, w2), rtol=1e-4, atol=1e-4)


def test_inputs_are_redistributed_only_where_they_must_be():
    x, seen = distribute(counting((3, 2)), MESH, "S[0]"), []

    def look(same, moved, scale, *, extra):
        seen.append((same, tuple(moved.shape), scale, extra))
        return same * scale, moved.sum(1)

    scaled, sums = local_map(look, ["S[0]", "P"], ["S[-2]", "S[1]", None])(x, x, 2, extra=x)
    for (same, shape, scale, extra), shard in zip(seen, x.shards, strict=True):
        assert same is extra is shard
        assert (shape, scale) == ((3, 1), 2)
    assert scaled.full().tolist() == (2 * counting((3, 2))).tolist()
    assert sums.full().tolist() == [3, 7, 11]


def test_results_may_be_ragged():
    x = distribute(np.array([1, -2, -3, 4, 5, 6]), MESH, "S[0]")
    positive = local_map(lambda a: a[a > 0], "S[0]")(x)
    assert str(positive.placements) == "S[0, sizes=(1, 3)]"
    assert positive.full().tolist() == [1, 4, 5, 6]


def test_global_map_places_the_results_of_a_function_on_whole_tensors():
    whole = counting((3, 4))
    x = distribute(whole, MESH, "P")
    first, second = global_map(lambda a, by: (a.T, a * by), ["S[0]", "R"])(x, by=x)
    assert_holds([np.asarray(shard) for shard in first.shards], whole.T, (2,), "S[0]")
    assert_holds([np.asarray(shard) for shard in second.shards], whole**2, (2,), "R")


@pytest.mark.parametrize("apply", [local_map, global_map])
def test_a_rank_outside_the_mesh_runs_nothing(apply):
    def run(world):
        x = distribute(counting((2,)), Mesh(1, group=world, ranks=[1]), "R")
        y = apply(np.negative, "R")(x)
        return y and y.full().tolist()

    assert on_ranks(run, 2) == [None, [-1, -2]]
