"""Ranks as threads of this process."""

import contextvars
import ctypes
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from collectives.core.errors import PeerError
from collectives.groups.group import Group, communicator_of
from collectives.launcher.outcomes import Outcome, perform
from collectives.transports.threads import Hub, ThreadLink

_UNWIND_SECONDS = 0.5


class RankThreads:
    def __init__(self, size: int, timeout: float | None) -> None:
        hub = Hub(size)
        self._worlds = [Group(ThreadLink(hub, rank), "threads", timeout) for rank in range(size)]
        self._outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        self._jobs: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in range(size)]
        self._busy: set[int] = set()
        self._threads = [
            threading.Thread(target=self._serve, args=(rank,), name=f"rank {rank}", daemon=True)
            for rank in range(size)
        ]
        for thread in self._threads:
            thread.start()

    def _serve(self, rank: int) -> None:
        while job := self._jobs[rank].get():
            self._outcomes.put(job())
        self._worlds[rank].close()

    def pack(self, job: Callable[[Group], object]) -> Callable[[Group], object]:
        return job

    def start(self, packed: Callable[[Group], object], last: bool) -> None:
        self._busy = set(range(len(self._worlds)))
        for jobs, world in zip(self._jobs, self._worlds):
            jobs.put(partial(contextvars.copy_context().run, perform, packed, world, last))

    def next_outcome(self, timeout: float | None) -> Outcome:
        outcome = self._outcomes.get(timeout=timeout)
        self._busy.discard(outcome.rank)
        return outcome

    def stop(self, patience: float) -> None:
        for jobs in self._jobs:
            jobs.put(None)
        for rank in self._busy:
            communicator_of(self._worlds[rank]).leave(PeerError("the ranks were stopped."))
        self._join(patience or _UNWIND_SECONDS)
        # A thread cannot be killed. This reaches one that is running Python code.
        for thread in filter(threading.Thread.is_alive, self._threads):
            ident, exception = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, exception)
        self._join(_UNWIND_SECONDS)

    def _join(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
