"""Pieces of arrays as the flat bytes that links move, with no copy where a piece is dense."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from collectives.core.dtypes import Array, DType
from collectives.core.exchange import Exchange, Piece, Transfer
from collectives.core.reductions import ReduceOp
from collectives.core.specs import Device, Shape, TensorSpec
from collectives.engines.host.pool import array_maker
from collectives.engines.host.program import Program

BYTE = np.dtype(np.uint8)
SMALL_LEAF = 64 << 10  # smaller ones are packed together, to save messages
_HOST = Device("numpy")


@lru_cache(maxsize=256)
def program(dtype: DType, shape: Shape, op: ReduceOp | None, count: int, weighted: bool) -> Program:
    """A fold of `count` arrays of this shape into one, or with no `op`, a copy."""
    box = tuple((0, length) for length in shape)
    transfer = Transfer(tuple(Piece(i, box) for i in range(count)), (Piece(0, box),))
    return Program([Exchange(dtype, op, (shape,) * count, (shape,), (transfer,))], weighted)


def copy(target: Array, source: Array) -> None:
    """Between arrays whose shapes differ at most in dims of length 1."""
    source = source.reshape(target.shape)
    if target.nbytes < SMALL_LEAF:
        target[...] = source
    else:
        program(target.dtype, target.shape, None, 1, False).run([source], [target])


def room(nbytes: int) -> Array:
    """Temporary bytes. Sizes are rounded up, so that the pool keeps few kinds of block."""
    return array_maker(TensorSpec((1 << (nbytes - 1).bit_length(),), BYTE, _HOST))()[:nbytes]


class Parcel:
    """The bytes of some views, one after another: their own memory if possible, else a buffer."""

    __slots__ = ("_staged", "bytes")

    def __init__(self, views: Sequence[Array], buffer: Array | None = None) -> None:
        self._staged: list[tuple[Array, Array]] = []
        if buffer is None and len(views) == 1 and views[0].flags.c_contiguous:
            self.bytes: Array = views[0].reshape(-1).view(BYTE)
            return
        self.bytes = room(sum(view.nbytes for view in views)) if buffer is None else buffer
        offset = 0
        for view in views:
            self._staged.append((view, np.ndarray(view.shape, view.dtype, self.bytes, offset)))
            offset += view.nbytes

    def packed(self) -> Array:
        for view, staged in self._staged:
            copy(staged, view)
        return self.bytes

    def unpack(self) -> None:
        for view, staged in self._staged:
            copy(view, staged)
