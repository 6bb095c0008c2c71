"""How a rank's function or program ended, and which of several failures came first."""

import dis
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

from collectives.core.errors import CollectiveError, PeerError, UnsupportedError
from collectives.groups.group import Group, communicator_of
from collectives.groups.leaving import leave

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


def stand_in(outcome: Outcome, problem: Exception) -> CollectiveError:
    """For a result or an exception that pickle cannot carry."""
    if outcome.traceback:
        return CollectiveError(f"rank {outcome.rank} raised {outcome.value}")
    return UnsupportedError(f"the result of rank {outcome.rank} cannot be pickled: {problem}")


def perform(job: Callable[[Group], object], world: Group, last: bool) -> Outcome:
    """A rank that fails or is done leaves its groups, so that no peer waits for it."""
    launched.set(world)
    process = os.getpid()
    try:
        value = job(world)
        if os.getpid() != process:
            sys.exit()
        if last:
            world.close()
        return Outcome(world.rank, value)
    except BaseException as error:
        if os.getpid() != process:  # a child that the job forked must not answer for the rank
            raise
        outcome = failed(world.rank, error)
        leave(communicator_of(world), error)
        return outcome


def uncaught_error() -> BaseException | None:
    """At exit, the exception that ended the program, if one did.

    pytest and consoles also put those that they have handled in `sys.last_value`. An uncaught one
    reached the outermost frame, which then ran no further than to raise it again.
    """
    error: BaseException | None = getattr(sys, "last_value", None)
    trace = getattr(error, "__traceback__", None)
    if trace is None or trace.tb_frame.f_back or hasattr(sys, "ps1"):
        return None
    frame = trace.tb_frame
    raised_again = dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("RERAISE", "RAISE_VARARGS")
    return error if raised_again or frame.f_lasti == trace.tb_lasti else None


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
