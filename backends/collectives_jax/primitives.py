"""Two primitives: a call on a group, and the linear map that is its derivative."""

import dataclasses
import queue
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax._src import callback, core, sharding_impls
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from collectives import TensorSpec, TracedCall, UnsupportedError
from collectives_jax import ffi, order
from collectives_jax.order import Order

call_p, linear_p = Primitive("group_call"), Primitive("group_call_linear")
call_p.multiple_results = linear_p.multiple_results = True


def bind_call(call: TracedCall, operands: Sequence[Array]) -> list[Array]:
    return list(call_p.bind(*operands, call=call, effect=order.current(call.in_thread)))


def bind_linear(
    forward: Any,
    transpose: Any,
    residuals: Sequence[Array],
    tangents: Sequence[Array],
    results: Sequence[TensorSpec],
) -> list[Array]:
    linear = _Linear(forward, transpose, len(residuals), tuple(results))
    return list(linear_p.bind(*residuals, *tangents, linear=linear, effect=order.current()))


def _avals(specs: Sequence[TensorSpec]) -> list[core.ShapedArray]:
    numbers = [spec.device.backend == "python" and not spec.shape for spec in specs]
    return [
        core.ShapedArray(spec.shape, jax.dtypes.canonicalize_dtype(spec.dtype), weak_type=number)
        for spec, number in zip(specs, numbers)
    ]


def _or_none(tangent: Any) -> Array | None:
    return None if type(tangent) is ad.Zero or tangent.dtype == jax.dtypes.float0 else tangent


def _or_zero(tangent: Array | None, primal: Array) -> Any:
    return ad.Zero(jax.typeof(primal).to_tangent_aval()) if tangent is None else tangent


def _call_avals(*operands: Any, call: TracedCall, effect: Order) -> Any:
    return (operands, set()) if call.is_identity else (_avals(call.results), {effect})


def _run_on_host(call: TracedCall, *operands: np.ndarray) -> list[np.ndarray]:
    results = [np.empty(aval.shape, aval.dtype) for aval in _avals(call.results)]
    call.run(operands, results)
    return results


def _call_now(*operands: Array, call: TracedCall, effect: Order) -> Sequence[Array]:
    """Outside `jit`, as under a bare `grad`."""
    if call.is_identity:
        return list(map(jnp.asarray, operands))
    placed = (x.sharding for x in operands if isinstance(x, Array) and x.committed)
    place = next((sharding for sharding in placed if len(sharding.device_set) == 1), None)
    results = _run_on_host(call, *(np.asarray(x, jax.typeof(x).dtype) for x in operands))
    return [
        jnp.asarray(result.item()) if aval.weak_type else jax.device_put(result, place)
        for result, aval in zip(results, _avals(call.results))
    ]


def _lower_call(ctx: Any, *operands: Any, call: TracedCall, effect: Order) -> Any:
    if call.is_identity:
        return operands
    axes, token = ctx.module_context.axis_context, ctx.tokens_in.get(effect)
    if isinstance(axes, sharding_impls.SPMDAxisContext):
        raise UnsupportedError(
            "inside shard_map, each device would make this rank's call. Make it outside, or use "
            "collectives_jax.interop.axis_group for a collective among the devices."
        )
    if effect.serves and call.in_thread and axes.num_devices > 1:
        raise UnsupportedError(
            "ranks that are threads share XLA's devices, so one that waited in a program over "
            "several would hold up the others. Use one device, or the transport 'shm'."
        )
    one_cpu = tuple(ctx.module_context.platforms) == ("cpu",) and axes.num_devices == 1
    lower = _as_custom_call if one_cpu and ffi.register() else _as_callback
    token, *results = lower(ctx, call, effect, token, operands)
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({effect: token})))
    return results


def _as_custom_call(ctx: Any, call: TracedCall, effect: Order, token: Any, operands: Any) -> Any:
    # With a callback, XLA runs the program on the thread that dispatches it.
    ctx.module_context.add_host_callback(lambda: None)
    ctx.module_context.add_keepalive(
        target := ffi.Target(call, effect, ctx.avals_in, ctx.avals_out)
    )
    with_tokens = dataclasses.replace(
        ctx,
        avals_in=[core.abstract_token, *ctx.avals_in],
        avals_out=[core.abstract_token, *ctx.avals_out],
    )
    aliases = {place: place for place in range(1, 1 + call.in_place)}
    lower = jax.ffi.build_ffi_lowering_function(
        ffi.TARGET, has_side_effect=True, operand_output_aliases=aliases
    )
    return lower(with_tokens, token, *operands, key=np.int64(target.key)).results


