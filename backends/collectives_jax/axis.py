"""`Group`'s collectives on an axis of `shard_map` or `vmap`, lowered to `lax`."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from collectives import (
    ArgumentError,
    OutOfRangeError,
    ReduceOp,
    UnsupportedError,
    as_dtype,
    emulated,
)
from collectives_jax.local import bit_exact, is_narrow_float
from collectives_jax.reductions import Reduction, from_root, gathered, moved, varies
from collectives_jax.tpu import by_platform, refused_on_tpu

_ON_BOOLS = {"min": ReduceOp.AND, "all": ReduceOp.AND, "max": ReduceOp.OR, "any": ReduceOp.OR}


def axis_group(name: Hashable) -> "AxisGroup":
    """The group of the positions along this axis. Call it inside `shard_map` or `vmap`.

    >>> from collectives_jax.interop import axis_group
    >>> jax.vmap(lambda x: axis_group("i").all_reduce(x, "max"), axis_name="i")(jnp.arange(3))
    Array([2, 2, 2], dtype=int32)
    """
    return AxisGroup(name)


class AxisGroup:
    """The positions along a mapped axis, with the operations and meanings of a `Group`.

    All positions run one program. So `rank` is a tracer, splits must be even, and where a `Group`
    gives None to all but the root, every position gets the root's result.
    """

    def __init__(self, name: Hashable) -> None:
        try:
            self.size: int = lax.axis_size(name)
        except NameError:
            raise ArgumentError(
                f"there is no axis {name!r} here. Call axis_group inside a shard_map or a vmap "
                "that names it."
            ) from None
        self._axis = name

    @property
    def rank(self) -> Array:
        """This position's index."""
        return lax.axis_index(self._axis)

    @property
    def is_main(self) -> Array:
        """Whether this is position 0."""
        return self.rank == 0

    def all_reduce(
        self,
        x: Any,
        op: Any = "sum",
        *,
        weight: Any = None,
        deterministic: bool = False,
        grad: str = "sum",
        dtype: object = None,
    ) -> Any:
        """As `Group.all_reduce`."""
        fold = partial(self._fold, op, None, self._weights(weight, op), deterministic)
        return self._counted(self._each("all_reduce", fold, x, dtype, op=op), grad)

    def reduce(self, x: Any, op: Any = "sum", *, root: int = 0, **options: Any) -> Any:
        """As `all_reduce`."""
        self._check_root(root)
        return self.all_reduce(x, op, **options)

    def reduce_scatter(
        self,
        x: Any,
        dim: int = 0,
        op: Any = "sum",
        *,
        weight: Any = None,
        deterministic: bool = False,
        dtype: object = None,
    ) -> Any:
        """As `Group.reduce_scatter`."""
        weights = self._weights(weight, op)

        def fold(leaf: Array) -> Array:
            return self._fold(op, self._split_dim(leaf, dim), weights, deterministic, leaf)

        return self._each("reduce_scatter", fold, x, dtype, dim=dim, op=op)

    def all_gather(
        self, x: Any, dim: int = 0, *, stack: bool = False, grad: str = "sum", dtype: object = None
    ) -> Any:
        """As `Group.all_gather`."""

        def gather(leaf: Array) -> Array:
            return gathered(leaf, self._axis, dim % (leaf.ndim + stack), stack)

        return self._counted(self._each("all_gather", gather, x, dtype, dim=dim, stack=stack), grad)

    def gather(self, x: Any, dim: int = 0, *, root: int = 0, **options: Any) -> Any:
        """As `all_gather`."""
        self._check_root(root)
        return self.all_gather(x, dim, **options)

    def all_to_all(
        self, x: Any, split_dim: int = 0, concat_dim: int = 0, *, dtype: object = None
    ) -> Any:
        """As `Group.all_to_all`."""

        def swap(leaf: Array) -> Array:
            dims = self._split_dim(leaf, split_dim), concat_dim % leaf.ndim
            return moved(lambda bits: lax.all_to_all(bits, self._axis, *dims, tiled=True), leaf)

        return self._each("all_to_all", swap, x, dtype, split_dim=split_dim, concat_dim=concat_dim)

    def broadcast(self, x: Any, root: int = 0, *, dtype: object = None) -> Any:
        """As `Group.broadcast`. Every position passes an `x`."""
        self._check_root(root)
        return self._each("shift", partial(from_root, self._axis, root), x, dtype)

    def scatter(self, x: Any, dim: int = 0, *, root: int = 0, dtype: object = None) -> Any:
        """As `Group.scatter`. Every position passes an `x`."""
        self._check_root(root)

        def roots(leaf: Array) -> Array:
            return bit_exact(lambda bits: jnp.split(bits, self.size, dim)[root], leaf)

        return jax.tree.map(roots, self.all_to_all(x, dim, dim, dtype=dtype))

    def shift(
        self, x: Any, offset: int = 1, *, wrap: bool = True, dtype: object = None, fill: Any = None
    ) -> Any:
        """As `Group.shift`. Without `wrap`, it needs a `fill`."""
        if not wrap and fill is None:
            raise ArgumentError("shift: no position on an axis can get None. Pass fill=.")
        if isinstance(self._axis, tuple) and self._axis[1:]:  # `ppermute` has an order of its own
            raise UnsupportedError("shift: it takes one axis, not a tuple of them.")

        def move(leaf: Array) -> Array:
            pairs = [(sender, (sender + offset) % self.size) for sender in range(self.size)]
            got = moved(lambda bits: lax.ppermute(bits, self._axis, pairs), leaf)
            if wrap and fill is None:
                return got
            (element,) = emulated.shift([np.zeros((), leaf.dtype)], wrap=wrap, fill=fill)
            has_sender = (self.rank >= offset) & (self.rank < self.size + offset)
            return bit_exact(lambda x, y: jnp.where(has_sender, x, y), got, jnp.asarray(element))

        return self._each("shift", move, x, dtype, offset=offset)

    def replicate(self, x: Any) -> Any:
        """As `Group.replicate`."""
        # `shard_map` itself sums the gradients of what it knows to be the same everywhere.
        if varies(self.rank, self._axis):
            return x
        return _with_backward(x, lambda gradients: self.all_reduce(gradients, grad="replicated"))

    def barrier(self) -> None:
        """Nothing, since one program runs on all positions."""

    def _each(
        self, operation: str, run: Callable[[Array], Array], x: Any, dtype: object, **options: Any
    ) -> Any:
        """`run` on each leaf, once the same call on a list has checked the arguments."""

        def checked(value: Any) -> Array:
            leaf = jnp.asarray(value)
            stand_in = np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)
            emulated.explain(operation, [stand_in], dtype=dtype, **options)
            # Under `vmap`, `lax.all_to_all` is wrong for a value that is not mapped.
            leaf = bit_exact(lambda bits: jnp.where(self.rank >= 0, bits, bits), leaf)
            return run(refused_on_tpu(leaf if dtype is None else leaf.astype(as_dtype(dtype))))

        return jax.tree.map(checked, x)

    def _weights(self, weight: Any, op: Any) -> Array | None:
        if weight is None:
            return None
        if ReduceOp(op) is not ReduceOp.MEAN:
            raise ArgumentError(f"weight goes with op='mean', but op is '{ReduceOp(op)}'.")

        def scaled(own: Array) -> Array:
            weights = gathered(own, self._axis, 0, stack=True)
            return weights / 2.0 ** jnp.frexp(lax.stop_gradient(weights.max()))[1]  # which is exact

        own = jnp.asarray(weight, float) + 0 * self.rank
        if own.dtype == np.float32:
            return scaled(own)
        return by_platform(own, lambda x: scaled(x.astype(np.float32)).astype(x.dtype), scaled)

    def _fold(
        self, op: Any, dim: int | None, weights: Array | None, in_order: bool, leaf: Array
    ) -> Array:
        op = _ON_BOOLS.get(ReduceOp(op), ReduceOp(op)) if leaf.dtype == bool else ReduceOp(op)
        if weights is not None and not jnp.issubdtype(leaf.dtype, jnp.inexact):
            raise UnsupportedError('a weighted mean on an axis needs floats. Pass dtype="float32".')
        total = None
        if weights is not None:
            limits = jnp.finfo(np.float32 if is_narrow_float(leaf.dtype) else leaf.dtype)
            if weights.dtype != limits.dtype:  # a tiny weight must not round to zero
                weights = jnp.where(weights > 0, jnp.maximum(weights, limits.tiny), 0)
                weights = weights.astype(limits.dtype)
            total = weights.sum()
        return Reduction(self._axis, self.size, op, dim, weights, total, in_order)(leaf)

    def _split_dim(self, leaf: Array, dim: int) -> int:
        if leaf.shape[dim] % self.size:
            raise UnsupportedError(
                f"a length of {leaf.shape[dim]} cannot be split evenly among the {self.size} "
                "positions of an axis. Pad it first."
            )
        return dim % leaf.ndim

    def _check_root(self, root: int) -> None:
        if not 0 <= root < self.size:
            raise OutOfRangeError(f"root is {root}, but the positions are 0 to {self.size - 1}.")

    def _counted(self, results: Any, grad: str) -> Any:
        """Under "replicated", each position's equal loss counts for its share of one."""
        if grad not in ("sum", "replicated"):
            raise ArgumentError(f"grad is {grad!r}, but must be 'sum' or 'replicated'.")
        if grad == "sum" or varies(self.rank, self._axis):
            return results
        return _with_backward(results, lambda each: self.replicate(each) / self.size)


def _with_backward(tree: Any, backward: Callable[[Array], Array]) -> Any:
    """The same values, whose gradients go through `backward`."""
    identity = jax.custom_vjp(lambda leaf: leaf)
    identity.defvjp(lambda leaf: (identity(leaf), None), lambda _, gradient: (backward(gradient),))
    leaves = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(
        lambda x: identity(x) if jnp.issubdtype(x.dtype, jnp.inexact) else x, leaves
    )
