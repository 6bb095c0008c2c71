import contextlib
import itertools

import pytest

import collectives
from tests.network.processes import (
    MOST_RANKS,
    communicator,
    forked,
    isolated,
    nursery,
    state,
    under_mpiexec,
)

_ports = itertools.count(20000)


@pytest.fixture(scope="session")
def parent():
    with nursery() as process:
        yield process


@pytest.fixture(scope="session")
def mpi_job():
    with under_mpiexec(MOST_RANKS) as ranks:
        ranks.run(lambda rank: communicator(MOST_RANKS).Free())  # all must start MPI together
        yield ranks


@pytest.fixture
def processes(parent):
    """Makes new processes, which end with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda size: stack.enter_context(forked(parent, size))


@pytest.fixture
def port():
    """One that is free in the namespace of `processes`. Without a namespace, the test skips."""
    isolated([])
    return next(_ports)


@pytest.fixture
def address(port):
    return f"127.0.0.1:{port}"


@pytest.fixture
def on_gloo(processes, tmp_path):
    """Makes new processes that have a world on gloo in `state.world`."""

    def make(size, timeout=60):
        def join(rank):
            state.world = collectives.connect(tmp_path / "meeting", rank, size, 60, "gloo")
            state.world.timeout = timeout

        ranks = processes(size)
        ranks.run(join)
        return ranks

    return make


@pytest.fixture
def on_mpi(mpi_job):
    """Gives processes of the one MPI job a new world in `state.world`."""

    def make(size, timeout=60):
        def join(rank):
            state.world = collectives.wrap(communicator(size), 60)
            state.world.timeout = timeout

        ranks = mpi_job.first(size)
        ranks.run(join)
        stack.callback(ranks.run, lambda rank: state.world.close())
        return ranks

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture(params=["gloo", "mpi"])
def joined(request):
    return request.getfixturevalue(f"on_{request.param}")
