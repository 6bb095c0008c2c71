"""Work queues, which run calls in the order of issue, whether they block or not."""

import contextvars
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import TypeVar, cast
from weakref import WeakValueDictionary

from collectives.core.errors import CollectiveError, PeerError, UnsupportedError, add_context
from collectives.core.interrupts import raise_if_interrupt
from collectives.core.specs import Tree
from collectives.groups.futures import CallFuture, LaunchedFuture
from collectives.groups.hangs.recorder import Entry, Recorder
from collectives.plugins.registry import registry
from collectives.transports.scheduler import Scheduler

T = TypeVar("T")
Q = TypeVar("Q", bound="WorkQueue")

_IDLE_SECONDS = 1.0  # before a queue's thread ends; the next call starts another
_JOIN_SECONDS = 1.0
# How long a small non-blocking call waits for its peers before it goes to the queue's thread, which
# costs more than a short wait. The long one is for a caller that asks for each result at once.
_SHORT_PATIENCE, _LONG_PATIENCE = 20e-6, 1e-3


class WorkQueues:
    """A group's queues: for its collectives, for sends to each peer, and for each peer and tag.

    A call waits only for those before it in its queue.
    """

    def __init__(self, scheduler: Scheduler, recorder: Recorder) -> None:
        self.scheduler, self._recorder = scheduler, recorder
        self.collectives = WorkQueue(self)
        self.inside: set[int] = set()  # the threads that are in a call
        self.heard_of_failure = False
        self.unheard: dict[CallFuture, None] = {}  # running, or failed with nobody looking
        self.unawaited: set[CallFuture] = set()  # of `run_after_current`
        self.closers: list[Callable[[], None]] = []  # of threads that queues share
        self._of_messages: WeakValueDictionary[object, WorkQueue] = WeakValueDictionary()
        self._lock = threading.RLock()

    def to(self, peer: int) -> "WorkQueue":
        return self.named(peer, lambda: WorkQueue(self))

    def named(self, key: object, make: Callable[[], Q]) -> Q:
        """A queue of messages, which lasts as long as it is in use."""
        with self._lock:
            return cast(Q, self._of_messages.get(key) or self._of_messages.setdefault(key, make()))

    def hear(self, error: BaseException | None) -> None:
        """Note an error that has reached the program."""
        if isinstance(error, PeerError):
            self.heard_of_failure = True
            self._recorder.note_failure(error)

    def pending(self) -> list[CallFuture]:
        return [future for future in list(self.unheard) if not future.finished()]

    def in_flight(self) -> Iterator[tuple[Entry, bool]]:
        """The call at the head of each queue, and whether the program waits for it."""
        for each in self._all():
            if entry := each.blocking:
                yield entry, True
        pending = self.pending()
        awaited = {future.queue for future in pending if future.awaited}
        for its_queue, head in {future.queue: future for future in reversed(pending)}.items():
            if head.entry:
                yield head.entry, its_queue in awaited

    def drain(self, chosen: Callable[[CallFuture], bool] = lambda future: True) -> None:
        """Wait for the calls that were submitted so far."""
        for each in self._all():
            each.catch_up()
        self.collectives.join_launched()
        wait([future for future in list(self.unheard) if chosen(future)])

    def take_errors(self) -> list[BaseException]:
        """Those of finished calls that nobody has looked at, the oldest first."""
        errors = (future.exception() for future in list(self.unheard) if future.finished())
        return [error for error in errors if error is not None]

    def close(self) -> None:
        for each in self._all():
            each.close()
        for close in self.closers:
            close()

    def _all(self) -> list["WorkQueue"]:
        with self._lock:
            return [self.collectives, *self._of_messages.values()]


