"""Meshes of ranks under JAX's transformations: values and gradients are the whole tensors'."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import collectives
from collectives import GradientError, Mesh, UnsupportedError, distribute, from_shards
from tests.sharding.reference import counting, on_ranks
from tests.sharding.test_random_expressions import assert_close, losses


def jitted_grad(loss):
    return jax.jit(jax.value_and_grad(loss))


@pytest.mark.parametrize(
    ("seeds", "transform"),
    [
        (range(1), jitted_grad),
        pytest.param(range(1, 16), jitted_grad, marks=pytest.mark.soak),
        pytest.param(range(40, 43), jax.value_and_grad, marks=pytest.mark.soak),
    ],
)
def test_random_expressions(seeds, transform):
    def run(world):
        mesh = Mesh((2, 2), group=world, ranks=[2, 0, 1, 3])
        for seed in seeds:
            inputs, sharded, whole, text = losses(6000 + seed, mesh)
            found = (jax.tree.leaves(transform(loss)(inputs)) for loss in (sharded, whole))
            for pair in zip(*found):
                assert_close(*pair, f"seed {seed}: {text}")

    on_ranks(run, 4)


def moved_about(mesh, w):
    """Some ranks send nothing, receive nothing, or hold only padding."""
    x = distribute(w, mesh, "S[0]")
    for placements in ("S[0, sizes=(0, 3)]", "S[1]", "R", "P", "S[0, sizes=(3, 0)]", "P[max]"):
        x = x.redistribute(placements).T.T
    return ((x * x).full() ** 2).sum()


def second_order(loss):
    return jax.grad(lambda w: (jax.grad(loss)(w) ** 2).sum())


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(jax.grad, marks=pytest.mark.soak),
        lambda loss: jax.jit(jax.grad(loss)),
        lambda loss: jax.jit(lambda w: jax.jvp(loss, (w,), (w,))[1]),
        lambda loss: jax.jit(lambda w: jax.vmap(jax.grad(loss))(jnp.stack([w, -w]))),
        lambda loss: jax.jit(second_order(loss)),
    ],
    ids=["grad", "jit", "jvp", "vmap", "second order"],
)
def test_transformations_through_every_kind_of_step(transform):
    w = jnp.asarray(counting((3, 2), "float32") / 4)

    def run(world):
        function = transform(lambda w: moved_about(Mesh(2, group=world), w))
        return function(w), function(w + 1)

    expected = transform(lambda w: (w**4).sum())
    for found in on_ranks(run, 2):
        np.testing.assert_allclose(found, [expected(w), expected(w + 1)], rtol=1e-5)


def test_a_tree_of_tracers_and_constants_and_shards_as_leaves():
    def run(world):
        mesh = Mesh(2, group=world)

        def loss(w, shard):
            tree = distribute({"w": w, "x": np.arange(3, dtype="float32")}, mesh, "S[0]")
            own = from_shards([shard], mesh, "S[0]")
            return (collectives.local_map(jnp.multiply, "S[0]")(tree["w"], own) @ tree["x"]).full()

        gradients = jax.grad(loss, (0, 1))(jnp.full(3, 5.0), jnp.full(2 - world.rank, 3.0))
        return [each.tolist() for each in gradients]

    assert on_ranks(run, 2) == [[[0, 3, 6], [0, 5]], [[0, 3, 6], [10]]]


def test_what_cannot_be_traced_raises_on_every_rank():
    def run(world):
        mesh, w = Mesh(2, group=world), jnp.ones(2)
        x, twice = distribute(w, mesh, "S[0]"), Mesh(3, group=world, ranks=[0, 0, 1])
        for fn in (
            lambda w: distribute(w, twice, "S[0]").full(),
            lambda w: distribute(w, mesh, "R", root=0).full(),
            lambda w: (x * w).redistribute("R", Mesh(1, group=world, ranks=[1])).shards,
        ):
            with pytest.raises(UnsupportedError, match="each of the same ranks has one position"):
                jax.jit(fn)(w)
        with pytest.raises(GradientError, match="argument 1 may need a gradient"):
            jax.jit(lambda w: collectives.local_map(jnp.multiply, "S[0]")(x, w[0]).full())(w)
        with pytest.raises(GradientError, match="rank 1 needed a gradient"):
            (jax.jit if world.rank else lambda f: f)(lambda w: (x * w).full())(w)
        return x.full().tolist()

    assert on_ranks(run, 2) == [[1, 1]] * 2
