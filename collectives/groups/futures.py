"""The future of a non-blocking call."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from time import perf_counter
from typing import Any, Protocol

from collectives.core.specs import Tree
from collectives.groups.hangs.recorder import Entry
from collectives.transports.scheduler import Scheduler

_POLL_SECONDS = 0.01  # of simulated time, so that a program that polls meets its timeouts


class Owner(Protocol):
    """What a future tells its queue."""

    scheduler: Scheduler

    def asked(self, age: float) -> None: ...
    def heard(self, future: "CallFuture", error: BaseException | None) -> None: ...
    def before_callback(self) -> None: ...
    def catch_up(self) -> bool: ...


class CallFuture(Future[Tree]):
    """Every wait for it goes through `concurrent.futures.wait`, and so shows in its waiters."""

    _waiters: list[Any]

    def __init__(self, queue: Owner, entry: Entry | None) -> None:
        super().__init__()
        self.queue, self.entry, self._made = queue, entry, perf_counter()
        self.has_callbacks = False
        if queue.scheduler.takes_turns:
            self._waiters = _ScheduledWaiters(queue.scheduler)
        self.set_running_or_notify_cancel()  # the other ranks count on it, so it cannot be

    @property
    def awaited(self) -> bool:
        return bool(self._waiters)

    def finished(self) -> bool:
        """As `done`, which is the program's, and may give up the turn."""
        return super().done()

    def error(self) -> BaseException | None:
        """As `exception`, if it has finished, but the program has not heard of it."""
        return super().exception() if self.finished() else None

    def done(self) -> bool:
        self.queue.scheduler.pause(self.finished, _POLL_SECONDS)
        return super().done()

    def result(self, timeout: float | None = None) -> Tree:
        self.queue.asked(perf_counter() - self._made)
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.finished():
            self.queue.catch_up()  # in a callback, which has the thread that this call needs
            wait([self], timeout)
        error = super().exception(0)
        self.queue.heard(self, error)
        return error

    def add_done_callback(self, fn: Callable[[Future[Tree]], object]) -> None:
        def call(future: Future[Tree]) -> None:
            self.queue.before_callback()
            fn(future)

        self.has_callbacks = True
        super().add_done_callback(call)
        # The program may go on to wait for the callback, in a way that no scheduler sees.
        self.queue.scheduler.pause(lambda: False, 0)


class LaunchedFuture(CallFuture):
    """That of a call which is queued on a device's side stream. It is done from the start.

    Whoever looks at it may go on to use the result, so their stream must wait for it first.
    Every look, those of `wait` and `as_completed` too, takes its condition's lock.
    """

    def __init__(self, queue: Owner, entry: Entry) -> None:
        super().__init__(queue, entry)
        self._condition = self._watched = _WatchedCondition()

    def call_on_look(self, function: Callable[[], None]) -> None:
        self._watched.on_entry = function


class _WatchedCondition(threading.Condition):
    def __init__(self) -> None:
        super().__init__()
        self.on_entry: Callable[[], None] = lambda: None
        self._acquire = vars(self).pop("acquire")  # the lock's, which would hide the method

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        self.on_entry()
        return bool(self._acquire(blocking, timeout))

    __enter__ = acquire


class _ScheduledWaiters(list[Any]):
    """`wait` and `as_completed` add a waiter, and then wait for its event."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def append(self, waiter: Any) -> None:
        waiter.event = _ScheduledEvent(self._scheduler)
        super().append(waiter)


class _ScheduledEvent(threading.Event):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self._scheduler = scheduler

    def wait(self, timeout: float | None = None) -> bool:
        return super().wait(self._scheduler.pause(self.is_set, timeout))
