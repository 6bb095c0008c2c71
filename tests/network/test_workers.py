"""`Workers`, with a counterpart of each built-in of TVM's Disco."""

import gc
import importlib.util
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import collectives
from collectives import ArgumentError, OutOfRangeError, PeerError, UnsupportedError, Worker, Workers
from collectives.testing import oracle
from collectives.transports import shm
from tests.groups.ranks import DEADLINE, assert_same, values
from tests.network.processes import state

PROCESSES = "gloo" if shm.unavailable() else "shm"
XS = [values(rank, (4, 3)) for rank in range(4)]
BLOCKS = [XS[:2], XS[:2], XS[2:], XS[2:]]


class OnLaunchedRanks:
    """What `Workers` offers, on processes that a launcher started and that make their `Worker`."""

    def __init__(self, ranks):
        self._ranks = ranks
        ranks.run(lambda rank: setattr(state, "worker", Worker(state.world, 2)))

    def run(self, fn, *args):
        return self._ranks.run(lambda rank: fn(state.worker, *args))

    def run_on(self, rank, fn, *args):
        return self._ranks.run(lambda rank: fn(state.worker, *args), [rank])[0]


@pytest.fixture(scope="module")
def started():
    by_transport = {}
    yield by_transport
    for workers in by_transport.values():
        workers.close()


@pytest.fixture(params=["threads", "shm", "gloo", "mpi"])
def workers(request, started):
    """Four, in two blocks. Each holds its member of `XS`."""
    if request.param == "shm" and shm.unavailable():
        pytest.skip(shm.unavailable())
    if request.param == "mpi":
        workers = OnLaunchedRanks(request.getfixturevalue("on_mpi")(4))
    elif (workers := started.get(request.param)) is None:
        workers = started[request.param] = Workers(4, 2, request.param, DEADLINE)
    workers.run(lambda worker, xs: worker.state.update(x=xs[worker.world.rank].copy()), XS)
    return workers


def in_block_and_across_all(workers, call):
    """Disco's `in_group` both ways: each result, with the members of its group and its position."""
    for name, groups in ("block", BLOCKS), ("world", [XS] * 4):
        results = workers.run(lambda w, name: call(getattr(w, name), w.state["x"]), name)
        for rank, (result, xs) in enumerate(zip(results, groups)):
            yield result, xs, rank % len(xs)


def room(*shape):
    return collectives.empty(shape, "float32", "numpy")


def test_worker_id_and_sizes(workers):
    places = workers.run(lambda w: (w.world.rank, w.world.size, w.block_index, w.block.ranks))
    assert places == [(0, 4, 0, (0, 1)), (1, 4, 0, (0, 1)), (2, 4, 1, (2, 3)), (3, 4, 1, (2, 3))]


def test_load_a_module_once_and_call_it(workers, tmp_path):
    name = f"model_{os.urandom(4).hex()}"
    source = f"open({str(tmp_path / 'loads')!r}, 'a').write('.')\ndef forward(x): return 2 * x"
    (tmp_path / f"{name}.py").write_text(source)

    def load(worker):
        spec = importlib.util.spec_from_file_location(name, tmp_path / f"{name}.py")
        worker.state["model"] = model = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(model)

    workers.run(load)
    for step in range(3):
        assert workers.run(lambda w, x: w.state["model"].forward(x), step) == [2 * step] * 4
    assert (tmp_path / "loads").read_text() == "...."


def test_empty_on_all_or_on_the_first_of_each_block(workers):
    def make(worker):
        if worker.block.is_main:
            return collectives.empty((2, 3), "int16", worker.block.device)
        return None

    made = [None if x is None else (x.shape, x.dtype) for x in workers.run(make)]
    assert made == [((2, 3), "int16"), None] * 2


def test_copy_to_and_from_one_worker(workers):
    workers.run_on(2, lambda worker, x: worker.state.update(x=x), XS[0])
    for rank, expected in enumerate([XS[0], XS[1], XS[0], XS[3]]):
        assert_same(workers.run_on(rank, lambda worker: worker.state["x"]), expected)


def test_allreduce(workers):
    ops = {"sum": "sum", "prod": "prod", "min": "min", "max": "max", "avg": "mean"}

    def fold(group, x):
        return {op: group.all_reduce(x, op, out=room(4, 3)) for op in ops}

    for results, xs, _ in in_block_and_across_all(workers, fold):
        for op, meaning in ops.items():
            assert_same(results[op], oracle.fold(xs, meaning))


def test_allgather(workers):
    def gather(group, x):
        return group.all_gather(x, out=room(4 * group.size, 3))

    for result, xs, _ in in_block_and_across_all(workers, gather):
        assert_same(result, np.concatenate(xs))


def test_broadcast_from_worker0(workers):
    def broadcast(group, x):
        return group.broadcast(x if group.is_main else None, out=room(4, 3))

    for result, xs, _ in in_block_and_across_all(workers, broadcast):
        assert_same(result, xs[0])