def _as_callback(ctx: Any, call: TracedCall, effect: Order, token: Any, operands: Any) -> Any:
    """On accelerators and on several devices, JAX's callback brings the operands to the host."""
    avals, alone = ctx.avals_out, ctx.module_context.axis_context.num_devices == 1

    def on_host(*arrays: np.ndarray) -> list[np.ndarray]:
        results = [np.zeros(aval.shape, aval.dtype) for aval in avals]
        if effect.problem:
            return results
        problems: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        effect.perform(partial(call.run, list(map(np.asarray, arrays)), results), problems.put)
        if (problem := problems.get()) and alone:
            raise RuntimeError(problem)
        effect.problem = problem  # to raise would leave the other devices waiting for this one
        return results

    sharding = callback._callback_op_sharding(ctx.module_context.axis_context, None, avals)
    results, token, _ = callback.emit_python_callback(
        ctx, on_host, token, operands, ctx.avals_in, avals, has_side_effect=True, sharding=sharding
    )
    return token, *results


def _call_jvp(primals: Any, tangents: Any, *, call: TracedCall, effect: Order) -> Any:
    results, found = call.jvp(primals, list(map(_or_none, tangents)))
    return results, list(map(_or_zero, found, results))


def _transpose_call(cotangents: Any, *operands: Any, call: TracedCall, effect: Order) -> Any:
    """For a call on tangents in the user's own rule. It is linear, so any point will do."""
    places = [place for place, x in enumerate(operands) if ad.is_undefined_primal(x)]

    def of_linear(*values: Array) -> list[Array]:
        given = dict(zip(places, values))
        return bind_call(call, [given.get(place, x) for place, x in enumerate(operands)])

    _, pull_back = jax.vjp(of_linear, *(ad.zeros_like_aval(operands[i].aval) for i in places))
    found = dict(zip(places, pull_back(list(map(ad.instantiate_zeros, cotangents)))))
    return list(map(found.get, range(len(operands))))


def _batch_call(operands: Any, dims: Any, *, call: TracedCall, effect: Order) -> Any:
    size = next(x.shape[dim] for x, dim in zip(operands, dims) if dim is not None)
    batched = call.batched(size, [dim is not None for dim in dims])
    leading = [batching.bdim_at_front(x, dim, size) for x, dim in zip(operands, dims)]
    if batched is None:
        return jax.lax.map(partial(bind_call, call), leading), [0] * len(call.results)
    whole, count = batched
    results = bind_call(whole, [*leading[:count], *operands[count:]])
    return results, [
        0 if x.ndim > len(one.shape) else None for x, one in zip(results, call.results)
    ]


call_p.def_effectful_abstract_eval(_call_avals)
call_p.def_impl(_call_now)
mlir.register_lowering(call_p, _lower_call, cacheable=False)
ad.primitive_jvps[call_p] = _call_jvp
ad.primitive_transposes[call_p] = _transpose_call
batching.primitive_batchers[call_p] = _batch_call


@dataclasses.dataclass(frozen=True, eq=False)
class _Linear:
    """Its operands are so many residuals, and then the tangents."""

    forward: Callable[..., list[Array]]
    transpose: Callable[..., list[Array | None]]
    residuals: int
    results: Sequence[TensorSpec]

    def __call__(self, *operands: Array) -> list[Array]:
        return self.forward(operands[: self.residuals], operands[self.residuals :])


def _expand(*operands: Array, linear: _Linear, effect: Order) -> list[Array]:
    return linear(*operands)


def _linear_jvp(primals: Any, tangents: Any, *, linear: _Linear, effect: Order) -> Any:
    varied = [place for place, tangent in enumerate(tangents) if _or_none(tangent) is not None]

    def of_varied(*values: Array) -> list[Array]:
        given = dict(zip(varied, values))
        return linear(*(given.get(place, primal) for place, primal in enumerate(primals)))

    return jax.jvp(of_varied, [primals[i] for i in varied], [tangents[i] for i in varied])


def _transpose(cotangents: Any, *operands: Any, linear: _Linear, effect: Order) -> Any:
    """A complex cotangent is the conjugate of a gradient, which is what other frameworks send."""
    gradients = [None if x is None else x.conj() for x in map(_or_none, cotangents)]
    found = linear.transpose(operands[: linear.residuals], gradients)
    wanted = map(ad.is_undefined_primal, operands[linear.residuals :])
    inputs = [x.conj() if wants and x is not None else None for x, wants in zip(found, wanted)]
    return [None] * linear.residuals + inputs


def _batch_linear(operands: Any, dims: Any, *, linear: _Linear, effect: Order) -> Any:
    return jax.vmap(linear, tuple(dims))(*operands), [0] * len(linear.results)


linear_p.def_effectful_abstract_eval(lambda *_, linear, effect: (_avals(linear.results), {effect}))
linear_p.def_impl(_expand)
mlir.register_lowering(linear_p, mlir.lower_fun(_expand), cacheable=False)
ad.primitive_jvps[linear_p] = _linear_jvp
ad.primitive_transposes[linear_p] = _transpose
batching.primitive_batchers[linear_p] = _batch_linear
