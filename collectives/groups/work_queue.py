"""Keeps calls in the order of issue, whether their callers wait for them or not."""

import contextvars
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from collectives.core.errors import CollectiveError, PeerError, UnsupportedError, add_context
from collectives.plugins.registry import registry

T = TypeVar("T")

# Before a lane's thread ends; the next call starts another. A tag may well be used only once.
_IDLE_SECONDS, _TAG_IDLE_SECONDS = 1.0, 0.01
_JOIN_SECONDS = 1.0


class WorkQueues:
    """A group's lanes: for its collectives, for sends to each peer, and for each peer and tag.

    A call waits only for those before it in its lane.
    """

    def __init__(self) -> None:
        self.collectives = WorkQueue(self, _IDLE_SECONDS)
        self.inside: set[int] = set()  # the threads that are in a call
        self.heard_of_failure = False
        self.unheard: dict[Future[Any], None] = {}  # running, or failed with nobody looking
        self._of_messages: WeakValueDictionary[object, WorkQueue] = WeakValueDictionary()
        self._lock = threading.RLock()

    def to(self, peer: int) -> "WorkQueue":
        return self._lane(peer, _IDLE_SECONDS)

    def coming_from(self, peer: int, tag: int) -> "WorkQueue":
        return self._lane((peer, tag), _TAG_IDLE_SECONDS)

    def _lane(self, key: object, idle: float) -> "WorkQueue":
        with self._lock:
            return self._of_messages.get(key) or self._of_messages.setdefault(
                key, WorkQueue(self, idle)
            )

    def drain(self) -> None:
        """Wait for the calls that were submitted so far."""
        for lane in self._all():
            lane.catch_up()
        wait(list(self.unheard))

    def take_errors(self) -> list[BaseException]:
        """Those of finished calls that nobody has looked at, the oldest first."""
        errors = (future.exception() for future in list(self.unheard) if future.done())
        return [error for error in errors if error is not None]

    def close(self) -> None:
        for lane in self._all():
            lane.close()

    def _all(self) -> list["WorkQueue"]:
        with self._lock:
            return [self.collectives, *self._of_messages.values()]


class _Future(Future[Any]):
    def __init__(self, lanes: WorkQueues) -> None:
        super().__init__()
        self._lanes = lanes
        self.set_running_or_notify_cancel()  # the other ranks count on it, so it cannot be

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._lanes.unheard.pop(self, None)
        self._lanes.heard_of_failure |= isinstance(error, PeerError)
        return error


class WorkQueue:
    """Runs one call at a time. Those that nobody waits for run on a thread of its own."""

    def __init__(self, lanes: WorkQueues, idle_seconds: float) -> None:
        self._lanes, self._idle_seconds = lanes, idle_seconds
        self._turn, self._lock = threading.Lock(), threading.RLock()
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], _Future] | None]
        self._jobs = queue.SimpleQueue()
        self._last: _Future | None = None  # the newest that was submitted, until it is done
        self._thread: threading.Thread | None = None

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Do the work on this thread, after all that was submitted."""
        inside, thread = self._lanes.inside, threading.get_ident()
        if thread in inside:  # going on would take the outer call's place among the ranks
            raise UnsupportedError(
                "this thread is inside another call on the group, as a signal handler may be. "
                "Set a flag there, and make the call afterwards."
            )
        if (last := self._last) and not self.catch_up():
            wait([last])
        try:
            inside.add(thread)
            with self._turn:
                return work(*arguments)
        except PeerError:
            self._lanes.heard_of_failure = True
            raise
        finally:
            inside.discard(thread)

    def submit(self, name: str, work: Callable[[], Any]) -> "Future[Any]":
        """Have the work done in the background. `name` is for its errors."""
        future, as_caller = _Future(self._lanes), _as_caller()

        def job() -> Any:
            try:
                return as_caller(work)
            except CollectiveError as error:
                add_context(error, name)
                raise

        self._lanes.unheard[future] = None
        self._enqueue(job, future)
        return future

    def slip_in(self, work: Callable[[], None]) -> None:
        """For the call that is running: have work follow it, with nobody waiting for that."""
        if threading.current_thread() is self._thread:
            work()  # or it would fall behind the calls that were submitted since
        else:
            self._enqueue(work, _Future(self._lanes))

    def catch_up(self) -> bool:
        """In a future's callback, which is on the lane's thread, run what has been submitted."""
        ours = threading.current_thread() is self._thread
        while ours and not self._jobs.empty():
            self._run_next(0)
        return ours

    def close(self) -> None:
        """End the thread. The link is closed by now, so any calls that are left fail at once."""
        self._idle_seconds, thread = 0, self._thread
        if thread and thread is not threading.current_thread():
            self._jobs.put(None)
            thread.join(_JOIN_SECONDS)

    def _enqueue(self, job: Callable[[], Any], future: _Future) -> None:
        with self._lock:
            self._last = future
            self._jobs.put((job, future))
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="collectives", daemon=True)
                self._thread.start()

    def _serve(self) -> None:
        while True:
            try:
                self._run_next(self._idle_seconds)
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._thread = None
                        return

    def _run_next(self, patience: float) -> None:
        entry = self._jobs.get(timeout=patience)
        if entry is None:
            return
        job, future = entry
        try:
            with self._turn:
                result = job()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)
            self._lanes.unheard.pop(future, None)
        with self._lock:
            if self._last is future:
                self._last = None


def _as_caller() -> Callable[[Callable[[], Any]], Any]:
    """A thread inherits neither context variables nor modes such as `torch.no_grad`."""
    context = contextvars.copy_context()
    states = [backend.thread_state() for backend in registry.wake().backends.values()]

    def in_state(work: Callable[[], Any]) -> Any:
        with ExitStack() as stack:
            for state in states:
                stack.enter_context(state())
            return work()

    return lambda work: context.run(in_state, work)
