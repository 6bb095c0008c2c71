"""Waits for gloo's work on helper threads.

A wait inside gloo hears no Ctrl-C, closes every connection when it times out, and can sleep through
the death of a peer in mid-payload. So a helper does it, and the caller keeps the deadline.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import TypeVar

from torch.distributed import Work

T = TypeVar("T")

FOREVER = timedelta(days=3650)
LONGEST = timedelta(days=20)  # for what torch keeps as milliseconds in 32 bits
POLL_SECONDS = 0.05


def supervised(work: Callable[[], T], check: Callable[[], None], cancel: Callable[[], None]) -> T:
    """`work()`, which nothing can interrupt, on a thread. `check` raises when it is time to go."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name="collectives-meeting", daemon=True)
    thread.start()
    try:
        while not wait([future], POLL_SECONDS).done:
            check()
    except BaseException:
        cancel()
        raise
    finally:
        thread.join(10 * POLL_SECONDS)  # see `Helpers.stop`
    return future.result()


class Helpers:
    """Threads that are kept for the next job. Unlike an executor's, they never hold up an exit."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._idle: list[None] = []  # a counter whose `append` and `pop` are atomic
        self._threads: list[threading.Thread] = []
        self._lock, self._stopped = threading.RLock(), False

    def start(self, job: Callable[[], None]) -> None:
        with self._lock:
            if self._stopped:  # it would stay in the queue, and keep gloo's sockets open
                return
            try:
                self._idle.pop()
            except IndexError:
                thread = threading.Thread(target=self._serve, name="collectives-gloo", daemon=True)
                thread.start()
                self._threads.append(thread)
            self._jobs.put(job)

    def stop(self, patience: float) -> None:
        """A thread that wakes inside torch while Python exits aborts the process, so join them."""
        deadline = time.monotonic() + patience
        with self._lock:
            self._stopped = True
            self._jobs.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # it holds the caller's arrays
            self._idle.append(None)
        self._jobs.put(None)


class Wait:
    """The work of one exchange, by peer. One helper goes through it, or several side by side."""

    knows_who = True
    """Whether `pending` and `broken` are exact, and not just the suspects."""

    def __init__(self, works: Mapping[int, Sequence[Work]]) -> None:
        self.pending = set(works)
        self.broken: set[int] = set()
        self._unclaimed = deque(works.items())
        self._news: SimpleQueue[None] = SimpleQueue()

    @property
    def unclaimed(self) -> int:
        return len(self._unclaimed)

    def serve(self) -> None:
        while True:
            try:
                peer, works = self._unclaimed.popleft()
            except IndexError:
                return
            try:
                for work in works:
                    work.wait(FOREVER)
            except RuntimeError:
                self.broken.add(peer)
            else:
                self.pending.remove(peer)
            if self.broken or not self.pending:
                self._news.put(None)

    def done_within(self, seconds: float) -> bool:
        with contextlib.suppress(Empty):
            self._news.get(timeout=seconds)
        return not self.pending


class Collective(Wait):
    """One piece of work that all peers have a part in."""

    knows_who = False

    def __init__(self, work: Work, group: object, peers: Sequence[int]) -> None:
        super().__init__({})
        self.pending = set(peers)
        # Dropping a group blocks until its work ends, so the helper must be the last to hold it.
        self._work, self._group = work, group

    def serve(self) -> None:
        try:
            self._work.wait()
        except RuntimeError:
            self.broken = self.pending
        else:
            self.pending = set()
        self._news.put(None)
