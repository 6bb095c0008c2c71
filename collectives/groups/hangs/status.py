"""What a rank answers when it is asked where it is. Ranks are world ranks throughout."""

import json
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from collectives.transports.wire import expect

WORLD = "world"
MOST_BYTES = 48 << 10  # so that it fits a datagram
_LONGEST_NAME, _LONGEST_MESSAGE = 80, 2400


class CallStatus(NamedTuple):
    operation: str
    site: str
    group: str  # a key that the group has on all its ranks
    members: tuple[int, ...]  # empty for the world
    number: int  # of a collective among its group's; 0 for any other call
    peers: tuple[int, ...]  # whom any other call needs
    blocks: bool  # whether the program waits for it
    settled: bool  # whether it has lasted too long to be a call in passing
    suspects: tuple[int, ...]  # whom the link named, if the call has timed out


class Failure(NamedTuple):
    ranks: tuple[int, ...]
    message: str


class Status(NamedTuple):
    calls: tuple[CallStatus, ...]  # that are in flight
    last: CallStatus | None
    failure: Failure | None  # of the last call
    begun: tuple[tuple[str, int], ...]  # for each group, the number of collectives
    left: bool


@lru_cache(maxsize=512)  # ranks that are threads each answer the same to all
def write_status(status: Status) -> bytes:
    return json.dumps(status, separators=(",", ":")).encode()


@lru_cache(maxsize=512)
def read_status(text: bytes, size: int) -> Status:
    """The status of a rank in a world of `size`. Every field is checked, and every text is cut."""

    def ranks(values: Iterable[object]) -> tuple[int, ...]:
        found = tuple(expect(int, value) for value in values)
        if not all(0 <= rank < size for rank in found):
            raise ValueError("a rank is out of range")
        return found

    def call(fields: Any) -> CallStatus:
        raw = CallStatus(*fields)
        return CallStatus(
            _name(raw.operation),
            _name(raw.site),
            _name(raw.group),
            ranks(raw.members),
            expect(int, raw.number),
            ranks(raw.peers),
            expect(bool, raw.blocks),
            expect(bool, raw.settled),
            ranks(raw.suspects),
        )

    if len(text) > MOST_BYTES:
        raise ValueError("it is too long")
    calls, last, failure, begun, left = json.loads(text)
    if failure is not None:
        blamed, message = failure
        lines = expect(str, message)[:_LONGEST_MESSAGE].split("\n")
        failure = Failure(ranks(blamed), "\n".join(map(_printable, lines)))
    return Status(
        tuple(map(call, calls)),
        None if last is None else call(last),
        failure,
        tuple((_name(group), expect(int, count)) for group, count in begun),
        expect(bool, left),
    )


def _name(value: object) -> str:
    return _printable(expect(str, value)[:_LONGEST_NAME])


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]
