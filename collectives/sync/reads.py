"""Reads: which rank sends which window of which shard. A subscriber asks, and the rank checks."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from collectives.core.dtypes import DType, Kind, kind_of
from collectives.core.errors import MismatchError, UnsupportedError
from collectives.core.exchange import Box
from collectives.sharding.exchanges import PIECE_BYTES
from collectives.sync.blocks import Axis, Block, Window, clip, slabs
from collectives.sync.manifest import MOST_DIMS, Holder, Shard, device_kind, read_dtype, read_shape
from collectives.sync.references import Term
from collectives.transports.wire import expect

MOST_READS = 1 << 18  # of one subscriber from one rank
MOST_COPIES = 16  # how many times over a subscriber may read all that a rank holds
_FREE_ELEMENTS = 1 << 24  # which it may read, however little the rank holds
BATCH_BYTES = 16 << 20  # of the reads that go from device to device at once


class Read(NamedTuple):
    """A window of one of this side's tensors, and the dtype in which it travels.

    A `direct` one goes from device to device, and the others through the host.
    """

    tensor: int
    window: Window
    dtype: DType
    direct: bool

    @property
    def nbytes(self) -> int:
        return self.window.size * self.dtype.itemsize


class Assignment:
    """For each rank, the reads of its shards, and in the same order those of the results.

    Of several replicas, the one that has least to send is read. `turn` breaks ties, so that
    subscribers differ in that. `direct` says which ranks are linked to this one by their devices.
    """

    def __init__(self, direct: Sequence[bool], turn: int) -> None:
        self.sent: list[list[Read]] = [[] for _ in direct]
        self.received: list[list[Read]] = [[] for _ in direct]
        self._direct, self._turn, self._loads = direct, turn, [0] * len(direct)

    def add(self, result: int, term: Term, kind: str | None) -> None:
        """Have `term` written to a result, which is on a device of `kind`, if it has views."""
        source, casts, block = term
        narrows = casts[1:] or (casts and casts[0].itemsize <= source.dtype.itemsize)
        dtype = casts[0] if narrows else source.dtype
        # From here on, a block's target is the side that is read, and travels in its order.
        missing = [block.swapped().simplified()]
        for box, holders in source.holders.items():
            found, missing = _within(missing, box)
            holders = holders[:1] if source.is_number else holders
            for part in (each for block in found for each in _shared(block, dtype, len(holders))):
                self._assign(result, part, box, min(holders, key=self._load), dtype, kind)
            if not missing:
                return
        raise MismatchError(
            f"no rank of the publisher holds {source.name} at {missing[0].target.start}. Its "
            "group must have every rank that has a shard."
        )

    def _load(self, holder: Holder) -> tuple[int, int]:
        return self._loads[holder.rank], (holder.rank - self._turn) % len(self._loads)

    def _assign(
        self, result: int, block: Block, box: Box, holder: Holder, dtype: DType, kind: str | None
    ) -> None:
        rank, origin = holder.rank, [start for start, _ in box]
        direct = self._direct[rank] and kind is not None and kind == holder.kind
        direct = direct and all(axis.step > 0 for axis in block.source.axes)
        for part in slabs(block, BATCH_BYTES // dtype.itemsize) if direct else [block]:
            written, read = part.simplified()
            self.sent[rank].append(Read(holder.shard, read.relative_to(origin), dtype, direct))
            self.received[rank].append(Read(result, written, dtype, direct))
        self._loads[rank] += block.source.size * dtype.itemsize
        if len(self.sent[rank]) > MOST_READS:
            raise UnsupportedError(
                f"the views fall into more than {MOST_READS:,} boxes of one rank's shards. Take "
                "larger parts, and rearrange them after pull."
            )


def _within(blocks: list[Block], box: Box) -> tuple[list[Block], list[Block]]:
    """The parts of `blocks` whose targets are in `box`, and the others."""
    inside, outside = [], []
    for block in blocks:
        spans = list(zip(block.target.bounds(), box))
        if any(high <= start or stop <= low for (low, high), (start, stop) in spans):
            outside.append(block)
            continue
        parts = [block]
        for dim, ((low, high), (start, stop)) in enumerate(spans):
            if low < start or stop < high:
                cut = [each for part in parts for each in clip(part, dim, start, stop)]
                parts = [part for part, is_inside in cut if is_inside]
                outside += [part for part, is_inside in cut if not is_inside]
        inside += parts
    return inside, outside


def _shared(block: Block, dtype: DType, replicas: int) -> Iterator[Block]:
    """A large block is cut, so that each replica sends some."""
    return slabs(block, max(PIECE_BYTES // dtype.itemsize, -(-block.source.size // replicas)))


def write_reads(reads: Sequence[Read]) -> bytes:
    rows = [(shard, *window, dtype.name, direct) for shard, window, dtype, direct in reads]
    return json.dumps(rows, separators=(",", ":")).encode()


def check_reads(text: bytes, shards: Sequence[Shard]) -> list[Read]:
    """The reads that a subscriber asked for, if all are sound. For use in a `reading` block."""
    rows = expect(list, json.loads(text))
    if len(rows) > MOST_READS:
        raise ValueError(f"it asks for more than {MOST_READS:,} boxes")
    reads = [_checked(shards, *expect(list, row)) for row in rows]
    held = sum(shard.spec.size for shard in shards)
    if sum(read.window.size for read in reads) > MOST_COPIES * held + _FREE_ELEMENTS:
        raise ValueError(f"it asks for more than {MOST_COPIES} times what this rank holds")
    return reads


def _checked(
    shards: Sequence[Shard], shard: int, start: object, axes: object, name: object, direct: object
) -> Read:
    if not 0 <= expect(int, shard) < len(shards):
        raise ValueError(f"there is no shard {shard}")
    spec, dtype = shards[shard].spec, read_dtype(name)
    window = Window(read_shape(start), tuple(Axis(*read_shape(a)) for a in expect(list, axes)))
    sound = len(window.start) == len(spec.shape) and len(window.axes) <= 2 * MOST_DIMS
    sound = sound and all(n > 1 and dim < len(spec.shape) and step for n, dim, step in window.axes)
    if not sound or any(stop > n for (_, stop), n in zip(window.bounds(), spec.shape)):
        raise ValueError(f"a box lies outside shard {shard}")
    if kind_of(spec.dtype) is Kind.COMPLEX and kind_of(dtype) is not Kind.COMPLEX:
        raise ValueError(f"shard {shard} cannot be cast to {dtype}")
    read = Read(shard, window, dtype, expect(bool, direct))
    if read.direct and (device_kind(spec) is None or read.nbytes > BATCH_BYTES):
        raise ValueError(f"that box of shard {shard} cannot go from device to device")
    return read
