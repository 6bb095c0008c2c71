"""Small inputs that collectives libraries are known to get wrong."""

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import collectives
from collectives import Dispatcher, ReduceOp, dispatch, emulated
from tests.support.members import assert_bits, assert_results, dtype_of, member, members, values

WAYS = {
    "mixed": (dispatch, ["torch:cpu", "jax:cpu:1", "numpy", "torch:cpu", "numpy"]),
    "torch-device": (Dispatcher(engines=["device"]), ["torch:cpu"] * 5),
    "jax": (dispatch, [f"jax:cpu:{i % 4}" for i in range(5)]),
    "jax-device": (Dispatcher(engines=["device"]), [f"jax:cpu:{i % 2}" for i in range(5)]),
}
NAN = float("nan")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("dtype", "op", "given", "expected"),
    [
        ("float16", "mean", [[40000, 2**-24]] * 4, [40000, 2**-24]),
        ("float16", "sum", [40000, 40000, -40000], 40000),
        ("bfloat16", "sum", [256, 1, 1, 1, 1], 260),
        ("int8", "mean", [100, 90], 95),
        ("int8", "sum", [100, 90], -66),
        ("int32", "mean", [-36, -23, -8], -22),
        ("int32", "mean", [[-(2**31), 2**31 - 1]] * 3, [-(2**31), 2**31 - 1]),
        ("complex64", "sum", [1 + 2j, 3 + 4j], 4 + 6j),
        ("complex64", "prod", [1 + 2j, 3 + 4j], -5 + 10j),
        ("int32", "and", [6, 3], 2),
        ("int32", "or", [6, 3], 7),
        ("int32", "xor", [6, 3], 5),
        ("float32", "sum", [4, 5], 9),
        ("float32", "mean", [[1] * 40, [1] * 40, [3] * 40], [np.float32(5) / 3] * 40),
    ],
)
def test_folds(way, dtype, op, given, expected):
    ops, devices = WAYS[way]
    devices = devices[: len(given)]
    results = ops.all_reduce(members(np.array(given, dtype_of(dtype)), devices), op)
    assert_results(results, [np.array(expected, dtype_of(dtype))] * len(given), devices)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("op", ["min", "max"])
@pytest.mark.parametrize("repeats", [1, 16384])
def test_nan_wins_from_any_member(way, op, repeats):
    ops, devices = WAYS[way]
    rotations = [np.tile(np.roll(np.float32([2, NAN, 5, 7]), i), repeats) for i in range(4)]
    for result in ops.all_reduce(members(rotations, devices[:4]), op):
        assert np.isnan(values(result)).all()


@pytest.mark.parametrize("way", ["mixed", "jax"])
def test_deterministic_is_a_left_fold_that_keeps_subnormals(way):
    ops, devices = WAYS[way]
    given = np.float32([[1e8, 1e-45], [1, 1e-45], [-1e8, 0], [1, 0]])
    results = ops.all_reduce(members(given, devices[:4]), deterministic=True)
    assert_results(results, [np.float32([1, 3e-45])] * 4, devices[:4])


def test_subnormals_survive_a_thread_that_flushes_them():
    tiny, expected = np.float32([1e-45]), np.float32([3e-45])
    torch.set_flush_denormal(True)
    try:
        result = dispatch.reduce([tiny, tiny])
    finally:
        torch.set_flush_denormal(False)
    assert_bits(result, expected)


@pytest.mark.parametrize("zeros", [[0.0, -0.0], [-0.0, 0.0]])
def test_negative_zero_is_the_smaller(zeros):
    tensors = list(np.float32(zeros))
    assert_bits(dispatch.reduce(tensors, "min"), np.float32(-0.0))
    assert_bits(dispatch.reduce(tensors, "max"), np.float32(0.0))


def test_64_bit_means_are_exact():
    assert dispatch.reduce([np.uint64(2**64 - 1), np.uint64(2**64 - 4)], "mean") == 2**64 - 3
    assert dispatch.reduce([np.int64(-(2**63)), np.int64(1 - 2**63)], "mean") == 1 - 2**63


def test_any_of_256_members_is_byte_one():
    assert_bits(dispatch.reduce([torch.tensor([True])] * 256, "any"), [True])
    odd_bytes = [np.uint8([2, 4]).view(bool), np.uint8([1, 0]).view(bool)]
    assert_bits(dispatch.reduce(odd_bytes, "all"), [True, False])


@pytest.mark.parametrize("source", ["numpy", "torch:cpu", "jax:cpu:0"])
def test_every_bfloat16_pattern_moves_unchanged(source):
    patterns = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    devices = ["torch:cpu", "jax:cpu:1", "numpy"]
    assert_results(dispatch.broadcast(member(patterns, source), devices), [patterns] * 3, devices)


def test_a_transposed_view_reaches_jax_in_order():
    (result,) = dispatch.broadcast(torch.tensor([[1.0, 2, 3], [4, 5, 6]]).t(), ["jax:cpu:0"])
    assert result.tolist() == [[1, 4], [2, 5], [3, 6]]
    assert jax.jit(lambda x: x[0, 1])(result) == 4


def test_negative_strides_beside_torch():
    results = dispatch.all_reduce([np.array([1, 2, 3])[::-1], torch.tensor([10, 20, 30])])
    assert [result.tolist() for result in results] == [[13, 22, 31]] * 2


def test_empty_members_scalars_and_a_list_of_one():
    assert dispatch.gather([np.ones((2, 3)), np.ones((0, 3))]).shape == (2, 3)
    assert dispatch.gather([torch.tensor(4), np.int64(5)], stack=True).tolist() == [4, 5]
    assert dispatch.all_gather([np.ones(3)], stack=True)[0].shape == (1, 3)


