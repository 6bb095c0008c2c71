"""Reads the text of meshes, placements and specs, token by token. Nothing is ever evaluated."""

import re
import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NoReturn, TypeVar

from collectives.core.errors import ArgumentError, CollectiveError, UnsupportedError

T = TypeVar("T")

DIGITS = r"[0-9]{1,18}"
MOST_CHARACTERS = 1 << 26
MOST_POSITIONS = 1 << 20
MOST_AXES = 1 << 10  # and dims, and placements

_LINE_ENDS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"  # those of str.splitlines
# Groups repeat a bounded number of times, since `re` takes memory for each repetition.
_SPACE = re.compile(rf"[\s\ufeff]*(?:#[^{_LINE_ENDS}]*[\s\ufeff]*){{0,1000}}")
_CLOSING = {"[": "]", "(": ")"}
_SHOWN = 60  # characters on each side of a fault


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


class Scanner:
    """Letter case, white space, byte order marks and `#` comments do not matter."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise UnsupportedError(
                f"the text must be a str, but is {reprlib.repr(text)}. For a file, pass "
                "Path(name).read_text('utf-8')."
            )
        if len(text) > MOST_CHARACTERS:
            raise ArgumentError(
                f"the text has {len(text):,} characters, but the limit is {MOST_CHARACTERS:,}."
            )
        self._text = text
        self._skip_to(0)

    def _skip_to(self, index: int) -> None:
        while (space := _SPACE.match(self._text, index)) and space.end() > index:
            index = space.end()
        self.index = index

    def _match(self, pattern: str) -> re.Match[str] | None:
        return _compiled(pattern).match(self._text, self.index)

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

    def take_many(self, pattern: str) -> list[str]:
        """A long list's quick path: many items that are just `pattern`, up to the last's comma."""
        many = self.take(rf"{pattern}(?:,\s*{pattern}){{0,1000}}(?=,)")
        return many.replace(",", " ").split() if many else []

    def listed(self, read: Callable[[], T], what: str) -> list[T]:
        """One item for each axis or dim."""
        items: list[T] = []
        for _ in self.entries():
            self.check_limit(len(items) + 1, MOST_AXES, what)
            items.append(read())
        return items

    def entries(self) -> Iterator[None]:
        """Yields before each item of a list with commas, up to a closing bracket or a semicolon."""
        while not self.sees(r"[\]);]"):
            yield
            if not self.take(","):
                return

    def check_limit(self, count: int, limit: int, what: str, index: int | None = None) -> None:
        if count > limit:
            self.fail(f"the limit is {limit:,} {what}", index)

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
        start = max(text.rfind(end, 0, index) for end in _LINE_ENDS) + 1
        start += text.startswith("\ufeff", start, index)
        before = text[max(start, index - _SHOWN) : index].replace("\t", " ")
        after = f"{text[index : index + _SHOWN]}\n".splitlines()[0]
        line = sum(text.count(end, 0, index) for end in _LINE_ENDS) + 1
        line -= text.count("\r\n", 0, index)
        several = any(map(text.strip().__contains__, _LINE_ENDS))
        where = f"line {line}, " * several + f"column {index - start + 1}"
        return f", at {where}:\n  {before}{after}\n  {' ' * len(before)}^"


def read_whole(text: str, read: Callable[[Scanner], T]) -> T:
    scanner = Scanner(text)
    value = read(scanner)
    if not scanner.done:
        scanner.fail("expected the end of the text")
    return value
