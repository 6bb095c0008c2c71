"""Whole trees, with their counters and other plain leaves, through meshes and back to JAX."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import collectives
from collectives import Mesh, MismatchError, Shard, ShardedTensor, ShardSpec, distribute
from collectives_jax.interop import from_jax, to_jax
from tests.sharding.reference import counting, on_ranks

GRID = Mesh((2, 2), ["numpy"] * 4)
WHOLE = counting((4, 2), "float32")


def summary(tree):
    def of(x):
        return (str(x.placements), x.full().tolist()) if isinstance(x, ShardedTensor) else x

    return jax.tree.map(of, tree)


def specs_like(tree, mesh):
    def of(x):
        if not isinstance(x, ShardedTensor):
            return x
        return ShardSpec(x.shape, x.dtype, mesh, "S[-1]" if x.ndim else "R")

    return jax.tree.map(of, tree)


def test_the_tree_of_placements_may_stop_at_any_depth():
    tree = {"a": [WHOLE, WHOLE], "b": {"c": WHOLE, "d": WHOLE}, "e": (WHOLE, WHOLE), "f": WHOLE}
    given = {
        "a": ["S[0], R", "R, S[1]"],
        "b": collectives.Placements("R, S[0]"),
        "e": [Shard(1), "R"],
        "f": None,
    }
    found = jax.tree.map(lambda x: str(x.placements), distribute(tree, GRID, given))
    assert found == {
        "a": ["S[0], R", "R, S[1]"],
        "b": {"c": "R, S[0]", "d": "R, S[0]"},
        "e": ("S[1], R", "S[1], R"),
        "f": "R, R",
    }


@pytest.mark.parametrize("placements", ["S[0]", {"w": "S[0]"}])
@pytest.mark.parametrize("root", [None, 1])
def test_plain_leaves_come_through_on_ranks(placements, root):
    state = {"w": WHOLE, "count": np.array(3), "lr": 0.5, "name": "run", "nothing": None}

    def run(world):
        given = None if root is not None and world.rank == 0 else state
        return summary(distribute(given, Mesh(3, group=world), placements, root=root))

    expected = state | {"w": ("S[0]", WHOLE.tolist()), "count": ("R", 3)}
    assert on_ranks(run, 3) == [expected] * 3


def test_a_root_outside_the_mesh_sends_a_tree_of_numbers_and_tensors():
    def run(world):
        given = {"w": [WHOLE], "step": 7} if world.rank == 2 else None
        found = distribute(given, Mesh(2, group=world, ranks=[1, 0]), {"w": "S[1]"}, root=2)
        return found and ([shard.tolist() for shard in found["w"][0].shards], found["step"])

    halves = [([WHOLE[:, k : k + 1].tolist()], 7) for k in (1, 0)]
    assert on_ranks(run, 4) == [*halves, ([], 7), None]


def test_the_roots_key_arrives_as_a_key():
    def run(world):
        given = {"w": WHOLE, "key": jax.random.key(7)} if world.is_main else None
        key = distribute(given, Mesh(2, group=world), "S[0]", root=0)["key"]
        return jax.random.key_data(key).tolist(), key.shape

    assert on_ranks(run, 2) == [([0, 7], ())] * 2


def test_each_rank_gets_the_whole_gradient_of_a_tree():
    def run(world):
        tree = {"w": torch.ones(3, requires_grad=True), "x": torch.arange(3.0)}
        parts = distribute(
            dict(sorted(tree.items(), reverse=world.is_main)), Mesh(2, group=world), "S[0]"
        )
        (parts["w"] @ parts["x"]).full().backward()
        return tree["w"].grad.tolist()

    assert on_ranks(run, 2) == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    ("tree", "placements", "text"),
    [
        ({"w": WHOLE}, {"v": "R, R"}, r"tensor at \['w'\], but placements has no entry"),
        ({"b": WHOLE[0]}, "S[1], R", r"the tensor at \['b'\]: S\[1\] splits dim 1"),
        ({"model": torch.nn.ReLU()}, "R, R", "Pass its state_dict"),
        ([1.0, 2.0], "S[0], R", "holds no tensor"),
        ({"w": np.ma.array([1])}, "R, R", r"at \['w'\]: it is a masked array"),
    ],
)
def test_what_is_refused(tree, placements, text):
    with pytest.raises(collectives.CollectiveError, match=text):
        distribute(tree, GRID, placements)


def test_a_plan_passes_on_the_plain_leaves_that_it_is_called_with():
    state = distribute({"w": WHOLE, "step": 1}, GRID, "S[0], R")
    plan = collectives.plan_redistribute(state, specs_like(state, Mesh(2, ["numpy"] * 2)))
    assert summary(plan(state | {"step": 2})) == {"w": ("S[1]", WHOLE.tolist()), "step": 2}
    assert pickle.loads(pickle.dumps(plan))(state)["step"] == 1
    with pytest.raises(MismatchError, match="the plan has no spec there"):
        plan(state | {"step": state["w"]})


def jax_mesh():
    return jax.sharding.Mesh(jax.devices()[:2], ("x",))


def test_from_jax_replicates_what_is_not_on_the_mesh():
    w = jax.device_put(WHOLE, jax.NamedSharding(jax_mesh(), jax.P("x")))
    state = from_jax({"step": jnp.int32(3), "mask": WHOLE[0], "w": w, "name": "run"})
    assert state["step"].mesh == state["w"].mesh
    assert summary(state) == {
        "step": ("R", 3),
        "mask": ("R", [1, 2]),
        "w": ("S[0]", WHOLE.tolist()),
        "name": "run",
    }
    with pytest.raises(collectives.UnsupportedError, match="Pass a mesh"):
        from_jax({"step": jnp.int32(3)})
    assert summary(from_jax([jnp.int32(3)], state["w"].mesh)) == [("R", 3)]


def optax_state():
    optax = pytest.importorskip("optax")
    return optax.inject_hyperparams(optax.adamw)(1e-3).init({"w": jnp.asarray(WHOLE)})


def nnx_state():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    return nnx.state(nnx.Sequential(nnx.Linear(4, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)))


@pytest.mark.parametrize("make", [optax_state, nnx_state])
@pytest.mark.parametrize("way", ["distribute", "a tree of placements", "from_jax"])
def test_real_state_goes_to_another_mesh_and_back_to_jax(make, way):
    state, mesh = make(), Mesh(2, jax.devices()[:2])
    if way == "from_jax":
        rows = jax.NamedSharding(jax_mesh(), jax.P("x"))
        sharded = from_jax(jax.tree.map(lambda x: jax.device_put(x, rows) if x.ndim else x, state))
    else:
        each = jax.tree.map(lambda x: "S[0]" if x.ndim else "R", state)
        sharded = distribute(state, mesh, "S[0]" if way == "distribute" else each)
    target = specs_like(sharded, Mesh(2, jax.devices()[2:]))
    back = to_jax(collectives.plan_redistribute(sharded, target)(sharded))
    assert jax.tree.structure(back) == jax.tree.structure(state)
    for found, expected in zip(jax.tree.leaves(back), jax.tree.leaves(state)):
        if jnp.issubdtype(expected.dtype, jax.dtypes.prng_key):
            assert found is expected
        else:
            assert found.devices() == {*jax.devices()[2:]}
            np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("placements", ["S[0]", "S[1]", "S[0, sizes=(3, 0, 1, 0)]", "R", "P"])
def test_an_array_on_a_mesh_of_explicit_axes(placements):
    explicit = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    array = jax.device_put(WHOLE, jax.NamedSharding(explicit, jax.P("x")))
    x = distribute(array, Mesh(4, jax.devices()), placements)
    assert [shard.device for shard in x.shards] == jax.devices()
    np.testing.assert_array_equal(x.full(), WHOLE)
