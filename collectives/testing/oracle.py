"""The meaning of each operation in plain NumPy. It shares no code with the library.

Each function takes the operation's own arguments, with NumPy arrays as members.
"""

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = Sequence[Array]

_UFUNCS: dict[str, Any] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "any": np.logical_or,
    "all": np.logical_and,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def fold(arrays: Arrays, op: str = "sum", weights: Sequence[float] | None = None) -> Array:
    """The left fold in member order. Narrow floats accumulate in float32, and round once."""
    dtype = arrays[0].dtype
    pairs = [(x, w) for x, w in zip(arrays, weights or [1] * len(arrays)) if w]
    divisor = sum(Fraction(w) for _, w in pairs)
    if op == "mean" and dtype.kind in "iu":
        exact: Any = sum(x.ravel().astype(object) * Fraction(w) for x, w in pairs)
        return np.array([int(value / divisor) for value in exact], dtype).reshape(arrays[0].shape)
    if op == "mean" and dtype.kind == "c":
        result = np.empty_like(arrays[0])
        result.real = fold([x.real for x in arrays], op, weights)
        result.imag = fold([x.imag for x in arrays], op, weights)
        return result
    wide = np.dtype("f4") if dtype.kind not in "iub" and dtype.itemsize < 4 else dtype
    with np.errstate(all="ignore"):
        terms = [x.astype(wide) * wide.type(w) if weights else x.astype(wide) for x, w in pairs]
        total = functools.reduce(_UFUNCS[op], terms)
        return np.asarray(total / wide.type(divisor) if op == "mean" else total).astype(dtype)


def _split(array: Array, parts: int, dim: int, sizes: Sequence[int] | None) -> list[Array]:
    return np.array_split(array, parts if sizes is None else np.cumsum(sizes)[:-1], dim)


def all_reduce(arrays: Arrays, op: str = "sum", *, weights: Any = None) -> list[Array]:
    return [fold(arrays, op, weights)] * len(arrays)


def reduce(arrays: Arrays, op: str = "sum", *, root: int = 0, weights: Any = None) -> Array:
    return fold(arrays, op, weights)


def reduce_scatter(
    arrays: Arrays, dim: int = 0, op: str = "sum", *, sizes: Any = None, weights: Any = None
) -> list[Array]:
    return _split(fold(arrays, op, weights), len(arrays), dim, sizes)


def gather(arrays: Arrays, dim: int = 0, *, root: int = 0, stack: bool = False) -> Array:
    return np.stack(arrays, dim) if stack else np.concatenate(arrays, dim)


def all_gather(arrays: Arrays, dim: int = 0, *, stack: bool = False) -> list[Array]:
    return [gather(arrays, dim, stack=stack)] * len(arrays)


def all_to_all(
    arrays: Arrays, split_dim: int = 0, concat_dim: int = 0, *, sizes: Any = None
) -> list[Array]:
    rows = sizes or [None] * len(arrays)
    shares = [_split(array, len(arrays), split_dim, row) for array, row in zip(arrays, rows)]
    return [np.concatenate(column, concat_dim) for column in zip(*shares)]


def broadcast(array: Array, devices: Sequence[object]) -> list[Array]:
    return [array] * len(devices)


def scatter(
    array: Array, devices: Sequence[object], dim: int = 0, *, sizes: Any = None
) -> list[Array]:
    return _split(array, len(devices), dim, sizes)


def shift(arrays: Arrays, offset: int = 1, *, wrap: bool = True) -> list[Array | None]:
    senders = [member - offset for member in range(len(arrays))]
    return [arrays[i % len(arrays)] if wrap or 0 <= i < len(arrays) else None for i in senders]
