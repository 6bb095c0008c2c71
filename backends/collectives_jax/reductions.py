"""Reductions over a mapped axis, with the library's meanings where XLA's differ."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from collectives import ReduceOp
from collectives_jax.local import JaxLocal, bit_exact, is_narrow_float
from collectives_jax.tpu import Function, by_platform, in_halves, is_pair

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
        # XLA's min and max drop NaN, and it has no other reductions but the sum.
        summed = self.op is ReduceOp.SUM or (self.op is ReduceOp.MEAN and _is_inexact(x))
        if not summed or self.in_order:
            return self._fold_shares(x)
        if is_narrow_float(x.dtype):
            # XLA adds these in their own precision. A fold of shares sends half the bytes of a sum
            # in float32, but took a TPU's compiler 40 times as long as a plain sum.
            return by_platform(x, self._sum_in_float32, self._fold_shares)
        if is_pair(x.dtype) and not _is_inexact(x):  # halves that are added apart lose the carry
            return by_platform(x, self._fold_shares, self._sum)
        return self._sum(x)

    def _sum(self, x: Array) -> Array:
        if self.factors is not None:
            x = _weighed(x, self.factors[lax.axis_index(self.axis)])
        add: Function = partial(lax.psum, axis_name=self.axis)
        if (dim := self.split_dim) is not None:
            add = partial(lax.psum_scatter, axis_name=self.axis, scatter_dimension=dim, tiled=True)
        x = in_halves(add, x) if _is_inexact(x) else add(x)
        return self._divided(x) if self.op is ReduceOp.MEAN else x

    def _sum_in_float32(self, x: Array) -> Array:
        return self._sum(x.astype(np.float32)).astype(x.dtype)

    def _fold_shares(self, x: Array) -> Array:
        """Each member gets one share of every member, and folds them."""
        if self.split_dim is not None:
            return self._own_share(x, self.split_dim)
        if not x.ndim:
            return self._fold_shares(x[None])[0]
        # Cut along the dim that needs the least padding. To flatten, a TPU lays all out anew.
        padding = [-length % self.members for length in x.shape]
        dim = min(range(x.ndim), key=lambda d: padding[d] / max(1, x.shape[d]))
        padded = jnp.pad(x, [(0, padding[d] * (d == dim)) for d in range(x.ndim)])
        whole = gathered(self._own_share(padded, dim), self.axis, dim, False)
        return lax.slice_in_dim(whole, 0, x.shape[dim], axis=dim)

    def _own_share(self, x: Array, dim: int) -> Array:
        shares = moved(lambda bits: lax.all_to_all(bits, self.axis, dim, dim, tiled=True), x)
        shares = shares.astype(np.float32) if is_narrow_float(x.dtype) else shares
        return self._fold(jnp.split(shares, self.members, dim)).astype(x.dtype)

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


def moved(collective: Function, x: Array) -> Array:
    """Run a collective that only moves elements, so that every platform keeps their bits."""
    return in_halves(partial(bit_exact, collective), x)


def gathered(x: Array, axis: Any, dim: int, stack: bool) -> Array:
    """All members' `x`. Where `shard_map` checks that, it knows that they all have the same."""
    to = "invarying" if varies(x, axis) else "varying"
    return moved(lambda bits: lax.all_gather(bits, axis, axis=dim, tiled=not stack, to=to), x)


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
    return in_halves(lambda y: lax.psum(jnp.where(lax.axis_index(axis) == root, y, 0), axis), x)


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
