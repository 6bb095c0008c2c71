"""Advice about a call's arguments works when it is followed to the letter."""

import contextlib
from functools import partial

import array_api_strict as xp
import jax
import jax.numpy as jnp
import numpy as np
import torch

import collectives
from collectives import (
    Dispatcher,
    Mesh,
    Partial,
    ShardSpec,
    constant,
    dispatch,
    distribute,
    from_shards,
    local_map,
    plan_redistribute,
    to_device,
)
from collectives.layers import ParallelMapping, Place, Schedule, Stage, all_reduce_rms_norm
from tests.advice.following import follow, table
from tests.plugins.boxes import Box, BoxBackend, Offer, variant

A, B = np.array([1.0, 2.0]), np.array([10.0, 20.0])
SUM = [11, 22]
all_reduce, reduce, gather = dispatch.all_reduce, dispatch.reduce, dispatch.gather
PAIR, TORCH = Mesh(2, ["numpy"] * 2), Mesh(2, ["torch:cpu"] * 2)
GRID = Mesh((2, 2), ["numpy"] * 4)


def leaf(values=A):
    return torch.tensor(values, requires_grad=True)


def spread():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), "x")
    return jax.device_put(jnp.array(A), jax.NamedSharding(mesh, jax.P("x")))


def flagged(value):
    return {"w": A, "on": np.array(value)}


def tied():
    one = np.zeros(2)
    return {"a": one, "b": one}


def weighted(weights):
    return reduce([torch.tensor(A), torch.tensor(B)], "mean", weights=weights)


@table(
    (lambda: all_reduce([]), "Pass at least one", lambda: all_reduce([A]), [[1, 2]]),
    (lambda: all_reduce(A), r"Pass \[a, b, ...\]", lambda: reduce([A, B]), SUM),
    (lambda: gather([1, 2]), "Pass stack=True", lambda: gather([1, 2], stack=True), [1, 2]),
    (
        lambda: dispatch.scatter(np.array(3), ["numpy"]),
        "Reshape it to 1-d",
        lambda: dispatch.scatter(np.array(3).reshape(1), ["numpy"]),
        [[3]],
    ),
    (
        lambda: gather([A, B], 1),
        r"from (\S+) to (\d)",
        lambda *dims: [gather([A, B], int(dim)) for dim in dims],
        [[1, 2, 10, 20]] * 2,
    ),
    (
        lambda: reduce([A + 1j], dtype="f32"),
        "Take the real part",
        lambda: reduce([(A + 1j).real], dtype="f32"),
        [1, 2],
    ),
    (
        lambda: gather([spread()]),
        "Move it to one device",
        lambda: gather([to_device(spread(), "jax:cpu:0")]),
        [1, 2],
    ),
    (
        lambda: gather([spread()]),
        "pass its shards as the members",
        lambda: gather([shard.data for shard in spread().addressable_shards]),
        [1, 2],
    ),
    (
        lambda: reduce([A, B], weights=[3, 1]),
        r"go with op='(\w+)'",
        lambda op: reduce([A, B], op, weights=[3, 1]),
        [3.25, 6.5],
    ),
    (
        lambda: weighted(leaf([3.0, 1.0])),
        "Detach it",
        lambda: weighted(leaf([3.0, 1.0]).detach()),
        [3.25, 6.5],
    ),
    (
        lambda: weighted(leaf([3.0, 1.0])),
        r"its weight over the sum of all weights, and use op='(\w+)'",
        lambda op: reduce([torch.tensor(x) * w / 4 for x, w in zip([A, B], leaf([3.0, 1.0]))], op),
        [3.25, 6.5],
    ),
    (
        lambda: jax.jit(lambda x, w: reduce([x, 5 * x], "mean", weights=w))(A, A),
        "Pass Python numbers",
        lambda: jax.jit(lambda x: reduce([x, 5 * x], "mean", weights=[3, 1]))(A),
        [2, 4],
    ),
    (
        lambda: reduce([flagged(True), flagged(False)], "mean"),
        r"apart, with op='(\w+)' or op='(\w+)'",
        lambda *ops: [reduce([np.array(True), np.array(False)], op) for op in ops],
        [False, True],
    ),
    (
        lambda: reduce([{"w": A}, {"w": None}]),
        "zeros for the gradient",
        lambda: reduce([{"w": A}, {"w": np.zeros(2)}]),
        {"w": [1, 2]},
    ),
    (
        lambda: reduce([{"w": A}, {"w": None}]),
        "None in both",
        lambda: reduce([{"w": None, "b": A}, {"w": None, "b": B}]),
        {"w": None, "b": SUM},
    ),
    (
        lambda: reduce([{"w": A}, B]),
        "must have the same keys",
        lambda: reduce([{"w": A}, {"w": B}]),
        {"w": SUM},
    ),
    (
        lambda: reduce([A, jnp.ones(2)], dtype="f32", route="native"),
        r"Use route='(\w+)'",
        lambda route: reduce([A, jnp.ones(2)], dtype="f32", route=route),
        [2, 3],
    ),
    (
        lambda: Dispatcher(["device"]).reduce([A, torch.tensor(B)]),
        r"Add '(\w+)' to the dispatcher's",
        lambda name: Dispatcher(["device", name]).reduce([A, torch.tensor(B)]),
        SUM,
    ),
    (
        lambda: jax.jit(lambda x: reduce([x, torch.ones(2)]))(A),
        "on that framework's tensors alone",
        lambda: jax.jit(lambda x: reduce([x, jnp.ones(2)]))(A),
        [2, 3],
    ),
)
def test_lists(row):
    follow(*row)


