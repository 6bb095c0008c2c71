"""`init` under launchers, and `wrap` around groups that the program has made."""

import os
import sys

import numpy as np
import pytest

import collectives
from collectives import ArgumentError, PeerError, UnsupportedError
from collectives.launcher import environment
from collectives.transports import shm
from tests.network.processes import (
    PROMPTLY,
    blamed,
    communicator,
    state,
    under_torchrun,
)
from tests.support.scripts import run_python

ON_ONE_MACHINE = {"torchrun": "gloo", "mpiexec": "mpi"}
TORCH_ALONE = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


@pytest.fixture
def variables(monkeypatch):
    """Sets variables in an environment that has no launcher's."""
    for name in (*environment._SIZES, *environment._RANKS, *TORCH_ALONE, "TORCHELASTIC_RUN_ID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setitem(sys.modules, "mpi4py", None)  # no MPI is to be started in this process
    return lambda values: [monkeypatch.setenv(name, value) for name, value in values.items()]


@pytest.mark.parametrize(
    "values",
    [
        {},
        TORCH_ALONE,
        {"SLURM_NTASKS": "1", "RANK": "0"},
        {"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "1"},
        {"SLURM_NTASKS": "4", "PMI_SIZE": "1"},
        {"SLURM_STEP_NUM_TASKS": "4", "TORCHELASTIC_RUN_ID": "none", **TORCH_ALONE},
    ],
    ids=str,
)
def test_a_process_that_was_started_alone_gets_a_world_of_one(variables, values):
    variables(values)
    with collectives.init() as world:
        assert (world.rank, world.size, world.local_rank) == (0, 1, 0)
        assert world.all_gather(np.arange(3), stack=True).shape == (1, 3)
        assert collectives.init("gloo", 5) is world
    with collectives.init() as another:
        assert another is not world


@pytest.mark.parametrize(
    ("values", "way_out"),
    [
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}, "torchrun or mpiexec"),
        ({"SLURM_NTASKS": "2"}, "torchrun or mpiexec"),
        ({"SLURM_STEP_NUM_TASKS": "4", **TORCH_ALONE}, "torchrun or mpiexec"),
        ({"PMI_SIZE": "2", **TORCH_ALONE}, "mpi4py"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "mpi4py"),
        ({"PMIX_RANK": "1"}, "mpi4py"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, "MASTER_ADDR"),
        ({"RANK": "3"}, "WORLD_SIZE"),
        ({"FLUX_JOB_SIZE": "8"}, "connect"),
    ],
    ids=str,
)
def test_one_of_several_that_cannot_be_joined_is_refused(variables, values, way_out):
    variables(values)
    name, value = next(iter(values.items()))
    with pytest.raises(UnsupportedError, match=f"^init: {name}={value} .*{way_out}.*unset {name}"):
        collectives.init()


@pytest.mark.parametrize(
    "values", [{"RANK": "one"}, {"RANK": "2"}, {"MASTER_PORT": "0"}, {"LOCAL_RANK": "x"}], ids=str
)
def test_variables_that_make_no_sense(variables, values):
    variables(TORCH_ALONE | {"WORLD_SIZE": "2"} | values)
    with pytest.raises(ArgumentError, match=f"^init: {next(iter(values))} is"):
        collectives.init()


def test_an_mpi_that_is_not_the_launchers_is_refused(processes, port):
    def join(rank):
        from mpi4py import MPI

        assert MPI.COMM_WORLD.size == 1
        os.environ["OMPI_COMM_WORLD_SIZE"] = "2"
        collectives.init()

    (error,) = processes(1).attempt(join)
    assert isinstance(error, UnsupportedError)
    assert "the same MPI library as the launcher" in str(error)


def test_an_error_that_nobody_waited_for_is_printed_at_exit():
    source = "import collectives; collectives.init().all_reduce(1, 'median', async_op=True)"
    assert "median" in run_python(source).stderr.splitlines()[-1]


def test_under_launch_it_gives_the_ranks_world():
    assert collectives.launch(lambda world: collectives.init() is world, 2) == [True, True]


@pytest.fixture(scope="module")
def torchrun_job():
    with under_torchrun(2) as ranks:
        yield ranks


