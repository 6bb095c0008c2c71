"""Starts ranks on this machine, runs functions on them, and leaves nothing of them behind."""

import os
import queue
import time
from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar

from collectives.core.errors import ArgumentError, UnsupportedError
from collectives.core.request import parse_int
from collectives.groups.communicator import DEFAULT_TIMEOUT, parse_timeout
from collectives.groups.group import Group
from collectives.launcher.outcomes import Outcome, first_cause
from collectives.launcher.rank_processes import RankProcesses
from collectives.launcher.rank_simulation import RankSimulation
from collectives.launcher.rank_threads import RankThreads
from collectives.transports.lookup import find_transport, known_transports
from collectives.transports.threads import Hub, ThreadLink

T = TypeVar("T")

_GRACE_SECONDS = 3.0  # for the other ranks to hear of a failure and tidy up


class _Ranks(Protocol):
    def pack(self, job: Callable[[Group], object]) -> Any:
        """The job in the form that `start` takes. If this raises, the ranks are none the worse."""

    def start(self, packed: Any, last: bool) -> None: ...

    def next_outcome(self, timeout: float | None) -> Outcome:
        """Raises `queue.Empty` at the timeout."""

    def stop(self, patience: float) -> None: ...


class RankPool:
    """Ranks that run one function after another, until one fails or the pool is closed."""

    def __init__(
        self, size: int, transport: str = "threads", timeout: float | None = DEFAULT_TIMEOUT
    ) -> None:
        self.size, timeout = parse_int(size, "size"), parse_timeout(timeout)
        if self.size < 1:
            raise ArgumentError(f"size is {size}, but there must be at least one rank.")
        self.closed, self._owner = False, os.getpid()
        self._ranks: _Ranks
        name = transport.strip().lower() if isinstance(transport, str) else None
        if name == "threads":
            hub = Hub(self.size)
            links = [ThreadLink(hub, rank) for rank in range(self.size)]
            self._ranks = RankThreads(links, name, timeout)
        elif name == "simulated" and all(each.name != name for each in known_transports()):
            self._ranks = RankSimulation(self.size, timeout)
        else:
            self._ranks = RankProcesses(self.size, find_transport(transport), timeout)

    def run(self, fn: Callable[[Group], T], last: bool = False) -> list[T]:
        """`fn(world)` of each rank. With `last`, a rank leaves as soon as it is done."""
        if self.closed:
            raise ArgumentError("the ranks have been closed, or one of them failed earlier.")
        if not callable(fn):
            raise UnsupportedError(f"fn must be a function of the world, but is {fn!r}.")
        packed = self._ranks.pack(fn)
        try:
            self._ranks.start(packed, last)
            outcomes = self._collect()
            if error := first_cause(outcomes.values()):
                raise error
        except BaseException:
            self.close(patience=0)
            raise
        return [outcomes[rank].value for rank in range(self.size)]

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy. The ranks are its parent's to use and to end."""
        return os.getpid() != self._owner

    def _collect(self) -> dict[int, Outcome]:
        outcomes: dict[int, Outcome] = {}
        deadline = None
        while len(outcomes) < self.size:
            try:
                left = None if deadline is None else max(0.0, deadline - time.monotonic())
                outcome = self._ranks.next_outcome(left)
            except queue.Empty:
                break
            outcomes.setdefault(outcome.rank, outcome)
            if outcome.error is not None and deadline is None:
                deadline = time.monotonic() + _GRACE_SECONDS
        return outcomes

    def close(self, patience: float = 30.0) -> None:
        """End the ranks: by force, those that have not gone after `patience` seconds."""
        if not self.closed and not self.inherited:
            self.closed = True
            self._ranks.stop(patience)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def launch(
    fn: Callable[[Group], T],
    size: int,
    transport: str = "threads",
    timeout: float | None = DEFAULT_TIMEOUT,
) -> list[T]:
    """Run `fn(world)` on `size` ranks of this machine, and return their results in rank order.

    The ranks are threads for `"threads"`, threads that take turns for `"simulated"`, and new
    processes for any other transport. `timeout` bounds each wait for a peer, not the whole run. If
    a rank fails, this raises the first cause.

    >>> collectives.launch(lambda world: world.all_reduce(np.array([world.rank, 1])), 2)
    [array([1, 2]), array([1, 2])]
    """
    with RankPool(size, transport, timeout) as pool:
        return pool.run(fn, last=True)
