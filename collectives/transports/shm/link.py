"""A link over a shared segment.

Collectives go in rounds: each rank fills its slot, all meet at a barrier, and each reads the
others' slots. A slot is filled again two rounds later, by when every rank has passed the barrier
between, and so has finished reading it. (A fold between two ranks has a quicker way with its slots,
in `native/pair.h`.) Messages go through a ring of boxes for each pair of ranks.
"""

import hashlib
import os
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NoReturn

import _collectives_kernel as kernel
import _collectives_shm as native

from collectives.core.dtypes import Array, DType
from collectives.core.errors import PeerError
from collectives.core.reductions import ReduceOp
from collectives.plugins.transport import Link, Parcels, SideChannel, named
from collectives.transports.shm.neighbours import MailboxChannel, Neighbours
from collectives.transports.shm.segment import ALARM, ARRIVALS, GOODBYE_BYTES, Segment, create
from collectives.transports.wire import (
    FoldsPairs,
    HasMailboxes,
    HasRounds,
    PairFold,
    aligned,
    reading,
)

_FRAMES_BYTES = 512 << 10  # what a rank reads in all, when each puts its whole payload in its frame
_open_links: "weakref.WeakSet[SharedLink]" = weakref.WeakSet()


class SharedLink(Link, FoldsPairs, HasRounds, HasMailboxes):
    def __init__(
        self, segment: Segment, neighbours: Neighbours, rank: int, world: tuple[int, ...], name: str
    ) -> None:
        super().__init__(rank, len(world))
        self._segment: Segment | None = segment
        self._neighbours: Neighbours | None = neighbours
        self._world, self._name, self._layout = world, name, segment.layout
        self.round_bytes = segment.layout.slot - 64 * self.size  # the rest is for alignment
        self.frame_bytes = min(self.round_bytes, max(_FRAMES_BYTES // self.size, 16 << 10))
        finish = partial(SharedLink.finish_share, weakref.proxy(self))
        self._rounds = native.Rounds(segment.counters, segment.slots, finish)
        self.box_bytes, self.box_count = segment.layout.box, segment.layout.box_count
        sockets = [neighbours.socket_of(peer) for peer in world]
        self.outboxes, self.inboxes = segment.mailboxes(sockets)
        _open_links.add(self)

    def frame(self) -> Array:
        frame: Array | None = self._rounds.frame()
        return self._refuse() if frame is None else frame

    def share(self, nbytes: int, timeout: float | None) -> Sequence[Array]:
        frames: Sequence[Array] = self._rounds.share(nbytes, timeout)
        return frames

    def rounds(self) -> Any:
        return self._rounds.frame, self._rounds.share, self._rounds.start_share

    def finish_share(self, timeout: float | None) -> Sequence[Array]:
        segment, number = self._segment or self._refuse(), self._rounds.next - 1
        self._wait_for_round(segment, timeout, number)
        return segment.slots[number & 1]

    def pair_fold(self, dtype: DType, op: ReduceOp) -> PairFold | None:
        if self.size != 2 or dtype.name not in kernel.Element.__members__:
            return None
        codes = kernel.Element[dtype.name].value, kernel.Op[op.value].value

        def fold(
            sent: Array, term: Array, result: Array, longest: int, timeout: float | None
        ) -> None:
            segment = self._segment or self._refuse()
            slots, wait = (
                segment.slots[self._rounds.next & 1],
                partial(self._wait_for_round, segment, timeout),
            )
            self._rounds.next = segment.counters.swap_and_fold(
                self._rounds.next, longest, *codes, slots, [sent, term], result, wait
            )

        return fold

    def borrow(self, sends: Parcels, receives: Parcels, timeout: float | None) -> list[Array]:
        segment, rank = self._segment or self._refuse(), self.rank
        slot, directories = self.frame(), segment.directories[self._rounds.next & 1]
        directory, last, start, stop = directories[rank], None, 0, 0
        for peer, array in sends:
            if array is not last:
                last, start = array, aligned(stop)
                stop = start + array.size
                slot[start:stop] = array
            directory[2 * peer], directory[2 * peer + 1] = start, array.size
        slots, lent = self.share(stop, timeout), []
        for peer, array in receives:
            start, length = directories[peer][2 * rank], directories[peer][2 * rank + 1]
            if length != array.size or start + length > slot.size:
                raise PeerError(
                    f"rank {peer} put {length} bytes at {start}, where {array.size} were expected.",
                    [peer],
                )
            lent.append(slots[peer][start : start + length])
        return lent

    def exchange(
        self, sends: Parcels, receives: Parcels, timeout: float | None, channel: int = 0
    ) -> None:
        if channel == 0:
            for (_, array), lent in zip(receives, self.borrow(sends, receives, timeout)):
                array[:] = lent
            return
        for peer, array in sends:
            self._transfer(self.outboxes, peer, array, timeout)
        for peer, array in receives:
            self._transfer(self.inboxes, peer, array, timeout)

    def _transfer(self, boxes: Any, peer: int, array: Array, timeout: float | None) -> None:
        done = boxes.transfer(peer, array, 0)

        def advanced() -> bool:
            nonlocal done
            before, done = done, boxes.transfer(peer, array, done)
            return bool(done > before)

        while done < array.size:
            self._wait(self._segment or self._refuse(), advanced, lambda: [peer], [peer], timeout)

    def subgroup(self, ranks: Sequence[int], name: str, timeout: float | None) -> Link:
        segment, neighbours = self._segment or self._refuse(), self._neighbours or self._refuse()
        name, maker = f"{self._name}/{name}", ranks[0]
        label = hashlib.blake2b(name.encode(), digest_size=16).digest()
        if self.rank == maker:
            descriptor = create(len(ranks))
            try:
                for peer in ranks[1:]:
                    post = partial(neighbours.post, self._world[peer], label, descriptor)
                    self._wait(segment, post, partial(list, [peer]), [peer], timeout)
            except BaseException:
                os.close(descriptor)
                raise
        else:
            self._wait(segment, lambda: neighbours.has(label), lambda: [maker], [maker], timeout)
            descriptor = neighbours.take(label)
        rank, world = ranks.index(self.rank), tuple(self._world[rank] for rank in ranks)
        made = Segment(descriptor, rank, len(ranks), maker)
        return SharedLink(made, neighbours, rank, world, name)

    def open_side_channel(
        self, deliver: Callable[[bytes], None], timeout: float | None
    ) -> SideChannel:
        return MailboxChannel(self._neighbours or self._refuse(), deliver)

    def close(self, failure: PeerError | None = None) -> None:
        segment, self._segment = self._segment, None
        if segment is None:
            return
        self._let_go()
        if failure:
            when = b"%r " % time.monotonic()
            text = when + self.write_goodbye(failure, GOODBYE_BYTES - len(when))
            segment.goodbyes[self.rank].data[: len(text)] = text
        segment.counters.add(self._layout.closed(self.rank), 1)
        if failure:
            segment.counters.add(ALARM, 1)
        self._neighbours = None

    def _let_go(self) -> None:
        for each in (self._rounds, self.outboxes, self.inboxes):
            each.close()

    def _refuse(self) -> NoReturn:
        raise PeerError("the group was closed, or belongs to the parent of this forked process.")

    def _wait_for_round(self, segment: Segment, timeout: float | None, number: int) -> None:
        counters, layout, ranks = segment.counters, self._layout, range(self.size)

        def absent() -> list[int]:
            return [rank for rank in ranks if not counters.reached(layout.rounds(rank), number + 1)]

        all_here = partial(counters.wait, ARRIVALS, (number + 1) * self.size)
        self._wait(segment, all_here, absent, ranks, timeout)

    def _wait(
        self,
        segment: Segment,
        ready: Callable[[], bool],
        absent: Callable[[], list[int]],
        involved: Sequence[int],
        timeout: float | None,
    ) -> None:
        """`ready` waits for a moment. Between moments, Python handles signals, and this faults."""
        start = time.monotonic()
        while not ready():
            try:
                self._check(segment, absent(), involved)
                if timeout is not None and time.monotonic() - start > timeout and absent():
                    raise self.missing(absent(), timeout)
            except PeerError:
                if not ready():  # the peer may have done its part just before it went
                    raise
                return

    def _check(self, segment: Segment, absent: list[int], involved: Sequence[int]) -> None:
        counters, neighbours = segment.counters, self._neighbours or self._refuse()
        # Looked at first, because a rank that closes does so before its process ends.
        gone = [rank for rank in involved if neighbours.gone(self._world[rank])]
        closed = [rank for rank in range(self.size) if counters.load(self._layout.closed(rank))]
        goodbyes = [_read_goodbye(segment, rank) for rank in closed if segment.goodbyes[rank][0]]
        if goodbyes:
            raise min(goodbyes, key=itemgetter(0))[1]
        if dead := [rank for rank in gone if rank not in closed]:
            raise PeerError(f"{named(dead)} died, or exited without closing the group.", dead)
        if left := [rank for rank in absent if rank in closed]:
            raise self.departed(left)


def _read_goodbye(segment: Segment, rank: int) -> tuple[float, PeerError]:
    """When a rank closed the group, and with which failure."""
    when, _, text = segment.goodbyes[rank].tobytes().partition(b" ")
    with reading(rank):
        return float(when), Link.read_goodbye(text) or Link.departed([rank])


def _disown() -> None:
    """A forked child is no rank. It must not use the groups, nor keep its parent looking alive."""
    for link in list(_open_links):
        if link._neighbours:
            link._neighbours.close()
        link._let_go()
        link._segment = link._neighbours = None


os.register_at_fork(after_in_child=_disown)
