"""The members that the list benchmarks run on, and the check of each contender's results."""

import jax
import numpy as np
import torch

import collectives

jax.config.update("jax_num_cpu_devices", 4)

KIB, MIB = 1 << 10, 1 << 20
MIXED = ["torch:cpu", "jax:cpu:0", "numpy", "torch:cpu"]
MUTABLE = ["torch:cpu", "numpy", "numpy", "torch:cpu"]
JAX = [f"jax:cpu:{i}" for i in range(4)]


def arrays_of(shape, dtype, count=4):
    """Small integers, whose sums are exact in any dtype and order."""
    rng = np.random.default_rng(0)
    return [
        rng.integers(-8, 8, shape, np.int8).astype(collectives.as_dtype(dtype))
        for _ in range(count)
    ]


def matrices(nbytes, dtype="float32"):
    elements = nbytes // collectives.as_dtype(dtype).itemsize
    return arrays_of((-(-elements // 1024), min(elements, 1024)), dtype)


def placed(arrays, devices):
    limit, collectives.pool.limit = collectives.pool.limit, 0  # inputs are no results
    tensors = [collectives.to_device(array, device) for array, device in zip(arrays, devices)]
    collectives.pool.limit = limit
    return tensors


def finished(results):
    for result in results:
        if isinstance(result, jax.Array):
            result.block_until_ready()
        elif isinstance(result, torch.Tensor) and result.is_cuda:
            torch.cuda.synchronize(result.device)
    return results


def check(name, results, expected):
    for got, array in zip(collectives.to_device(list(results), "numpy"), expected, strict=True):
        if (got.shape, got.dtype) != (array.shape, array.dtype) or not np.array_equal(got, array):
            raise SystemExit(f"{name} gave a wrong result")
