"""The sum, the residual and the norm in host memory: in the kernel, or with its bits in NumPy."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from collectives.core.dtypes import Array, DType, accumulator

try:
    import _collectives_kernel as kernel
    import _collectives_norm as compiled
except ImportError:
    compiled = None

_LANES = 32  # as in native/rows.h
_BLOCK = 1 << 15  # elements that NumPy takes at a time, so that its temporaries stay in the cache


class Receiver(NamedTuple):
    """What one member adds to the sum and scales it by, and the dense arrays for its results."""

    residual: Array | None
    scale: Array
    normed: Array
    new_residual: Array


def normalise(terms: Sequence[Array], receivers: Sequence[Receiver], eps: float) -> None:
    if terms[0].size:
        (_in_kernel if compiled else _in_numpy)(terms, receivers, terms[0].shape[-1], eps)


def _in_kernel(
    terms: Sequence[Array], receivers: Sequence[Receiver], width: int, eps: float
) -> None:
    given = [*terms, *(array for each in receivers for array in each[:2] if array is not None)]
    sources = list(map(np.ascontiguousarray, given))
    targets = [array for each in receivers for array in each[2:]]
    elements = [_element(array.dtype) for array in sources + targets]
    sizes = len(terms), terms[0].size // width, width
    compiled.run(sources, targets, elements, *sizes, eps, kernel.variant(), kernel.threads())


@functools.cache
def _element(dtype: DType) -> Any:
    return kernel.Element[dtype.name]


@np.errstate(all="ignore")
def _in_numpy(
    terms: Sequence[Array], receivers: Sequence[Receiver], width: int, eps: float
) -> None:
    wide, step = accumulator(terms[0].dtype), max(1, _BLOCK // width)
    terms = [term.reshape(-1, width) for term in terms]
    receivers = [
        Receiver._make(None if array is None else array.reshape(-1, width) for array in each)
        for each in receivers
    ]
    for rows in (slice(start, start + step) for start in range(0, len(terms[0]), step)):
        total = functools.reduce(np.add, (term[rows].astype(wide) for term in terms))
        for residual, scale, normed, new_residual in receivers:
            added = total if residual is None else total + residual[rows].astype(wide)
            factor = 1 / np.sqrt(_sum_of_squares(added) / width + eps)
            new_residual[rows] = _one_nan(added)
            normed[rows] = _one_nan(added * factor * scale.astype(wide))


def _sum_of_squares(rows: Array) -> Array:
    """In the kernel's order: lane by lane, then the lanes by halves."""
    count, width = rows.shape
    squares = np.zeros((count, width + -width % _LANES), rows.dtype)
    np.square(rows, out=squares[:, :width])
    lanes: Array = squares.reshape(count, -1, _LANES).sum(axis=1)
    while half := lanes.shape[1] // 2:
        lanes = lanes[:, :half] + lanes[:, half:]
    return lanes


def _one_nan(array: Array) -> Array:
    return np.where(np.isnan(array), np.nan, array)
