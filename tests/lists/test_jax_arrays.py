"""The states that a JAX array can be in, and the `lax` engine under load."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import collectives
from collectives import CollectiveError, Dispatcher, device_of, dispatch, to_device
from collectives_jax import backend
from tests.support.members import assert_bits, assert_results, members

lax_only, device_only = Dispatcher(engines=["lax"]), Dispatcher(engines=["device"])
CPUS = [f"jax:cpu:{i}" for i in range(4)]
GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
off_the_host = pytest.mark.parametrize("ops", [lax_only, device_only])


def test_a_thousand_calls_in_a_row():
    tensors = members([np.int32([i]) for i in range(4)], CPUS)
    for _ in range(1000):
        tensors = lax_only.all_reduce(tensors, "max")
    assert_results(tensors, [np.int32([3])] * 4, CPUS)


def test_calls_from_several_threads_in_different_device_orders():
    def work(seed):
        devices = list(np.random.default_rng(seed).permutation(CPUS))
        tensors = members([GRID * seed] * 4, devices)
        for _ in range(100):
            results = lax_only.all_reduce(tensors)
        assert_results(results, [GRID * seed * 4] * 4, devices)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


@pytest.mark.parametrize("ops", [lax_only, device_only, Dispatcher(engines=["host"])])
@pytest.mark.parametrize("transposed", [[1], [0], [0, 1]])
def test_members_in_column_major_memory(ops, transposed):
    tensors = members([GRID] * 2, CPUS[:2])
    for i in transposed:
        column_major = Format(Layout(major_to_minor=(1, 0)), tensors[i].sharding)
        tensors[i] = jax.jit(lambda x: x + 0, out_shardings=column_major)(tensors[i])
        assert np.asarray(tensors[i]).flags.f_contiguous
    assert_results(ops.all_reduce(tensors), [2 * GRID] * 2, CPUS[:2])
    assert_results(ops.all_gather(tensors), [np.vstack([GRID] * 2)] * 2, CPUS[:2])


@off_the_host
@pytest.mark.parametrize("shape", [(), (2, 2)])
def test_uncommitted_members(ops, shape):
    tensors = []
    for device in jax.devices("cpu")[1:3]:
        with jax.default_device(device):
            tensors.append(jnp.ones(shape, "int8"))
    assert not tensors[0].committed
    for dtype in ("int8", "int32"):
        assert_results(
            ops.all_reduce(tensors, dtype=dtype), [np.full(shape, 2, dtype)] * 2, CPUS[1:3]
        )


@pytest.mark.parametrize("ops", [lax_only, device_only, Dispatcher(engines=["host"])])
def test_under_the_callers_own_mesh(ops):
    tensors = members([GRID] * 2, CPUS[1:3])
    with jax.set_mesh(Mesh(np.array(jax.devices("cpu")), ("x",))):
        results = ops.reduce_scatter(tensors, op="mean", dtype="float16")
    assert_results(results, np.split(GRID.astype("f2"), 2), CPUS[1:3])


def test_concrete_members_inside_jit_and_with_jit_off():
    tensors = members([GRID] * 2, CPUS[:2])
    assert_bits(jax.jit(lambda: lax_only.reduce(tensors) + 1)(), 2 * GRID + 1)
    assert_bits(jax.jit(lambda: dispatch.reduce([tensors[0], GRID]) + 1)(), 2 * GRID + 1)
    with jax.disable_jit():
        assert_bits(lax_only.reduce(tensors), 2 * GRID)


@pytest.mark.parametrize("own_mesh", [False, True])
def test_concrete_members_stay_concrete_between_steps_inside_jit(own_mesh):
    trees = [{"a": x, "b": x[0]} for x in members([GRID] * 2, CPUS[:2])]
    results = []

    def packed_cast_and_folded():
        results.append(lax_only.reduce(trees, dtype="float16")["b"])
        results.append(lax_only.all_gather(trees)[1]["a"])
        results.append(device_only.reduce(trees, "mean", weights=[1, 3])["a"])

    with jax.set_mesh(jax.make_mesh((4,), ("x",)) if own_mesh else None):
        jax.jit(packed_cast_and_folded)()
    expected = [2 * GRID[0].astype("float16"), np.vstack([GRID] * 2), GRID]
    assert_results(results, expected, [CPUS[0], CPUS[1], CPUS[0]])


def test_uploads_without_jaxlibs_private_path(monkeypatch):
    monkeypatch.setattr(backend, "_direct_upload_works", lambda device: False)
    backend._upload.cache_clear()
    for array in (GRID, np.float32(3), np.zeros((0, 2), "i4")):
        assert_results(dispatch.broadcast(array, CPUS[2:]), [array] * 2, CPUS[2:])
    backend._upload.cache_clear()


@pytest.fixture(params=["auto", "explicit"])
def spread(request):
    kind = getattr(jax.sharding.AxisType, request.param.title())
    meshes = [
        Mesh(np.array(pair), ("x",), axis_types=(kind,))
        for pair in np.reshape(jax.devices("cpu"), (2, 2))
    ]
    return [
        jax.device_put(GRID, NamedSharding(mesh, spec))
        for mesh, spec in zip(meshes, [P("x"), P(None, "x")])
    ]


@pytest.mark.parametrize("beside", [[], [torch.tensor(GRID)]])
def test_a_spread_array_is_one_member_and_keeps_its_sharding(spread, beside):
    tensors = spread + beside
    for results, expected in [
        (dispatch.all_reduce(tensors), GRID * len(tensors)),
        (dispatch.all_reduce(tensors, "mean", deterministic=True), GRID),
        (dispatch.shift(tensors), GRID),
        ([dispatch.reduce(tensors, "max")], GRID),
        ([to_device(GRID, device_of(spread[0]))], GRID),
    ]:
        for result, tensor in zip(results, spread):
            assert result.sharding == tensor.sharding
        for result in results:
            assert_bits(result, expected)
    assert_results(dispatch.broadcast(spread[0], CPUS[2:]), [GRID] * 2, CPUS[2:])


@pytest.mark.parametrize("operation", ["all_gather", "gather", "reduce_scatter", "all_to_all"])
def test_a_spread_array_cannot_change_shape(spread, operation):
    with pytest.raises(CollectiveError, match=r"member 1 .*spread over several devices"):
        getattr(dispatch, operation)([GRID, spread[0]])


@pytest.mark.parametrize("bad", [GRID[:3], np.float32(1)])
def test_a_result_that_a_sharding_cannot_hold_is_refused_before_any_write(spread, bad):
    tree, out = {"fits": GRID, "odd": bad}, {"fits": np.zeros_like(GRID), "odd": None}
    with pytest.raises(CollectiveError, match=r"member 1 at \['odd'\]: .*cannot be laid out"):
        dispatch.broadcast(tree, ["numpy", spread[0].sharding], out=[out, None])
    assert not out["fits"].any()


def whole_on_each(kind):
    devices = jax.devices()
    if kind == "pinned_host":
        return jax.sharding.SingleDeviceSharding(devices[1], memory_kind=kind)
    return jax.NamedSharding(jax.sharding.Mesh(devices, "d"), jax.P())


@pytest.mark.parametrize("kind", ["replicated", "pinned_host"])
@pytest.mark.parametrize("operation", ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"])
@pytest.mark.parametrize("mixed", [False, True])
def test_an_array_that_is_whole_on_each_device_is_one_member(kind, operation, mixed):
    sharding, values = whole_on_each(kind), [np.float32([1, 2, 3]) * 10**i for i in range(2)]
    members = [jax.device_put(x, sharding) for x in values]
    members[1] = values[1] if mixed else members[1]
    expected = getattr(dispatch, operation)(values)
    on_ranks = collectives.launch(lambda w: getattr(w, operation)(members[w.rank]), 2, "threads")
    for results in getattr(dispatch, operation)(members), on_ranks:
        assert [x.tolist() for x in results] == [x.tolist() for x in expected]
        assert results[0].sharding == sharding
