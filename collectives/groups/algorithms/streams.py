"""Large calls: the payload crosses the link in rounds, so that memory on the way stays small."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from collectives.core.call import Call, Leaf, row_of
from collectives.core.dtypes import Array
from collectives.core.exchange import Piece, lower
from collectives.core.weights import Weights
from collectives.groups.algorithms.parcels import BYTE, SMALL_LEAF, Parcel, copy, program, room
from collectives.plugins.transport import Link
from collectives.transports.wire import FoldsPairs, aligned

Arrays: TypeAlias = Sequence[Array]
Weighing: TypeAlias = Weights | None
Limit: TypeAlias = float | None

_BUCKET_BYTES = 4 << 20
_HALVED_BYTES = 4 << 20
_Cuts = list[tuple[int, tuple[Any, ...]]]  # leaves, and an index into this rank's array of each
_Addressed = list[tuple[Array, list[int]]]  # bytes, and the peers that they go to or come from
_NOTHING = np.empty(0, BYTE)


@dataclass
class _Flow:
    """Bytes that go from one rank, or are folded from all, to some. The cuts are this rank's."""

    senders: tuple[int, ...]
    receivers: tuple[int, ...]
    nbytes: int = 0
    reads: _Cuts = field(default_factory=list)
    writes: _Cuts = field(default_factory=list)


def _views(arrays: Arrays, cuts: _Cuts) -> list[Array]:
    return [arrays[leaf][index] for leaf, index in cuts]


class Stream:
    """Every rank derives the same stages and rounds from the call, so none need be announced."""

    def __init__(self, link: Link, call: Call, senders: Sequence[int]) -> None:
        self._stages: list[_Stage] = []
        for batch in _batches(call.leaves):
            leaf = call.leaves[batch[0]]
            if flows := _flows(call, batch, link.rank, senders):
                kind = _Move if leaf.op is None else _way_to_fold(link, call, flows[0].nbytes)
                self._stages.append(kind(link, flows, leaf, call.weighted))

    def run(self, sources: Arrays, targets: Arrays, weights: Weighing, timeout: Limit) -> None:
        for stage in self._stages:
            stage.run(sources, targets, weights, timeout)


def _way_to_fold(link: Link, call: Call, nbytes: int) -> "type[_Stage]":
    if row_of(call).splits or link.size == 1:
        return _Fold
    # Two ranks send as much either way. Halving the arithmetic pays for the second phase only if
    # there is much of it, and never beats a compiled loop.
    large = call.operation == "all_reduce" and nbytes >= _HALVED_BYTES
    sliced = link.size > 2 or (large and not isinstance(link, FoldsPairs))
    return _SlicedFold if sliced else _Fold


def _batches(leaves: Sequence[Leaf]) -> Iterator[list[int]]:
    """Large leaves alone, and small ones in buckets. A bucket to fold holds one dtype."""
    buckets: dict[object, tuple[list[int], int]] = {}
    for index, leaf in enumerate(leaves):
        nbytes = max(source.size for source in leaf.sources) * leaf.dtype.itemsize
        if nbytes >= SMALL_LEAF:
            yield [index]
            continue
        key = leaf.op and (leaf.op, leaf.dtype)
        bucket, held = buckets.pop(key, ([], 0))
        bucket.append(index)
        if held + nbytes >= _BUCKET_BYTES:
            yield bucket
        else:
            buckets[key] = bucket, held + nbytes
    yield from (bucket for bucket, _ in buckets.values())


def _flows(call: Call, batch: list[int], rank: int, senders: Sequence[int]) -> list[_Flow]:
    flows: dict[object, _Flow] = {}
    receivers = call.receivers
    exchanges = {leaf: lower(call, leaf) for leaf in {call.leaves[index] for index in batch}}

    def cuts(index: int, pieces: Sequence[Piece], ranks: tuple[int, ...]) -> _Cuts:
        return [(index, (*p.slices, ...)) for p, owner in zip(pieces, ranks) if owner == rank]

    for index in batch:
        exchange = exchanges[call.leaves[index]]
        for sources, targets in exchange.transfers:
            giving = tuple(senders[piece.array] for piece in sources)
            taking = tuple(receivers[piece.array] for piece in targets)
            flow = flows.setdefault((giving, taking), _Flow(giving, taking))
            elements = math.prod(stop - start for start, stop in sources[0].box)
            flow.nbytes += elements * exchange.dtype.itemsize
            flow.reads += cuts(index, sources, giving)
            flow.writes += cuts(index, targets, taking)
    return list(flows.values())


