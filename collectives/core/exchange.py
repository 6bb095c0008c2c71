"""What every operation comes down to: pieces of sources go to pieces of targets."""

import math
from collections.abc import Hashable
from functools import cache
from itertools import accumulate
from types import EllipsisType
from typing import NamedTuple, TypeAlias

import numpy as np

from collectives.core.call import Call, Leaf, senders_of
from collectives.core.dtypes import Array, DType
from collectives.core.reductions import ReduceOp
from collectives.core.rules import piece_shape
from collectives.core.specs import Shape

Box: TypeAlias = tuple[tuple[int, int], ...]  # start and stop in each dim
Index: TypeAlias = tuple[slice | EllipsisType, ...]


class Piece(NamedTuple):
    array: int  # a position among the exchange's sources, or among its targets
    box: Box

    @property
    def index_in_array(self) -> Index:
        """Selects the piece as a view, even from an array of no dims."""
        return *(slice(start, stop) for start, stop in self.box), ...


class Transfer(NamedTuple):
    """Pieces of one shape, but for dims of length 1, and never empty.

    The one source, or the reduction of the sources, is written to each target.
    """

    sources: tuple[Piece, ...]
    targets: tuple[Piece, ...]


class Exchange(NamedTuple):
    """Transfers between source arrays and target arrays of these shapes.

    With no ranks, all the arrays are held here. `fill` goes wherever in a target no piece does.
    """

    dtype: DType
    op: ReduceOp | None
    sources: tuple[Shape, ...]
    targets: tuple[Shape, ...]
    transfers: tuple[Transfer, ...]
    source_ranks: tuple[int, ...] = ()
    target_ranks: tuple[int, ...] = ()
    fill: Array | None = None

    def transposed(self) -> "Exchange":
        """The adjoint: each piece goes back, and pieces that were copies of one are summed."""
        transfers = tuple(Transfer(each.targets, each.sources) for each in self.transfers)
        op = ReduceOp.SUM if any(len(each.sources) > 1 for each in transfers) else None
        ranks, zero = (self.target_ranks, self.source_ranks), np.zeros((), self.dtype)
        return Exchange(self.dtype, op, self.targets, self.sources, transfers, *ranks, zero)


def lower(call: Call, leaf: Leaf, rank: int | None = None) -> Exchange:
    """The exchange that carries out one leaf of a call.

    With `rank`, it has only the pieces that this rank sends or receives, which are linear in the
    number of ranks. Where a piece lies within another rank's target is then left out.
    """
    starts = cache(lambda sender: (0, *accumulate(leaf.sizes[sender])))
    ranks, receivers, dim = senders_of(call), call.receivers, leaf.concat_dim
    own = ranks.index(rank) if rank in ranks else -1
    # Receivers of the same pieces share a transfer, so that these are read and reduced once.
    transfers: dict[Hashable, tuple[tuple[Piece, ...], list[Piece]]] = {}

    def taken(sender: int, receiver: int) -> Piece:
        shape = leaf.sources[sender].shape
        if leaf.split_dim is None:
            return Piece(sender, whole(shape))
        return Piece(sender, _slab(shape, leaf.split_dim, *starts(sender)[receiver : receiver + 2]))

    def add(senders: range, receiver: int, target: Piece) -> None:
        key = senders, None if leaf.split_dim is None else receiver
        if key not in transfers:
            transfers[key] = tuple(taken(sender, receiver) for sender in senders), []
        transfers[key][1].append(target)

    for position, (receiver, target) in enumerate(zip(receivers, leaf.targets)):
        senders, start = call.senders_to(receiver), 0
        if rank not in (None, receiver):
            senders = range(own, own + (own in senders))
        if dim is None and senders:
            add(senders, receiver, Piece(position, whole(target.shape)))
        elif dim is not None:
            for sender in senders:
                stop = start + piece_shape(leaf, sender, receiver)[dim]
                place = Piece(position, _slab(target.shape, dim, start, stop))
                add(range(sender, sender + 1), receiver, place)
                start = stop

    kept = tuple(Transfer(by, tuple(to)) for by, to in transfers.values() if volume(by[0].box))
    sources, targets = (tuple(spec.shape for spec in side) for side in (leaf.sources, leaf.targets))
    exchange = Exchange(leaf.dtype, leaf.op, sources, targets, kept)
    return (
        exchange if rank is None else exchange._replace(source_ranks=ranks, target_ranks=receivers)
    )


def whole(shape: Shape) -> Box:
    return tuple((0, length) for length in shape)


def extents(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    return math.prod(extents(box))


def _slab(shape: Shape, dim: int, start: int, stop: int) -> Box:
    return tuple((start, stop) if each == dim else (0, length) for each, length in enumerate(shape))
