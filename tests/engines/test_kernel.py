"""Each instruction-set variant of the kernel against the NumPy fold, bit for bit."""

import numpy as np
import pytest

from collectives import Dispatcher, ReduceOp, Weights, dispatch
from collectives.core.reductions import fold_for
from collectives.engines.host import numpy_fold, program
from collectives.testing import oracle
from tests.support.members import DTYPES, assert_bits, dtype_of, member, random_bits, reductions

kernel = pytest.importorskip("_collectives_kernel")


@pytest.fixture(params=kernel.variants())
def variant(request):
    best = kernel.variant()
    kernel.use_variant(request.param)
    yield
    kernel.use_variant(best)


def compare(arrays, op, weights=None):
    fold = fold_for(ReduceOp(op), arrays[0].dtype)
    expected = numpy_fold.fold(fold, arrays, weights and Weights(weights))
    assert_bits(dispatch.reduce(arrays, op, weights=weights), expected)


@pytest.mark.usefixtures("variant")
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_bits(dtype):
    rng = np.random.default_rng(0)
    for count, length in [(1, 70), (2, 1), (3, 255), (5, 4099)]:
        arrays = [random_bits(rng, (length,), dtype) for _ in range(count)]
        for op in reductions(dtype):
            compare(arrays, op)
        if dtype != "bool":
            compare(arrays, "mean", [0.3, 0, 7, 1e-60, 2][:count])


@pytest.mark.usefixtures("variant")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_pattern(dtype):
    patterns = np.arange(2**16, dtype=np.uint16)
    for other in (patterns[::-1], np.roll(patterns, 1), np.roll(patterns, 2**15), patterns * 7919):
        for op in reductions(dtype):
            compare([x.view(dtype_of(dtype)) for x in (patterns, other)], op)


@pytest.mark.usefixtures("variant")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_values(dtype):
    limits = np.finfo(dtype)
    special = np.array([0, 1, limits.smallest_subnormal, limits.max, np.inf, np.nan], dtype)
    pairs = np.meshgrid(*[np.concatenate([special, -special])] * 2)
    for op in reductions(dtype):
        compare(list(pairs), op)


@pytest.fixture(params=["streamed", "cached"])
def stores(request):
    default = kernel.streaming_traffic()
    kernel.stream_from(0 if request.param == "streamed" else 2**63)
    yield
    kernel.stream_from(default)


@pytest.mark.usefixtures("variant", "stores")
def test_threads_and_streaming_stores_into_unaligned_memory():
    rng = np.random.default_rng(0)
    arrays = [random_bits(rng, (9_000_001,), "uint8") for _ in range(3)]
    rooms = [np.zeros(9_000_100, np.uint8) for _ in arrays]
    out = [room[start : start + 9_000_001] for room, start in zip(rooms, (1, 16, 63))]
    dispatch.all_reduce(arrays, out=out)
    total = arrays[0] + arrays[1] + arrays[2]
    for room, result in zip(rooms, out):
        assert np.array_equal(result, total)
        assert np.count_nonzero(room) == np.count_nonzero(total)


@pytest.mark.usefixtures("stores")
@pytest.mark.parametrize("shape", [(300, 700), (70_001, 3), (3, 70_001), (41, 43, 47), (2, 3) * 6])
@pytest.mark.parametrize("with_kernel", [True, False])
def test_large_strided_exchanges(shape, with_kernel, monkeypatch):
    if not with_kernel:
        monkeypatch.setattr(program, "kernel", None)
        monkeypatch.setattr(program, "_say_once_that_it_is_slow", lambda: None)
    rng, ops = np.random.default_rng(0), Dispatcher()
    arrays = [random_bits(rng, shape, "int32") for _ in range(3)]
    tensors = [
        member(x, "numpy", layout) for x, layout in zip(arrays, ["dense", "transposed", "reversed"])
    ]
    for operation, dims in [("reduce_scatter", [-1]), ("all_to_all", [-1, 0]), ("all_gather", [1])]:
        expected = getattr(oracle, operation)(arrays, *dims)
        for result, array in zip(getattr(ops, operation)(tensors, *dims), expected):
            assert_bits(result, array)


def test_the_kernel_checks_what_it_is_given():
    whole = [(0, [(0, 4)])]
    copy = kernel.Exchange(8, None, [[4]], [[4]], [(whole, whole)])
    for source in (np.zeros(3), np.zeros(4, "f4"), np.zeros((4, 1))):
        with pytest.raises(ValueError, match="not of the shape and dtype"):
            kernel.run([copy], [source], [np.zeros(4)], (), 1.0)
    with pytest.raises(ValueError, match="read-only"):
        kernel.run([copy], [np.zeros(4)], [np.broadcast_to(0.0, 4)], (), 1.0)
    with pytest.raises(ValueError, match="outside its array"):
        kernel.Exchange(8, None, [[4]], [[3]], [(whole, whole)])