@table(
    (
        lambda: reduce([leaf(), leaf(B)], out=torch.zeros(2).double()),
        "call under no_grad",
        lambda: torch.no_grad()(reduce)([leaf(), leaf(B)], out=torch.zeros(2).double()),
        SUM,
    ),
    (
        lambda: reduce([torch.tensor(A)], out=leaf(B)),
        "call under no_grad",
        lambda: torch.no_grad()(reduce)([torch.tensor(A)], out=leaf(B)),
        [1, 2],
    ),
    (
        lambda: all_reduce([A, B], out=[np.zeros(2), np.zeros(3)]),
        "None to get a new one",
        lambda: all_reduce([A, B], out=[np.zeros(2), None]),
        [SUM, SUM],
    ),
    (
        lambda: reduce([torch.tensor(A)], out=torch.zeros(1).double().expand(2)),
        "Pass a dense one",
        lambda: reduce([torch.tensor(A)], out=torch.zeros(2).double()),
        [1, 2],
    ),
    (
        lambda: all_reduce([A, B], out=[(room := np.zeros(3))[:2], room[1:]]),
        "memory of its own",
        lambda: all_reduce([A, B], out=list(np.zeros((2, 2)))),
        [SUM, SUM],
    ),
    (
        lambda: reduce([{"a": A, "b": B}], out=tied()),
        "in every member",
        lambda: reduce([{"a": A, "b": A}], out=tied()),
        {"a": [1, 2], "b": [1, 2]},
    ),
    (
        lambda: reduce([(A, 1), (B, 2)], out=(np.zeros(2), 0)),
        "Put None in its place",
        lambda: reduce([(A, 1), (B, 2)], out=(np.zeros(2), None)),
        [SUM, 3],
    ),
    (
        lambda: all_reduce([{"n": 1}, {"n": 2}], out=[{"n": 0}] * 2),
        "results their own",
        lambda: all_reduce([{"n": 1}, {"n": 2}], out=[{"n": 0}, {"n": 0}]),
        [{"n": 3}] * 2,
    ),
    (
        lambda: reduce([jnp.ones(1)], out=jnp.ones(1)),
        "None in its place",
        lambda: reduce([jnp.ones(1)], out=None),
        [1],
    ),
)
def test_out(row):
    follow(*row)


def on_each(*devices):
    return [to_device(np.ones(1, "f4"), device) for device in devices]


@table(
    (lambda: on_each(3), r"such as '(\S+)', '(\S+)' or '(\S+)',", on_each, [[1]] * 3),
    (lambda: on_each("cpu"), r"framework: '(\S+)', '(\S+)', or use '(\S+)'", on_each, [[1]] * 3),
    (lambda: on_each("CPU:1"), r"framework: '(\S+)', '(\S+)',", on_each, [[1]] * 2),
    (
        lambda: on_each("gpu:1"),
        r"framework: '(\S+)', '(\S+)',",
        lambda *names: names,
        ["jax:gpu:1", "torch:cuda:1"],
    ),
    (lambda: on_each("tpu"), r"framework: '(\S+)', or", lambda name: name, "jax:tpu"),
    (lambda: on_each("jax:cpu:99"), r"jax has .*'(\S+)'", on_each, [[1]]),
    (lambda: on_each("array_api:nothing"), r"like '(\S+)',", on_each, [[1]]),
    (
        lambda: on_each("array_api:nothing"),
        r"device_of\(x\)",
        lambda: on_each(collectives.device_of(xp.asarray(1))),
        [[1]],
    ),
    (
        lambda: dispatch.broadcast(A, "numpy"),
        "a device for each member",
        lambda: dispatch.broadcast(A, ["numpy"]),
        [[1, 2]],
    ),
)
def test_devices(row):
    follow(*row)


