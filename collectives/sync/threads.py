"""Work on threads of its own, one for each pair, so that no pair waits for another."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Protocol, TypeVar

from collectives.plugins.registry import registry

T = TypeVar("T")


class Closes(Protocol):
    def close(self) -> None: ...


_open: "weakref.WeakSet[Closes]" = weakref.WeakSet()


def in_background(work: Callable[[], T]) -> Future[T]:
    """Run `work` in this thread's modes and streams. Unlike an executor, it holds up no exit."""
    future: Future[T] = Future()
    states = [backend.thread_state() for backend in registry.catalog.backends.values()]

    def run(box: list[Future[T]]) -> None:
        try:
            with ExitStack() as stack:
                for state in states:
                    stack.enter_context(state())
                result = work()
        except BaseException as error:
            # No frame of the error may hold the future, or that cycle would keep tensors alive.
            box.pop().set_exception(error)
        else:
            box.pop().set_result(result)

    threading.Thread(None, run, "collectives-sync", [[future]], daemon=True).start()
    return future


def close_at_exit(end: Closes) -> None:
    """A thread that wakes inside a framework while Python exits would abort the process."""
    _open.add(end)


@atexit.register
def _close_all() -> None:
    for end in list(_open):
        end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)
