"""Real signals, delivered at each point of a call in turn."""

import gc
import inspect
import signal
import sys
from contextlib import contextmanager


@contextmanager
def handling(handler):
    """Of SIGUSR1, since the tests' deadline has SIGALRM."""
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def signal_at(point, work, within=("collectives",)):
    """Run `work`, with a signal at that point of the modules `within`. Says if it got so far.

    The points are where Python runs handlers: as a function starts, and after a built-in returns.
    """
    passed = 0

    def count(frame, event, _):
        nonlocal passed
        starts = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if starts or event == "c_return":
            if frame.f_globals.get("__name__", "").startswith(within):
                passed += 1
                if passed == point + 1:
                    signal.raise_signal(signal.SIGUSR1)

    gc.disable()  # Python drops what is raised in a finalizer
    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
        gc.enable()
    return passed > point


def interrupt_at(point, kind, work, within=("collectives",)):
    """Whether a handler's exception was "raised" or "lost", or None if `work` ended before it."""
    error = kind("from the handler")

    def handler(number, frame):
        raise error

    with handling(handler):
        try:
            return "lost" if signal_at(point, work, within) else None
        except BaseException as caught:
            return "raised" if caught is error else "lost"
