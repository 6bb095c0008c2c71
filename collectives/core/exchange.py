"""What every operation comes down to: pieces of sources go to pieces of targets."""

from itertools import accumulate
from typing import NamedTuple, TypeAlias

from collectives.core.call import Call, Leaf, row_of
from collectives.core.dtypes import DType
from collectives.core.reductions import ReduceOp
from collectives.core.rules import piece_shape
from collectives.core.specs import Shape

Box: TypeAlias = tuple[tuple[int, int], ...]  # start and stop in each dim


class Piece(NamedTuple):
    array: int  # a position among the exchange's sources, or among its targets
    box: Box

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, stop) for start, stop in self.box)


class Transfer(NamedTuple):
    """Pieces of one shape, but for dims of length 1, and never empty.

    The one source, or the fold of the sources, is written to each target.
    """

    sources: tuple[Piece, ...]
    targets: tuple[Piece, ...]


class Exchange(NamedTuple):
    dtype: DType
    op: ReduceOp | None
    sources: tuple[Shape, ...]
    targets: tuple[Shape, ...]
    transfers: tuple[Transfer, ...]


def lower(call: Call, leaf: Leaf) -> Exchange:
    """The exchange that carries out one leaf of a call."""
    folds = row_of(call).combine == "fold"
    starts = [(0, *accumulate(row)) for row in leaf.sizes]

    def taken(sender: int, receiver: int) -> Piece:
        shape = leaf.sources[sender].shape
        if leaf.split_dim is None:
            return Piece(sender, _box(shape))
        return Piece(sender, _box(shape, leaf.split_dim, *starts[sender][receiver : receiver + 2]))

    # Receivers of the same pieces share a transfer, so that these are read and folded once.
    receiving: dict[tuple[Piece, ...], list[Piece]] = {}
    whole = None
    for position, (receiver, target) in enumerate(zip(call.receivers, leaf.targets)):
        senders = call.senders_to(receiver)
        if leaf.concat_dim is not None:
            start = 0
            for sender in senders:
                stop = start + piece_shape(leaf, sender, receiver)[leaf.concat_dim]
                place = Piece(position, _box(target.shape, leaf.concat_dim, start, stop))
                receiving.setdefault((taken(sender, receiver),), []).append(place)
                start = stop
            continue
        if whole is None or leaf.split_dim is not None or not folds:
            whole = receiving.setdefault(tuple(taken(each, receiver) for each in senders), [])
        whole.append(Piece(position, _box(target.shape)))

    transfers = tuple(
        Transfer(sources, tuple(targets))
        for sources, targets in receiving.items()
        if all(start < stop for start, stop in sources[0].box)
    )
    sources, targets = (tuple(spec.shape for spec in side) for side in (leaf.sources, leaf.targets))
    return Exchange(leaf.dtype, leaf.op, sources, targets, transfers)


def _box(shape: Shape, dim: int | None = None, start: int = 0, stop: int = 0) -> Box:
    return tuple((start, stop) if each == dim else (0, length) for each, length in enumerate(shape))
