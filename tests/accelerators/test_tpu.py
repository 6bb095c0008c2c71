"""What can be known of TPUs without one: programs lower for them, and their branches are right.

Lowering does not run the TPU's compiler. So each program is also searched for what that is known
to fail on, or to take many seconds over.
"""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import collectives
from collectives import Device, UnsupportedError, dispatch, to_device
from collectives.core.dtypes import _KINDS
from collectives.testing import oracle
from collectives_jax import backend, names
from collectives_jax import lax as engine
from collectives_jax.interop import axis_group
from collectives_jax.local import JaxLocal
from tests.groups.ranks import assert_same
from tests.support import members
from tests.support.accelerator import Accelerator
from tests.support.soak import always
from tests.traced.test_axis_group import MESH, WAYS, N

MISSING = {"float64": "float32", "complex128": "complex64"}
DTYPES = [name for name in _KINDS if name not in MISSING]
TPUS = [f"jax:tpu:{index}" for index in (2, 0, 3, 1)]
COLLECTIVE = re.compile(
    r'"stablehlo\.(all_reduce|all_gather|all_to_all|reduce_scatter|collective_permute)"'
    r".*? : \(tensor<(?:\d+x)*(\S+)>\) ->",
    re.DOTALL,
)
BITCAST = re.compile(r"bitcast_convert .*\(tensor<((?:\d+x)*)(\w+)>\) -> tensor<((?:\d+x)*)")


@pytest.fixture(autouse=True)
def wide():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def tpus(monkeypatch):
    """JAX's CPU devices, with the names of TPUs."""
    devices = jax.local_devices()
    monkeypatch.setattr(names, "Device", lambda *fields, **more: Device("jax", "tpu", fields[2]))
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: devices)
    backend._spec.cache_clear()
    engine._runner.cache_clear()
    with Accelerator("passing"):  # which drops the cached plans and device names
        yield
    backend._spec.cache_clear()


@pytest.fixture
def tpu_branches(monkeypatch):
    monkeypatch.setattr(lax, "platform_dependent", lambda x, tpu, default: tpu(x))


def for_tpu(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()


def faults(program):
    """Collectives on more than 32 bits or that add narrow floats, and bitcasts that regroup."""
    found = {
        f"{collective} of {element}"
        for collective, element in COLLECTIVE.findall(program)
        if re.search("64|complex", element)
        or ("reduce" in collective and re.match("b?f(8|16)", element))
    }
    return found | {
        f"bitcast of {element}"
        for shape, element, new_shape in BITCAST.findall(program)
        if shape != new_shape or element == "f64"
    }


def is_inexact(dtype):
    return jnp.issubdtype(collectives.as_dtype(dtype), jnp.inexact)


def weighings(dtype):
    """Each reduction of this dtype, and whether it has weights."""
    return [(op, False) for op in members.reductions(dtype)] + [("mean", True)] * is_inexact(dtype)


def list_calls(dtype):
    yield from [("all_gather", {"dim": 1}), ("all_gather", {"stack": True})]
    yield from [("all_to_all", {"split_dim": 1}), ("shift", {}), ("shift", {"wrap": False})]
    for op, weighted in weighings(dtype):
        if op != "mean" or is_inexact(dtype):  # that is the `device` engine's
            options = {"op": op} | ({"weights": [1, 0, 2, 1]} if weighted else {})
            yield from [("all_reduce", options), ("reduce_scatter", options | {"dim": 1})]
    yield "reduce", {"op": "any" if dtype == "bool" else "sum", "root": 1}


def axis_calls(group, x):
    """The results of `list_calls`, and of what only an axis runs in `lax`."""
    results = [group.all_gather(x, 1), group.all_to_all(x, 1, 0), group.shift(x)]
    results += [group.broadcast(x, 1), group.scatter(x, 1), group.shift(x, wrap=False, fill=1)]
    for op, weighted in weighings(x.dtype.name):
        weight = group.rank % 2 * 2 if weighted else None
        results += [group.all_reduce(x, op, weight=weight)]
        results += [group.reduce_scatter(x, 1, op, weight=weight)]
    return [*results, group.all_reduce(x, op, deterministic=True)]


def arrays_of(dtype):
    return [members.random_values(np.random.default_rng(k), (3, 2 * N), dtype) for k in range(N)]


@pytest.mark.parametrize(
    ("plain", "dtype", "fault"),
    [
        (partial(lax.psum_scatter, axis_name="i"), "complex64", "reduce_scatter of complex<f32>"),
        (partial(lax.psum, axis_name="i"), "uint64", "all_reduce of ui64"),
        (partial(lax.psum, axis_name="i"), "bfloat16", "all_reduce of bf16"),
        (partial(lax.all_gather, axis_name="i"), "float64", "all_gather of f64"),
        (partial(lax.bitcast_convert_type, new_dtype="uint8"), "float32", "bitcast of f32"),
    ],
)
def test_the_search_finds_the_faults_of_plain_lax(plain, dtype, fault):
    program = for_tpu(WAYS["shard_map"](lambda _, x: plain(x)), jnp.ones((N, N), dtype))
    assert faults(program) == {fault}


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_program_of_the_engine_lowers(tpus, monkeypatch, dtype):
    runners = []
    monkeypatch.setattr(
        engine, "_runner", lambda call: runners.append(engine._Runner(call)) or print
    )
    tensors = [to_device(np.ones((3, 2 * N), collectives.as_dtype(dtype)), tpu) for tpu in TPUS]
    for operation, options in list_calls(dtype):
        assert dispatch.explain(operation, tensors, **options).engine == "lax"
    weights = collectives.Weights([1] * N)

    def programs(x):
        return [
            each._program(x, *each._operands(weights if each._call.weighted else None))
            for each in runners
        ]

    whole = jax.ShapeDtypeStruct((3 * N, 2 * N), tensors[0].dtype, sharding=runners[0]._sharding)
    program = for_tpu(programs, whole)
    assert len(COLLECTIVE.findall(program)) >= len(runners) >= 10
    assert faults(program) == set()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_call_on_an_axis_lowers(dtype):
    x = jax.ShapeDtypeStruct((N, 3, 2 * N), collectives.as_dtype(dtype))
    program = for_tpu(WAYS["checked"](axis_calls), x)
    assert len(COLLECTIVE.findall(program)) >= 10
    assert faults(program) == set()


@pytest.mark.parametrize("way", always(["checked"], WAYS))
@pytest.mark.parametrize("dtype", ["bfloat16", "complex64"])
def test_gradients_on_an_axis_lower(way, dtype):
    def gradient(group, x):
        def loss(x):
            results = group.all_reduce(x, "mean"), group.broadcast(x), group.reduce_scatter(x)
            return sum(abs(y).sum() for y in (*results, group.all_gather(x)))

        return jax.grad(loss)(x)

    program = for_tpu(WAYS[way](gradient), jnp.ones((N, N), dtype))
    assert not [fault for fault in faults(program) if "bf16" not in fault]  # JAX's own transposes


def test_a_sum_of_narrow_floats_is_a_plain_one_and_no_reduction_flattens():
    def program(op):
        whole = jax.shard_map(
            lambda x: axis_group("i").all_reduce(x, op),
            mesh=MESH,
            in_specs=jax.P("i"),
            out_specs=jax.P(),
        )
        return for_tpu(whole, jax.ShapeDtypeStruct((3 * N, 5), jnp.bfloat16))

    assert COLLECTIVE.findall(program("sum")) == [("all_reduce", "f32")]
    assert "reshape" not in program("max")


QUICK = ["uint64", "complex64", "bfloat16"]
BRANCHING = [*QUICK, "int64", "float16", "float8_e4m3fn"]


@pytest.mark.parametrize("dtype", always(QUICK, BRANCHING))
def test_the_engine_is_right_on_a_tpus_branches(tpus, tpu_branches, dtype):
    arrays = arrays_of(dtype)
    tensors = list(map(to_device, arrays, TPUS))
    for operation, options in list_calls(dtype):
        if options.get("op", "sum") in ("sum", "mean", "max") and operation != "reduce":
            results = getattr(dispatch, operation)(tensors, route="native", **options)
            for result, expected in zip(results, getattr(oracle, operation)(arrays, **options)):
                assert_same(result, expected)


@pytest.mark.parametrize("dtype", always(QUICK[:1], BRANCHING))
def test_an_axis_gives_the_same_on_a_tpus_branches(request, dtype):
    x = np.stack(arrays_of(dtype))
    elsewhere = jax.jit(WAYS["checked"](axis_calls))(x)
    request.getfixturevalue("tpu_branches")
    for found, expected in zip(jax.jit(WAYS["checked"](axis_calls))(x), elsewhere):
        assert_same(np.asarray(found), np.asarray(expected))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("dtype", "instead"), MISSING.items())
