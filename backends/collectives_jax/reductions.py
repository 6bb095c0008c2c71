"""Reductions over a mapped axis, with the library's meanings where XLA's differ."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from collectives import ReduceOp
from collectives_jax.local import JaxLocal, bit_exact, is_narrow_float

_local = JaxLocal()


class Reduction(NamedTuple):
    """With a `split_dim`, each member gets an equal part. `factors` are the members' weights."""

    axis: Any
    members: int
    op: ReduceOp
    split_dim: int | None = None
    factors: Array | None = None
    total: Any = None  # of the factors
    in_order: bool = False

    def __call__(self, x: Array) -> Array:
        # XLA's min and max drop NaN, and it has no other reductions but the sum. It adds narrow
        # floats in their own precision, and on the CPU very slowly.
        summed = self.op is ReduceOp.SUM or (self.op is ReduceOp.MEAN and _is_inexact(x))
        if not summed or self.in_order or is_narrow_float(x.dtype):
            return self._fold_shares(x)
        if self.factors is not None:
            x = _weighed(x, self.factors[lax.axis_index(self.axis)])
        if self.split_dim is None:
            x = lax.psum(x, self.axis)
        else:
            x = lax.psum_scatter(x, self.axis, scatter_dimension=self.split_dim, tiled=True)
        return self._divided(x) if self.op is ReduceOp.MEAN else x

    def _fold_shares(self, x: Array) -> Array:
        """Each member gets one share of every member, and folds them."""
        axis, members, dim = self.axis, self.members, self.split_dim
        if dim is None:
            shares = jnp.pad(x.ravel(), (0, -x.size % members)).reshape(members, -1)
        else:
            shares = jnp.stack(jnp.split(x, members, axis=dim))
        shares = bit_exact(lambda bits: lax.all_to_all(bits, axis, 0, 0), shares)
        share = self._fold(list(shares.astype(np.float32) if is_narrow_float(x.dtype) else shares))
        if dim is not None:
            return share.astype(x.dtype)
        return gathered(share.astype(x.dtype), axis, 0, False)[: x.size].reshape(x.shape)

    def _fold(self, terms: list[Array]) -> Array:
        if self.op is not ReduceOp.MEAN:
            return _local.fold(self.op, terms)
        if not _is_inexact(terms[0]):
            return _mean_of_integers(terms)
        if self.factors is not None:
            terms = list(map(_weighed, terms, self.factors))
        return self._divided(_local.fold(ReduceOp.SUM, terms))

    def _divided(self, x: Array) -> Array:
        return _local.divide(x, self.members if self.total is None else self.total)


def gathered(x: Array, axis: Any, dim: int, stack: bool) -> Array:
    """All members' `x`. Where `shard_map` checks that, it knows that they all have the same."""
    to = "invarying" if varies(x, axis) else "varying"
    return bit_exact(lambda bits: lax.all_gather(bits, axis, axis=dim, tiled=not stack, to=to), x)


def varies(x: Array, axis: Any) -> bool:
    """Whether `shard_map` tracks which values differ along this axis, and `x` may."""
    aval: Any = jax.typeof(x)
    axes = aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma
    return not axes.isdisjoint(axis if isinstance(axis, tuple) else [axis])


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def from_root(axis: Any, root: int, x: Array) -> Array:
    """The `x` of `root`. Its bits are added to zeros, since a float's -0 or NaN would change."""
    if jnp.iscomplexobj(x):
        return lax.complex(from_root(axis, root, x.real), from_root(axis, root, x.imag))
    if x.dtype == bool:
        return from_root(axis, root, x.astype(np.uint8)).astype(bool)
    bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    return lax.bitcast_convert_type(_only_root(axis, root, bits), x.dtype)


@from_root.defjvp
def _from_root_jvp(axis: Any, root: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    return from_root(axis, root, x), _only_root(axis, root, tangent) if _is_inexact(x) else tangent


def _only_root(axis: Any, root: int, x: Array) -> Array:
    total: Array = lax.psum(jnp.where(lax.axis_index(axis) == root, x, 0), axis)
    return total


def _is_inexact(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _weighed(x: Array, factor: Array) -> Array:
    return jnp.where(factor > 0, x * factor, 0)


def _mean_of_integers(terms: list[Array]) -> Array:
    """Truncated towards zero. Each term is divided first, so that no sum wraps."""
    dtype, count = terms[0].dtype, len(terms)
    wide = [term.astype(np.int32) if dtype.itemsize < 4 else term for term in terms]
    rest = sum(term % count for term in wide)
    floor: Array = sum(term // count for term in wide) + rest // count  # type: ignore[assignment]
    return (floor + ((floor < 0) & (rest % count != 0))).astype(dtype)
