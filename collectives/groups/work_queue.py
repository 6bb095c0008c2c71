"""Work queues, which run calls in the order of issue, whether they block or not."""

import contextvars
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from time import perf_counter
from typing import TypeVar
from weakref import WeakValueDictionary

from collectives.core.errors import CollectiveError, PeerError, UnsupportedError, add_context
from collectives.core.specs import Tree
from collectives.plugins.registry import registry

T = TypeVar("T")

# Before a queue's thread ends; the next call starts another. A tag may well be used only once.
_IDLE_SECONDS, _TAG_IDLE_SECONDS = 1.0, 0.01
_JOIN_SECONDS = 1.0
# How long a small non-blocking call waits for its peers before it goes to the queue's thread, which
# costs more than a short wait. The long one is for a caller that asks for each result at once.
_SHORT_PATIENCE, _LONG_PATIENCE = 20e-6, 1e-3


class WorkQueues:
    """A group's queues: for its collectives, for sends to each peer, and for each peer and tag.

    A call waits only for those before it in its queue.
    """

    def __init__(self) -> None:
        self.collectives = WorkQueue(self, _IDLE_SECONDS)
        self.inside: set[int] = set()  # the threads that are in a call
        self.heard_of_failure = False
        self.unheard: dict[Future[Tree], None] = {}  # running, or failed with nobody looking
        self.unawaited: set[Future[Tree]] = set()  # of `run_after_current`
        self._of_messages: WeakValueDictionary[object, WorkQueue] = WeakValueDictionary()
        self._lock = threading.RLock()

    def to(self, peer: int) -> "WorkQueue":
        return self._queue(peer, _IDLE_SECONDS)

    def coming_from(self, peer: int, tag: int) -> "WorkQueue":
        return self._queue((peer, tag), _TAG_IDLE_SECONDS)

    def _queue(self, key: object, idle: float) -> "WorkQueue":
        with self._lock:
            return self._of_messages.get(key) or self._of_messages.setdefault(
                key, WorkQueue(self, idle)
            )

    def drain(self) -> None:
        """Wait for the calls that were submitted so far."""
        for each in self._all():
            each.catch_up()
        wait(list(self.unheard))

    def take_errors(self) -> list[BaseException]:
        """Those of finished calls that nobody has looked at, the oldest first."""
        errors = (future.exception() for future in list(self.unheard) if future.done())
        return [error for error in errors if error is not None]

    def close(self) -> None:
        for each in self._all():
            each.close()

    def _all(self) -> list["WorkQueue"]:
        with self._lock:
            return [self.collectives, *self._of_messages.values()]


class _Future(Future[Tree]):
    def __init__(self, queues: WorkQueues) -> None:
        super().__init__()
        self._queues, self._made = queues, perf_counter()
        self.set_running_or_notify_cancel()  # the other ranks count on it, so it cannot be

    def result(self, timeout: float | None = None) -> Tree:
        if perf_counter() < self._made + _LONG_PATIENCE / 4:
            self._queues.collectives.patience = _LONG_PATIENCE
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._queues.unheard.pop(self, None)
        self._queues.heard_of_failure |= isinstance(error, PeerError)
        return error


class WorkQueue:
    """Runs one call at a time. Those that nobody waits for run on a thread of its own."""

    def __init__(self, queues: WorkQueues, idle_seconds: float) -> None:
        self._queues, self._idle_seconds = queues, idle_seconds
        self.turn, self._lock = threading.Lock(), threading.RLock()
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], _Future] | None]
        self._jobs = queue.SimpleQueue()
        self.last: _Future | None = None  # the newest that was submitted, until it is done
        self.patience = _SHORT_PATIENCE
        self._thread: threading.Thread | None = None

    def run(self, work: Callable[..., T], *arguments: object) -> T:
        """Do the work on this thread, after all that was submitted."""
        inside, thread = self._queues.inside, threading.get_ident()
        if thread in inside:  # going on would take the outer call's place among the ranks
            raise UnsupportedError(
                "this thread is inside another call on the group, as a signal handler may be. "
                "Set a flag there, and make the call afterwards."
            )
        if (last := self.last) and not self.catch_up():
            wait([last])
        try:
            inside.add(thread)
            with self.turn:
                return work(*arguments)
        except PeerError:
            self._queues.heard_of_failure = True
            raise
        finally:
            inside.discard(thread)

    def submit(self, name: str, work: Callable[[], object]) -> "Future[Tree]":
        """Have the work done in the background. `name` is for its errors."""
        as_caller, self.patience = _as_caller(), _SHORT_PATIENCE
        future = _Future(self._queues)

        def job() -> object:
            try:
                return as_caller(work)
            except CollectiveError as error:
                add_context(error, name)
                raise

        try:
            self._queues.unheard[future] = None
            self._enqueue(job, future)
        except BaseException:  # an interrupt: nobody may wait for a call that was never queued
            self._queues.unheard.pop(future, None)
            raise
        return future

    def finished(self, result: Tree) -> "Future[Tree]":
        """The future of a call that is done already."""
        future: Future[Tree] = Future()
        future.set_result(result)
        return future

    def run_after_current(self, work: Callable[[], None]) -> None:
        """From inside a call: run `work` right after it, and do not wait for that."""
        if threading.current_thread() is self._thread:
            work()  # or it would fall behind the calls that were submitted since
        else:
            future, unawaited = _Future(self._queues), self._queues.unawaited
            unawaited.add(future)
            future.add_done_callback(unawaited.discard)
            self._enqueue(work, future)

    def catch_up(self) -> bool:
        """In a future's callback, which is on the queue's thread, run what has been submitted."""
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

    def _enqueue(self, job: Callable[[], object], future: _Future) -> None:
        with self._lock:
            # In this order, so that an interrupt leaves no job without a thread to run it.
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="collectives", daemon=True)
                thread.start()
                self._thread = thread
            self.last = future
            self._jobs.put((job, future))

    def _serve(self) -> None:
        with self._lock:
            if self._thread is not threading.current_thread():  # its start was interrupted
                return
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
            with self.turn:
                result = job()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)
            self._queues.unheard.pop(future, None)
        with self._lock:
            if self.last is future:
                self.last = None


def _as_caller() -> Callable[[Callable[[], object]], object]:
    """A thread inherits neither context variables nor modes such as `torch.no_grad`."""
    context = contextvars.copy_context()
    states = [backend.thread_state() for backend in registry.wake().backends.values()]

    def in_state(work: Callable[[], object]) -> object:
        with ExitStack() as stack:
            for state in states:
                stack.enter_context(state())
            return work()

    return lambda work: context.run(in_state, work)
