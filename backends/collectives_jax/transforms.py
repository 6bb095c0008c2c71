"""A group's calls under JAX's transformations."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax._src.core import eval_trace, trace_ctx
from jax.core import Tracer

from collectives import ReduceOp, TensorSpec, TracedCall, Transforms, as_dtype
from collectives_jax.names import TRACED


class JaxTransforms(Transforms):
    """What it imports on first use patches JAX, which programs that trace no call are spared."""

    device = TRACED

    def active(self) -> bool:
        return trace_ctx.trace is not eval_trace

    def compiling(self) -> bool:
        return isinstance(jax.lax.neg(0), Tracer)

    def template(self, value: Any) -> TensorSpec | None:
        # Outside `jit`, JAX may hand a function a NumPy array of a subclass of its own.
        literal = isinstance(value, np.ndarray) and type(value).__module__.startswith("jax.")
        if literal or isinstance(value, jax.ShapeDtypeStruct):
            return TensorSpec(value.shape, as_dtype(value.dtype), TRACED)
        return None

    def bind(self, call: TracedCall, operands: Sequence[Array]) -> list[Array]:
        from collectives_jax.primitives import bind_call

        return bind_call(call, operands)

    def linear(
        self,
        forward: Any,
        transpose: Any,
        residuals: Sequence[Array],
        tangents: Sequence[Array],
        results: Sequence[TensorSpec],
    ) -> list[Array]:
        from collectives_jax.primitives import bind_linear

        return bind_linear(forward, transpose, residuals, tangents, results)

    def partials(self, op: ReduceOp, tensors: Sequence[Array]) -> list[Array]:
        if op is ReduceOp.PROD:
            # The product of the others, with no division, so that it is right at zeros.
            one = jnp.ones_like(tensors[0])
            before = accumulate(tensors[:-1], jnp.multiply, initial=one)
            after = [*accumulate(tensors[:0:-1], jnp.multiply, initial=one)][::-1]
            return [(a * b).conj() for a, b in zip(before, after)]
        stacked = jax.lax.stop_gradient(jnp.stack(tensors))
        *_, extreme = accumulate(stacked, jnp.minimum if op is ReduceOp.MIN else jnp.maximum)
        winners = ((stacked == extreme) | jnp.isnan(stacked)).astype(stacked.dtype)
        return list(winners / winners.sum(0))

    def where(self, condition: Any, chosen: Array, other: Any) -> Array:
        return jnp.where(condition, chosen, other)

    def rank_state(self, rank: int, size: int) -> AbstractContextManager[object]:
        from collectives_jax.order import rank_state

        return rank_state(rank, size)
