"""The pytest plugin: fixtures that run parallel code in this process, and record its collectives.

pytest loads this wherever the library is installed, so it imports nothing more until it is used.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

import collectives

if TYPE_CHECKING:
    from collectives.groups import Group
    from collectives.runtime.tracing import Trace

__all__ = ["RanksRun", "collective_calls", "run_ranks"]


@dataclass(frozen=True)
class RanksRun:
    """What each rank returned, and the calls that it made, in rank order."""

    results: list[Any]
    traces: "list[Trace]"

    @property
    def operations(self) -> list[str]:
        """The names of the calls, in order. The test fails unless all ranks made the same ones."""
        __tracebackhide__ = True
        first, *others = ([call.operation for call in calls] for calls in self.traces)
        for rank, names in enumerate(others, start=1):
            if names != first:
                raise AssertionError(
                    f"rank {rank} called {names}, but rank 0 called {first}. If they are meant "
                    "to differ, assert on .traces[rank]."
                )
        return first

    @property
    def received(self) -> list[int]:
        """The bytes that each rank got from others."""
        return [sum(call.received for call in calls) for calls in self.traces]


@pytest.fixture(scope="session")
def run_ranks() -> Callable[..., RanksRun]:
    """`run_ranks(fn, size)` runs `fn(world)` on ranks that are threads, and gives a `RanksRun`.

    It takes the `transport` and `timeout` of `launch`. The timeout is 30 s, so that a deadlock
    fails its test soon; on "simulated" it does so at once. An exception on any rank, a failed
    assert included, is raised in the test.
    """
    return _run_ranks


@pytest.fixture
def collective_calls() -> "Iterator[Trace]":
    """A `Trace` of the test's calls on lists and meshes. `clear()` forgets those so far."""
    with collectives.trace() as calls:
        yield calls


def _run_ranks(
    fn: "Callable[[Group], object]",
    size: int,
    transport: str = "threads",
    timeout: float | None = 30,
) -> RanksRun:
    __tracebackhide__ = True
    outcomes = collectives.launch(partial(_traced, fn), size, transport, timeout)
    return RanksRun([result for result, _ in outcomes], [calls for _, calls in outcomes])


def _traced(fn: "Callable[[Group], object]", world: "Group") -> "tuple[object, Trace]":
    with collectives.trace() as calls:
        return fn(world), calls
