"""`AllToAllV` and `OneWay`: pieces of any sizes go straight from holders to receivers."""

from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import Protocol

import numpy as np

from collectives.core.dtypes import Array
from collectives.core.exchange import Index, Piece, extents
from collectives.plugins.transport import Link, Parcels
from collectives.runtime.buckets import SMALL_ARRAY, FlatBuffer, batches, offsets, scratch
from collectives.runtime.local_exchange import LocalExchange

_Message = list[tuple[int, Index]]  # views of arrays, which travel as one


def round_share(link: Link, splits: bool) -> int:
    """The bytes that may go to one peer in a round. With `splits`, each peer gets other bytes."""
    return max(16, link.round_bytes // (max(1, link.size - 1) if splits else 1) // 16 * 16)


class AllToAllV:
    """Runs a rank's part of an exchange, in rounds of at most `step` bytes to each peer.

    Small pieces are packed together, and those over `piece_bytes` are cut. Each is packed just
    before its turn, which bounds the memory on the way. `ranks` gives the exchange's number for
    each of the link's ranks.
    """

    def __init__(
        self,
        link: Link,
        exchange: LocalExchange,
        step: int,
        ranks: Sequence[int],
        piece_bytes: float = inf,
    ) -> None:
        self._link, self._exchange, self._step = link, exchange, step
        self.rounds = 0
        """How many rounds this rank needs. All ranks must make as many as the one with most."""

        def messages(peers: list[int], pieces: Sequence[Piece]) -> tuple[list[int], list[_Message]]:
            parts = [part for piece in pieces for part in _cut(exchange, piece, piece_bytes)]
            packed = batches(parts, exchange.nbytes, alone_from=SMALL_ARRAY)
            rounds = sum(-(-sum(map(exchange.nbytes, batch)) // step) for batch in packed)
            self.rounds = max(self.rounds, rounds)
            views = [[(each.array, each.index_in_array) for each in batch] for batch in packed]
            return list(map(ranks.index, peers)), views

        self._sends = [messages(peers, pieces) for peers, pieces in exchange.multicasts()]
        self._receives = [messages([peer], pieces) for peer, pieces in exchange.receives.items()]

    def run(self, arrays: Sequence[Array], rounds: int, timeout: float | None) -> None:
        """`arrays` are as `LocalExchange` numbers them. Its copies are left to the caller."""
        sends = [(to, self._parts(messages, arrays, True)) for to, messages in self._sends]
        receives = [(by, self._parts(messages, arrays, False)) for by, messages in self._receives]
        for _ in range(rounds):
            self._link.exchange(_next_of(sends), _next_of(receives), timeout)
        _next_of(receives)  # which unpacks the last ones

    def _parts(
        self, messages: list[_Message], arrays: Sequence[Array], sending: bool
    ) -> Iterator[Array]:
        for message in messages:
            buffer = FlatBuffer([arrays[array][index] for array, index in message])
            flat = buffer.packed() if sending else buffer.bytes
            for start in range(0, flat.size, self._step):
                yield flat[start : start + self._step]
            if not sending:
                buffer.unpack()


def _next_of(streams: Sequence[tuple[list[int], Iterator[Array]]]) -> Parcels:
    parts = [(peers, next(stream, None)) for peers, stream in streams]
    return [(peer, part) for peers, part in parts if part is not None for peer in peers]


class Staged(Protocol):
    """Stands for an array whose pieces are cast, or copied from a device, on their way."""

    def read(self, index: Index, into: Array) -> None: ...

    def write(self, index: Index, values: Array) -> None: ...


class OneWay:
    """An exchange in which one of a link's two ranks only sends, and the other only receives.

    Each round is as full of pieces as `step` allows. They are read into the link's own memory
    where it has some, and written from there, so that a cast or a transpose is the only copy.
    """

    def __init__(self, link: Link, exchange: LocalExchange, step: int) -> None:
        self._link, self._step, self._peer = link, step, 1 - link.rank
        self._sending = bool(exchange.sends)
        pieces = (exchange.sends if self._sending else exchange.receives)[self._peer]
        parts = [part for piece in pieces for part in _cut(exchange, piece, step // 2)]
        self._rounds, dtypes = [], [dtype for _, dtype in exchange.arrays]
        for batch in batches(parts, exchange.nbytes, most_bytes=step):
            *starts, nbytes = offsets(map(exchange.nbytes, batch))
            places = [
                (each.array, each.index_in_array, extents(each.box), dtypes[each.array], start)
                for each, start in zip(batch, starts)
            ]
            self._rounds.append((nbytes, places))

    def run(
        self, arrays: Sequence[Staged], timeout: float | None, check: Callable[[], None]
    ) -> None:
        """`check` is called before each round, and may raise to keep it from the arrays."""
        link, spare = self._link, scratch(self._step)
        for nbytes, places in self._rounds:
            check()
            if self._sending:
                memory = (frame if (frame := link.frame()).size >= nbytes else spare)[:nbytes]
                for array, index, shape, dtype, start in places:
                    arrays[array].read(index, np.ndarray(shape, dtype, memory, start))
                link.exchange([(self._peer, memory)], [], timeout)
            else:
                (memory,) = link.borrow([], [(self._peer, spare[:nbytes])], timeout)
                for array, index, shape, dtype, start in places:
                    arrays[array].write(index, np.ndarray(shape, dtype, memory, start))


def _cut(exchange: LocalExchange, piece: Piece, limit: float) -> list[Piece]:
    nbytes, box = exchange.nbytes(piece), piece.box
    dim = next((dim for dim, (start, stop) in enumerate(box) if stop - start > 1), None)
    if nbytes <= limit or dim is None:
        return [piece]
    start, stop = box[dim]
    rows = max(1, int(limit) * (stop - start) // nbytes)
    spans = ((low, min(low + rows, stop)) for low in range(start, stop, rows))
    slabs = (Piece(piece.array, (*box[:dim], span, *box[dim + 1 :])) for span in spans)
    return [part for slab in slabs for part in _cut(exchange, slab, limit)]
