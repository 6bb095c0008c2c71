"""Exchanges in NumPy, with the kernel's bits: for rare folds, and where there is no kernel."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from collectives.core.dtypes import Array, Kind, accumulator, kind_of
from collectives.core.exchange import Exchange, Piece
from collectives.core.reductions import ReduceOp
from collectives.core.specs import Shape
from collectives.core.weights import Weights

_BLOCK = 1 << 15  # elements: temporaries stay in the cache, and memory stays bounded
_UFUNCS: dict[ReduceOp, np.ufunc] = {
    ReduceOp.SUM: np.add,
    ReduceOp.MEAN: np.add,
    ReduceOp.PROD: np.multiply,
    ReduceOp.MIN: np.minimum,
    ReduceOp.MAX: np.maximum,
    ReduceOp.AND: np.bitwise_and,
    ReduceOp.OR: np.bitwise_or,
    ReduceOp.XOR: np.bitwise_xor,
}


def run_exchange(
    exchange: Exchange, sources: Sequence[Array], targets: Sequence[Array], weights: Weights | None
) -> None:
    for transfer in exchange.transfers:
        inputs = [_view(sources, piece) for piece in transfer.sources]
        outputs = [_view(targets, piece) for piece in transfer.targets]
        for block in _blocks(inputs[0].shape):
            terms = [array[block] for array in inputs]
            result = terms[0] if exchange.op is None else fold(exchange.op, terms, weights)
            for output in outputs:
                output[block] = result


def _view(arrays: Sequence[Array], piece: Piece) -> Array:
    """The piece without its dims of length 1, but with at least one dim."""
    return np.atleast_1d(arrays[piece.array][piece.index_in_array].squeeze())


def _blocks(shape: Shape) -> Iterator[tuple[Any, ...]]:
    row = math.prod(shape[1:])
    if row > _BLOCK:
        return ((i, *rest) for i in range(shape[0]) for rest in _blocks(shape[1:]))
    step = _BLOCK // row
    return ((slice(start, start + step),) for start in range(0, shape[0], step))


def fold(op: ReduceOp, terms: Sequence[Array], weights: Weights | None = None) -> Array:
    """The reference fold of arrays of one shape and dtype, as a new array."""
    kind = kind_of(terms[0].dtype)
    with np.errstate(all="ignore"):
        if kind is Kind.FLOAT:
            return _fold_floats(op, terms, weights)
        if kind is Kind.COMPLEX:
            return _fold_complex(op, terms, weights)
        if op is ReduceOp.MEAN:
            return _integer_mean(terms, weights)
        if kind is Kind.BOOL:
            terms = [term.view(np.uint8) != 0 for term in terms]
        return np.array(functools.reduce(_UFUNCS[op], terms))


def _fold_floats(op: ReduceOp, terms: Sequence[Array], weights: Weights | None) -> Array:
    dtype = terms[0].dtype
    wide = accumulator(dtype)
    terms = [term.astype(wide, copy=False) for term in terms]
    divisor: float = len(terms)
    if op is ReduceOp.MEAN and weights:
        terms = [term * wide.type(w) for term, w in weights.counted([*zip(terms, weights.factors)])]
        divisor = weights.total
    total = terms[0]
    for term in terms[1:]:
        combined = _UFUNCS[op](total, term)
        if op in (ReduceOp.MIN, ReduceOp.MAX):  # -0 is less than +0
            keep = np.signbit(total) == (op is ReduceOp.MIN)
            combined = np.where(total == term, np.where(keep, total, term), combined)
        total = combined
    if op is ReduceOp.MEAN:
        total = total / wide.type(divisor)
    return np.where(np.isnan(total), wide.type(np.nan), total).astype(dtype, copy=False)


def _fold_complex(op: ReduceOp, terms: Sequence[Array], weights: Weights | None) -> Array:
    result = np.empty(terms[0].shape, terms[0].dtype)
    reals, imags = [term.real for term in terms], [term.imag for term in terms]
    if op is ReduceOp.PROD:
        # Written out, because NumPy's complex product rounds differently from one CPU to the next.
        a, b = reals[0], imags[0]
        for c, d in zip(reals[1:], imags[1:]):
            a, b = a * c - b * d, a * d + b * c
        reals, imags = [a], [b]
    result.real = _fold_floats(op, reals, weights)
    result.imag = _fold_floats(op, imags, weights)
    return result


def _integer_mean(terms: Sequence[Array], weights: Weights | None) -> Array:
    dtype = terms[0].dtype
    factors = weights.whole() if weights else [1] * len(terms)
    divisor = sum(factors)
    largest = max(1, *(max(-int(term.min()), int(term.max())) for term in terms))
    exact = np.int64 if largest * divisor < 2**63 else object
    total: Any = sum(term.astype(exact) * factor for term, factor in zip(terms, factors))
    quotient = abs(total) // divisor
    return np.asarray(np.where(total < 0, -quotient, quotient), dtype)