def rows(x=A, mesh=PAIR):
    return distribute(x, mesh, "S[0]")


def spec(placements="S[0]", dtype="f64", shape=(2,), mesh=PAIR):
    return ShardSpec(shape, dtype, mesh, placements)


def gathering():
    return plan_redistribute(spec(), spec("R"))


def gathering_torch():
    return plan_redistribute(spec(mesh=TORCH), spec("R", mesh=TORCH))


@table(
    (
        lambda: Mesh(2, ["numpy"]),
        r"each position, as (\w+)=",
        lambda name: Mesh(2, **{name: ["numpy"] * 2}).size,
        2,
    ),
    (
        lambda: PAIR.coordinates(),
        r"Say which, with (\w+)=",
        lambda name: [use(**{name: 1}) for use in (PAIR.coordinates, spec().shard_shape)],
        [[1], [1]],
    ),
    (lambda: PAIR.subgroup(), r"Use (\w+)\(\)", lambda name: getattr(PAIR, name)(), [[0, 1]]),
    (lambda: Mesh((1,) * 64 + (2,)), "Leave out those of size 1", lambda: Mesh(2).size, 2),
    (
        lambda: rows(mesh=Mesh(2)),
        "Give it devices",
        lambda: rows(mesh=Mesh(2, ["numpy"] * 2)),
        [1, 2],
    ),
    (lambda: distribute(A, GRID, 3), "such as '(.*?)'", partial(distribute, A, GRID), [1, 2]),
    (
        lambda: distribute(A, GRID, "R"),
        "one for each axis of the mesh",
        lambda: distribute(A, GRID, "R, R"),
        [1, 2],
    ),
    (
        lambda: distribute(A, PAIR, "S[1]"),
        r"a dim from (\S+) to (\d)",
        lambda *dims: [distribute(A, PAIR, f"S[{dim}]") for dim in dims],
        [[1, 2]] * 2,
    ),
    (
        lambda: rows(np.array(3)),
        r"Use (\w) or (\w)",
        lambda *each: [distribute(np.array(3), PAIR, one) for one in each],
        [3, 3],
    ),
    (
        lambda: distribute(A, GRID, "P, P[max]"),
        "Reduce one kind first",
        lambda: distribute(A, GRID, "P, R").redistribute("R, R").redistribute("R, P[max]"),
        [1, 2],
    ),
    (
        lambda: spec(Partial(), "bool"),
        r'as with dtype="(\w+)"',
        lambda dtype: constant(2, spec(Partial(), dtype)),
        [2, 2],
    ),
    (
        lambda: distribute(A, PAIR, "R", root=1),
        "Leave it out",
        lambda: distribute(A, PAIR, "R"),
        [1, 2],
    ),
    (
        lambda: distribute(3, PAIR, "R"),
        r"Make it a tensor, or use constant\(\)",
        lambda: [distribute(np.array(3), PAIR, "R"), constant(3, spec("R", shape=()))],
        [3, 3],
    ),
    (
        lambda: constant(leaf(), spec(mesh=TORCH)),
        "Use distribute",
        lambda: rows(leaf(), TORCH),
        [1, 2],
    ),
    (
        lambda: from_shards(A, PAIR, "P"),
        "an entry for each position",
        lambda: from_shards([A, B], PAIR, "P"),
        SUM,
    ),
    (
        lambda: from_shards([A], PAIR, "P"),
        "Pass one for each",
        lambda: from_shards([A, B], PAIR, "P"),
        SUM,
    ),
    (
        lambda: from_shards([A, torch.tensor(B)], PAIR, "P"),
        r"position is on (\S+)\. Move it with to_device",
        lambda device: from_shards([A, to_device(torch.tensor(B), device)], PAIR, "P"),
        SUM,
    ),
    (
        lambda: np.asarray(rows()),
        r"Use its full\(\), or its shards",
        lambda: [np.asarray(rows().full()), rows().shards],
        [[1, 2], [[1], [2]]],
    ),
    (
        lambda: distribute(A.astype(collectives.as_dtype("float8_e8m0fnu")), PAIR, "P"),
        "Cast it",
        lambda: distribute(A.astype("f4"), PAIR, "P"),
        [1, 2],
    ),
    (
        lambda: plan_redistribute(spec(dtype="f32"), spec("R")),
        "cast or reshape first",
        lambda: gathering()(rows()),
        [1, 2],
    ),
    (
        lambda: gathering()(A),
        "a list with a shard for each",
        lambda: gathering()([A[:1], A[1:]]),
        [1, 2],
    ),
    (
        lambda: gathering_torch()(rows(leaf(), TORCH), out=constant(0, spec("R", mesh=TORCH))),
        "call under no_grad",
        lambda: torch.no_grad()(gathering_torch())(
            rows(leaf(), TORCH), out=constant(0, spec("R", mesh=TORCH))
        ),
        [1, 2],
    ),
    (
        lambda: local_map(np.negative, "S[0]")(A),
        "Distribute one first",
        lambda: local_map(np.negative, "S[0]")(rows()),
        [-1, -2],
    ),
    (
        lambda: local_map(np.add, "S[0]", ["S[0]", "R"])(rows(), 1),
        "declare it as None",
        lambda: local_map(np.add, "S[0]", ["S[0]", None])(rows(), 1),
        [2, 3],
    ),
    (
        lambda: local_map(np.add, "S[0]", ["S[0]"])(rows(), rows(B)),
        "an entry for each",
        lambda: local_map(np.add, "S[0]", ["S[0]"] * 2)(rows(), rows(B)),
        SUM,
    ),
    (
        lambda: local_map(np.add, "S[0]")(rows(), rows(B, TORCH)),
        "Redistribute them to one",
        lambda: local_map(np.add, "S[0]")(rows(), rows(B, TORCH).redistribute("S[0]", PAIR)),
        SUM,
    ),
)
def test_sharding(row):
    follow(*row)


