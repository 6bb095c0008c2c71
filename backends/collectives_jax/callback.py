"""The `callback` engine: the host's exact folds for tracers, through `jax.pure_callback`.

Under `jit`, it serves what a device cannot: `deterministic=True`, and weighted means of integers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from collectives import Call, Declined, Engine, ReduceOp, Weights, dispatch, emulated
from collectives_jax.local import bit_exact, together


class CallbackEngine(Engine):
    name = "callback"
    priority = -40
    backends = ("jax",)
    operations = ("all_reduce", "reduce", "reduce_scatter")
    reductions = tuple(ReduceOp)
    options = ("cast", "deterministic", "ragged", "traced", "weights")

    def prepare(self, call: Call) -> Callable[..., list[Array]] | Declined:
        if not any(source.traced for source in call.leaf.sources):
            return Declined("no member is a tracer")
        return partial(_run, call)


def _run(call: Call, tensors: Sequence[Array], weights: Weights | None = None) -> list[Array]:
    leaf = call.leaf
    options: dict[str, Any] = {
        "op": leaf.op,
        "dtype": leaf.dtype,
        "weights": weights and weights.given,
    }

    def on_host(*arrays: Array) -> object:
        return emulated.reduce(list(map(np.asarray, arrays)), **options)

    def exactly(*arrays: Array) -> Array:
        result = jax.ShapeDtypeStruct(leaf.sources[0].shape, leaf.dtype)
        total: Array = jax.pure_callback(on_host, result, *arrays, vmap_method="broadcast_all")
        return bit_exact(_sharded_like, total, jnp.isnan(arrays[0]).astype(leaf.dtype))

    fold: Callable[..., Array] = exactly
    if jnp.issubdtype(leaf.dtype, jnp.inexact):
        fold = differentiable = jax.custom_jvp(exactly)

        @differentiable.defjvp
        def as_on_device(
            primals: Sequence[Array], tangents: Sequence[Array]
        ) -> tuple[Array, Array]:
            _, tangent = jax.jvp(lambda *xs: dispatch.reduce(xs, **options), primals, tangents)
            return fold(*primals), tangent

    total = fold(*together(tensors))
    if leaf.split_dim is None:
        return [total] * len(leaf.targets)
    ends = [0, *accumulate(leaf.sizes[0])]
    return [lax.slice_in_dim(total, a, b, axis=leaf.split_dim) for a, b in pairwise(ends)]


def _sharded_like(x: Array, other: Array) -> Array:
    """A callback's result is on one device, and XLA shards an elementwise op's operands alike."""
    always, x = lax.optimization_barrier(True), lax.optimization_barrier(x)
    return jnp.where(always, x, other)
