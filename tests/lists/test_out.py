"""`out=`: in place, into views, and with every kind of overlap."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from collectives import ArgumentError, CollectiveError, Dispatcher, dispatch, emulated
from collectives.testing import oracle
from tests.support.members import assert_bits

both_engines = pytest.mark.parametrize("ops", [emulated, Dispatcher(engines=["device"])])


@both_engines
@pytest.mark.parametrize("length", [1, 300_000])
def test_in_place(ops, length):
    ramp = torch.arange(length, dtype=torch.float64)
    tensors = [ramp + 1, ramp + 10, ramp + 100]
    assert ops.all_reduce(tensors, out=tensors) is tensors
    assert all(torch.equal(tensor, 3 * ramp + 111) for tensor in tensors)


def test_in_place_in_columns_leaves_the_other_column():
    a, b = np.array([[1, 2], [3, 4]]), torch.tensor([[10, 20], [30, 40]])
    columns = [a[:, 1], b[:, 1]]
    dispatch.all_reduce(columns, out=columns)
    assert (a.tolist(), b.tolist()) == ([[1, 22], [3, 44]], [[10, 22], [30, 44]])


def test_none_is_allocated_and_the_callers_list_is_left_alone():
    tensors = [torch.ones(2), jnp.ones(2), np.ones(2, "f4")]
    out = [tensors[0], None, tensors[2]]
    results = dispatch.all_reduce(tensors, out=out)
    assert [result is entry for result, entry in zip(results, out)] == [True, False, True]
    assert [result.tolist() for result in results] == [[3, 3]] * 3


@both_engines
def test_moves_in_place(ops):
    rows = torch.arange(9.0).reshape(3, 3)
    ops.shift(list(rows), out=list(rows))
    assert rows[:, 0].tolist() == [6, 0, 3]
    before = rows.clone()
    ops.all_to_all(list(rows), out=list(rows))
    assert torch.equal(rows, before.T)
    results = ops.shift(list(rows), wrap=False, out=list(rows))
    assert results[0] is None
    assert torch.equal(rows, before.T[[0, 0, 1]])


def test_an_input_that_is_a_slice_of_its_output():
    outs = [np.array([1, 2, 0, 0]), np.array([0, 0, 3, 4])]
    dispatch.all_gather([outs[0][:2], outs[1][2:]], out=outs)
    assert [out.tolist() for out in outs] == [[1, 2, 3, 4]] * 2


def test_rooted_out_and_unusual_memory():
    big_endian, conjugate = np.zeros(2, ">c8"), torch.zeros(2, dtype=torch.complex64).conj()
    tensors = [np.complex64([1j, 2]), torch.tensor([1j, 2])]
    assert dispatch.reduce(tensors, out=big_endian) is big_endian
    assert dispatch.reduce(tensors, root=1, out=conjugate) is conjugate
    assert big_endian.tolist() == conjugate.tolist() == [2j, 4]


def test_out_that_is_the_memory_of_a_jax_member():
    raw = np.zeros(1 << 18, np.float32)
    aligned = raw[-raw.ctypes.data % 64 // 4 :][: 1 << 17]
    aligned[:] = np.arange(len(aligned))
    shared = jax.device_put(aligned)
    assert np.shares_memory(np.asarray(shared), aligned)
    expected = aligned.copy()
    dispatch.broadcast(shared, ["numpy"], out=[aligned[::-1]])
    assert_bits(aligned[::-1], expected)


def read_only():
    array = np.zeros(3, "f4")
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("member", "make", "message"),
    [
        (np.ones(3, "f4"), read_only, "read-only"),
        (np.ones(3, "f4"), lambda: np.zeros(4, "f4"), r"shape is \(4,\).*\(3,\)"),
        (np.ones(3, "f4"), lambda: np.zeros(3), "dtype is float64.*float32"),
        (np.ones(3, "f4"), lambda: torch.zeros(3), "device is torch:cpu.*numpy"),
        (np.ones(3, "f4"), lambda: "text", "type str"),
        (jnp.ones(3), lambda: jnp.zeros(3), "cannot be written.*None"),
        (torch.ones(3), lambda: torch.zeros(1).expand(3), "elements overlap"),
        (torch.ones(3), lambda: torch.zeros(3, requires_grad=True), "needs a gradient"),
        (torch.ones(3), torch.inference_mode()(lambda: torch.zeros(3)), "inference"),
    ],
)
def test_unusable_out_is_refused_before_any_write(member, make, message):
    first = np.zeros(3, "f4")
    with pytest.raises(CollectiveError, match=rf"^all_reduce: out\[1\]: .*{message}"):
        dispatch.all_reduce([np.ones(3, "f4"), member], out=[first, make()])
    assert not first.any()


def test_out_must_have_an_entry_for_each_member():
    tensors = [np.ones(2), np.ones(2)]
    with pytest.raises(CollectiveError, match="1 entries for 2 members"):
        dispatch.all_reduce(tensors, out=tensors[:1])
    with pytest.raises(CollectiveError, match="must be a list"):
        dispatch.all_reduce(tensors, out=np.ones((2, 2)))


def test_outputs_that_share_memory_across_frameworks():
    array = np.zeros(4)
    with pytest.raises(ArgumentError, match=r"out\[0\] and out\[1\] share memory"):
        dispatch.broadcast(
            np.ones(3), ["numpy", "torch:cpu"], out=[array[:3], torch.from_numpy(array)[1:]]
        )


windows = st.tuples(st.integers(0, 11), st.sampled_from([1, 2, 3, -1]))


@settings(max_examples=300)
@given(
    st.sampled_from(["all_reduce", "all_to_all", "shift"]),
    st.lists(windows, min_size=4, max_size=4),
    st.sampled_from([4, 1500]),
)
def test_any_overlap_is_right_or_refused(operation, places, length):
    memory = np.arange(3 * length + 12.0)
    a, b, *out = [memory[start:][::step][:length] for start, step in places]
    before, expected = memory.copy(), getattr(oracle, operation)([a.copy(), b.copy()])
    if np.shares_memory(*out):
        with pytest.raises(ArgumentError, match="share memory"):
            getattr(dispatch, operation)([a, b], out=out)
        assert_bits(memory, before)
    else:
        getattr(dispatch, operation)([a, b], out=out)
        for result, array in zip(out, expected):
            assert_bits(result, array)
