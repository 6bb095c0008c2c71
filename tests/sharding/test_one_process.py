"""Redistribution within one process, against slices of the full array."""

import itertools
import math

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import collectives
from collectives import Mesh, ShardSpec, distribute, from_shards, plan_redistribute
from tests.sharding import strategies
from tests.sharding.reference import (
    all_placements,
    assert_holds,
    counting,
    lacking,
    sharded,
    values,
)

MIXED = ["numpy", "torch:cpu", "jax:cpu:1"]
JAX = [f"jax:cpu:{i}" for i in range(4)]


def mesh_of(shape, devices=("numpy",)):
    return Mesh(shape, devices=list(itertools.islice(itertools.cycle(devices), math.prod(shape))))


def check(y, whole, placements):
    assert [str(collectives.device_of(shard)) for shard in y.shards] == list(y.mesh.devices)
    shards = [x if isinstance(x, np.ndarray) else values(x) for x in y.shards]
    assert_holds(shards, whole, y.mesh.shape, placements)


@pytest.mark.parametrize(
    ("mesh_shape", "shape"),
    [
        ((3,), ()),
        ((3,), (2, 0, 5)),
        ((4,), (7, 3, 2)),
        ((2, 3), (5, 1, 7)),
        ((3, 2), (12, 6)),
        ((2, 2), ()),
        pytest.param((2, 2, 2), (5, 3), marks=pytest.mark.soak),
    ],
)
def test_every_pair_of_placements(mesh_shape, shape):
    mesh, whole = mesh_of(mesh_shape), counting(shape)
    choices = all_placements(len(mesh_shape), len(shape))
    for source in choices:
        x = sharded(whole, mesh, source)
        for target in choices:
            assert_holds(x.redistribute(target).shards, whole, mesh_shape, target)


@settings(max_examples=150)
@given(st.data(), strategies.shapes, strategies.mesh_shapes)
def test_explicit_sizes_over_mixed_frameworks(data, shape, mesh_shape):
    mesh, whole = mesh_of(mesh_shape, MIXED), counting(shape, "float32")
    source, target = (data.draw(strategies.placements(shape, mesh_shape)) for _ in range(2))
    x = sharded(whole, mesh, source)
    y = x.redistribute(target)
    check(y, whole, target)
    check(x, whole, source)
    check(distribute(whole, mesh, target), whole, target)
    np.testing.assert_array_equal(y.full(), whole, strict=True)


@settings(max_examples=200)
@given(st.data(), strategies.shapes, strategies.mesh_shapes, strategies.mesh_shapes)
def test_between_meshes(data, shape, first, second):
    whole, other = counting(shape), mesh_of(second, ["torch:cpu", "numpy"])
    source, target = (data.draw(strategies.placements(shape, each)) for each in (first, second))
    x = sharded(whole, mesh_of(first), source)
    with collectives.trace() as calls:
        y = x.redistribute(target, mesh=other)
    check(y, whole, target)
    assert sum(call.bytes for call in calls) == plan_redistribute(x.spec, y.spec).bytes_moved


@settings(max_examples=300)
@given(st.data(), strategies.shapes, strategies.mesh_shapes)
def test_without_partial_exactly_what_targets_lack_is_moved(data, shape, mesh_shape):
    source, target = (data.draw(strategies.placements(shape, mesh_shape, False)) for _ in range(2))
    x = sharded(counting(shape), mesh_of(mesh_shape), source)
    with collectives.trace() as calls:
        y = x.redistribute(target)
    least = 4 * lacking(shape, (mesh_shape, source), (mesh_shape, target))
    assert plan_redistribute(x.spec, y.spec).bytes_moved == least
    assert sum(call.bytes for call in calls) == least


@pytest.mark.parametrize(
    ("source", "target", "operations"),
    [
        ("P, R", "R, R", ["all_reduce"]),
        ("P, P", "S[1], S[1]", ["reduce_scatter"]),
        ("S[0], S[0]", "R, R", ["all_gather"]),
        ("R, S[0]", "R, S[1]", ["all_to_all"]),
    ],
)
def test_named_steps_reach_the_native_engine(source, target, operations):
    whole = counting((4, 8), "float32")
    x = sharded(whole, Mesh((2, 2), devices=JAX), source)
    for ops, engine in [(collectives.dispatch, "lax"), (collectives.emulated, "host")]:
        with collectives.trace() as calls:
            y = x.redistribute(target, ops=ops)
        assert [(call.operation, call.engine) for call in calls] == [
            (o, engine) for o in operations
        ]
        check(y, whole, target)


def test_ops_is_asked_for_collectives_alone():
    x = distribute(counting((2, 2)), Mesh(2, JAX[:2]), "R")
    check(x.redistribute("R", ops=collectives.Dispatcher(engines=["lax"])), counting((2, 2)), "R")


def test_one_dim_split_twice():
    x = distribute(np.arange(5), mesh_of((2, 2)), "S[0], S[0]")
    assert [shard.tolist() for shard in x.shards] == [[0, 1], [2], [3], [4]]
    assert x.full().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("op", ["sum", "prod", "mean", "min", "max", "and", "or", "xor"])
