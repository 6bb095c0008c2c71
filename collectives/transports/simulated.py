"""The `simulated` transport: `threads`, of which one runs at a time, always in the same order.

A thread keeps its turn until it waits in the library, and then the next one that can go on runs.
Time passes only when none can: it jumps to the earliest timeout. So a deadlock is an error at once,
and a stop in a debugger times nobody out.
"""

import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from collectives.core.errors import PeerError
from collectives.plugins.transport import named
from collectives.transports.scheduler import Scheduler
from collectives.transports.threads import Hub, ThreadLink

_POLL_SECONDS = 0.01


@dataclass(eq=False)
class _Wait:
    until: Callable[[], object]
    thread: threading.Thread
    deadline: float = math.inf
    for_peer: bool = False  # so that it ends in a deadlock, whatever its deadline
    expired: bool = False

    def is_over(self) -> bool:
        try:
            return self.expired or bool(self.until())
        except PeerError:  # its own thread will meet this again
            return True


@dataclass(eq=False)
class _Task:
    """What takes turns: a thread of a rank. The program's own threads count with its first."""

    rank: int | None  # None for the launcher
    woken: threading.Condition
    thread: threading.Thread | None = None  # None once it has ended
    waits: list[_Wait] = field(default_factory=list)


class RoundRobin:
    """`switch(old, new)` is called whenever the turn goes to another rank, or to the launcher."""

    def __init__(self, switch: Callable[[int | None, int | None], None]) -> None:
        self.released = False
        self._switch, self._lock, self._here = switch, threading.RLock(), threading.local()
        self._launcher = self._holder = _Task(None, threading.Condition(self._lock))
        self._tasks = [self._launcher]
        self._finished: Callable[[], object] = lambda: False
        self._clock = 0.0
        # The program's own threads cannot be kept to their turns. With any, waits have to poll.
        self._guests: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._polls, self._unclaimed_at = False, math.inf

    @property
    def running(self) -> tuple[int | None, threading.Thread | None]:
        """The rank and the thread that have the turn."""
        return self._holder.rank, self._holder.thread

    def run(self, finished: Callable[[], object], seconds: float) -> bool:
        """For the launcher: let the ranks run until they have `finished`, and all are waiting.

        Returns False if that takes more than `seconds`, and is then to be called again.
        """
        with self._lock:
            if self._finished is not finished:
                self._finished = finished
                self._pass_turn()
            return self._launcher.woken.wait_for(lambda: self._holder is self._launcher, seconds)

    def release(self) -> None:
        """End the simulation. Any threads that are left run freely, so that they can unwind."""
        with self._lock:
            self._give_turn(self._launcher)
            self.released = True
            for task in self._tasks:
                task.woken.notify_all()

    def start(self, rank: int, target: Callable[[], None], name: str) -> threading.Thread:
        def run() -> None:
            self._here.task = task
            with self._lock:
                task.woken.wait_for(lambda: self._holder is task or self.released)
                task.waits.clear()
            try:
                target()
            finally:
                with self._lock:
                    task.thread = None
                    if self._holder is task:
                        self._pass_turn()

        thread = threading.Thread(target=run, name=name, daemon=True)
        task = _Task(rank, threading.Condition(self._lock), thread, [_Wait(lambda: True, thread)])
        with self._lock:
            thread.start()
            self._tasks.append(task)
        return thread

    def has_ended(self, thread: threading.Thread) -> bool:
        return all(task.thread is not thread for task in self._tasks)

    def admit(self, rank: int) -> None:
        """If the program has started this thread, have it share the turns of its rank."""
        if not (self.released or hasattr(self._here, "task")):
            with self._lock:
                self._here.task = next(task for task in self._tasks if task.rank == rank)
                self._guests.add(threading.current_thread())
                self._polls = True

    def wait(self, until: Callable[[], object], timeout: float | None, for_peer: bool) -> bool:
        """Give up the turn until the condition holds. Returns False if the time runs out first."""
        if self.released or until():
            return True
        with self._lock:
            task: _Task = self._here.task
            deadline = math.inf if timeout is None else self._clock + timeout
            task.waits.append(wait := _Wait(until, threading.current_thread(), deadline, for_peer))
            while not self.released and not (self._holder is task and wait.is_over()):
                if self._holder is task or self._unclaimed_at < math.inf:
                    self._pass_turn()
                if self._holder is not task or not wait.is_over():
                    task.woken.wait(_POLL_SECONDS if self._polls else None)
            task.waits.remove(wait)
        return not wait.expired

    def _pass_turn(self) -> None:
        after = self._tasks.index(self._holder) + 1
        for task in self._tasks[after:] + self._tasks[:after]:
            for wait in task.waits:
                if wait.is_over():
                    return self._give_turn(task)
        if self._finished():
            return self._give_turn(self._launcher)
        return self._let_time_pass()

    def _let_time_pass(self) -> None:
        now = time.monotonic()
        self._clock, self._unclaimed_at = self._clock + max(0, now - self._unclaimed_at), now
        waits = [(wait, task) for task in self._tasks for wait in task.waits]
        timed = [(wait, task) for wait, task in waits if wait.for_peer or wait.deadline < math.inf]
        if not timed:
            return
        first, owner = min(timed, key=lambda each: (each[0].deadline, not each[0].for_peer))
        threads = {*self._guests, *(task.thread for task in self._tasks)}
        at_work = threads - {wait.thread for wait, _ in waits}
        if first.deadline > self._clock and any(each and each.is_alive() for each in at_work):
            return  # so time passes at its real pace
        first.expired = True
        self._clock = max(self._clock, first.deadline if first.deadline < math.inf else 0)
        self._give_turn(owner)

    def _give_turn(self, task: _Task) -> None:
        old, self._holder, self._unclaimed_at = self._holder, task, math.inf
        if old.thread is None and old is not self._launcher:
            self._tasks.remove(old)
        if task.rank != old.rank:
            self._switch(old.rank, task.rank)
        task.woken.notify_all()


