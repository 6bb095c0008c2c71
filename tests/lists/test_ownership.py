"""Results have memory of their own."""

import itertools

import jax
import numpy as np
import pytest
import torch

from collectives import Dispatcher, dispatch, emulated
from tests.support.calls import OPERATIONS, arguments, as_list
from tests.support.members import members


def results_of(ops, operation, devices, length):
    tensors = members([np.ones(length, "f4")] * len(devices), devices)
    results = getattr(ops, operation)(*arguments(operation, tensors, devices))
    return tensors, as_list(operation, results)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("length", [6, 120_000])
@pytest.mark.parametrize("ops", [emulated, Dispatcher(engines=["device"])])
def test_torch_results_have_resizable_storage_of_their_own(ops, operation, count, length):
    tensors, results = results_of(ops, operation, ["torch:cpu"] * count, length)
    storages = [tensor.untyped_storage() for tensor in tensors + results]
    assert len({storage.data_ptr() for storage in storages}) == len(storages)
    for result in results:
        assert result.untyped_storage().nbytes() == result.nbytes
        assert result.is_contiguous()
        result.resize_(2 * result.numel())


def test_inputs_stay_resizable():
    tensor = torch.ones(3)
    dispatch.all_reduce([tensor, np.ones(3, "f4")], out=[tensor, None])
    assert tensor.resize_(100).numel() == 100


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("count", [1, 3])
def test_numpy_results_share_nothing(operation, count):
    tensors, results = results_of(dispatch, operation, ["numpy"] * count, 120_000)
    assert all(result.flags.writeable for result in results)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(tensors + results, 2))


@pytest.mark.parametrize("length", [4096, 1 << 20])
def test_a_jax_result_never_changes(length):
    source = torch.ones(length).numpy()  # aligned, so JAX would take it without a copy
    on_jax, on_torch = dispatch.broadcast(source, ["jax:cpu:0", "torch:cpu"])
    source[:] = 0
    on_torch += 1
    assert (np.asarray(on_jax) == 1).all()
    assert (on_torch == 2).all()


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("devices", [["jax:cpu:0"], ["jax:cpu:0", "jax:cpu:1"]])
def test_jax_results_outlive_deleted_inputs(operation, devices):
    tensors, results = results_of(Dispatcher(engines=["lax", "device"]), operation, devices, 4)
    jax.block_until_ready(results)
    taken = {tensor.unsafe_buffer_pointer() for tensor in tensors}
    assert not taken & {result.unsafe_buffer_pointer() for result in results}
    for tensor in tensors:
        tensor.delete()
    assert all(np.asarray(result).all() for result in results)