@pytest.mark.parametrize("source", ["R, R", "S[0], R", "S[0], S[0]"])
def test_to_partial_and_back_keeps_integers_exact(op, source):
    whole = np.array([7, -7, 0, 127, -128, 1, -1], np.int8)
    x = distribute(whole, mesh_of((3, 2)), source).redistribute(f"P[{op}], P[{op}]")
    np.testing.assert_array_equal(x.full(), whole, strict=True)
    np.testing.assert_array_equal(x.redistribute(f"R, P[{op}]").full(), whole, strict=True)


@pytest.mark.parametrize("op", ["sum", "prod", "min", "max"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "f64"])
def test_to_partial_and_back_keeps_the_bits_of_floats(op, dtype):
    limits = ml_dtypes.finfo(collectives.as_dtype(dtype))
    whole = np.array([-0.0, 0.0, limits.min, limits.max, limits.smallest_subnormal], limits.dtype)
    x = distribute(whole, mesh_of((3,)), "S[0]").redistribute(f"P[{op}]")
    assert x.full().tobytes() == whole.tobytes()


@pytest.mark.parametrize("op", ["any", "all", "min", "max", "xor"])
def test_bools_to_partial_and_back(op):
    whole = np.array([True, False, False, True])
    x = distribute(whole, mesh_of((2, 2)), "S[0], R").redistribute(f"P[{op}], P[{op}]")
    assert x.full().tolist() == whole.tolist()


def test_a_change_of_kind_carries_out_the_first_reduction():
    x = from_shards([np.array(1.0), np.array(3.0)], mesh_of((2,)), "P")
    assert x.redistribute("P[mean]").redistribute("R").shards == [4, 4]


def test_a_mean_of_integers_truncates_once():
    x = from_shards([np.array([v]) for v in (1, 1, 0, 2)], mesh_of((2, 2)), "P[mean], P[mean]")
    for target in ("R, R", "P[mean], R", "R, P[mean]", "S[0], R", "S[0], P[mean]"):
        assert x.redistribute(target).full() == [1]


@pytest.mark.parametrize("dtype", ["bool", "uint64", "bfloat16", "float8_e5m2", "complex128"])
def test_moves_keep_every_bit(dtype):
    dtype = collectives.as_dtype(dtype)
    raw = np.random.default_rng(0).integers(
        2 if dtype.kind == "b" else 256, size=(5, 7 * dtype.itemsize)
    )
    whole = raw.astype(np.uint8).view(dtype)
    x = distribute(whole, mesh_of((2, 2), MIXED[:2]), "S[0], S[1]")
    assert x.redistribute("S[1], S[0]").full().tobytes() == whole.tobytes()


@pytest.mark.parametrize(("source", "target"), [("R", "R"), ("R", "S[0]"), ("P", "P"), ("R", "P")])
def test_results_share_memory_with_nothing(source, target):
    whole = counting((4, 2))
    x = distribute(whole, mesh_of((2,)), source)
    arrays = [whole, *x.shards, *x.redistribute(target).shards, x.full()]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))


def test_from_shards_finds_uneven_sizes_and_copies_nothing():
    shards = [np.ones((rows, 2)) for rows in (3, 0, 1, 4)]
    x = from_shards(shards, mesh_of((2, 2)), "S[0], S[0]")
    assert str(x.placements) == "S[0, sizes=(3, 5)], S[0, sizes=(3, 0, 1, 4)]"
    assert (x.shape, x.dtype) == ((8, 2), np.float64)
    assert all(ours is given for ours, given in zip(x.shards, shards, strict=True))


def test_an_array_that_is_spread_over_devices_is_distributed():
    whole = counting((4, 6), "float32")
    for names in (("x", None), (None, "x")):
        devices = jax.sharding.Mesh(jax.devices()[:2], ("x",))
        spread = jax.device_put(whole, jax.NamedSharding(devices, jax.P(*names)))
        check(distribute(spread, mesh_of((3,), MIXED), "S[1]"), whole, "S[1]")


@pytest.mark.parametrize("placements", ["R, R", "S[0], S[1]", "P, S[1]", "P[max], P[max]"])
@pytest.mark.parametrize("value", [2, [1.5, 2, 3], torch.tensor([[1.0], [4.0]])])
def test_a_constant_is_cast_and_broadcast(value, placements):
    spec = ShardSpec((2, 3), "float16", mesh_of((2, 2), MIXED), placements)
    x = collectives.constant(value, spec)
    assert x.spec == spec
    check(x, np.broadcast_to(np.asarray(value).astype(np.float16), (2, 3)), placements)


def test_it_runs_under_jit_and_vmap():
    mesh, whole = Mesh((2, 2), devices=JAX), counting((5, 3), "float32")

    def there_and_back(a):
        x = distribute(a, mesh, "S[0], S[1]").redistribute("S[1], S[0]")
        return x.redistribute("P, R").full()

    np.testing.assert_array_equal(jax.jit(there_and_back)(jnp.asarray(whole)), whole)
    batch = jnp.stack([whole, -whole])
    np.testing.assert_array_equal(jax.vmap(there_and_back)(batch), batch)