class _Stage(ABC):
    """Flows that run side by side. No two join the same pair of ranks."""

    def __init__(self, link: Link, flows: list[_Flow], leaf: Leaf, weighted: bool) -> None:
        self._link, self._flows, self._leaf, self._weighted = link, flows, leaf, weighted
        self._peers = [peer for peer in range(link.size) if peer != link.rank]
        shares = max(1, link.size - 1) if leaf.split_dim is not None else 1
        self._step = max(16, link.round_bytes // shares // 16 * 16)
        self._longest = max(flow.nbytes for flow in flows)
        self._outgoing = [
            (flow, others)
            for flow in flows
            if flow.reads and (others := [peer for peer in flow.receivers if peer != link.rank])
        ]

    @abstractmethod
    def run(self, sources: Arrays, targets: Arrays, weights: Weighing, timeout: Limit) -> None: ...

    def _packed(self, sources: Arrays) -> _Addressed:
        return [(Parcel(_views(sources, flow.reads)).packed(), to) for flow, to in self._outgoing]

    def _fold(self, terms: list[Array], result: Array, weights: Weights | None) -> None:
        dtype = self._leaf.dtype
        result = result.view(dtype)
        fold = program(dtype, result.shape, self._leaf.op, len(terms), self._weighted)
        fold.run([term.view(dtype) for term in terms], [result], weights)


def _round(whole: _Addressed, start: int, stop: int) -> list[tuple[int, Array]]:
    parts = [(array[start:stop], peers) for array, peers in whole if start < array.size]
    return [(peer, part) for part, peers in parts for peer in peers]


class _Move(_Stage):
    def run(self, sources: Arrays, targets: Arrays, weights: Weighing, timeout: Limit) -> None:
        outgoing = self._packed(sources)
        arriving = [flow for flow in self._flows if flow.writes and not flow.reads]
        parcels = [Parcel(_views(targets, flow.writes)) for flow in arriving]
        incoming = [(parcel.bytes, [*flow.senders]) for parcel, flow in zip(parcels, arriving)]
        for start in range(0, self._longest if self._peers else 0, self._step):
            stop = start + self._step
            sends, receives = _round(outgoing, start, stop), _round(incoming, start, stop)
            self._link.exchange(sends, receives, timeout)
        for parcel in parcels:
            parcel.unpack()
        for flow in self._flows:
            for (leaf, read), (_, written) in zip(flow.reads, flow.writes):
                if sources[leaf] is not targets[leaf]:  # as for a broadcast's root, in place
                    copy(targets[leaf][written], sources[leaf][read])


class _Fold(_Stage):
    """One phase: each receiver gets its part from every rank, and folds it."""

    def __init__(self, link: Link, flows: list[_Flow], leaf: Leaf, weighted: bool) -> None:
        super().__init__(link, flows, leaf, weighted)
        self._ours = next((flow for flow in flows if flow.writes), None)
        self._also_sent = any(flow is self._ours for flow, _ in self._outgoing)
        self._compiled = None
        if isinstance(link, FoldsPairs) and leaf.op and not weighted:
            self._compiled = link.pair_fold(leaf.dtype, leaf.op)

    def run(self, sources: Arrays, targets: Arrays, weights: Weighing, timeout: Limit) -> None:
        outgoing, ours = self._packed(sources), self._ours
        own, result = _NOTHING, None
        if ours:
            own = (
                outgoing[0][0] if self._also_sent else Parcel(_views(sources, ours.reads)).packed()
            )
            result = Parcel(_views(targets, ours.writes))
        folded = result.bytes if result else _NOTHING
        if self._compiled:
            sent = outgoing[0][0] if outgoing else _NOTHING
            self._compiled(sent, own, folded, self._longest, timeout)
        else:
            self._run_rounds(outgoing, own, folded, weights, timeout)
        if result:
            result.unpack()

    def _run_rounds(
        self, outgoing: _Addressed, own: Array, folded: Array, weights: Weighing, timeout: Limit
    ) -> None:
        link, step = self._link, self._step
        rows = room(len(self._peers) * step).reshape(-1, step)
        for start in range(0, self._longest, step):
            term = own[start : start + step]
            receives = [
                (peer, row[: term.size]) for peer, row in zip(self._peers, rows) if term.size
            ]
            terms = link.borrow(_round(outgoing, start, start + step), receives, timeout)
            if term.size:
                terms.insert(link.rank, term)
                self._fold(terms, folded[start : start + step], weights)


class _SlicedFold(_Stage):
    """Two phases: each rank folds one slice, and passes it on.

    A rank sends under twice the payload, however many there are, and the order of the fold is
    still the reference's.
    """

    def run(self, sources: Arrays, targets: Arrays, weights: Weighing, timeout: Limit) -> None:
        link, rank, (flow,) = self._link, self._link.rank, self._flows
        own = Parcel(_views(sources, flow.reads)).packed()
        result = Parcel(_views(targets, flow.writes)) if flow.writes else None
        rows = room(link.size * self._width(self._step)).reshape(link.size, -1)
        receivers = [peer for peer in flow.receivers if peer != rank]
        for start in range(0, flow.nbytes, self._step):
            slices = self._slices(own[start : start + self._step])
            length = slices[rank].size
            owners = [peer for peer in self._peers if slices[peer].size]
            receives = [(peer, rows[peer, :length]) for peer in self._peers if length]
            terms = link.borrow([(peer, slices[peer]) for peer in owners], receives, timeout)
            terms.insert(rank, slices[rank])
            parts = self._slices(result.bytes[start : start + self._step]) if result else []
            folded = parts[rank] if parts else rows[rank, :length]
            if length:
                self._fold(terms, folded, weights)
            sends = [(peer, folded) for peer in receivers if length]
            link.exchange(sends, [(peer, parts[peer]) for peer in owners if parts], timeout)
        if result:
            result.unpack()

    def _width(self, nbytes: int) -> int:
        return aligned(-(-nbytes // self._link.size))

    def _slices(self, chunk: Array) -> list[Array]:
        width = self._width(chunk.size)
        return [chunk[rank * width : (rank + 1) * width] for rank in range(self._link.size)]