def test_an_axis_refuses_what_a_tpu_lacks_only_there(way, dtype, instead):
    program, x = WAYS[way](lambda group, x: group.all_reduce(x)), np.full((N, 2), 1e300, dtype)
    with pytest.raises(UnsupportedError, match=f"a TPU has no {dtype}, .* Use {instead}."):
        for_tpu(program, x)
    assert faults(for_tpu(program, np.ones((N, 2), instead))) == set()
    assert_same(np.asarray(jax.jit(program)(x)), N * x)
    if dtype == "float64":  # XLA's CPU compiler aborts on this gradient of a complex `psum`
        assert (jax.jit(jax.grad(lambda x: program(x).sum()))(x) == N).all()


@pytest.mark.parametrize("dtype", MISSING)
def test_what_a_tpu_lacks_is_emulated(tpus, monkeypatch, dtype):
    arrays = [array * 1e300 for array in arrays_of(dtype)]
    tensors = list(map(to_device, arrays, TPUS))
    for method in ("copy", "slice", "concat", "reshape", "cast", "fold"):
        monkeypatch.setattr(JaxLocal, method, None)
    for operation in ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "shift"):
        how = dispatch.explain(operation, tensors)
        assert how.route == "emulated" and f"jax:tpu:2 has no {dtype}" in how.reason
        for found, expected in zip(
            getattr(dispatch, operation)(tensors), getattr(oracle, operation)(arrays)
        ):
            assert_same(found, expected)
    mixed = [*tensors, arrays[0]]
    for options in ({}, {"dtype": MISSING[dtype]}):
        steps = dispatch.explain("all_reduce", mixed, **options).steps
        assert "cast" not in [step.action for step in steps]
    assert_same(dispatch.all_reduce(mixed)[0], oracle.fold([*arrays, arrays[0]]))
    mesh = collectives.Mesh(N, TPUS)
    sharded = collectives.distribute(arrays[0], mesh, "S[1]").redistribute("S[0]")
    assert_same(sharded.full(), arrays[0])


def test_a_tpus_buckets_are_not_cast_to_bytes(tpus, monkeypatch):
    monkeypatch.setattr(JaxLocal, "bitcast", None)
    columns = [arrays_of(dtype) for dtype in ("bfloat16", "int32") * 2]
    trees = [to_device(list(leaves), tpu) for *leaves, tpu in zip(*columns, TPUS)]
    steps = dispatch.explain("all_gather", trees).steps
    assert [step.action for step in steps] == ["pack", "all_gather", "unpack"] * 2
    for found, column in zip(dispatch.all_gather(trees)[1], columns):
        assert_same(found, np.concatenate(column))