def test_scatter_from_worker0(workers):
    def scatter(group, x):
        return group.scatter(x if group.is_main else None, out=room(4 // group.size, 3))

    for result, xs, position in in_block_and_across_all(workers, scatter):
        assert_same(result, np.split(xs[0], len(xs))[position])


def test_gather_to_worker0(workers):
    def gather(group, x):
        return group.gather(x, out=room(4 * group.size, 3) if group.is_main else None)

    for result, xs, position in in_block_and_across_all(workers, gather):
        assert_same(result, None if position else np.concatenate(xs))


def test_send_to_worker_and_recv_from_worker_and_from_worker0(workers):
    def relay(worker):
        world, x = worker.world, worker.state["x"]
        if world.rank == 0:
            for peer in 1, 2, 3:
                world.send(x * peer, peer)
            return world.recv(3, out=room(4, 3))
        received = world.recv(0, out=room(4, 3))
        if world.rank == 3:
            world.send(x, 0)
        return received

    for result, expected in zip(workers.run(relay), [XS[3], XS[0], XS[0] * 2, XS[0] * 3]):
        assert_same(result, expected)


def test_send_to_next_group_and_recv_from_prev_group(workers):
    def pipeline(worker):
        x = worker.state["x"]
        with pytest.raises(
            OutOfRangeError, match=["is the first", "is the last"][worker.block_index]
        ):
            worker.send_to_next(x) if worker.block_index else worker.recv_from_previous()
        if worker.block_index == 0:
            worker.send_to_next(-x, tag=7, async_op=True).result()
            return worker.send_to_next(x)
        negated = worker.recv_from_previous(7, async_op=True).result()
        return np.stack([negated, worker.recv_from_previous(out=room(4, 3))])

    for result, x in zip(workers.run(pipeline), [None, None, *XS[:2]]):
        assert_same(result, None if x is None else np.stack([-x, x]))


def test_sync_worker(workers):
    def begin(worker):
        time.sleep(0.05 * worker.world.rank)
        x = worker.state["x"]
        worker.state["call"] = worker.world.all_reduce(x, out=x, async_op=True)

    def finish(worker):
        worker.world.synchronize()
        return worker.state["call"].done(), worker.state["x"]

    workers.run(begin)
    for done, x in workers.run(finish):
        assert done
        assert_same(x, oracle.fold(XS))


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
@pytest.mark.parametrize("transport", ["threads", PROCESSES])
def test_bind_worker_to_cpu_core(transport):
    allowed = os.sched_getaffinity(0)
    cpus = [max(allowed), min(allowed)]
    with Workers(2, transport=transport, cpus=cpus) as workers:
        assert workers.run(lambda worker: os.sched_getaffinity(0)) == [{cpu} for cpu in cpus]
    assert os.sched_getaffinity(0) == allowed


@pytest.mark.parametrize("dropped", [False, True])
def test_shutdown_ends_the_processes(dropped):
    workers = Workers(2, transport=PROCESSES)
    pids = workers.run(lambda worker: os.getpid())
    if dropped:
        del workers
    else:
        workers.close()
        with pytest.raises(ArgumentError, match="closed"):
            workers.run(print)
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_dropping_them_ends_the_threads():
    workers = Workers(2)
    threads = workers.run(lambda worker: threading.current_thread())
    del workers
    gc.collect()
    assert not any(thread.is_alive() for thread in threads)


def test_three_blocks_make_a_pipeline_that_does_not_wrap():
    def stage(worker):
        path = worker.recv_from_previous() if worker.block_index else []
        path.append(worker.world.rank)
        return path if worker.block_index == 2 else worker.send_to_next(path)

    with Workers(6, groups=3) as workers:
        assert workers.run(stage) == [None] * 4 + [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize("transport", ["threads", PROCESSES])
def test_an_error_is_raised_with_its_rank_and_ends_the_workers(transport):
    def fail(worker):
        if worker.world.rank == 3:
            raise KeyError("no such layer")
        worker.block.barrier()
        worker.world.barrier()

    with Workers(4, 2, transport, None) as workers:
        with pytest.raises(KeyError, match="Raised on rank 3"):
            workers.run(fail)
        with pytest.raises(ArgumentError, match="failed earlier"):
            workers.run(print)


def test_a_worker_that_died_while_idle_is_named():
    with Workers(2, transport=PROCESSES, timeout=None) as workers:
        os.kill(workers.run_on(1, lambda worker: os.getpid()), 9)
        with pytest.raises(PeerError, match="rank 1 was killed"):
            workers.run(lambda worker: worker.world.barrier())


def test_callers_on_several_threads_take_turns():
    with Workers(2) as workers, ThreadPoolExecutor(4) as callers:
        totals = callers.map(lambda n: workers.run(lambda w: w.world.all_reduce(n)), range(40))
        assert list(totals) == [[2 * n] * 2 for n in range(40)]


def test_a_worker_that_calls_its_own_workers_gets_an_error_and_no_deadlock():
    with Workers(1) as workers, pytest.raises(ArgumentError, match="its own Workers"):
        workers.run(lambda worker: workers.run(print))


def test_a_slip_of_the_callers_leaves_the_state_alone():
    with Workers(2, transport=PROCESSES) as workers:
        workers.run(lambda worker, **kept: worker.state.update(kept), fn=1, rank=2)
        with pytest.raises(OutOfRangeError, match="rank is 2"):
            workers.run_on(2, print)
        with pytest.raises(UnsupportedError, match="must be a function"):
            workers.run("print")
        with pytest.raises(UnsupportedError, match="cannot be sent"):
            workers.run(print, threading.Lock())
        assert workers.run(lambda worker: worker.state) == [{"fn": 1, "rank": 2}] * 2


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Workers(4, groups=3), "groups is 3, but must divide the 4 workers"),
        (lambda: Workers(4, groups=0), "groups is 0"),
        (lambda: Workers(0), "at least one"),
        (lambda: Workers(2.5), "size"),
        (lambda: Workers(2, transport="tcp"), "transport is 'tcp'"),
        (lambda: Workers(2, transport="mpi"), "mpiexec"),
        (lambda: Workers(2, cpus=[0]), "CPU|cpus is"),
        (lambda: Workers(1, cpus=[10**6]), "CPU|cpus is"),
        (lambda: Worker(4), "must be a Group"),
        (lambda: collectives.launch(lambda world: Worker(world, 2), 3), "groups is 2"),
    ],
)
def test_bad_arguments(make, words):
    with pytest.raises(collectives.CollectiveError, match=words):
        make()
