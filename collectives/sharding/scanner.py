"""Reads the text of meshes, placements and specs, token by token. Nothing is ever evaluated."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

from collectives.core.errors import ArgumentError, CollectiveError, UnsupportedError

T = TypeVar("T")

_SPACE = re.compile(r"(?:\s|#.*)*")
_CLOSING = {"[": "]", "(": ")"}
_SHOWN = 60  # characters on each side of a fault


class Scanner:
    """Letter case, white space and `#` comments do not matter."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise UnsupportedError(f"the text must be a str, but is {text!r}.")
        self._text = text
        self._skip_to(0)

    def _skip_to(self, index: int) -> None:
        space = _SPACE.match(self._text, index)
        self.index = space.end() if space else index

    def _match(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern, re.IGNORECASE).match(self._text, self.index)

    @property
    def done(self) -> bool:
        return self.index == len(self._text)

    def sees(self, pattern: str) -> bool:
        return self._match(pattern) is not None

    def take(self, pattern: str) -> str | None:
        found = self._match(pattern)
        if found is None:
            return None
        self._skip_to(found.end())
        return found.group()

    def expect(self, pattern: str, what: str) -> str:
        return self.take(pattern) or self.fail(f"expected {what}")

    def integer(self, what: str) -> int:
        return int(self.expect(r"[-+]?[0-9]{1,18}(?![0-9])", what))

    @contextmanager
    def brackets(self) -> Iterator[None]:
        """What the block reads must stand in round or square brackets."""
        closing = _CLOSING[self.expect(r"[\[(]", "'[' or '('")]
        yield
        self.expect(re.escape(closing), repr(closing))

    def listed(self, read: Callable[[], T]) -> list[T]:
        """Items with commas between them, up to a closing bracket or a semicolon."""
        items = []
        while not self.sees(r"[\]);]"):
            items.append(read())
            if not self.take(","):
                break
        return items

    def fail(self, complaint: str, index: int | None = None) -> NoReturn:
        raise ArgumentError(f"{complaint}{self._pointer(self.index if index is None else index)}")

    @contextmanager
    def blaming(self, index: int) -> Iterator[None]:
        """Make the block's errors point at the text from `index` on."""
        try:
            yield
        except CollectiveError as error:
            error.args = (f"{str(error).rstrip('.')}{self._pointer(index)}",)
            raise

    def _pointer(self, index: int) -> str:
        text = self._text
        index = min(index, len(text.rstrip()))
        start = text.rfind("\n", 0, index) + 1
        before = text[max(start, index - _SHOWN) : index].replace("\t", " ")
        after = text[index : index + _SHOWN].partition("\n")[0]
        line = text.count("\n", 0, index) + 1
        where = f"line {line}, " * ("\n" in text.strip()) + f"column {index - start + 1}"
        return f", at {where}:\n  {before}{after}\n  {' ' * len(before)}^"


def read_whole(text: str, read: Callable[[Scanner], T]) -> T:
    scanner = Scanner(text)
    value = read(scanner)
    if not scanner.done:
        scanner.fail("expected the end of the text")
    return value
