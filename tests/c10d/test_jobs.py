"""How a job starts, fails and ends, on real processes."""

import os
import signal
import sys
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

import collectives
from tests.c10d.conftest import join
from tests.groups.hangs import site
from tests.groups.ranks import error_of
from tests.network.processes import PROMPTLY, finished, isolated, torchrun
from tests.support.scripts import run_python
from tests.support.soak import always


@pytest.fixture
def job(processes, tmp_path):
    def start(size, backend="collectives", **options):
        ranks = processes(size)
        ranks.run(partial(join, backend, tmp_path / "store", size, **options))
        return ranks

    return start


def total(rank, group=None):
    dist.all_reduce(x := torch.tensor(rank + 1), group=group)
    return x.item()


def test_importing_torch_loads_nothing_more_and_changes_no_other_backend():
    done = run_python(
        """
        import sys, torch.distributed as dist
        ours = [name for name in sys.modules if name.startswith("collectives")]
        assert ours == ["collectives_c10d"]
        assert dist.is_backend_available("collectives")
        dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
        assert dist.group.WORLD.name() == "gloo"
        dist.destroy_process_group()

        del dist.Backend  # as in a build of torch that has no distributed
        sys.modules["collectives_c10d"].register()
        """,
        GLOO_SOCKET_IFNAME="lo",
    )
    assert not done.stderr


SCRIPT = """
import os, sys, torch, torch.distributed as dist

def main(rank):
    dist.init_process_group("collectives", rank=rank, world_size=2)
    dist.all_reduce(x := torch.tensor(rank + 1))
    sys.stdout.write(f"{x.item()} on {dist.group.WORLD.group.transport}\\n")

if __name__ == "__main__" and "RANK" in os.environ:
    main(int(os.environ["RANK"]))
elif __name__ == "__main__":
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    torch.multiprocessing.spawn(main, nprocs=2)
"""


