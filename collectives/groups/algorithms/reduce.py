"""Reductions too large for a frame. They stream, so that no rank holds every term at once.

Both algorithms add the terms in the order of ranks, and so give the same bits.
"""

from collections.abc import Sequence

import numpy as np

from collectives.core.call import Call, row_of
from collectives.core.dtypes import Array
from collectives.core.exchange import Index, Piece
from collectives.engines.host.program import whole_arrays
from collectives.groups.algorithms.all_to_all_v import round_share
from collectives.plugins.transport import Link
from collectives.runtime.buckets import BYTE, FlatBuffer, scratch
from collectives.runtime.invocation import Invocation
from collectives.runtime.local_exchange import LocalExchange
from collectives.transports.wire import FoldsPairs, aligned

_NOTHING = np.empty(0, BYTE)


def _reduce(call: Call, terms: list[Array], result: Array, invocation: Invocation) -> None:
    """The leaves of `call` share a dtype and an op. The arrays are bytes."""
    dtype, op = call.leaves[0].dtype, call.leaves[0].op
    result = result.view(dtype)
    program = whole_arrays(dtype, result.shape, op, len(terms), call.weighted)
    program.run([term.view(dtype) for term in terms], [result], invocation.weights)


def _views(pieces: Sequence[Piece]) -> list[tuple[int, Index]]:
    return [(piece.array, piece.index_in_array) for piece in pieces]


class OneShotReduce:
    """One phase: each receiver gets its part from every rank, and reduces it.

    `longest` is at least the bytes of any rank's result, and the same on all ranks.
    """

    def __init__(self, link: Link, call: Call, exchange: LocalExchange, longest: int) -> None:
        self._link, self._call, self._longest = link, call, longest
        self._step = round_share(link, row_of(call).splits)
        self._peers = [peer for peer in range(link.size) if peer != link.rank]
        self._sends = [(peers, _views(pieces)) for peers, pieces in exchange.multicasts()]
        ours = [transfer for each in exchange.copies for transfer in each.transfers]
        self._term = _views([transfer.sources[link.rank] for transfer in ours])
        self._result = _views([transfer.targets[0] for transfer in ours])
        self._term_is_sent = [views for _, views in self._sends] == [self._term]
        leaf, self._compiled = call.leaves[0], None
        if isinstance(link, FoldsPairs) and leaf.op and not call.weighted:
            self._compiled = link.pair_fold(leaf.dtype, leaf.op)

    def run(self, sources: Sequence[Array], targets: list[Array], invocation: Invocation) -> None:
        arrays = [*sources, *targets]

        def flat(views: list[tuple[int, Index]]) -> FlatBuffer:
            return FlatBuffer([arrays[array][index] for array, index in views] or [_NOTHING])

        sends = [(peers, flat(views).packed()) for peers, views in self._sends]
        term = sends[0][1] if self._term_is_sent else flat(self._term).packed()
        result = flat(self._result)
        if self._compiled:
            sent = sends[0][1] if sends else _NOTHING
            self._compiled(sent, term, result.bytes, self._longest, invocation.timeout)
        else:
            self._run_rounds(sends, term, result.bytes, invocation)
        result.unpack()

    def _run_rounds(
        self,
        sends: list[tuple[list[int], Array]],
        own: Array,
        result: Array,
        invocation: Invocation,
    ) -> None:
        link, step = self._link, self._step
        rows = scratch(len(self._peers) * step).reshape(-1, step)
        for start in range(0, self._longest, step):
            term = own[start : start + step]
            parts = [(to, array[start : start + step]) for to, array in sends if start < array.size]
            terms = link.borrow(
                [(peer, part) for peers, part in parts for peer in peers],
                [(peer, row[: term.size]) for peer, row in zip(self._peers, rows) if term.size],
                invocation.timeout,
            )
            if term.size:
                terms.insert(link.rank, term)
                _reduce(self._call, terms, result[start : start + step], invocation)


class TwoShotReduce:
    """Two phases: each rank reduces one slice, and passes it on to the receivers.

    A rank sends under twice the payload, however many ranks there are.
    """

    def __init__(self, link: Link, call: Call) -> None:
        self._link, self._call, self._step = link, call, round_share(link, splits=False)
        self._peers = [peer for peer in range(link.size) if peer != link.rank]
        self._receivers = [peer for peer in call.receivers if peer != link.rank]

    def run(self, sources: Sequence[Array], targets: list[Array], invocation: Invocation) -> None:
        link, rank, step, timeout = self._link, self._link.rank, self._step, invocation.timeout
        own, result = FlatBuffer(sources).packed(), FlatBuffer(targets) if targets else None
        rows = scratch(link.size * self._width(step)).reshape(link.size, -1)
        for start in range(0, own.size, step):
            slices = self._slices(own[start : start + step])
            length = slices[rank].size
            owners = [peer for peer in self._peers if slices[peer].size]
            receives = [(peer, rows[peer, :length]) for peer in self._peers if length]
            terms = link.borrow([(peer, slices[peer]) for peer in owners], receives, timeout)
            terms.insert(rank, slices[rank])
            parts = self._slices(result.bytes[start : start + step]) if result else []
            reduced = parts[rank] if parts else rows[rank, :length]
            if length:
                _reduce(self._call, terms, reduced, invocation)
            sends = [(peer, reduced) for peer in self._receivers if length]
            link.exchange(sends, [(peer, parts[peer]) for peer in owners if parts], timeout)
        if result:
            result.unpack()

    def _width(self, nbytes: int) -> int:
        return aligned(-(-nbytes // self._link.size))

    def _slices(self, chunk: Array) -> list[Array]:
        width = self._width(chunk.size)
        return [chunk[rank * width : (rank + 1) * width] for rank in range(self._link.size)]
