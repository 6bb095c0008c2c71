"""A link together with what can befall it: a deadline that passes, a failure, and being closed."""

import math
import threading
from collections.abc import Callable
from numbers import Real
from typing import Any, TypeVar

from collectives.core.errors import ArgumentError, CollectiveError, PeerError
from collectives.plugins.transport import Link

T = TypeVar("T")

DEFAULT_TIMEOUT = 300.0


def parse_timeout(timeout: Any) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not float(timeout) > 0:
        raise ArgumentError(f"timeout is {timeout!r}, but must be positive seconds, or None.")
    return None if math.isinf(timeout) else min(float(timeout), threading.TIMEOUT_MAX / 2)


class Connection:
    """Once `ended` is set, the link is closed and calls fail at once."""

    def __init__(
        self, link: Link, transport: str, timeout: float | None, ranks: tuple[int, ...]
    ) -> None:
        self.link, self.transport, self.timeout, self.ranks = link, transport, timeout, ranks
        self.ended = False
        self._failure: PeerError | None = None
        self._lock = threading.Lock()

    def refusal(self) -> CollectiveError:
        """Why no call can be made any more."""
        if self._failure is None:
            return ArgumentError("the group is closed.")
        return PeerError(f"the group failed earlier: {self._failure}", self._failure.ranks)

    def in_step(self, work: Callable[[], T]) -> T:
        """Do work on the link, which cannot be taken up again once it is interrupted."""
        if self.ended:
            raise self.refusal()
        try:
            return work()
        except BaseException as error:
            self.broken_by(error)
            raise

    def broken_by(self, error: BaseException) -> None:
        """End the connection, since `error` left the ranks out of step."""
        if isinstance(error, PeerError):
            self._end(PeerError(str(error), error.ranks))
            # If a call on another thread failed first, this one has met only the closed link.
            first = self._failure or self._in_world(error)
            error.args, error.ranks = first.args, first.ranks
        else:
            self.close(error)

    def close(self, cause: BaseException | None = None) -> None:
        """`cause` is what made this rank leave. Any ranks that it names are world ranks."""
        if cause is None:
            return self._end(None)
        rank = self.link.rank
        blamed = cause.ranks if isinstance(cause, PeerError) else ()
        culprits = [self.ranks.index(each) for each in blamed if each in self.ranks]
        text = f"rank {rank} failed with {type(cause).__name__}: {cause}".removesuffix(": ")
        return self._end(PeerError(text, culprits or [rank]))

    def _in_world(self, error: PeerError) -> PeerError:
        """A link's error names positions in the group, and its caller's world ranks."""
        if self.ranks == tuple(range(len(self.ranks))):
            return error
        ranks = [self.ranks[rank] for rank in error.ranks if 0 <= rank < len(self.ranks)]
        return PeerError(f"{error} This group holds world ranks {list(self.ranks)}.", ranks)

    def _end(self, failure: PeerError | None) -> None:
        with self._lock:
            if self.ended:
                return
            self._failure = failure and self._in_world(failure)
            self.ended = True
        self.link.close(failure)