class _Turns(Scheduler):
    """One rank's view of the `RoundRobin`."""

    def __init__(self, turns: RoundRobin, rank: int) -> None:
        self._turns, self._rank = turns, rank

    @property
    def takes_turns(self) -> bool:  # type: ignore[override]
        return not self._turns.released

    def admit(self) -> None:
        self._turns.admit(self._rank)

    def start(self, target: Callable[[], None], name: str) -> threading.Thread:
        return self._turns.start(self._rank, target, name)

    def join(self, thread: threading.Thread, timeout: float) -> None:
        self.pause(lambda: self._turns.has_ended(thread), timeout)
        thread.join(timeout)

    def condition(self) -> threading.Condition:
        return _Condition(self._turns)

    def pause(self, until: Callable[[], object], timeout: float | None = None) -> float | None:
        self.admit()
        self._turns.wait(until, timeout, for_peer=False)
        return 0 if self.takes_turns and timeout is not None else timeout


class _Condition(threading.Condition):
    def __init__(self, turns: RoundRobin) -> None:
        super().__init__()
        self._turns = turns

    def wait_for(self, predicate: Callable[[], Any], timeout: float | None = None) -> Any:
        while not (result := predicate()):
            if self._turns.released:
                return super().wait_for(predicate, timeout)
            self.release()
            try:
                if not self._turns.wait(predicate, timeout, for_peer=True):
                    return False
            finally:
                self.acquire()
        return result


class SimulatedLink(ThreadLink):
    @staticmethod
    def missing(ranks: Sequence[int], timeout: float | None) -> PeerError:
        error = PeerError(f"deadlock: no rank can go on without {named(ranks)}.", ranks)
        error._kind = "late"
        return error


def simulated_links(turns: RoundRobin, size: int) -> list[ThreadLink]:
    hub = Hub(size, _Condition(turns))
    return [SimulatedLink(hub, rank, _Turns(turns, rank)) for rank in range(size)]
