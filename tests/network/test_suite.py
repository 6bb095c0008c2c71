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
from tests.network.processes import MOST_RANKS, communicator, forked, state


def _gather_suite():
    for path in sorted(Path(__file__).parents[1].glob("groups/test_*.py")):
        for name, test in vars(importlib.import_module(f"tests.groups.{path.stem}")).items():
            if name.startswith("test_") and "ranks" in inspect.signature(test).parameters:
                yield f"{path.stem}_{name.removeprefix('test_')}", test


globals().update(_gather_suite())


class Ranks:
    """One set of processes holds a world of each size. One that a failure has ended is replaced."""

    def __init__(self, transport, processes, path):
        self.transport, self._processes, self._path = transport, processes, path
        self._sound = set()

    def __call__(self, size):
        return SimpleNamespace(run=partial(self._run, size))

    def _run(self, size, fn):
        processes = self._processes.first(size)
        if size not in self._sound:
            processes.run(partial(_join, self.transport, self._path, size))
        self._sound.discard(size)
        outcomes = processes.attempt(partial(_perform, fn, size))
        if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            raise min(errors, key=lambda error: isinstance(error, collectives.PeerError))
        self._sound.add(size)
        return [result for (result,) in outcomes]


def _join(transport, path, size, rank):
    if transport == "gloo":
        world = collectives.connect(path, rank, size, DEADLINE, "gloo")
    else:
        world = collectives.wrap(communicator(size), DEADLINE)
    setattr(state, f"world_of_{size}", world)


def _perform(fn, size, rank):
    with contextlib.ExitStack() as on_failure:
        result = fn(on_failure.enter_context(getattr(state, f"world_of_{size}")))
        on_failure.pop_all()
    return (result,)


@pytest.fixture(scope="module", params=["gloo", "mpi"])
def ranks(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("suite") / "meeting"
    if request.param == "mpi":
        yield Ranks("mpi", request.getfixturevalue("mpi_job"), path)
        return
    with forked(request.getfixturevalue("parent"), MOST_RANKS) as processes:
        yield Ranks("gloo", processes, path)


def test_the_suite_was_found():
    assert len(dict(_gather_suite())) > 40
