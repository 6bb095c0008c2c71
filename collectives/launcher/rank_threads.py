"""Ranks as threads of this process."""

import contextvars
import ctypes
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from collectives.core.errors import PeerError
from collectives.groups.group import Group, communicator_of
from collectives.groups.leaving import leave
from collectives.launcher.outcomes import Outcome, perform
from collectives.plugins.registry import registry
from collectives.transports.threads import ThreadLink

_UNWIND_SECONDS = 0.5


class RankThreads:
    def __init__(self, links: Sequence[ThreadLink], transport: str, timeout: float | None) -> None:
        self._worlds = [Group(link, transport, timeout) for link in links]
        self._outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        self._jobs: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in links]
        self._busy: set[int] = set()
        tracing = [each.transforms for each in registry.wake().backends.values() if each.transforms]
        self._states = [[its.rank_state(link.rank, link.size) for its in tracing] for link in links]
        self._threads = [
            link.scheduler.start(partial(self._serve, link), f"rank {link.rank}") for link in links
        ]

    def _serve(self, link: ThreadLink) -> None:
        jobs = self._jobs[link.rank]
        with ExitStack() as stack:
            for state in self._states[link.rank]:
                stack.enter_context(state)
            while job := jobs.get(timeout=link.scheduler.pause(jobs.qsize)):
                self._outcomes.put(job())
        self._worlds[link.rank].close()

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
            leave(communicator_of(self._worlds[rank]), PeerError("the ranks were stopped."))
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
