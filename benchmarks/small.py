"""Small calls, and calls whose sizes change, on two processes beside MPICH through mpi4py.

    python -m benchmarks.small [shm | mpi | gloo ...]

Above 1, we are faster. Where sizes change, MPI exchanges them first, as a program would have to.
"""

import itertools
import os
import sys
import tempfile

import numpy as np

import collectives
from benchmarks.ranks import mpiexec, run_race
from benchmarks.report import print_table, size, timed

SIZES = (1 << 10, 16 << 10, 64 << 10)
_LENGTHS = 2000  # more than any cache of plans holds


def member(world, nbytes):
    return ((np.arange(nbytes // 4) + world.rank) % 13).astype("f4")


def varying(world, nbytes):
    """Shapes of about `nbytes` that differ between the ranks, and do not recur for a long time."""
    random = np.random.default_rng(world.rank)
    return random.integers(1, nbytes // 4, (_LENGTHS, 2)).tolist()


def fixed_rows(world, comm, nbytes):
    import torch
    from mpi4py import MPI

    x, peer = member(world, nbytes), 1 - world.rank
    out, theirs, tensor, twin = x.copy(), x.copy(), torch.zeros(len(x)), torch.zeros(len(x))
    yield (
        "all_reduce, NumPy, out=",
        lambda: world.all_reduce(x, out=out),
        lambda: comm.Allreduce(x, theirs) or theirs,
    )
    yield (
        "all_reduce, torch, in place",
        lambda: world.all_reduce(tensor, out=tensor),
        lambda: comm.Allreduce(MPI.IN_PLACE, twin) or twin,
    )
    yield (
        "all_reduce, async_op, then result()",
        lambda: world.all_reduce(x, out=out, async_op=True).result(),
        lambda: comm.Iallreduce(x, theirs).Wait() and theirs,
    )

    first = world.is_main

    def ours():
        if first:
            world.send(x, peer)
        world.recv(peer, out=out)
        if not first:
            world.send(x, peer)
        return out

    def by_mpi():
        if first:
            comm.Send(x, peer)
        comm.Recv(theirs, peer)
        if not first:
            comm.Send(x, peer)
        return theirs

    yield "send and recv, there and back", ours, by_mpi


def changing_rows(world, comm, nbytes):
    from mpi4py import MPI

    x, pairs = member(world, 2 * nbytes), varying(world, nbytes)
    ours, theirs = itertools.cycle(pairs), itertools.cycle(pairs)
    count, counts = np.zeros(1, "i4"), np.zeros(2, "i4")
    sent, come = np.zeros(2, "i4"), np.zeros(2, "i4")

    def gather_by_mpi():
        count[0] = length = sum(next(theirs))
        comm.Allgather(count, counts)
        lengths = counts.tolist()
        comm.Allgatherv(x[:length], [result := np.empty(sum(lengths), "f4"), lengths, MPI.FLOAT])
        return result

    def all_to_all():
        sizes = next(ours)
        return world.all_to_all(x[: sum(sizes)], sizes=sizes)

    def all_to_all_by_mpi():
        sent[:] = sizes = next(theirs)
        comm.Alltoall(sent, come)
        lengths = come.tolist()
        result = np.empty(sum(lengths), "f4")
        comm.Alltoallv([x[: sum(sizes)], sizes, MPI.FLOAT], [result, lengths, MPI.FLOAT])
        return result

    yield "all_gather, new lengths", lambda: world.all_gather(x[: sum(next(ours))]), gather_by_mpi
    ours, theirs = itertools.cycle(pairs), itertools.cycle(pairs)
    yield "all_to_all, new sizes", all_to_all, all_to_all_by_mpi


def other_rows(world, comm):
    import jax

    x = member(world, SIZES[0])
    half, out, theirs = x[: len(x) // 2].copy(), x.copy(), x.copy()
    out_half, their_half, array = half.copy(), half.copy(), jax.numpy.asarray(x)
    metrics = {f"metric{i}": float(i + world.rank) for i in range(10)}

    def metrics_by_mpi():
        total = np.empty(10)
        comm.Allreduce(np.fromiter(metrics.values(), "f8", 10), total)
        return dict(zip(metrics, total.tolist()))

    def jax_by_mpi():
        comm.Allreduce(np.asarray(array), total := np.empty_like(x))
        return jax.device_put(total)

    yield "barrier", world.barrier, comm.Barrier
    yield "all_reduce, a Python float", lambda: world.all_reduce(1.5), lambda: comm.allreduce(1.5)
    yield "all_reduce, a dict of 10 floats", lambda: world.all_reduce(metrics), metrics_by_mpi
    yield "all_reduce, JAX, 1 KiB", lambda: world.all_reduce(array), jax_by_mpi
    for name, ours, by_mpi, result in [
        ("broadcast", lambda: world.broadcast(out, out=out), lambda: comm.Bcast(theirs), theirs),
        (
            "reduce_scatter",
            lambda: world.reduce_scatter(x, out=out_half),
            lambda: comm.Reduce_scatter_block(x, their_half),
            their_half,
        ),
        (
            "all_gather",
            lambda: world.all_gather(half, out=out),
            lambda: comm.Allgather(half, theirs),
            theirs,
        ),
        (
            "all_to_all",
            lambda: world.all_to_all(x, out=out),
            lambda: comm.Alltoall(x, theirs),
            theirs,
        ),
    ]:
        yield f"{name}, out=, 1 KiB", ours, lambda by_mpi=by_mpi, result=result: by_mpi() or result


def cell(world, ours, by_mpi):
    for _ in range(2):  # the second call is a replay
        np.testing.assert_equal(*(np.asarray(run()) for run in (ours, by_mpi)))
    times = run_race(world, {"ours": ours, "mpich": by_mpi}, 0.2, 9)
    ratio = times["mpich"].median / times["ours"].median
    return f"{timed(times['ours'])}, {timed(times['mpich'])}: {ratio:.2f}×"


def under_mpiexec(transport, folder):
    from mpi4py import MPI

    comm, path = MPI.COMM_WORLD, os.path.join(folder, "meeting")
    if transport == "mpi":
        world = collectives.wrap(comm)
    else:
        world = collectives.connect(path, comm.rank, comm.size, transport=transport)
    with world:
        cells = {}
        for nbytes, rows in itertools.product(SIZES, (fixed_rows, changing_rows)):
            for name, ours, by_mpi in rows(world, comm, nbytes):
                cells.setdefault(name, []).append(cell(world, ours, by_mpi))
        others = [(name, cell(world, *calls)) for name, *calls in other_rows(world, comm)]
    if world.is_main:
        title = f"2 processes on {transport}: our time, MPICH's, and MPICH / ours"
        print_table(title, ["call", *map(size, SIZES)], [(k, *row) for k, row in cells.items()])
        print_table(title, ["call", "times"], others)


def main(arguments):
    if arguments[:1] == ["--rank"]:
        return under_mpiexec(*arguments[1:])
    for transport in arguments or ("shm", "mpi", "gloo"):
        with tempfile.TemporaryDirectory() as folder:
            mpiexec(2, "benchmarks.small", "--rank", transport, folder)
    return None


if __name__ == "__main__":
    main(sys.argv[1:])
