"""What every layer that talks to peers shares: the format's version, alignment and blame."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from collectives.core.dtypes import Array, DType
from collectives.core.errors import PeerError
from collectives.core.reductions import ReduceOp

MAGIC = b"COLL" + (2).to_bytes(3, "little")  # the last bytes are the format's version

# (bytes to send, own term, result, the longer of the two ranks' results, timeout)
PairFold: TypeAlias = Callable[[Array, Array, Array, int, float | None], None]


class FoldsPairs(ABC):
    """A link that has the one-shot reduction between two ranks in compiled code."""

    @abstractmethod
    def pair_fold(self, dtype: DType, op: ReduceOp) -> PairFold | None:
        """The compiled loop, or None if there is none for this dtype or this many ranks."""


def aligned(offset: int, to: int = 64) -> int:
    return offset + -offset % to


@contextmanager
def reading(rank: int) -> Iterator[None]:
    """Blame `rank` for whatever is wrong with the text that the block reads."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise PeerError(f"rank {rank} sent a malformed header: {error}", [rank]) from error
