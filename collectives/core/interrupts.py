"""Tells an exception that a signal handler raised from a failure of the interrupted code."""

import inspect
import signal
import traceback
from types import FrameType


def raise_if_interrupt(error: BaseException) -> None:
    """Raise `error`, or the exception that it was raised from, if a signal handler raised that.

    It is for an `except` that handles what it catches, since a handler may raise any type.
    """
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        if any(_is_handler(frame) for frame, _ in traceback.walk_tb(link.__traceback__)):
            raise link
        chain.append(link)
        link = link.__cause__


def _is_handler(frame: FrameType) -> bool:
    # A handler may have removed itself, so it is known by its argument: the frame below it.
    names, more, _, values = inspect.getargvalues(frame)
    extra = values.get(more or "")
    arguments = [*map(values.get, names), *(extra if isinstance(extra, tuple) else ())]
    if frame.f_back and any(argument is frame.f_back for argument in arguments):
        return True
    # Or it may have deleted its arguments.
    installed = map(signal.getsignal, signal.valid_signals())
    return any(getattr(handler, "__code__", None) is frame.f_code for handler in installed)
