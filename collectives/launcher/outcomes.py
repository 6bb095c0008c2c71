"""How a rank's function ended, and which of several failures came first."""

import time
import traceback
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

from collectives.core.errors import PeerError
from collectives.groups.group import Group

# An error that only echoes another rank's is less of a cause than that one.
RAISED, DIED, RELAYED, ABANDONED = range(4)

launched: ContextVar[Group | None] = ContextVar("launched", default=None)
"""The world of the rank that `launch` is running here."""


class Outcome(NamedTuple):
    rank: int
    value: Any = None
    error: BaseException | None = None
    order: tuple[int, float] = (RAISED, 0.0)  # the least is the first cause
    traceback: str = ""


def failed(rank: int, error: BaseException) -> Outcome:
    kind = RELAYED if getattr(error, "relayed", False) else RAISED
    if isinstance(error, PeerError) or isinstance(error.__context__, PeerError):
        kind = ABANDONED
    text = "".join(traceback.format_exception(error))
    return Outcome(rank, None, error, (kind, time.monotonic()), text)


def perform(job: Callable[[Group], Any], world: Group, last: bool) -> Outcome:
    """A rank that fails or is done leaves its groups, so that no peer waits for it."""
    launched.set(world)
    try:
        value = job(world)
        if last:
            world.close()
        return Outcome(world.rank, value)
    except BaseException as error:
        outcome = failed(world.rank, error)
        world._leave(error)
        return outcome


def first_cause(outcomes: Iterable[Outcome]) -> BaseException | None:
    failures = [outcome for outcome in outcomes if outcome.error is not None]
    if not failures:
        return None
    first = min(failures, key=lambda outcome: outcome.order)
    error = first.error
    assert error is not None
    if isinstance(error, SystemExit):  # it must not end the caller too
        return PeerError(f"rank {first.rank} exited with status {error.code}.", [first.rank])
    if first.traceback:
        remote = "" if error.__traceback__ else f" Its traceback there:\n\n{first.traceback}"
        error.add_note(f"Raised on rank {first.rank}.{remote}")
    return error