ONES = np.ones(2)
WHOLE, TERMS = Place(Mesh(2), "R"), Place(Mesh(2), "P")


def norm(tensors=(A, B), residuals=None, scales=(ONES, ONES)):
    return all_reduce_rms_norm(tensors, residuals, scales)[1][0]


def operations(stages, **options):
    return [step.operation for step in Schedule(stages, **options).steps]


@table(
    (
        lambda: norm(residuals=[A, None]),
        "one for each member, or none at all",
        lambda: [norm(residuals=[A, A]), norm()],
        [[12, 24], SUM],
    ),
    (lambda: norm(scales=[ONES]), "Pass one for each", norm, SUM),
    (
        lambda: norm(scales=[torch.tensor(ONES)] * 2),
        r"tensor is on (\S+)\. Move it there",
        lambda device: norm(scales=[to_device(torch.tensor(ONES), device)] * 2),
        SUM,
    ),
    (
        lambda: ParallelMapping(2).ranks("dense"),
        "say which rank=",
        lambda: ParallelMapping(2).ranks("dense", rank=0),
        [0, 1],
    ),
    (
        lambda: ParallelMapping(4, dense={"tp": 3}),
        "a divisor of it if one is left out",
        lambda: ParallelMapping(4, dense={"tp": 2}).dense.shape,
        [2, 2],
    ),
    (
        lambda: Place(Mesh(2), "S[-1]"),
        "Count dims from 0",
        lambda: Place(Mesh(2), "S[0]").rows([3, 1], 1),
        slice(3, 4),
    ),
    (
        lambda: Place(Mesh(4), "S[0]").rows([1, 2, 3], 0),
        "equal runs of ranks",
        lambda: Place(Mesh(4), "S[0]").rows([4, 2], 1),
        slice(2, 4),
    ),
    (lambda: Schedule([]), "Pass takes=", lambda: operations([], takes=TERMS), ["all_reduce"]),
    (
        lambda: Schedule([abs]),
        "Wrap it in a Stage",
        lambda: operations([Stage(abs, WHOLE)]),
        ["run"],
    ),
    (
        lambda: Schedule([Stage(abs, TERMS)], takes=WHOLE),
        "put R in its place",
        lambda: operations([Stage(abs, WHOLE)], takes=WHOLE),
        ["run"],
    ),
)
def test_layers(row):
    follow(*row)


def test_plugins():
    def working(plugin, name):
        collectives.register(plugin, name)
        try:
            return reduce([Box(A), Box(B)]).array
        finally:
            collectives.unregister(name)

    def with_rival(**members):
        return working(Offer(variant(BoxBackend, **members)), "rival")

    class Boxes(Offer):
        def __init__(self):
            super().__init__(BoxBackend())

    follow(lambda: reduce([Box(A)]), "install a plugin", lambda: working(Boxes(), "boxes"), SUM)
    follow(lambda: working(Boxes, "boxes"), "an instance", lambda: working(Boxes(), "boxes"), SUM)
    collectives.register(Boxes(), "boxes")
    try:
        rename = partial(with_rival, name="crate")
        follow(with_rival, "Rename one", lambda: rename(priority=1), SUM)
        follow(rename, "a higher priority", lambda: rename(priority=1), SUM)
        again = partial(working, Boxes(), "boxes")
        follow(
            again, "Unregister it first", lambda: collectives.unregister("boxes") or again(), SUM
        )
    finally:
        with contextlib.suppress(collectives.PluginError):
            collectives.unregister("boxes")
