"""The pytest plugin: fixtures that run parallel code in this process, and record its collectives.

pytest loads this wherever the library is installed, so it imports nothing more until it is used.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

import collectives

if TYPE_CHECKING:
    from collectives.groups import Group
    from collectives.runtime.tracing import Trace

__all__ = ["RanksRun", "collective_calls", "run_ranks"]

T = TypeVar("T")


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
    assert included, is raised in the test. With `torch_distributed=True`, each rank has
    `torch.distributed` set up on its world, and those calls are recorded too.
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
    *,
    torch_distributed: bool = False,
) -> RanksRun:
    __tracebackhide__ = True
    job = partial(_traced, fn)
    with ExitStack() as stack:
        if torch_distributed:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="collectives-"))
            job = partial(_with_torch_distributed, job, os.path.join(folder, "store"))
        outcomes = collectives.launch(job, size, transport, timeout)
    return RanksRun([result for result, _ in outcomes], [calls for _, calls in outcomes])


def _with_torch_distributed(job: "Callable[[Group], T]", store_path: str, world: "Group") -> T:
    from collectives_c10d.ranks import torch_distributed

    with torch_distributed(world, store_path):
        return job(world)


def _traced(fn: "Callable[[Group], object]", world: "Group") -> "tuple[object, Trace]":
    with collectives.trace() as calls:
        return fn(world), calls