@pytest.mark.parametrize("launcher", always(["torchrun"], ["torchrun", "spawn"]))
def test_a_script_under_torchs_launchers(launcher, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = torchrun(2, script) if launcher == "torchrun" else isolated([sys.executable, script])
    status, output = finished(command)
    assert (status, output.count("3 on shm")) == (0, 2), output


@pytest.mark.parametrize("backend", ["collectives", "cpu:collectives,cuda:nccl"])
def test_one_store_serves_one_job_after_another(processes, port, backend):
    def run(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store, found = dist.TCPStore("127.0.0.1", port, 2, rank == 0), []
        for transport in None, "gloo", None:
            dist.init_process_group(backend, None, None, 2, rank, store, pg_options=transport)
            found += [dist.group.WORLD.group.transport, total(rank)]
            dist.destroy_process_group()
        return found

    assert processes(2).run(run) == [["shm", 3, "gloo", 3, "shm", 3]] * 2


@pytest.mark.parametrize("backends", [("gloo", "collectives"), ("collectives", "gloo")], ids=str)
def test_a_new_group_may_have_another_backend(job, backends):
    def run(rank):
        group = dist.new_group([1, 2], backend=backends[1])
        return rank and (group.name(), total(rank, group))

    assert job(3, backends[0]).run(run) == [0, (backends[1], 5), (backends[1], 5)]


@pytest.mark.parametrize("backend", ["gloo", "collectives"])
def test_init_wrap_and_connect_join_the_same_ranks(job, backend):
    def run(rank):
        worlds = [
            collectives.init(),
            collectives.wrap(dist.group.WORLD),
            collectives.wrap(dist.group.WORLD, transport="shm"),
            collectives.connect(dist.group.WORLD.get_group_store(), rank, 2, transport="gloo"),
        ]
        refusal = error_of(lambda: collectives.wrap(dist.group.WORLD, transport="mpi"))
        assert "Try 'auto'" in str(refusal)
        worlds.append(collectives.wrap(dist.group.WORLD, transport="auto"))
        return [(world.transport, world.all_reduce(1)) for world in worlds]

    expected = [(name, 2) for name in ("shm", "gloo", "shm", "gloo", "shm")]
    assert job(2, backend).run(run) == [expected] * 2


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_a_dead_rank_is_named_also_inside_ddp(job, transport):
    def step(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        errors = [error_of(loss.backward, RuntimeError)]
        errors.append(error_of(dist.barrier, dist.DistBackendError))
        dist.destroy_process_group()
        return errors

    ranks = job(2, pg_options=transport)
    ranks.start(step)
    (errors,) = ranks.outcomes([0])
    assert ["rank 1 died" in str(error) for error in errors] == [True, True]


def hang(rank):
    pair = dist.new_group([1, 2], timedelta(seconds=1))
    dist.barrier()
    if rank == 1:
        dist.all_reduce(torch.ones(1), group=pair)
    elif rank == 2:
        dist.recv(torch.ones(1), 1)


def test_a_hang_report_shows_the_programs_lines_and_ranks(job):
    ranks = job(3)
    ranks.start(hang)
    (error,) = ranks.outcomes([1], PROMPTLY)
    assert type(error) is dist.DistBackendError
    report = str(error)
    assert f"rank 1  {site(hang, 'all_reduce')}  all_reduce #1 of group (1, 2)" in report
    assert f"rank 2  {site(hang, 'recv')}  recv of the world, waits for rank 1" in report


def test_timeouts_of_one_wait_and_of_one_call(job):
    def run(rank):
        if rank:
            dist.recv(torch.ones(1), 0)
            return dist.barrier()
        work, brief = dist.barrier(async_op=True), timedelta(seconds=0.2)
        first = error_of(lambda: work.wait(brief), dist.DistBackendError)
        dist.send(torch.ones(1), 1)
        assert work.wait()
        return first, error_of(lambda: dist.barrier(timeout=brief), dist.DistBackendError)

    first, second = job(2).run(run)[0]
    assert "0.2 s" in str(first)
    assert "rank 1 did not come within 0.2 s" in str(second)


@pytest.mark.parametrize(("others", "blocks"), [(0, True), (1, False)])
def test_a_backward_pass_blocks_only_where_that_is_safe(job, others, blocks):
    def run(rank):
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        groups, works = [dist.new_group() for _ in range(others)], []
        x = torch.ones(1, requires_grad=True)
        x.register_hook(lambda _: works.append(dist.barrier(async_op=True)))
        if rank and groups:
            dist.barrier(groups[0])
        x.backward()
        done = works[0].is_completed()
        if not rank and groups:
            dist.barrier(groups[0])
        return works[0].wait() and done

    assert job(2).run(run)[0] is blocks


def test_abort_ends_the_calls_in_flight(job):
    def run(rank):
        if rank:
            return str(error_of(lambda: dist.recv(torch.ones(1), 0), dist.DistBackendError))
        work, start = dist.barrier(async_op=True), time.monotonic()
        dist.distributed_c10d._abort_process_group()
        error_of(work.wait, dist.DistBackendError)
        return time.monotonic() - start < PROMPTLY

    prompt, heard = job(2).run(run)
    assert prompt and "aborted" in heard


def test_calls_are_ranges_in_torchs_profiler(job):
    def run(rank):
        with torch.profiler.profile() as profile:
            for _ in range(3):
                total(rank)
            dist.group.WORLD.group.all_gather(torch.ones(1))
        return [event.name for event in profile.events() if event.name.startswith("collectives")]

    assert job(2).run(run)[0] == ["collectives:all_reduce"] * 3 + ["collectives:all_gather"]


@pytest.mark.parametrize(
    "transport", always(["threads", "simulated"], ["threads", "simulated", "shm"])
)
def test_run_ranks_sets_it_up_and_traces_it(run_ranks, transport):
    def step(world):
        torch.nn.parallel.DistributedDataParallel(layer := torch.nn.Linear(1, 1, bias=False))
        return total(dist.get_rank()), layer.weight.item()

    def fail(world):
        return 1 / dist.get_rank() and total(1)

    step = step if transport != "shm" else lambda world: (total(world.rank), 0)
    before = dist.distributed_c10d._world, sys.excepthook
    run = run_ranks(step, 3, transport, torch_distributed=True)
    assert run.results == [(6, run.results[0][1])] * 3
    assert run.operations[-1] == "all_reduce"
    if transport != "shm":
        with pytest.raises(ZeroDivisionError):
            run_ranks(fail, 2, transport, torch_distributed=True)
    assert not dist.is_initialized()
    assert (dist.distributed_c10d._world, sys.excepthook) == before


def test_another_backend_is_refused_on_simulated_ranks(run_ranks):
    with pytest.raises(collectives.UnsupportedError, match="Name no backend"):
        run_ranks(lambda _: dist.new_group(backend="gloo"), 2, "simulated", torch_distributed=True)
    run_ranks(lambda _: dist.new_group(), 2, "simulated", torch_distributed=True)
