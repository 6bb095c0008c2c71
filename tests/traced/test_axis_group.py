"""`axis_group` gives the oracle's results, under `shard_map` and under `vmap`."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import collectives
from collectives import ArgumentError, OutOfRangeError, UnsupportedError, dispatch
from collectives.testing import oracle
from collectives_jax.interop import axis_group
from tests.groups.ranks import DEADLINE, assert_same, values
from tests.support.soak import always

N = 4
MESH = jax.sharding.Mesh(np.array(jax.devices()[:N]), "i")


def on_devices(body, check_vma, out_specs=jax.P("i")):  # noqa: B008
    def each(*xs):
        return jax.tree.map(lambda y: y[None], body(axis_group("i"), *(x[0] for x in xs)))

    return jax.shard_map(
        each, mesh=MESH, in_specs=jax.P("i"), out_specs=out_specs, check_vma=check_vma
    )


WAYS = {
    "vmap": lambda body: jax.vmap(lambda *xs: body(axis_group("i"), *xs), axis_name="i"),
    "shard_map": partial(on_devices, check_vma=False),
    "checked": partial(on_devices, check_vma=True),
}


def members(dtype):
    xs = [values(rank, (N, 2 * N), dtype) for rank in range(N)]
    if dtype in ("float32", "bfloat16"):
        xs[1][0, :3] = np.nan, -0.0, np.inf
    return xs


DTYPES = ["float32", "bfloat16", "int8", "int32", "uint32", "bool", "complex64"]
QUICK = [("vmap", "bool"), ("vmap", "int8"), ("shard_map", "bfloat16"), ("checked", "float32")]


@pytest.mark.parametrize(("way", "dtype"), always(QUICK, product(WAYS, DTYPES)))
def test_every_operation(way, dtype):
    xs = members(dtype)
    ops = {"bool": "any all xor min", "complex64": "sum"}.get(
        dtype, "sum mean min max prod"
    ).split()

    def body(group, x):
        moves = [
            group.all_gather(x, -1),
            group.gather(x, 1, root=1, stack=True),
            group.all_to_all(x, 1, 0),
            group.broadcast({"x": x}, 1)["x"],
            group.scatter(x, -1, root=1),
            group.shift(x, -1),
            group.shift(x, 2, wrap=False, fill=1),
        ]
        return moves, [
            (group.reduce(x, op, deterministic=True), group.reduce_scatter(x, 1, op)) for op in ops
        ]

    moves, folds = jax.jit(WAYS[way](body))(np.stack(xs))
    expected = [
        oracle.all_gather(xs, -1),
        oracle.all_gather(xs, 1, stack=True),
        oracle.all_to_all(xs, 1, 0),
        [xs[1]] * N,
        oracle.scatter(xs[1], range(N), -1),
        oracle.shift(xs, -1),
        [np.ones_like(xs[0])] * 2 + xs[:2],
    ]
    for found, theirs in zip(moves, expected):
        assert_same(np.asarray(found), np.stack(theirs))
    for op, (in_order, scattered) in zip(ops, folds):
        total, wide = oracle.fold(xs, op), np.complex128 if dtype == "complex64" else np.float64
        np.testing.assert_array_equal(
            np.asarray(in_order, wide), np.stack([total] * N).astype(wide)
        )
        scattered = np.concatenate(np.asarray(scattered, wide), 1)
        tolerance = 1e-6 * (dtype in ("float32", "complex64"))
        np.testing.assert_allclose(scattered, total.astype(wide), tolerance, tolerance)


def test_a_value_that_vmap_does_not_map():
    def body(group, _):
        return group.all_to_all(jnp.arange(N)), group.all_reduce(jnp.arange(2), "max")

    swapped, largest = WAYS["vmap"](body)(jnp.zeros(N))
    assert (swapped.tolist(), largest.tolist()) == ([[k] * N for k in range(N)], [[0, 1]] * N)


def step(group, x, w):
    """One body for ranks and for devices."""

    def loss(w, x):
        hidden = jnp.tanh(group.replicate(x) @ w) + group.shift(w.sum(), wrap=False, fill=0)
        return (group.all_reduce(hidden, grad="replicated") ** 2).sum()

    def own_loss(w):
        mean = group.all_reduce(w, "mean", weight=group.rank)
        return (group.all_reduce(w, "max") * group.broadcast(w, 2) * mean).sum() * (group.rank + 1)

    return jax.grad(loss, (0, 1))(w, x), jax.grad(own_loss)(w)


@pytest.mark.parametrize("way", ["vmap", "shard_map"])
def test_one_body_has_the_same_gradients_on_ranks_and_on_an_axis(way):
    x, ws = values(9, (2, 3)), np.stack([values(rank, (3, 2)) for rank in range(N)])
    on_ranks = collectives.launch(
        lambda w: jax.jit(partial(step, w))(x, ws[w.rank]), N, timeout=DEADLINE
    )
    found = jax.jit(WAYS[way](step))(np.stack([x] * N), ws)
    for ours, *theirs in zip(*map(jax.tree.leaves, (found, *on_ranks))):
        np.testing.assert_allclose(ours, np.stack(theirs), 1e-4, 1e-4)


def test_shard_map_knows_which_results_are_the_same_everywhere_and_no_callback_is_made():
    def body(group, x):
        return (
            group.all_reduce(x),
            group.all_reduce(x, "max"),
            group.all_gather(x),
            group.broadcast(x),
        )

    program, x = jax.jit(on_devices(body, True, jax.P())), jnp.arange(4.0)[:, None]
    assert [y.ravel().tolist() for y in program(x)] == [[6], [3], [0, 1, 2, 3], [0]]
    assert "custom_call" not in program.lower(x).as_text()


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda g, x: g.reduce_scatter(x), UnsupportedError, "Pad it"),
        (lambda g, x: g.shift(x, wrap=False), ArgumentError, "Pass fill="),
        (lambda g, x: g.shift(x, wrap=False, fill=0.5), ArgumentError, "cannot hold"),
        (lambda g, x: g.all_gather(x, 3), OutOfRangeError, "dim is 3"),
        (lambda g, x: g.broadcast(x, N), OutOfRangeError, "root is 4"),
        (lambda g, x: g.all_reduce(x, "median"), ArgumentError, "must be one of"),
        (lambda g, x: g.all_reduce(x, "mean", weight=1), UnsupportedError, "needs floats"),
        (lambda g, x: axis_group("j"), ArgumentError, "no axis 'j'"),
    ],
)
def test_refusals(call, kind, words):
    with pytest.raises(kind, match=words):
        WAYS["vmap"](call)(jnp.ones((N, 3), int))


def test_an_exact_fold_of_a_list_under_jit_keeps_its_sharding():
    x = jax.device_put(jnp.ones((8, 2)), jax.NamedSharding(MESH, jax.P("i")))
    total = jax.jit(lambda *xs: dispatch.all_reduce(xs, deterministic=True)[0])(x, x)
    assert total.sharding.is_equivalent_to(x.sharding, 2) and (total == 2).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64"])
def test_weights_in_float64_do_not_widen_a_mean(dtype):
    x, weights = np.array([1, 3, np.nan, 5], dtype), np.array([1e300, 1e300, 0, 1e-3])
    with jax.enable_x64(True):
        mean = WAYS["vmap"](lambda group, x, w: group.all_reduce(x, "mean", weight=w))(x, weights)
    assert (mean.dtype, mean.tolist()) == (x.dtype, [2] * N)
