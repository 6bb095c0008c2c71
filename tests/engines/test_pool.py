"""Pooled memory is reused when nothing holds it, and only then."""

import gc

import jax
import numpy as np
import pytest
import torch

from collectives import CollectiveError, empty, pool, to_device
from collectives.runtime.cache import BoundedCache

MIB = 1 << 20


@pytest.fixture(autouse=True)
def empty_pool():
    limit = pool.limit
    pool.release()
    yield
    pool.limit = limit


def filled(value, device, nbytes=MIB):
    return to_device(np.full(nbytes // 4, value, np.float32), device)


def address(tensor):
    return tensor.data_ptr() if isinstance(tensor, torch.Tensor) else np.asarray(tensor).ctypes.data


@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "jax:cpu:1"])
def test_dropped_results_are_reused(device):
    first = filled(1, device)
    where = address(first)
    assert pool.size == 0
    del first
    gc.collect()  # which is when JAX lets go
    assert pool.size == MIB
    assert address(filled(2, device)) == where


def from_storage(storage):
    return torch.empty(0).set_(storage)


@pytest.mark.parametrize(
    ("device", "hold", "read"),
    [
        ("numpy", lambda x: x[5:].T, np.asarray),
        ("numpy", memoryview, np.asarray),
        ("numpy", lambda x: x.base, lambda raw: raw[64:-64].view("f4")),
        ("numpy", torch.from_numpy, np.asarray),
        ("numpy", jax.device_put, np.asarray),
        ("jax:cpu:0", np.asarray, np.asarray),
        ("jax:cpu:0", torch.from_dlpack, np.asarray),
        ("torch:cpu", lambda x: x[5:].detach(), np.asarray),
        ("torch:cpu", lambda x: x.numpy(), np.asarray),
        ("torch:cpu", lambda x: x.untyped_storage(), from_storage),
        ("torch:cpu", torch.utils.dlpack.to_dlpack, torch.from_dlpack),
        ("torch:cpu", jax.numpy.from_dlpack, np.asarray),
        (
            "torch:cpu",
            lambda x: x * torch.ones(1, requires_grad=True),
            lambda y: y.grad_fn._saved_self,
        ),
    ],
)
def test_whatever_holds_a_result_keeps_it(device, hold, read):
    holder = hold(filled(1, device))
    gc.collect()
    for _ in range(3):
        filled(2, device)
    assert (read(holder) == 1).all()


def test_a_pending_jax_computation_keeps_its_input():
    @jax.jit
    def slowly(x):
        delay = jax.lax.fori_loop(0, 100, lambda _, y: jax.numpy.sin(y), x * 0)
        return x + delay

    slowly(filled(1, "jax:cpu:0")).block_until_ready()
    pending = slowly(filled(1, "jax:cpu:0"))
    for _ in range(20):
        filled(2, "jax:cpu:0")
    assert (np.asarray(pending) == 1).all()


@pytest.mark.parametrize(
    "alter",
    [
        torch.Tensor.share_memory_,
        torch.Tensor.numpy,
        lambda x: x.resize_(MIB),
        lambda x: x.untyped_storage().resize_(0),
    ],
)
def test_an_altered_torch_storage_is_not_lent_again(alter):
    alter(filled(1, "torch:cpu"))
    storage = filled(2, "torch:cpu").untyped_storage()
    assert (storage.nbytes(), storage.is_shared(), storage.resizable()) == (MIB, False, True)


def test_the_limit_and_release():
    pool.limit = 5 * MIB
    kept = filled(7, "numpy")
    for extra in range(20):
        filled(1, "numpy", MIB + 4 * extra)
        filled(1, "torch:cpu", 6 * MIB)
        assert MIB <= pool.size <= 5 * MIB
    pool.release()
    assert pool.size == 0
    assert (kept == 7).all()
    pool.limit = 0
    filled(1, "numpy")
    assert pool.size == 0
    with pytest.raises(CollectiveError, match="negative"):
        pool.limit = -1


def test_it_grows_for_sizes_that_recur_and_not_for_others():
    for extra in range(100):
        empty(4 * MIB + extra, "uint8", "numpy")
    assert pool.size <= 32 * MIB
    pool.release()
    for _ in range(3):
        for extra in range(5):
            empty(20 * MIB + extra, "uint8", "numpy")
    assert pool.size >= 100 * MIB


def test_the_plan_cache_is_bounded_by_count_and_by_weight():
    cache = BoundedCache(entries=3, weight=10)
    for key in range(5):
        cache.put(key, str(key))
    assert [cache.get(key) for key in range(5)] == [None, None, "2", "3", "4"]
    cache = BoundedCache(entries=100, weight=80)
    for key in range(20):
        cache.put(key, str(key), weight=5)
    assert [key for key in range(20) if cache.get(key)] == list(range(4, 20))
    cache.put("heavy", "!", weight=1000)  # which counts as an eighth of the limit
    assert [cache.get(key) for key in (5, 6, "heavy")] == [None, "6", "!"]
