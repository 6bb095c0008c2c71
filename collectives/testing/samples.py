"""Values that show faults, and how far a result may lie from the oracle's."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from collectives.core.dtypes import Array, DType, Kind, kind_of
from collectives.core.specs import Shape
from collectives.testing import oracle


def any_bits(random: np.random.Generator, shape: Shape, dtype: DType) -> Array:
    """Every bit pattern may occur, NaN payloads and subnormals included: values for moves."""
    top = 2 if kind_of(dtype) is Kind.BOOL else 256
    count = int(np.prod(shape, dtype=int)) * dtype.itemsize
    return random.integers(top, size=count, dtype=np.uint8).view(dtype).reshape(shape)


def operands(random: np.random.Generator, shape: Shape, dtype: DType) -> Array:
    """Values for folds: integers of the whole range, and floats of either sign near 1."""
    kind = kind_of(dtype)
    if kind in (Kind.BOOL, Kind.INT):
        return any_bits(random, shape, dtype)

    def near_one() -> Array:
        values = random.uniform(-0.5, 0.5, shape)
        return np.asarray(values + np.copysign(0.75, values))

    return np.asarray(near_one() + 1j * near_one() if kind is Kind.COMPLEX else near_one(), dtype)


def rounding_bound(
    members: Sequence[Array], op: str, weights: Sequence[float] | None = None
) -> float:
    """What folding in another order, and rounding at each step, can change an element by."""
    dtype = members[0].dtype
    if kind_of(dtype) in (Kind.BOOL, Kind.INT) or op not in ("sum", "prod", "mean"):
        return 0.0
    magnitudes = [np.abs(_wide(member)) for member in members]
    largest = np.array([each.max(initial=0, where=np.isfinite(each)) for each in magnitudes])
    reach = oracle.fold(list(largest[:, None]), op, weights).item()
    return float(len(members) * float(ml_dtypes.finfo(dtype).eps) * reach)


def wrong_elements(got: Array, want: Array, bound: float | None = None) -> Array:
    """A flat mask. With no `bound` the bits must be equal; with one, any NaN equals any other."""
    if bound is None or kind_of(want.dtype) in (Kind.BOOL, Kind.INT):
        word = np.dtype(f"u{min(want.dtype.itemsize, 8)}")
        differing = got.flatten().view(word) != want.flatten().view(word)
        return np.asarray(differing.reshape(want.size, want.itemsize // word.itemsize).any(1))
    got, want = _wide(got.ravel()), _wide(want.ravel())
    with np.errstate(all="ignore"):
        right = (got == want) | (np.abs(got - want) <= bound) | (np.isnan(got) & np.isnan(want))
    return np.asarray(~right)


def _wide(array: Array) -> Array:
    return array.astype(np.float32) if array.itemsize < 4 else array
