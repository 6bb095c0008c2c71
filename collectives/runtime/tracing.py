"""`trace`: a record of the calls that ran."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collectives.runtime.plan import Explanation


@dataclass(frozen=True)
class CallRecord:
    """One finished call.

    `bytes` is the size of all members' inputs on a list, of this rank's input on a group, and of
    what the positions held here received in a step of a mesh move. `received` is the bytes that
    this rank got from others. `seconds` is the time until the call returned, which does not wait
    for an accelerator. The other fields are as in `Explanation`.
    """

    operation: str
    route: str
    engine: str
    reason: str
    bytes: int
    host_bytes: int
    seconds: float
    received: int = 0
    algorithm: str | None = None


class Trace(list[CallRecord]):
    """The calls of a `trace` block, in order. It prints as a table."""

    def __str__(self) -> str:
        rows = [("operation", "route", "engine", "bytes", "ms", "reason")]
        for call in self:
            engine = f"{call.engine} ({call.algorithm})" if call.algorithm else call.engine
            figures = f"{call.bytes:,}", f"{call.seconds * 1e3:.3f}"
            rows.append((call.operation, call.route, engine, *figures, call.reason))
        return table(rows, right_aligned=(3, 4))


def table(rows: Sequence[Sequence[str]], right_aligned: Sequence[int] = ()) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    pads = [str.rjust if i in right_aligned else str.ljust for i in range(len(widths))]
    lines = ("  ".join(pad(x, width) for pad, x, width in zip(pads, row, widths)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


active_traces: ContextVar[tuple[Trace, ...]] = ContextVar("active_traces", default=())


@contextmanager
def trace() -> Iterator[Trace]:
    """Record the calls that this thread or task makes within the block. Blocks may nest.

    >>> with collectives.trace() as calls:
    ...     _ = dispatch.all_reduce([np.ones(2), torch.ones(2, dtype=torch.float64)])
    >>> [(call.operation, call.route, call.engine, call.bytes) for call in calls]
    [('all_reduce', 'emulated', 'host', 32)]
    """
    calls = Trace()
    token = active_traces.set((*active_traces.get(), calls))
    try:
        yield calls
    finally:
        active_traces.reset(token)


@contextmanager
def nested_calls() -> Iterator[Trace]:
    """Keep the block's calls out of the active traces, so that one record can stand for them."""
    calls = Trace()
    token = active_traces.set((calls,) if active_traces.get() else ())
    try:
        yield calls
    finally:
        active_traces.reset(token)


def record(how: "Explanation", nbytes: int, received: int, seconds: float) -> None:
    """Add a finished call to the active traces."""
    figures = nbytes, how.host_bytes, seconds, received
    call = CallRecord(how.operation, how.route, how.engine, how.reason, *figures, how.algorithm)
    for calls in active_traces.get():
        calls.append(call)
