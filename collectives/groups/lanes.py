"""Keeps calls in the order of issue, whether their callers wait for them or not."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import Any, TypeVar

from collectives.plugins.registry import registry

T = TypeVar("T")

_IDLE_SECONDS = 1.0  # before the thread ends; the next call starts another


class Lane:
    """One call at a time holds `turn`. Those that nobody waits for run on a thread."""

    def __init__(self) -> None:
        self.turn = threading.RLock()
        self.last: Future[Any] | None = None
        """The newest call that was submitted, until it is done."""
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False

    def run(self, work: Callable[[], T]) -> T:
        """Do the work on this thread, after all that was submitted."""
        if self.last:
            self.settle()
        with self.turn:
            return work()

    def submit(self, work: Callable[[], Any]) -> "Future[Any]":
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # the other ranks count on it, so it cannot be
        job = _in_callers_state(work)
        with self._changed:
            self._jobs.append((job, future))
            self.last = future
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="collectives", daemon=True)
                self._thread.start()
            self._changed.notify()
        return future

    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def settle(self) -> None:
        """Wait for the calls that were submitted so far."""
        if self.is_own_thread():  # in a future's callback
            while self._jobs:
                self._run_next()
        elif last := self.last:
            wait([last])

    def close(self) -> None:
        """End the thread. The link is closed by now, so any calls that are left fail at once."""
        with self._changed:
            self._closed, thread = True, self._thread
            self._changed.notify()
        if thread and thread is not threading.current_thread():
            thread.join(_IDLE_SECONDS)

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._closed, _IDLE_SECONDS)
                if not self._jobs:
                    self._thread = None
                    return
            self._run_next()

    def _run_next(self) -> None:
        job, future = self._jobs.popleft()
        try:
            with self.turn:
                result = job()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)
        with self._changed:
            if self.last is future:
                self.last = None


def _in_callers_state(work: Callable[[], Any]) -> Callable[[], Any]:
    """A thread inherits neither context variables nor modes such as `torch.no_grad`."""
    context = contextvars.copy_context()
    states = [backend.thread_state() for backend in registry.wake().backends.values()]

    def job() -> Any:
        with ExitStack() as stack:
            for state in states:
                stack.enter_context(state())
            return work()

    return lambda: context.run(job)
