"""`init` in a process that a framework or a variable says is one of several."""

import os
import sys

import pytest

import collectives
from collectives import UnsupportedError


@pytest.mark.parametrize(
    "values",
    [
        {"HOROVOD_SIZE": "2", "HOROVOD_RANK": "1"},
        {"HOROVOD_RANK": "1"},
        {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1"},
        {"TPU_PROCESS_ADDRESSES": "a:1,b:1"},
        {"TPU_PROCESS_BOUNDS": "1,2,1"},
        {"TPU_WORKER_ID": "3"},
        {"MEGASCALE_NUM_SLICES": "2"},
        {"SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "4"},
    ],
    ids=str,
)
def test_the_variable_is_named_and_the_advice_works(processes, values):
    def work(rank):
        os.environ.update(values)
        name, value = next(iter(values.items()))
        with pytest.raises(UnsupportedError, match=f"^init: {name}={value} says") as caught:
            collectives.init()
        for each in str(caught.value).rpartition("unset ")[2].rstrip(".").split():
            del os.environ[each]
        return collectives.init().size

    assert processes(1).run(work) == [1]


def test_one_tpu_host_is_alone(processes):
    def work(rank):
        os.environ.update(TPU_WORKER_HOSTNAMES="a", TPU_WORKER_ID="0", TPU_HOST_BOUNDS="1,1,1")
        return collectives.init().size

    assert processes(1).run(work) == [1]


def start_torch(folder, rank):
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=1 - rank, world_size=2)


@pytest.mark.parametrize("before", ["nothing", "init", "a launcher of one"])
def test_a_torch_job_is_joined(processes, tmp_path, before):
    def work(rank):
        if before == "init":
            assert collectives.init().size == 1
        elif before == "a launcher of one":
            os.environ.update(TORCHELASTIC_RUN_ID="none", RANK="0", WORLD_SIZE="1")
        start_torch(tmp_path, rank)
        world = collectives.init(timeout=60)
        assert collectives.init() is world
        return world.rank, world.all_reduce(rank + 1)

    assert processes(2).run(work) == [(1, 3), (0, 3)]


def test_a_transport_that_cannot_join_a_torch_job_is_refused(processes, tmp_path):
    def work(rank):
        start_torch(tmp_path, rank)
        with pytest.raises(UnsupportedError, match=r"init_process_group says.*transport='auto'"):
            collectives.init("mpi")
        return collectives.init("auto", 60).all_reduce(rank + 1)

    assert processes(2).run(work) == [3, 3]


def test_a_fake_torch_job_is_refused(processes):
    def work(rank):
        import torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
        with pytest.raises(UnsupportedError, match="backend 'fake'"):
            collectives.init(timeout=5)
        return collectives.launch(lambda world: collectives.init().size, 1)

    assert processes(1).run(work) == [[1]]


@pytest.mark.parametrize("apart", [False, True], ids=["on one machine", "on two"])
def test_a_jax_job_is_joined(processes, address, apart):
    def run(process):
        os.environ["JAX_PLATFORMS"] = "cpu"
        import jax

        from collectives.launcher import jax_job

        jax.config.update("jax_cpu_collectives_implementation", None)
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
        jax.distributed.initialize(address, 2, 1 - process, initialization_timeout=60, **options)
        if apart:
            jax_job._machine = lambda: str(process)
            collectives.transports.shm.unavailable = lambda: "it needs Linux"
        else:
            sys.modules["torch"] = None
        for _ in range(2):
            with collectives.init() as world:
                assert world.rank == jax.process_index() == 1 - process
                found = world.transport, jax.jit(world.all_reduce)(world.rank + 1).item()
        return found

    assert processes(2).run(run) == [("gloo" if apart else "shm", 3)] * 2
