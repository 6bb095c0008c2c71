"""The suite that every transport passes, on gloo and under mpiexec."""

import contextlib
import importlib
import inspect
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import collectives
from tests.groups.ranks import DEADLINE
from tests.network.processes import forked, free_port, state, under_mpiexec

MOST_RANKS = 5


def _gather_suite():
    for path in sorted(Path(__file__).parents[1].glob("groups/test_*.py")):
        for name, test in vars(importlib.import_module(f"tests.groups.{path.stem}")).items():
            if name.startswith("test_") and "ranks" in inspect.signature(test).parameters:
                yield f"{path.stem}_{name.removeprefix('test_')}", test


globals().update(_gather_suite())


class Ranks:
    """One set of processes holds a world of each size. One that a failure has ended is replaced."""

    def __init__(self, transport, processes):
        self.transport, self._processes, self._sound = transport, processes, set()

    def __call__(self, size):
        return SimpleNamespace(run=partial(self._run, size))

    def _run(self, size, fn):
        if size not in self._sound:
            self._processes.run(partial(_join, self.transport, free_port(), size), range(size))
        self._sound.discard(size)
        outcomes = self._processes.attempt(partial(_perform, fn, size), range(size))
        if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            raise min(errors, key=lambda error: isinstance(error, collectives.PeerError))
        self._sound.add(size)
        return [result for (result,) in outcomes]


def _join(transport, port, size, rank):
    if transport == "gloo":
        world = collectives.connect(f"127.0.0.1:{port}", rank, size, DEADLINE, "gloo")
    else:
        from mpi4py.MPI import COMM_WORLD

        world = collectives.wrap(COMM_WORLD.Create_group(COMM_WORLD.group.Incl(range(size))))
        world.timeout = DEADLINE
    setattr(state, f"world_of_{size}", world)


def _perform(fn, size, rank):
    with contextlib.ExitStack() as on_failure:
        result = fn(on_failure.enter_context(getattr(state, f"world_of_{size}")))
        on_failure.pop_all()
    return (result,)


@pytest.fixture(scope="module", params=["gloo", "mpi"])
def ranks(request):
    with (forked if request.param == "gloo" else under_mpiexec)(MOST_RANKS) as processes:
        yield Ranks(request.param, processes)


def test_the_suite_was_found():
    assert len(dict(_gather_suite())) > 40
