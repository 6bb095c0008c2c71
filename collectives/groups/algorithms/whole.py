"""Small calls: each rank puts all that it gives in its frame, and each takes what it needs."""

from collections.abc import Sequence

import numpy as np

from collectives.core.call import Call, Leaf
from collectives.core.dtypes import Array
from collectives.core.exchange import Exchange, Transfer, lower
from collectives.core.weights import Weights
from collectives.engines.host.program import Program
from collectives.transports.wire import aligned


def lay_out(leaves: Sequence[Leaf], source: int, start: int) -> list[int]:
    """Where each leaf of one source begins in its frame, and where the last one ends."""
    offsets = [start]
    for leaf in leaves:
        offsets.append(aligned(offsets[-1] + leaf.sources[source].size * leaf.dtype.itemsize, 16))
    return offsets


class Whole:
    def __init__(
        self, call: Call, rank: int, senders: Sequence[int], layouts: Sequence[list[int]]
    ) -> None:
        places = [
            (sender, spec.shape, leaf.dtype, layout[index])
            for index, leaf in enumerate(call.leaves)
            for sender, spec, layout in zip(senders, leaf.sources, layouts)
        ]
        self._written = [place[1:] for place in places if place[0] == rank]
        self._read = places if rank in call.receivers else []
        if self._read:
            position = call.receivers.index(rank)
            own = {leaf: _narrowed(lower(call, leaf), position) for leaf in set(call.leaves)}
            self._program = Program([own[leaf] for leaf in call.leaves], call.weighted)

    def pack(self, frame: Array, arrays: Sequence[Array]) -> None:
        for (shape, dtype, offset), array in zip(self._written, arrays):
            np.ndarray(shape, dtype, frame, offset)[...] = array

    def unpack(
        self, frames: Sequence[Array], targets: list[Array], weights: Weights | None
    ) -> None:
        if self._read:
            sources = [np.ndarray(s, dtype, frames[rank], at) for rank, s, dtype, at in self._read]
            self._program.run(sources, targets, weights)


def _narrowed(exchange: Exchange, position: int) -> Exchange:
    """The part of an exchange that fills one of its targets."""
    transfers = []
    for sources, targets in exchange.transfers:
        if ours := tuple(piece._replace(array=0) for piece in targets if piece.array == position):
            transfers.append(Transfer(sources, ours))
    return exchange._replace(targets=(exchange.targets[position],), transfers=tuple(transfers))