def test_past_two_to_the_31_bytes():
    source = np.zeros(2**31 + 5, np.uint8)
    source[[0, 2**31 - 1, -1]] = 7, 8, 9
    (result,) = dispatch.broadcast(source, ["numpy"])
    assert result.shape == source.shape
    assert result[[0, 2**31 - 1, -1]].tolist() == [7, 8, 9]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_three_runs_of_consecutive_integers(way, dtype):
    ops, devices = WAYS[way]
    runs = [np.arange(start, start + 12, dtype=dtype).reshape(4, 3) for start in (-36, -23, -8)]
    tensors = members(runs, devices[:3])
    total = np.arange(-67, -33, 3).astype(dtype).reshape(4, 3)
    mean = total / 3 if dtype == "float32" else np.arange(-22, -10, dtype=dtype).reshape(4, 3)
    assert_results(ops.all_reduce(tensors), [total] * 3, devices[:3])
    assert_results(ops.all_reduce(tensors, "mean"), [mean] * 3, devices[:3])
    assert_results(ops.reduce_scatter(tensors), [total[:2], total[2:3], total[3:]], devices[:3])
    assert_results(ops.reduce_scatter(tensors, 1), np.hsplit(total, 3), devices[:3])


@pytest.mark.parametrize("way", WAYS)
def test_two_pairs(way):
    ops, devices = WAYS[way]
    pairs = members(np.int32([[1, 2], [3, 4]]), devices[:2])
    for operation, expected in {
        "all_reduce": [[4, 6], [4, 6]],
        "reduce_scatter": [[4], [6]],
        "all_gather": [[1, 2, 3, 4]] * 2,
        "all_to_all": [[1, 3], [2, 4]],
    }.items():
        assert [x.tolist() for x in getattr(ops, operation)(pairs)] == expected


def test_first_shares_get_one_more_and_may_be_empty():
    shares = dispatch.scatter(np.arange(7), ["numpy"] * 3)
    assert [share.tolist() for share in shares] == [[0, 1, 2], [3, 4], [5, 6]]
    assert [len(x) for x in dispatch.reduce_scatter([np.ones((2, 5))] * 3)] == [1, 1, 0]


@pytest.mark.parametrize(
    ("op", "expected"),
    [("SUM", 8), (" avg ", 4), ("product", 12), (ReduceOp.MAX, 6), (ReduceOp.AVG, 4)],
)
def test_spellings_of_op(op, expected):
    assert dispatch.reduce((np.int32(2), np.int32(6)), op) == expected


def test_ordinary_inputs_just_work():
    read_only = np.float32([1, 2])
    read_only.flags.writeable = False
    unaligned = np.zeros(9, np.uint8)[1:].view(np.float32)
    unaligned[:] = 1, 2
    record = np.array([(0, 1), (0, 2)], [("pad", "i1"), ("value", "f4")])
    tensors = (
        read_only,
        unaligned,
        record["value"],
        np.array([1, 2], ">f4"),
        np.broadcast_to(np.float32(1), (2,)),
        torch.tensor(1.0).expand(2),
        torch.nn.Parameter(torch.tensor([1.0, 2.0])),
        torch.tensor([-1j, -2j]).conj().imag,
    )
    with torch.no_grad():
        results = dispatch.all_reduce(tensors)
    for result in results:
        assert_bits(result, np.float32([8, 14]))


@pytest.mark.parametrize("ops", [emulated, Dispatcher(engines=["device"])])
def test_lazy_conjugates_are_resolved(ops):
    conjugate = torch.tensor([1 + 2j]).conj()
    for result in ops.shift([conjugate, conjugate]) + ops.all_gather([conjugate]):
        assert result.tolist() == [1 - 2j]
        assert not result.is_conj()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", ["float32", torch.float32, np.float32, jax.numpy.float32, "f4"])
def test_dtype_casts_every_member_first(way, dtype):
    ops, devices = WAYS[way]
    tensors = members([np.int8([100]), np.float16([100.5]), np.array([True])], devices[:3])
    assert_results(ops.all_reduce(tensors, dtype=dtype), [np.float32([201.5])] * 3, devices[:3])
    gathered = [np.float32([100, 100.5, 1])] * 3
    assert_results(ops.all_gather(tensors, dtype=dtype), gathered, devices[:3])


def test_sizes_may_be_a_tensor():
    for sizes in (torch.tensor([3, 0]), np.array([3, 0]), jax.numpy.array([3, 0]), (np.int8(3), 0)):
        assert [len(x) for x in dispatch.reduce_scatter([np.ones(3)] * 2, sizes=sizes)] == [3, 0]
    results = dispatch.all_to_all([np.ones(2), np.ones(1)], sizes=torch.tensor([[2, 0], [1, 0]]))
    assert [len(x) for x in results] == [3, 0]


def test_device_names():
    names = [str(device) for device in collectives.devices()]
    assert {"numpy", "torch:cpu", "jax:cpu:0", "jax:cpu:3"} <= set(names)
    spellings = {
        " Torch:CPU ": "torch:cpu",
        "jax:cpu": "jax:cpu:0",
        torch.device("cpu"): "torch:cpu",
        jax.devices("cpu")[2]: "jax:cpu:2",
        collectives.device_of(np.ones(1)): "numpy",
    }
    for spelling, name in spellings.items():
        assert str(collectives.device_of(collectives.to_device(np.float32([1]), spelling))) == name
        blank = collectives.empty((2, 0, 3), "bfloat16", spelling)
        assert (str(collectives.device_of(blank)), values(blank).shape) == (name, (2, 0, 3))
