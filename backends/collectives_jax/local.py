"""Copies and arithmetic on JAX's devices, and on its tracers, whose placement is left to JAX."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from collectives import Device, Local, ReduceOp, TensorSpec
from collectives_jax.names import TRACED, sharding_for
from collectives_jax.tpu import MISSING_DTYPES

Function = TypeVar("Function", bound=Callable[..., object])

# Elementwise, because XLA's reductions over an axis can drop NaN.
_COMBINE: dict[ReduceOp, Callable[[Array, Array], Array]] = {
    ReduceOp.SUM: lax.add,
    ReduceOp.PROD: lax.mul,
    ReduceOp.MIN: lax.min,
    ReduceOp.MAX: lax.max,
    ReduceOp.AND: lax.bitwise_and,
    ReduceOp.OR: lax.bitwise_or,
    ReduceOp.XOR: lax.bitwise_xor,
}
# Those that JAX narrows without jax_enable_x64.
WIDE_DTYPES = frozenset(map(np.dtype, ("int64", "uint64", "float64", "complex128")))

with jax.core.eval_context():
    _EVALUATING = get_opaque_trace_state()  # operations run now, and are not being traced


def is_narrow_float(dtype: np.dtype) -> bool:
    return dtype.itemsize < 4 and bool(jnp.issubdtype(dtype, jnp.floating))


def bit_exact(move: Callable[..., Array], *arrays: Array) -> Array:
    """Run `move` on integers, since XLA widens narrow floats to move them, and rewrites NaNs."""
    dtype = arrays[0].dtype
    if not is_narrow_float(dtype):
        return move(*arrays)

    @jax.custom_jvp
    def moved(*arrays: Array) -> Array:
        bits = [lax.bitcast_convert_type(x, f"uint{8 * dtype.itemsize}") for x in arrays]
        return lax.bitcast_convert_type(move(*bits), dtype)

    moved.defjvp(lambda primals, tangents: (moved(*primals), move(*tangents)))
    return moved(*arrays)


def _outside_callers_state(method: Function) -> Function:
    """Compute on arrays as if the caller had neither a trace nor a mesh.

    Under `jit`, their results would be tracers, which the plan's next step does not expect. Under
    `jax.set_mesh`, JAX refuses arrays that are not on that whole mesh.
    """

    def without_mesh(*args: object) -> object:
        if jax.sharding.get_abstract_mesh().empty:
            return method(*args)
        with jax.set_mesh(None):
            return method(*args)

    @functools.wraps(method)
    def apart(*args: object) -> object:
        if get_opaque_trace_state() == _EVALUATING:
            return without_mesh(*args)
        if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(args)):
            return method(*args)
        with jax.core.eval_context():
            return without_mesh(*args)

    return apart  # type: ignore[return-value]


def _row_major(array: Any) -> Any:
    """`jax.device_put` copies a CPU array's memory without its layout, which scrambles it."""
    if isinstance(array, Tracer) or array.ndim < 2:
        return array
    layout = array.format.layout
    plain = layout is None or layout.major_to_minor == tuple(range(array.ndim))
    return array if plain else jnp.copy(array)


