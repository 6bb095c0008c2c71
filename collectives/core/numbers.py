"""Python numbers as members. They behave as in Python: ints never wrap, and mix with floats."""

import cmath
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from collectives.core.call import Leaf
from collectives.core.dtypes import DType
from collectives.core.errors import ArgumentError
from collectives.core.reductions import ReduceOp
from collectives.core.specs import Device
from collectives.core.weights import Weights

Number: TypeAlias = bool | int | float | complex

PYTHON = Device("python")
# In the order in which Python promotes.
NUMBER_DTYPES: dict[type, DType] = {
    bool: np.dtype(np.bool_),
    int: np.dtype(np.int64),
    float: np.dtype(np.float64),
    complex: np.dtype(np.complex128),
}


def dtype_of_numbers(dtypes: Sequence[DType], op: ReduceOp | None) -> DType:
    dtype = max(dtypes, key=list(NUMBER_DTYPES.values()).index)
    return NUMBER_DTYPES[float] if op is ReduceOp.MEAN and dtype == NUMBER_DTYPES[int] else dtype


def stays_in_python(leaf: Leaf) -> bool:
    """Whether a leaf is worked out on Python numbers, with no array, so that ints never wrap.

    A static leaf is too.
    """
    if leaf.stack or any(source.device is not PYTHON for source in leaf.sources):
        return False
    return not leaf.dtype.itemsize or leaf.dtype == dtype_of_numbers(
        [source.dtype for source in leaf.sources], leaf.op
    )


def check_fits(number: Number, dtype: DType) -> None:
    """Refuse a number that is out of the range of the tensors beside it."""
    with np.errstate(all="ignore"):
        try:
            held = np.array(number, dtype).item()
            fits = (
                cmath.isfinite(held)
                if cmath.isfinite(number)
                else held == number or number != number
            )
        except OverflowError:
            fits = False
    if not fits:
        raise ArgumentError(
            f"the Python number {number} does not fit in {dtype}, the dtype of the tensors beside "
            "it. Give the call a wider dtype=."
        )


def number_result(
    leaf: Leaf, values: Sequence[Number], sender: int, weights: Weights | None
) -> Number:
    """The result of such a leaf: the reduction of `values`, or in a move, that of `sender`."""
    return _reduce(leaf.op, values, leaf.dtype, weights) if leaf.op else values[sender]


def _extreme(choose: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """As on tensors, NaN wins and -0.0 is less than 0.0."""

    def of_two(a: Any, b: Any) -> Any:
        if a != a or b != b:
            return math.nan
        return choose(a, b, key=lambda x: math.copysign(1, x)) if a == b == 0 else choose(a, b)

    return of_two


_COMBINE: dict[ReduceOp, Callable[[Any, Any], Any]] = {
    ReduceOp.SUM: operator.add,
    ReduceOp.MEAN: operator.add,
    ReduceOp.PROD: operator.mul,
    ReduceOp.MIN: _extreme(min),
    ReduceOp.MAX: _extreme(max),
    ReduceOp.AND: operator.and_,
    ReduceOp.OR: operator.or_,
    ReduceOp.XOR: operator.xor,
}


def _reduce(
    op: ReduceOp, values: Sequence[Number], dtype: DType, weights: Weights | None
) -> Number:
    """The left fold of `values`, as the Python type that `dtype` stands for."""
    number_type = next(each for each, its in NUMBER_DTYPES.items() if its == dtype)
    divisor: float = len(values)
    try:
        if op is ReduceOp.MEAN and weights:
            values = [w * value for w, value in weights.counted([*zip(weights.factors, values)])]
            divisor = weights.total
        total = functools.reduce(_COMBINE[op], values)
        result: Number = number_type(total / divisor if op is ReduceOp.MEAN else total)
    except OverflowError as error:
        raise ArgumentError("a Python int is too large to become a float.") from error
    return math.nan if number_type is float and result != result else result  # as the kernel's