@pytest.mark.parametrize("launcher", ON_ONE_MACHINE)
def test_under_a_launcher(request, launcher):
    ranks = request.getfixturevalue({"torchrun": "torchrun_job", "mpiexec": "mpi_job"}[launcher])
    size, own = len(ranks.ranks), ON_ONE_MACHINE[launcher]

    def join(transport, rank):
        with collectives.init(transport, 60) as world:
            assert (world.rank, world.local_rank, world.size) == (rank, rank, size)
            assert world.all_gather(np.array([rank])).tolist() == list(range(size))
            return world.transport

    best = own if shm.unavailable() else "shm"
    for transport, chosen in ("auto", best), (own, own), ("auto", best):
        assert ranks.run(lambda rank, name=transport: join(name, rank)) == [chosen] * size
    (other,) = set(ON_ONE_MACHINE.values()) - {own}
    for error in ranks.attempt(lambda rank: join(other, rank), within=PROMPTLY):
        assert isinstance(error, UnsupportedError)
        assert f"'{other}' cannot join them" in str(error)


def beside_torchs_own_world(ours_first, rank):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    steps = [lambda: collectives.init("gloo", 60), lambda: dist.init_process_group("gloo")]
    for step in steps if ours_first else steps[::-1]:
        step()
    x = torch.tensor([rank + 1.0])
    with collectives.init() as world:
        ours = world.all_reduce(x)
    dist.all_reduce(x)
    return ours.item(), x.item()


def test_under_torchrun_beside_torchs_own_world(torchrun_job):
    assert torchrun_job.run(lambda rank: beside_torchs_own_world(True, rank)) == [(3, 3)] * 2


def by_hand(processes, port, size):
    """Processes with the variables of a launcher that serves no store."""
    ranks, values = processes(size), {"WORLD_SIZE": str(size), "MASTER_PORT": str(port)}
    ranks.run(lambda rank: os.environ.update(TORCH_ALONE | values, RANK=str(rank)))
    return ranks


@pytest.mark.parametrize("ours_first", [True, False])
def test_with_the_variables_alone_beside_torchs_own_world(processes, port, ours_first):
    ranks = by_hand(processes, port, 2)
    assert ranks.run(lambda rank: beside_torchs_own_world(ours_first, rank)) == [(3, 3)] * 2


def test_a_rank_that_never_calls_init_is_named(processes, port):
    errors = by_hand(processes, port, 3).attempt(lambda _: collectives.init(timeout=1), [0])
    assert blamed(errors) == [(1, 2)]


def test_a_taken_master_port(processes, port):
    def join(rank):
        import socket

        with socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True):
            collectives.init()

    (error,) = by_hand(processes, port, 2).attempt(join, [0], PROMPTLY)
    assert isinstance(error, ArgumentError)
    assert "Set MASTER_PORT to a free port" in str(error)


def with_process_group(tmp_path, rank):
    import torch
    import torch.distributed as dist

    def total():
        x = torch.tensor([rank + 1.0])
        dist.all_reduce(x)
        return x.item()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=3)
    state.handle, state.total, state.pair = dist.group.WORLD, total, dist.new_group([1, 2])


def with_communicator(rank):
    handle = communicator(3)
    state.handle, state.total = handle, lambda: handle.allreduce(rank + 1.0)
    state.pair = handle.Create_group(handle.group.Incl([1, 2]))


@pytest.fixture(params=["gloo", "mpi"])
def handles(request, tmp_path):
    """Three processes with an engine's own `state.handle`, and `state.pair` of the last two."""
    if request.param == "gloo":
        ranks = request.getfixturevalue("processes")(3)
        ranks.run(lambda rank: with_process_group(tmp_path, rank))
    else:
        ranks = request.getfixturevalue("mpi_job").first(3)
        ranks.run(with_communicator)
    return ranks, request.param


def test_wrap_takes_a_world_or_a_part_of_it(handles):
    def gather(handle, rank):
        with collectives.wrap(handle, 60) as world:
            return world.transport, world.rank, world.all_gather(np.array([rank])).tolist()

    ranks, name = handles
    for _ in range(2):
        everyone = ranks.run(lambda rank: gather(state.handle, rank))
        assert everyone == [(name, rank, [0, 1, 2]) for rank in range(3)]
    outsider, *members = ranks.attempt(lambda rank: gather(state.pair, rank))
    assert isinstance(outsider, UnsupportedError)
    assert members == [(name, 0, [1, 2]), (name, 1, [1, 2])]


def test_the_handle_outlives_a_failure_of_its_wrapper(handles):
    def fail(rank):
        with collectives.wrap(state.handle, 60) as world:
            world.timeout = 0.3
            if rank == 0:
                with pytest.raises(PeerError):
                    world.all_reduce(np.ones(3))
            return state.total()

    assert handles[0].run(fail) == [6, 6, 6]


@pytest.mark.parametrize("handle", [None, "gloo", 0])
def test_wrap_refuses_anything_else(handle):
    with pytest.raises(UnsupportedError, match=r"^wrap: .*ProcessGroup or an mpi4py communicator"):
        collectives.wrap(handle)
