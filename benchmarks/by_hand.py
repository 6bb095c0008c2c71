"""The peers: each operation as a good engineer would write it, in NumPy or in torch.

Members are read with no copy, sums are in place, the last result takes the working buffer, and JAX
gets its arrays by its quickest public way. Narrow floats are added in their own precision, which is
faster and less exact than what the library does.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import ml_dtypes
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def torch_to_numpy(x):
    if x.dtype is torch.bfloat16:
        return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return x.numpy()


def numpy_to_torch(x):
    if x.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def numpy_to_jax(x, sharding):
    return jax.make_array_from_callback(x.shape, sharding, lambda _: x)


class ByHand:
    """`read` and `wrap` have a function for each member: to the working type, and back."""

    def __init__(self, read, wrap, copy, concat, split):
        self.read, self.wrap, self.copy, self.concat, self.split = read, wrap, copy, concat, split

    def _views(self, tensors):
        return [read(x) for read, x in zip(self.read, tensors)]

    def _to_all(self, result):
        return [wrap(self.copy(result)) for wrap in self.wrap[:-1]] + [self.wrap[-1](result)]

    def _sum(self, views):
        total = views[0] + views[1]
        for view in views[2:]:
            total += view
        return total

    def all_reduce(self, tensors):
        return self._to_all(self._sum(self._views(tensors)))

    def mean(self, tensors):
        total = self._sum(self._views(tensors))
        total /= len(tensors)
        return self._to_all(total)

    def all_gather(self, tensors):
        return self._to_all(self.concat(self._views(tensors), 0))

    def broadcast(self, tensor, devices):
        view = self.read[0](tensor)
        return [wrap(self.copy(view)) for wrap in self.wrap]

    def _shares(self, tensors, dim):
        return zip(*(self.split(view, len(tensors), dim) for view in self._views(tensors)))

    def reduce_scatter(self, tensors, dim):
        return [wrap(self._sum(x)) for wrap, x in zip(self.wrap, self._shares(tensors, dim))]

    def all_to_all(self, tensors, split_dim, concat_dim):
        shares = self._shares(tensors, split_dim)
        return [wrap(self.concat(x, concat_dim)) for wrap, x in zip(self.wrap, shares)]


def _same(x):
    return x


def in_numpy(tensors):
    def ways(x):
        if isinstance(x, jax.Array):
            return np.asarray, lambda y, sharding=x.sharding: numpy_to_jax(y, sharding)
        return (torch_to_numpy, numpy_to_torch) if isinstance(x, torch.Tensor) else (_same, _same)

    return ByHand(*zip(*map(ways, tensors)), np.ndarray.copy, np.concatenate, np.split)


def in_torch(tensors):
    def ways(x):
        if isinstance(x, jax.Array):
            return torch.from_dlpack, lambda y, to=x.sharding: numpy_to_jax(torch_to_numpy(y), to)
        return (_same, _same) if isinstance(x, torch.Tensor) else (numpy_to_torch, torch_to_numpy)

    return ByHand(*zip(*map(ways, tensors)), torch.clone, torch.cat, torch.chunk)


def bare_numpy_all_reduce(a, b, c, d):
    total = a + b
    total += c
    total += d
    return [total, total.copy(), total.copy(), total.copy()]


def lax_by_hand(collective, tensors):
    """List in and list out, around one cached program."""
    mesh = Mesh(np.array([x.device for x in tensors]), ("i",))
    spec = PartitionSpec("i")
    program = jax.jit(
        jax.shard_map(collective, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    )
    sharding, shape = (
        NamedSharding(mesh, spec),
        (len(tensors) * len(tensors[0]), *tensors[0].shape[1:]),
    )

    def run():
        result = program(jax.make_array_from_single_device_arrays(shape, sharding, tensors))
        return [shard.data for shard in result.block_until_ready().addressable_shards]

    return run


def nccl_by_hand(tensors):
    results = [torch.empty_like(x) for x in tensors]
    torch.cuda.nccl.all_reduce(tensors, results)
    return results


def threaded_copies(sources, targets):
    """The physical bound: each source copied to a target by all cores, in two ways."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = ThreadPoolExecutor(cores)
    pairs = [
        (target.view(np.uint8).ravel(), source.view(np.uint8).ravel())
        for source, target in zip(sources, targets)
    ]
    parts = [
        [(np.array_split(a, cores)[i], np.array_split(b, cores)[i]) for a, b in pairs]
        for i in range(cores)
    ]
    tensors = [tuple(map(torch.from_numpy, pair)) for pair in pairs]

    def with_memcpy():
        list(threads.map(lambda part: [np.copyto(a, b) for a, b in part], parts))

    return {
        "memcpy on threads": with_memcpy,
        "torch's copy_": lambda: [a.copy_(b) for a, b in tensors],
    }
