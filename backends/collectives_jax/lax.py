"""The `lax` engine: `jax.lax` collectives under `jit(shard_map(...))`, on any one platform."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from collectives import Call, Declined, Engine, ReduceOp, Weights
from collectives_jax.local import JaxLocal, is_narrow_float
from collectives_jax.names import jax_device
from collectives_jax.reductions import Reduction, moved

_AXIS = "members"
# Two threads' collectives, queued in different orders on different devices, would deadlock.
_one_at_a_time = threading.Lock()
_local = JaxLocal()


class LaxEngine(Engine):
    name = "lax"
    priority = -10
    backends = ("jax",)
    # Broadcast, scatter and gather are best as plain copies, which other engines make.
    operations = ("all_reduce", "reduce", "reduce_scatter", "all_gather", "all_to_all", "shift")
    reductions = tuple(ReduceOp)
    options = ("weights",)

    def prepare(self, call: Call) -> Callable[..., list[Array]] | Declined:
        leaf = call.leaf
        if len(leaf.devices) < max(2, call.members):
            return Declined("the members are not on several distinct devices")
        if len({device.kind for device in leaf.devices}) > 1:
            return Declined("the members are on different platforms")
        if leaf.sources[0].size == 0:
            return Declined("the members are empty")
        if leaf.op is ReduceOp.MEAN and not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return Declined("XLA's mean of integers wraps")
        return _runner(call)


class _Runner:
    """Lays the members end to end as one global array, with no copy, and takes the result apart."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._places: list[int] | None = None  # of the receivers among a result's shards
        self._homes = [source.device for source in call.leaf.sources]
        self._devices = [jax_device(device) for device in self._homes]
        self._mesh = Mesh(np.array(self._devices), (_AXIS,))  # a member's rank is its place here
        self._sharding = NamedSharding(self._mesh, PartitionSpec(_AXIS))
        self._shape = call.leaf.sources[0].shape
        first, *rest = self._shape or (1,)
        self._global_shape = (call.members * first, *rest)
        self._scalar_results = call.leaf.targets[0].shape == ()
        self._program = jax.jit(
            jax.shard_map(
                partial(_on_each_member, call),
                mesh=self._mesh,
                in_specs=(PartitionSpec(_AXIS), *[PartitionSpec()] * 2 * call.weighted),
                out_specs=PartitionSpec(_AXIS),
                check_vma=False,
            )
        )

    def __call__(self, tensors: Sequence[Array], weights: Weights | None = None) -> list[Array]:
        with jax.core.eval_context():  # inside a caller's jit too, these are arrays and not tracers
            members = jax.make_array_from_single_device_arrays(
                self._global_shape, self._sharding, self._shards(tensors)
            )
            callers = not jax.sharding.get_abstract_mesh().empty
            with _one_at_a_time, jax.set_mesh(self._mesh) if callers else contextlib.nullcontext():
                result = self._program(members, *self._operands(weights))
                results = self._taken_apart(result)  # while the devices work
                if self._homes[0].on_host:
                    # XLA's CPU runtime deadlocks, then aborts, once some dozens are queued.
                    result.block_until_ready()
            return [_local.reshape(x, ()) for x in results] if self._scalar_results else results

    def _taken_apart(self, result: Array) -> list[Array]:
        if self._places is None:
            holders = [shard.device for shard in result.addressable_shards]
            self._places = [holders.index(self._devices[i]) for i in self._call.receivers]
        return list(map(result.addressable_data, self._places))

    def _shards(self, tensors: Sequence[Array]) -> list[Array]:
        shards = [
            x if x.committed else _local.move(x, home) for x, home in zip(tensors, self._homes)
        ]
        if not self._shape:
            return [_local.reshape(shard, (1,)) for shard in shards]
        if len(self._shape) > 1:
            # JAX does not check that shards share a memory layout, and then adds wrong elements.
            first, *others = map(_layout, shards)
            if others.count(first) < len(others):
                return list(map(_local.copy, shards, self._homes))
        return shards

    def _operands(self, weights: Weights | None) -> tuple[object, ...]:
        if weights is None:
            return ()
        dtype = np.float32 if is_narrow_float(self._call.leaf.dtype) else self._call.leaf.dtype
        limits = np.finfo(dtype)
        # A tiny weight must not round to zero, which means "ignore".
        factors = [max(factor, limits.tiny) if factor else 0 for factor in weights.factors]
        return np.array(factors, limits.dtype), np.array(weights.total, limits.dtype)


_runner = lru_cache(maxsize=256)(_Runner)


def _layout(x: Any) -> object:
    try:
        return x._pjrt_layout  # what `format` wraps, at a twelfth of its cost
    except (AttributeError, jax.errors.JaxRuntimeError):
        return x.format.layout


def _on_each_member(call: Call, x: Array, *weights: Array) -> Array:
    leaf = call.leaf
    x = _local.reshape(x, leaf.sources[0].shape)
    result = _reduce(call, x, *weights) if leaf.op else moved(partial(_move, call), x)
    return _local.reshape(result, result.shape or (1,))


def _move(call: Call, x: Array) -> Array:
    leaf = call.leaf
    result: Array
    if call.operation == "all_gather":
        result = lax.all_gather(x, _AXIS, axis=leaf.concat_dim or 0, tiled=not leaf.stack)
    elif call.operation == "all_to_all":
        result = lax.all_to_all(x, _AXIS, leaf.split_dim, leaf.concat_dim, tiled=True)
    else:
        pairs = [(call.senders_to(member)[0], member) for member in call.receivers]
        result = lax.ppermute(x, _AXIS, pairs)
    return result


def _reduce(call: Call, x: Array, factors: Array | None = None, total: Any = None) -> Array:
    assert call.leaf.op
    return Reduction(_AXIS, call.members, call.leaf.op, call.leaf.split_dim, factors, total)(x)
