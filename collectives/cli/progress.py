"""A line on the terminal that says what is running."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def showing(done: int, total: int, what: object) -> Iterator[None]:
    """The line is gone after the block, so that the output holds results alone."""
    line = f"[{done + 1}/{total}] {what}"[: shutil.get_terminal_size().columns - 1]
    _draw(line)
    try:
        yield
    finally:
        _draw(" " * len(line))


def _draw(line: str) -> None:
    if sys.stderr.isatty():
        print(line, end="\r", file=sys.stderr, flush=True)
