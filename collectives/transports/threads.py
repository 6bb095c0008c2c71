"""The `threads` transport: ranks are threads of one process, and copy from each other's arrays."""

import threading
from collections.abc import Callable, Sequence

import numpy as np

from collectives.core.dtypes import Array
from collectives.core.errors import PeerError
from collectives.plugins.transport import Link, Parcels, SideChannel
from collectives.transports.scheduler import HasScheduler, Scheduler

_Route = tuple[int, int, int]  # channel, sender, receiver


class Hub:
    """What the ranks of one group share. Nothing is buffered: a send waits for its receive."""

    def __init__(self, size: int, changed: threading.Condition | None = None) -> None:
        self.size, self.changed = size, changed or threading.Condition()
        self.posted: dict[_Route, tuple[Array, set[_Route]]] = {}  # by the end that came first
        self.closed: set[int] = set()
        self.failure: PeerError | None = None
        self.frames: list[list[Array]] = []  # two sets: one is filled while the other is read
        self.rounds = [0] * size  # that each rank has come to
        self.arrivals = 0
        self.offspring: dict[str, tuple[Hub, set[int]]] = {}
        self.listeners: dict[int, Callable[[bytes], None]] = {}


class _SideChannel(SideChannel):
    """The sender's own thread delivers."""

    def __init__(self, hub: Hub, rank: int) -> None:
        self._listeners, self._rank = hub.listeners, rank

    def send(self, peer: int, datagram: bytes) -> None:
        if deliver := self._listeners.get(peer):
            deliver(datagram)

    def close(self) -> None:
        self._listeners.pop(self._rank, None)


class ThreadLink(Link, HasScheduler):
    frame_bytes = 32 << 10

    def __init__(self, hub: Hub, rank: int, scheduler: Scheduler | None = None) -> None:
        super().__init__(rank, hub.size)
        self._hub, self.scheduler = hub, scheduler or Scheduler()

    def frame(self) -> Array:
        hub = self._hub
        if not hub.frames:
            with hub.changed:
                shape = 2, self.size, self.frame_bytes
                hub.frames = hub.frames or [list(half) for half in np.zeros(shape, np.uint8)]
        return hub.frames[hub.rounds[self.rank] & 1][self.rank]

    def share(self, nbytes: int, timeout: float | None) -> Sequence[Array]:
        """All ranks read the same frames, so this is a barrier."""
        hub, number = self._hub, self._hub.rounds[self.rank]
        full = (number + 1) * self.size

        def absent() -> list[int]:
            return [rank for rank, rounds in enumerate(hub.rounds) if rounds <= number]

        def all_here() -> bool:
            if hub.arrivals < full and (hub.failure or hub.closed):
                self._check(absent())
            return hub.arrivals >= full

        with hub.changed:
            self._check(())
            hub.rounds[self.rank] += 1
            hub.arrivals += 1
            if hub.arrivals == full:
                hub.changed.notify_all()
            elif not hub.changed.wait_for(all_here, timeout):
                raise self.missing(absent(), timeout)
        return hub.frames[number & 1]

    def exchange(
        self, sends: Parcels, receives: Parcels, timeout: float | None, channel: int = 0
    ) -> None:
        hub = self._hub
        waiting: set[_Route] = set()
        with hub.changed:
            self._check(())
            for peer, array in sends:
                self._post((channel, self.rank, peer), array, waiting)
            for peer, array in receives:
                self._post((channel, peer, self.rank), array, waiting)
            hub.changed.notify_all()
            try:
                if not hub.changed.wait_for(lambda: self._none_of(self._peers(waiting)), timeout):
                    raise self.missing(self._peers(waiting), timeout)
            finally:
                for route in waiting:
                    del hub.posted[route]

    def _post(self, route: _Route, array: Array, waiting: set[_Route]) -> None:
        if route not in self._hub.posted:
            self._hub.posted[route] = array, waiting
            waiting.add(route)
            return
        other, its_waiting = self._hub.posted.pop(route)
        source, target = (array, other) if route[1] == self.rank else (other, array)
        target[:] = source
        its_waiting.remove(route)

    def _peers(self, routes: set[_Route]) -> list[int]:
        return sorted({rank for route in routes for rank in route[1:]} - {self.rank})

    def _none_of(self, awaited: list[int]) -> bool:
        if awaited:
            self._check(awaited)
        return not awaited

    def _check(self, peers: Sequence[int]) -> None:
        hub = self._hub
        if hub.failure:
            raise PeerError(str(hub.failure), hub.failure.ranks)
        if gone := sorted(hub.closed.intersection([*peers, self.rank])):
            raise self.departed(gone)

    def subgroup(self, ranks: Sequence[int], name: str, timeout: float | None) -> Link:
        with self._hub.changed:
            new = Hub(len(ranks), self.scheduler.condition()), set(ranks)
            hub, absent = self._hub.offspring.setdefault(name, new)
            absent.remove(self.rank)
            if not absent:
                del self._hub.offspring[name]
            self._hub.changed.notify_all()
            if not self._hub.changed.wait_for(lambda: self._none_of(sorted(absent)), timeout):
                raise self.missing(sorted(absent), timeout)
        return type(self)(hub, ranks.index(self.rank), self.scheduler)

    def open_side_channel(
        self, deliver: Callable[[bytes], None], timeout: float | None
    ) -> SideChannel:
        self._hub.listeners[self.rank] = deliver
        return _SideChannel(self._hub, self.rank)

    def close(self, failure: PeerError | None = None) -> None:
        with self._hub.changed:
            self._hub.closed.add(self.rank)
            self._hub.failure = self._hub.failure or failure
            self._hub.changed.notify_all()