def _sliceable(array: Any) -> Any:
    """JAX refuses a slice that a mesh's explicit axes do not divide, so take those axes away."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    if isinstance(array, Tracer):
        return jax.sharding.reshard(array, sharding.update(spec=jax.sharding.PartitionSpec()))
    mesh = jax.sharding.Mesh(array.sharding.mesh.devices, array.sharding.mesh.axis_names)
    return jax.device_put(array, array.sharding.update(mesh=mesh))


def together(arrays: Sequence[Array]) -> Sequence[Array]:
    """Outside `jit`, a tracer wraps an array on some device, and JAX will not mix devices."""
    if not any(isinstance(array, Tracer) for array in arrays):
        return arrays
    places = []
    for array in arrays:
        while isinstance(array, Tracer):
            array = getattr(array, "primal", getattr(array, "val", None))  # type: ignore[assignment]
        places.append(getattr(array, "sharding", None))
    if None in places or len({frozenset(place.device_set) for place in places if place}) == 1:
        return arrays
    first = min(places[0].device_set, key=lambda device: device.id)  # type: ignore[union-attr]
    return [jax.device_put(jnp.copy(array), first) for array in arrays]  # see _row_major


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _extreme(op: ReduceOp, arrays: Sequence[Array]) -> Array:
    return functools.reduce(_COMBINE[op], arrays)


@_extreme.defjvp
def _share_among_ties(
    op: ReduceOp, primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Any]:
    extreme = _extreme(op, primals[0])
    wins = [((x == extreme) | jnp.isnan(x)).astype(x.dtype) for x in primals[0]]
    return extreme, sum(t * (won / sum(wins)) for t, won in zip(tangents[0], wins))


@jax.custom_jvp
def _quotient(x: Array, divisor: ArrayLike) -> Array:
    # XLA turns a division by one number into a product with its reciprocal, unless the divisor
    # might differ from one element to the next.
    return x / jnp.where(x == x, divisor, x).astype(x.dtype)


@_quotient.defjvp
def _whatever_the_values(
    primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    x, divisor = primals
    return _quotient(x, divisor), tangents[0] / jnp.asarray(divisor, x.dtype)


class JaxLocal(Local):
    @_outside_callers_state
    def copy(self, tensor: Array, device: Device) -> Array:
        if isinstance(tensor, Tracer) or device is TRACED:
            return tensor
        return self.move(jnp.copy(self.move(tensor, device)), device)

    @_outside_callers_state
    def move(self, tensor: Array, device: Device) -> Array:
        if isinstance(tensor, Tracer) or device is TRACED:
            return tensor
        sharding = sharding_for(device)
        if tensor.committed and tensor.sharding == sharding:
            return tensor
        return jax.device_put(_row_major(tensor), sharding)  # type: ignore[no-any-return]

    @_outside_callers_state
    def slice(self, tensor: Array, dim: int, start: int, stop: int) -> Array:
        return bit_exact(lambda x: lax.slice_in_dim(x, start, stop, axis=dim), _sliceable(tensor))

    @_outside_callers_state
    def concat(self, tensors: Sequence[Array], dim: int) -> Array:
        joined = bit_exact(lambda *xs: lax.concatenate(xs, dim), *together(tensors))
        return jnp.copy(joined) if joined is tensors[0] else joined

    @_outside_callers_state
    def reshape(self, tensor: Array, shape: tuple[int, ...]) -> Array:
        return bit_exact(lambda x: lax.reshape(x, shape), tensor)

    @_outside_callers_state
    def cast(self, tensor: Array, dtype: np.dtype) -> Array:
        # An array made under jax.enable_x64 outlives it, and would be narrowed before the cast.
        with jax.enable_x64(True) if tensor.dtype in WIDE_DTYPES else contextlib.nullcontext():
            return lax.convert_element_type(tensor, dtype)

    @_outside_callers_state
    def bitcast(self, flat: Array, dtype: np.dtype) -> Array:
        if flat.dtype.kind == "b" or dtype.kind == "b":
            return flat.astype(dtype)
        if flat.dtype.kind == "c":
            flat = jnp.stack([flat.real, flat.imag], axis=-1)
        if dtype == np.uint8:
            return lax.bitcast_convert_type(flat, dtype).ravel()
        if dtype.kind == "c":
            parts = self.bitcast(flat, np.finfo(dtype).dtype)
            return lax.complex(parts[0::2], parts[1::2])
        elements = flat if dtype.itemsize == 1 else flat.reshape(-1, dtype.itemsize)
        return lax.bitcast_convert_type(elements, dtype)

    @_outside_callers_state
    def zeros(self, spec: TensorSpec) -> Array:
        return self.move(jnp.zeros(spec.shape, spec.dtype), spec.device)

    @_outside_callers_state
    def fold(self, op: ReduceOp, tensors: Sequence[Array]) -> Array:
        if op in (ReduceOp.MIN, ReduceOp.MAX) and jnp.issubdtype(tensors[0].dtype, jnp.floating):
            return _extreme(op, list(tensors))
        return functools.reduce(_COMBINE[op], tensors)

    @_outside_callers_state
    def divide(self, tensor: Array, divisor: float) -> Array:
        if tensor.dtype.kind == "c":
            return lax.complex(self.divide(tensor.real, divisor), self.divide(tensor.imag, divisor))
        return _quotient(tensor, divisor)

    def handles(self, spec: TensorSpec) -> bool:
        return spec.device.kind != "tpu" or spec.dtype not in MISSING_DTYPES

    def bitcasts(self, device: Device) -> bool:
        return device.kind != "tpu"  # whose compiler takes many seconds over it

    def compile(self, function: Function) -> Function:
        compiled = jax.jit(function)

        @_outside_callers_state
        def run(tensors: Sequence[Array], *numbers: Array) -> object:
            return compiled(together(tensors) if isinstance(tensors, list) else tensors, *numbers)

        return run  # type: ignore[return-value]
