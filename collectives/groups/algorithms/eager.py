"""The eager protocol: a small payload rides in the frame of the handshake."""

from collections.abc import Sequence

import numpy as np

from collectives.core.call import Call, senders_of
from collectives.core.dtypes import Array
from collectives.core.exchange import Exchange, Transfer, lower
from collectives.engines.host.program import Program
from collectives.runtime.buckets import ALIGNMENT, offsets
from collectives.runtime.invocation import Invocation


class EagerProtocol:
    """Each rank puts all that it gives in its frame, and takes what it needs from the others'.

    `spans` are the bytes of each rank's frame that are free for a payload.
    """

    def __init__(self, call: Call, rank: int, spans: Sequence[range]) -> None:
        self._call, self._rank, self._starts = call, rank, dict[int, list[int]]()
        for source, sender in enumerate(senders_of(call)):
            sizes = (leaf.sources[source].size * leaf.dtype.itemsize for leaf in call.leaves)
            self._starts[sender] = offsets(sizes, spans[sender].start, ALIGNMENT)
        self.fits = all(at[-1] <= spans[sender].stop for sender, at in self._starts.items())
        self.end = self._starts.get(rank, [spans[rank].start])[-1]
        """Where this rank's payload stops."""
        if self.fits:
            self._prepare()

    def _prepare(self) -> None:
        call, rank = self._call, self._rank
        places = [
            (sender, spec.shape, leaf.dtype, starts[index])
            for index, leaf in enumerate(call.leaves)
            for spec, (sender, starts) in zip(leaf.sources, self._starts.items())
        ]
        self._written = [place[1:] for place in places if place[0] == rank]
        self._read = places if rank in call.receivers else []
        if self._read:
            own = {leaf: _into(lower(call, leaf, rank), rank) for leaf in set(call.leaves)}
            self._program = Program([own[leaf] for leaf in call.leaves], call.weighted)

    def pack(self, frame: Array, sources: Sequence[Array]) -> None:
        for (shape, dtype, offset), array in zip(self._written, sources):
            np.ndarray(shape, dtype, frame, offset)[...] = array

    def run(self, sources: Sequence[Array], targets: list[Array], invocation: Invocation) -> None:
        if self._read:
            frames = invocation.frames
            arrays = [np.ndarray(s, dtype, frames[rank], at) for rank, s, dtype, at in self._read]
            self._program.run(arrays, targets, invocation.weights)


def _into(exchange: Exchange, rank: int) -> Exchange:
    """The part of an exchange that fills the target of `rank`, with every source at hand."""
    position, transfers = exchange.target_ranks.index(rank), []
    for sources, targets in exchange.transfers:
        if ours := tuple(piece._replace(array=0) for piece in targets if piece.array == position):
            transfers.append(Transfer(sources, ours))
    target = exchange.targets[position]
    return Exchange(exchange.dtype, exchange.op, exchange.sources, (target,), tuple(transfers))
