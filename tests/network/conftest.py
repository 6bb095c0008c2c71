import contextlib

import pytest

import collectives
from tests.network.processes import forked, free_port, state, under_mpiexec


@pytest.fixture
def processes():
    """Makes new processes, which end with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda size: stack.enter_context(forked(size))


@pytest.fixture
def on_gloo(processes):
    """Makes new processes that have a world on gloo in `state.world`."""

    def make(size, timeout=60):
        ranks, address = processes(size), f"127.0.0.1:{free_port()}"

        def join(rank):
            state.world = collectives.connect(address, rank, size, 60, "gloo")
            state.world.timeout = timeout

        ranks.run(join)
        return ranks

    return make


@pytest.fixture(scope="module")
def mpi_job():
    with under_mpiexec(3) as ranks:
        yield ranks


@pytest.fixture
def on_mpi(mpi_job):
    """Gives the three processes of one MPI job a new world in `state.world`."""

    def make(size, timeout=60):
        def join(rank):
            from mpi4py import MPI

            state.world = collectives.wrap(MPI.COMM_WORLD, 60)
            state.world.timeout = timeout

        assert size == len(mpi_job.ranks)
        mpi_job.run(join)
        return mpi_job

    yield make
    mpi_job.run(lambda rank: state.world.close())


@pytest.fixture(params=["gloo", "mpi"])
def joined(request):
    return request.getfixturevalue(f"on_{request.param}")
