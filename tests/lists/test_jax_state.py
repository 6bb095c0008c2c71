"""A JAX result is weakly typed and committed as that of JAX's own operation would be."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import collectives
from collectives import Dispatcher, Mesh, dispatch
from collectives_jax.backend import JaxBackend
from collectives_jax.interop import from_jax, to_jax

backend = JaxBackend()


def state(x):
    return x.weak_type, x.committed


def array(value, index=0, *, weak=True, committed=False, shape=(4,)):
    device = jax.devices()[index]
    with jax.default_device(device):
        x = jnp.full(shape, value, None if weak else "float32")
    return jax.device_put(x, device) if committed else x


def on_two_devices(x, *spec):
    mesh = jax.sharding.Mesh(jax.devices()[2:0:-1], "x")
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))


def launch(fn):
    return collectives.launch(fn, 2, transport="threads", timeout=30)


@pytest.mark.parametrize("index", [0, 2])
def test_inherit_changes_the_state_and_nothing_else(index):
    for was_weak, was_committed, weak, committed in itertools.product([False, True], repeat=4):
        result = array(1.5, index, weak=was_weak, committed=was_committed)
        assert backend.is_weak(result) is was_weak
        got = backend.inherit(result, [array(0.0, index, committed=committed)], weak)
        assert (state(got), state(result)) == ((weak, committed), (was_weak, was_committed))
        assert (got is result) == (state(got) == state(result))
        assert got.device == result.device
        assert got.unsafe_buffer_pointer() == result.unsafe_buffer_pointer()
        del result
        for multiply in (jnp.multiply, jax.jit(jnp.multiply)):
            product = multiply(got, np.full(4, 2, jnp.bfloat16))
            assert (product.tolist(), product.dtype) == ([3] * 4, "bfloat16" if weak else "float32")
        if not committed:
            assert (got + on_two_devices(jnp.arange(4), "x")).tolist() == [1.5, 2.5, 3.5, 4.5]


def test_inherit_from_no_array_or_a_donated_one():
    result, donated = array(1.0, weak=False, committed=True), array(0.0)
    donated.delete()
    assert backend.inherit(result, [], False) is result
    assert state(backend.inherit(result, [], True)) == (True, True)
    assert state(backend.inherit(result, [donated], False)) == (False, False)


@pytest.mark.parametrize("spec", [(), ("x",)])
def test_inherit_keeps_a_sharding(spec):
    result = on_two_devices(np.arange(4, dtype="float32"), *spec)
    got = backend.inherit(result, [result], True)
    assert (state(got), got.sharding) == ((True, True), result.sharding)
    assert (got + 1).tolist() == [1, 2, 3, 4]


def test_a_pooled_result_keeps_its_memory_through_inherit():
    ones = np.ones(1 << 16, "float32")
    got = backend.inherit(collectives.to_device(ones, "jax:cpu:0"), [array(0.0)], True)
    for _ in range(3):
        collectives.to_device(2 * ones, "jax:cpu:0")
    np.testing.assert_array_equal(got, ones)


@pytest.mark.parametrize("weak", [False, True])
@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad, jax.checkpoint])
def test_inherit_under_transforms(transform, weak):
    constant, like = array(2.0, weak=not weak, committed=True), array(0.0)

    def function(x):
        got, other = backend.inherit(x, [x], weak), backend.inherit(constant, [like], weak)
        assert backend.is_weak(got) is weak
        assert backend.inherit(got, [], weak) is got
        assert state(other) == (weak, False)
        assert state(backend.inherit(constant, [x], weak)) == (weak, True)
        return (got * other).sum()

    expected = transform(lambda x: (x * constant).sum())(array(3.0))
    np.testing.assert_array_equal(transform(function)(array(3.0, weak=not weak)), expected)


@pytest.mark.parametrize("weak", [False, True])
def test_the_bridges_keep_a_weak_type(weak):
    x = from_jax(on_two_devices(array(1.0, weak=weak), "x"))
    assert [each.weak_type for each in (*x.shards, to_jax(x))] == [weak] * 3


def test_a_mean_of_weak_scalars_yields_to_bfloat16():
    mean = dispatch.reduce([jnp.asarray(0.5), jnp.asarray(1.5)], "mean")
    assert (mean * jnp.ones(2, "bfloat16")).dtype == "bfloat16"


def test_a_sum_with_an_uncommitted_scalar_meets_a_sharded_array():
    total, _ = dispatch.all_reduce([jnp.asarray(1), np.int32(1)])
    assert not total.committed
    assert (total + on_two_devices(jnp.arange(4), "x")).tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize("length", [4, 1 << 16])
@pytest.mark.parametrize("engine", ["host", "device", "lax"])
def test_lists(engine, length):
    ops = Dispatcher(engines=[engine])
    for operation in (ops.all_reduce, ops.all_gather, ops.reduce_scatter, ops.shift):
        xs = [array(1.0, 0, shape=length), array(2.0, 1, committed=True, shape=length)]
        assert list(map(state, operation(xs))) == [(True, False), (True, True)]
    xs[1] = array(2.0, 1, weak=False, shape=length)
    assert list(map(state, ops.all_reduce(xs))) == [(False, False)] * 2


def test_trees_numbers_and_casts():
    tree = {"weak": array(1.0), "strong": array(1.0, weak=False, committed=True)}
    total = dispatch.reduce([tree, tree])
    assert (state(total["weak"]), state(total["strong"])) == ((True, False), (False, True))
    assert state(dispatch.reduce([array(1.0)] * 2, dtype="float32")) == (False, False)
    assert state(dispatch.reduce([array(1.0), np.ones(4, "float32")])) == (False, False)
    assert state(collectives.to_device(array(1.0), "jax:cpu:1")) == (True, True)
    with jax.enable_x64(True):
        assert state(dispatch.reduce([jnp.asarray(1.0), 2.0])) == (True, False)


def test_tracers():
    for options in ({}, {"deterministic": True}, {"weights": [1, 2]}):
        mean = jax.jit(lambda x, options=options: dispatch.reduce([x, x], "mean", **options))
        assert [mean(array(1.0, weak=weak)).weak_type for weak in (True, False)] == [True, False]


@pytest.mark.parametrize("length", [4, 1 << 18])
def test_groups(length):
    def run(world):
        x = array(1.0, committed=world.is_main, shape=length)
        mixed = array(1.0, weak=world.is_main, shape=length)
        later = world.all_gather({"x": x}, async_op=True).result()["x"]
        return list(map(state, (world.all_reduce(x), later, world.all_reduce(mixed))))

    assert launch(run) == [[(True, main), (True, main), (False, False)] for main in (True, False)]


def test_messages():
    def run(world):
        if world.is_main:
            return world.send([array(1.0), array(1.0, weak=False)], 1)
        return list(map(state, world.recv(0, device="jax:cpu:1")))

    assert launch(run)[1] == [(True, True), (False, True)]


def test_meshes():
    def states(mesh):
        x = collectives.from_shards([array(1.0, i) for i in mesh.positions], mesh, "S[0]")
        return set(map(state, [*x.redistribute("R").shards, *x.redistribute("P").shards, x.full()]))

    assert states(Mesh(2, jax.devices()[:2])) == {(True, False)}
    assert launch(lambda world: states(Mesh(2, group=world))) == [{(True, False)}] * 2
