"""The fused norm on lists, against a formula in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import collectives
from collectives import ArgumentError, MismatchError, UnsupportedError
from collectives.layers import all_reduce_rms_norm, norm_host
from tests.layers.reference import FLOATS, assert_rounded_once, norm_inputs, reference_norm
from tests.support.accelerator import Accelerator, ChipTensor, _compute
from tests.support.members import (
    LAYOUTS,
    MIXES,
    assert_bits,
    dtype_of,
    members,
    random_bits,
    values,
    where,
)

needs_kernel = pytest.mark.skipif(not norm_host.compiled, reason="installed without a compiler")


def run(inputs, devices, layout="dense", **options):
    return all_reduce_rms_norm(*(members(each, devices, layout) for each in inputs), **options)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mix", MIXES)
def test_each_member_gets_its_own_results_where_it_lives(mix, dtype):
    inputs, devices = norm_inputs(3, (2, 5, 70), dtype), MIXES[mix]
    with jax.enable_x64(dtype == "float64"):
        results = run(inputs, devices, eps=0.25)
    for got, expected in zip(results, reference_norm(*inputs, eps=0.25), strict=True):
        assert list(map(where, got)) == devices
        for tensor, array in zip(got, expected):
            assert_rounded_once(tensor, array, dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_bits_in_new_memory(layout):
    inputs, devices = norm_inputs(2, (4, 33), "bfloat16"), ["numpy", "torch:cpu"]
    given = [members(each, devices, layout) for each in inputs]
    results = all_reduce_rms_norm(*given)
    for got, expected in zip(results, run(inputs, ["numpy"] * 2)):
        for tensor, array in zip(got, expected):
            assert_bits(tensor, array)
            tensor[...] = 7
    for tensors, arrays in zip(given, inputs):
        for tensor, array in zip(tensors, arrays):
            assert_bits(tensor, array)


def test_nothing_is_rounded_on_the_way():
    terms = [torch.tensor([x, 0]).bfloat16() for x in (256.0, 1.0)]
    residual, scale = torch.tensor([-256.0, 1]).bfloat16(), torch.ones(2).bfloat16()
    normed, added = all_reduce_rms_norm(terms, [residual] * 2, [scale] * 2)
    assert normed[1].tolist() == added[1].tolist() == [1, 1]


def test_float16_squares_do_not_overflow():
    x = np.full((1, 4), 40000, "f2")
    normed, added = all_reduce_rms_norm([x, x], [x, -x], [np.ones(4, "f2")] * 2)
    assert [each.tolist() for each in normed] == [[[1] * 4]] * 2
    assert [each[0, 0] for each in added] == [np.inf, 40000]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_residual_and_the_scale_may_be_float32(dtype):
    tensors = norm_inputs(2, (3, 45), dtype)[0]
    _, residuals, scales = norm_inputs(2, (3, 45), "float32")
    normed, added = all_reduce_rms_norm(tensors, residuals, scales)
    expected = reference_norm(tensors, residuals, scales)
    assert_rounded_once(normed[1], expected[0][1], dtype)
    assert_rounded_once(added[1], expected[1][1], "float32")


def test_without_residuals_the_sum_becomes_one():
    tensors, residuals, scales = norm_inputs(2, (3, 45), "float32")
    expected = reference_norm(tensors, [0 * each for each in residuals], scales)
    for got, arrays in zip(all_reduce_rms_norm(tensors, None, scales), expected):
        assert_rounded_once(got[1], arrays[1], "float32")


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (8,)])
def test_empty_tensors_and_one_row(shape):
    inputs = norm_inputs(3, shape, "float32")
    normed, added = run(inputs, MIXES["mixed"])
    assert [tuple(each.shape) for each in normed + added] == [shape] * 6
    assert_bits(added[0], inputs[0][0] + inputs[0][1] + inputs[0][2] + inputs[1][0])


@needs_kernel
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_instruction_set_gives_the_bits_of_numpy(dtype, monkeypatch):
    rng, kernel = np.random.default_rng(0), norm_host.kernel
    shapes = [(3, width) for width in (1, 7, 16, 31, 32, 33, 100, 1000)] + [(301, 1031)]
    cases = [norm_inputs(3, shape, dtype) for shape in shapes]
    cases.append([[random_bits(rng, s, dtype)] * 2 for s in [(500, 3), (500, 3), (3,)]])
    cases.append([cases[5][0], None, cases[5][2]])
    wide = "float64" if dtype == "float64" else "float32"
    cases.append([cases[6][0], *norm_inputs(3, shapes[6], wide)[1:]])
    with monkeypatch.context() as patch:
        patch.setattr(norm_host, "compiled", None)
        expected = [all_reduce_rms_norm(*case) for case in cases]
    best = kernel.variant()
    try:
        for variant in kernel.variants():
            kernel.use_variant(variant)
            for case, (normed, added) in zip(cases, expected):
                got = all_reduce_rms_norm(*case)
                for tensor, array in zip(got[0] + got[1], normed + added, strict=True):
                    assert_bits(tensor, array)
    finally:
        kernel.use_variant(best)


@needs_kernel
def test_subnormals_are_kept_in_a_thread_that_flushes_them():
    x = np.full((1, 4), 1e-40, "f4")
    torch.set_flush_denormal(True)
    try:
        _, added = all_reduce_rms_norm([x, x], None, [np.ones(4, "f4")] * 2)
    finally:
        torch.set_flush_denormal(False)
    assert_bits(added[0], x + x)


@needs_kernel
def test_the_kernel_refuses_arrays_that_are_too_small():
    x, f32 = np.ones((2, 8), "f4"), norm_host.kernel.Element.float32
    with pytest.raises(ValueError, match="not of the size"):
        norm_host.compiled.run([x, x[0]], [x + 0, x[0] + 0], [f32] * 4, 1, 2, 8, 0.0, "baseline", 1)


def plain_torch(tensors, residuals, scales):
    added = [sum(tensors) + residual for residual in residuals]
    return [torch.rms_norm(x, x.shape[-1:], s, 1e-6) for x, s in zip(added, scales)], added


@pytest.mark.parametrize("needing", [(0, 1, 2), (0,), (1,), (2,)])
def test_torch_gradients(needing):
    inputs = [members(each, ["torch:cpu"] * 2) for each in norm_inputs(2, (3, 6), "float64")]
    leaves = [tensor.requires_grad_() for role in needing for tensor in inputs[role]]

    def gradients(fn):
        normed, added = fn(*inputs)
        loss = sum((k + 1) * x.sin().sum() for k, x in enumerate(normed + added))
        return torch.autograd.grad(loss, leaves)

    torch.testing.assert_close(gradients(all_reduce_rms_norm), gradients(plain_torch))


def test_a_gradient_from_another_member_is_not_cut():
    inputs = norm_inputs(3, (3, 6), "bfloat16")
    given = [members(each, ["torch:cpu", "torch:cpu", "numpy"]) for each in inputs]
    given[0][0].requires_grad_()
    normed, added = all_reduce_rms_norm(*given)
    added[1].sum().backward()
    assert given[0][0].grad.unique().tolist() == [1]
    for tensor, array in zip(normed, reference_norm(*inputs)[0]):
        assert_rounded_once(tensor, array, "bfloat16")


def test_inside_jit_and_grad():
    inputs = norm_inputs(2, (3, 6), "float32")
    _, residuals, scales = (list(map(jnp.asarray, each)) for each in inputs)

    def loss(tensors):
        return jnp.sin(all_reduce_rms_norm(tensors, residuals, scales)[0][1]).sum()

    got = jax.jit(jax.grad(loss))(list(map(jnp.asarray, inputs[0])))
    given = [members(each, ["torch:cpu"] * 2) for each in inputs]
    given[0][0].requires_grad_()
    plain_torch(*given)[0][1].sin().sum().backward()
    np.testing.assert_allclose(got[0], given[0][0].grad, atol=1e-5)


@pytest.mark.parametrize("axes", [("a", None), (None, "a")], ids=["rows", "columns"])
def test_jax_arrays_that_are_spread_over_devices_stay_so(axes):
    inputs, mesh = norm_inputs(2, (4, 6), "float32"), jax.sharding.Mesh(jax.devices()[:2], "a")
    spread, whole = (jax.NamedSharding(mesh, jax.P(*spec)) for spec in (axes, ()))
    tensors, residuals, scales = jax.device_put(inputs, [spread, spread, whole])
    results = all_reduce_rms_norm(tensors, residuals, scales)
    for got, expected in zip(results, reference_norm(*inputs)):
        assert got[1].sharding.is_equivalent_to(spread, 2)
        assert_rounded_once(got[1], expected[1], "float32")
    with pytest.raises(MismatchError, match="the residual is spread in another way"):
        all_reduce_rms_norm(tensors, jax.device_put(residuals, whole), scales)


def on_chips(sim, inputs):
    return [[sim.tensor(array, chip) for chip, array in enumerate(each)] for each in inputs]


def test_an_accelerator_keeps_the_data(monkeypatch):
    def mean(self, axis, keepdims):
        return _compute(lambda array: array.mean(axis, keepdims=keepdims), self)

    monkeypatch.setattr(ChipTensor, "mean", mean, raising=False)
    monkeypatch.setattr(ChipTensor, "__pow__", lambda x, y: _compute(pow, x, y), raising=False)
    inputs = norm_inputs(3, (4, 10), "float32")
    with Accelerator() as sim, collectives.trace() as calls:
        normed, _ = all_reduce_rms_norm(*on_chips(sim, inputs))
    assert sim.host_bytes == calls[0].host_bytes == 0
    assert calls[0].reason == "all_reduce, then the framework's own operations"
    for chip, (tensor, array) in enumerate(zip(normed, reference_norm(*inputs)[0])):
        assert tensor.device.index == chip
        assert_rounded_once(sim.values(tensor), array, "float32")


@pytest.mark.parametrize("local", [True, False])
def test_an_accelerator_without_the_arithmetic_goes_through_the_host(local):
    inputs = norm_inputs(2, (4, 10), "float32")
    with Accelerator(local=local) as sim, collectives.trace() as calls:
        normed, _ = all_reduce_rms_norm(*on_chips(sim, inputs))
    assert sim.host_bytes == calls[0].host_bytes > 0
    assert_bits(sim.values(normed[1]), all_reduce_rms_norm(*inputs)[0][1])


def test_a_trace_has_one_record():
    with collectives.trace() as calls:
        run(norm_inputs(3, (2, 4), "float32"), MIXES["mixed"])
    (call,) = calls
    assert (call.operation, call.route, call.engine) == ("all_reduce_rms_norm", "emulated", "host")
    assert (call.reason, call.bytes) == ("one pass on the host", 3 * (32 + 32 + 16))


X, S = np.ones((2, 4), "f4"), np.ones(4, "f4")
FAULTS = [
    (([X, X[:1]], [X, X[:1]], [S, S]), MismatchError, r"member 1 is float32\[1, 4\], but member 0"),
    (([X, X.astype("f2")], [X, X], [S, S]), MismatchError, "member 1 is float16"),
    (([X, X], [X, X[:1]], [S, S]), MismatchError, r"member 1: the residual is float32\[1, 4\]"),
    (([X], [X.astype("f8")], [S]), MismatchError, "the residual is float64"),
    (([X], [X], [S[:1]]), MismatchError, r"Make the scale float32\[4\]"),
    (([X], [X], [torch.ones(4)]), MismatchError, "the scale is on torch:cpu, but the tensor is on"),
    (([X, X], [X], [S, S]), MismatchError, "2 tensors, but 1 residuals"),
    (([X, X], [X, None], [S, S]), MismatchError, "some residuals are None"),
    (([X.astype("i4")], None, [S]), UnsupportedError, "is int32"),
    (([X.astype(dtype_of("float8_e5m2"))], None, [S]), UnsupportedError, "is float8_e5m2"),
    (([S[0]], None, [S]), UnsupportedError, "needs a dim"),
    (([X], [X], [1.0]), UnsupportedError, "the scale: it is the number"),
    (([X], [X], [None]), UnsupportedError, "the scale: "),
    ((X, X, S), UnsupportedError, "pass group="),
    (([], [], []), ArgumentError, "empty"),
    (([X], [X], [S], -1.0), ArgumentError, "eps is -1.0"),
    (([X], [X], [S], np.nan), ArgumentError, "eps is nan"),
    (([X], [X], [S], np.float32(np.inf)), ArgumentError, "must be finite"),
    (([X], [X], [S], "1"), UnsupportedError, "eps must be a number"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), FAULTS)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=f"^all_reduce_rms_norm: .*{message}"):
        all_reduce_rms_norm(*arguments)


def test_a_row_of_nan_spoils_no_other():
    x = np.array([[np.nan, 1, 1], [np.inf, 1, 1], [2, 2, 2]], "f4")
    (normed,), _ = all_reduce_rms_norm([x], None, [np.ones(3, "f4")], eps=0)
    np.testing.assert_array_equal(values(normed), [[np.nan] * 3, [np.nan, 0, 0], [1, 1, 1]])
