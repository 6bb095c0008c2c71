"""What every layer that talks to peers shares: the format's version, alignment and blame."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, TypeAlias, TypeVar

from collectives.core.dtypes import Array, DType
from collectives.core.errors import PeerError
from collectives.core.reductions import ReduceOp

T = TypeVar("T")

MAGIC = b"COLL" + (2).to_bytes(3, "little")  # the last bytes are the format's version

# (bytes to send, own term, result, the longer of the two ranks' results, timeout)
PairFold: TypeAlias = Callable[[Array, Array, Array, int, float | None], None]


class FoldsPairs(ABC):
    """A link that has the one-shot reduction between two ranks in compiled code."""

    @abstractmethod
    def pair_fold(self, dtype: DType, op: ReduceOp) -> PairFold | None:
        """The compiled loop, or None if there is none for this dtype or this many ranks."""


class HasRounds(ABC):
    """A link that has `frame` and `share` in compiled code, and can split a `share` in two."""

    @abstractmethod
    def rounds(
        self,
    ) -> tuple[
        Callable[[], Array | None],
        Callable[[int, float | None], Sequence[Array]],
        Callable[[int, float], Sequence[Array] | None],
    ]:
        """`frame`, which gives None once closed; `share`; and a function that starts a `share`.

        That one gives None if the peers do not come within its seconds, and `finish_share` follows.
        """

    @abstractmethod
    def finish_share(self, timeout: float | None) -> Sequence[Array]: ...


class Mailboxes(Protocol):
    """The boxes that carry messages to all peers, or those from them. Each array takes new ones."""

    def next_box(self, peer: int, ahead: int, wait: bool, /) -> Array | None:
        """The box `ahead` of the next, if it is ready, or with `wait` gets ready in a moment."""

    def advance(self, peer: int, count: int, /) -> None:
        """Hand over the next boxes, which have been filled or emptied."""

    def close(self) -> None:
        """Let go of the memory. No box is ready from now on."""


class HasMailboxes:
    """A link whose messages go through `Mailboxes`, which the replay may use directly."""

    outboxes: Mailboxes
    inboxes: Mailboxes
    box_bytes: int
    box_count: int  # in each ring


def aligned(offset: int, to: int = 64) -> int:
    return offset + -offset % to


def expect(kind: type[T], value: object) -> T:
    """A field of a peer's JSON, for use in a `reading` block."""
    if type(value) is not kind:
        raise TypeError(f"{value!r:.40} is no {kind.__name__}")
    return value


@contextmanager
def reading(rank: int) -> Iterator[None]:
    """Blame `rank` for whatever is wrong with the text that the block reads."""
    try:
        yield
    except (
        struct.error,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        RecursionError,
    ) as error:
        raise PeerError(f"rank {rank} sent a malformed header: {error}", [rank]) from error