class WorkQueue:
    """Runs one call at a time. Those that nobody waits for run on a thread of its own."""

    def __init__(self, queues: WorkQueues) -> None:
        self._queues, self.scheduler = queues, queues.scheduler
        self._idle_seconds = 0 if queues.scheduler.takes_turns else _IDLE_SECONDS
        self.turn, self._lock = threading.Lock(), threading.RLock()
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], CallFuture] | None]
        self._jobs = queue.SimpleQueue()
        self.last: CallFuture | None = None  # the newest that was submitted, until it is done
        self.blocking: Entry | None = None  # the blocking call that has the turn
        self.patience = _SHORT_PATIENCE
        self._thread: threading.Thread | None = None

    def run(self, entry: Entry, work: Callable[..., T], *arguments: object) -> T:
        """Do the work on this thread, after all that was submitted."""
        inside, thread = self._queues.inside, threading.get_ident()
        if thread in inside:  # going on would take the outer call's place among the ranks
            raise UnsupportedError(
                "this thread is inside another call on the group, as a signal handler may be. "
                "Set a flag there, and make the call afterwards."
            )
        if self.scheduler.takes_turns:
            self.scheduler.admit()
        if (last := self.last) and not self.catch_up():
            wait([last])
        try:
            inside.add(thread)
            with self._free_turn() if self.turn.locked() else self.turn:
                try:
                    self.blocking = entry
                    return work(*arguments)
                finally:
                    self.blocking = None
        except PeerError as error:
            self._queues.hear(error)
            raise
        finally:
            inside.discard(thread)

    def submit(self, entry: Entry, work: Callable[[], object]) -> Future[Tree]:
        """Have the work done in the background."""
        as_caller, self.patience = _as_caller(), _SHORT_PATIENCE
        future = CallFuture(self, entry)
        self.join_launched()
        try:
            self._queues.unheard[future] = None
            self._enqueue(partial(_named, entry, partial(as_caller, work)), future)
        except BaseException:  # an interrupt: nobody may wait for a call that was never queued
            self._queues.unheard.pop(future, None)
            raise
        return future

    def launch(
        self,
        entry: Entry,
        work: Callable[[], object],
        overlap: AbstractContextManager[Callable[[], bool]],
    ) -> Future[Tree]:
        """Do the work on this thread, in the context that `Link.overlap` gave."""
        if isinstance(self.last, LaunchedFuture):
            self.last = None  # the new future stands for it too
        with overlap as join:
            future = LaunchedFuture(self, entry)
            try:
                future.set_result(self.run(entry, _named, entry, work))
            except Exception as error:
                raise_if_interrupt(error)
                future.set_exception(error)
                self._queues.unheard[future] = None

        def on_look() -> None:
            if join() and self.last is future:
                self.last = None

        future.call_on_look(on_look)
        self.last = future
        return future

    def join_launched(self) -> None:
        """Have the current streams wait for the calls that `launch` has queued."""
        if type(last := self.last) is LaunchedFuture:
            wait([last])

    def finished(self, result: Tree) -> Future[Tree]:
        """The future of a call that is done already."""
        future: Future[Tree] = Future()
        future.set_result(result)
        return future

    def run_after_current(self, work: Callable[[], None]) -> None:
        """From inside a call: run `work` right after it, and do not wait for that."""
        if threading.current_thread() is self._thread:
            work()  # or it would fall behind the calls that were submitted since
        else:
            future, unawaited = CallFuture(self, None), self._queues.unawaited
            unawaited.add(future)
            Future.add_done_callback(future, lambda _: unawaited.discard(future))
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
            self.scheduler.join(thread, _JOIN_SECONDS)

    def asked(self, age: float) -> None:
        if age < _LONG_PATIENCE / 4:
            self.patience = _LONG_PATIENCE

    def heard(self, future: CallFuture, error: BaseException | None) -> None:
        self._queues.unheard.pop(future, None)
        self._queues.hear(error)

    def before_callback(self) -> None:
        """Callbacks run on the queue's thread, and so in the order of their calls."""

    def _free_turn(self) -> threading.Lock:
        if self.turn.locked():
            self.scheduler.pause(lambda: not self.turn.locked())
        return self.turn

    def _enqueue(self, job: Callable[[], object], future: CallFuture) -> None:
        with self._lock:
            # In this order, so that an interrupt leaves no job without a thread to run it.
            if self._thread is None:
                self._find_thread()
            self.last = future
            self._jobs.put((job, future))

    def _find_thread(self) -> None:
        self._thread = self.scheduler.start(self._serve, "collectives")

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
        queued = self._jobs.get(timeout=patience)
        if queued is None:
            return
        job, future = queued
        try:
            with self._free_turn():
                result = job()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)
            self._queues.unheard.pop(future, None)
        with self._lock:
            if self.last is future:
                self.last = None


def _named(entry: Entry, work: Callable[[], object]) -> object:
    try:
        return work()
    except CollectiveError as error:
        if not str(error).startswith(f"{entry[1]}: "):  # as that of a call it waited for
            add_context(error, entry[1])
        raise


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
