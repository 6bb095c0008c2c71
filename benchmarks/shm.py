"""Processes on `shm`, beside raw gloo and MPICH in the same processes. Tensors are torch's.

    python -m benchmarks.shm [all_reduce | 2 | 4 | 8 ...]

`all_reduce` is the race with MPICH on two ranks; a number is every operation on that many.
"""

import itertools
import os
import sys
import tempfile
from functools import partial

import collectives
from benchmarks.ranks import mpiexec, run_race, start_gloo
from benchmarks.report import duration, print_table, size, timed

SIZES = (1 << 10, 1 << 20, 16 << 20)


def member(world, nbytes, dtype):
    """Small whole numbers, whose sums are exact in any order."""
    import torch

    return ((torch.arange(nbytes // dtype.itemsize) + world.rank) % 13).to(dtype)


def all_reduce_rows(world, dist, comm):
    """gloo works in place only. MPICH and we also take an `out` of its own."""
    import torch
    from mpi4py import MPI

    for in_place, nbytes in itertools.product((True, False), SIZES):
        x, theirs, array, by_mpi = (member(world, nbytes, torch.float32) for _ in range(4))
        array, by_mpi = array.numpy(), by_mpi.numpy()
        out, array_out = (x, array) if in_place else (x.clone(), torch.empty_like(x).numpy())
        contenders = {
            "torch": partial(world.all_reduce, x, out=out),
            "numpy": partial(world.all_reduce, array, out=array_out),
            "gloo": partial(dist.all_reduce, theirs),
            "mpich": partial(comm.Allreduce, MPI.IN_PLACE if in_place else array, by_mpi),
        }
        for run in contenders.values():
            run()
        assert all((out.numpy() == other).all() for other in (array_out, theirs.numpy(), by_mpi))
        times = run_race(world, contenders, 0.5, 9)
        ratios = (times[peer].median / times["torch"].median for peer in ("gloo", "mpich"))
        case = f"{size(nbytes)}, {'in place' if in_place else 'apart'}"
        yield case, *map(timed, times.values()), *(f"{ratio:.3g}×" for ratio in ratios)


def under_mpiexec(folder):
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    with collectives.connect(os.path.join(folder, "shm"), comm.rank, comm.size) as world:
        dist = start_gloo(world, folder)
        rows = list(all_reduce_rows(world, dist, comm))
        dist.destroy_process_group()
    if world.is_main:
        header = ["size", "shm", "shm, NumPy", "gloo", "MPICH", "gloo / shm", "MPICH / shm"]
        print_table("all_reduce of float32 with out=, on 2 processes", header, rows)


def operations(world, dist, nbytes):
    """For each operation: our call, gloo's call, and the tensor that gloo leaves its result in.

    `nbytes` is the size of the larger of a rank's input and its result.
    """
    import torch

    x, half = member(world, nbytes, torch.float32), member(world, nbytes, torch.bfloat16)
    part, root = x[: len(x) // world.size].clone(), world.is_main
    parts = list(x.chunk(world.size)) if root else None
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size

    def shift(out):
        for work in (dist.isend(x, after), dist.irecv(out, before)):
            work.wait()

    def gather(out):
        dist.gather(part, list(out.chunk(world.size)) if root else None)

    gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    for name, ours, given, like, gloo in [
        ("all_reduce", world.all_reduce, x, x, dist.all_reduce),
        ("all_reduce, bf16", world.all_reduce, half, half, dist.all_reduce),
        ("reduce", world.reduce, x, x, lambda out: dist.reduce(out, 0)),
        ("reduce_scatter", world.reduce_scatter, x, part, lambda out: reduce_scatter(out, x)),
        ("all_gather", world.all_gather, part, x, lambda out: gather_single(out, part)),
        ("gather", world.gather, part, x, gather),
        ("all_to_all", world.all_to_all, x, x, lambda out: dist.all_to_all_single(out, x)),
        ("broadcast", world.broadcast, None, x, lambda out: dist.broadcast(out, 0)),
        ("scatter", world.scatter, x, part, lambda out: dist.scatter(out, parts)),
        ("shift", world.shift, x, x, shift),
    ]:
        out, theirs = like.clone(), like.clone()
        given = out if given is None else given  # in place, as gloo's is
        yield name, partial(ours, given, out=out), partial(gloo, theirs), theirs


def messages(world, dist, nbytes):
    """As `operations`. Pairs drift apart and compete for the cores; a ring stays in step."""
    import torch

    def pass_on(send, recv, out, dst, src):
        steps = [(send, dst % world.size), (recv, src % world.size)]
        for step, peer in steps if world.rank % 2 == 0 else reversed(steps):
            step(peer)
        return out

    x, rank = member(world, nbytes, torch.float32), world.rank
    for name, peers in ("in pairs", [rank ^ 1] * 2), ("round a ring", [rank + 1, rank - 1]):
        out, theirs = torch.empty_like(x), torch.empty_like(x)
        ours = partial(pass_on, partial(world.send, x), partial(world.recv, out=out), out, *peers)
        gloo = partial(pass_on, partial(dist.send, x), partial(dist.recv, theirs), theirs, *peers)
        yield f"send and recv, {name}", ours, gloo, theirs


def operation_rows(folder, world):
    import torch

    dist, cells = start_gloo(world, folder), {}
    for nbytes in SIZES:
        cases = *operations(world, dist, nbytes), *messages(world, dist, nbytes)
        for name, ours, gloo, theirs in cases:
            result, _ = ours(), gloo()
            assert result is None or torch.equal(result, theirs), name
            times = run_race(world, {"shm": ours, "gloo": gloo}, 0.25, 9)
            # A rank that only sends may run ahead, so a call takes as long as the slowest rank's.
            shm, gloo = (world.all_reduce(timing.median, "max") for timing in times.values())
            cells.setdefault(name, []).append(f"{duration(shm)} ({gloo / shm:.2g}×)")
    dist.destroy_process_group()
    return [(name, *row) for name, row in cells.items()]


def main(arguments):
    if arguments[:1] == ["--rank"]:
        return under_mpiexec(arguments[1])
    for table in arguments or ("all_reduce", "2", "4", "8"):
        with tempfile.TemporaryDirectory() as folder:
            if table == "all_reduce":
                mpiexec(2, "benchmarks.shm", "--rank", folder)
                continue
            rows = collectives.launch(partial(operation_rows, folder), int(table), "shm")[0]
            title = f"{table} processes on shm, with gloo's time over ours"
            print_table(title, ["operation", *map(size, SIZES)], rows)
    return None


if __name__ == "__main__":
    main(sys.argv[1:])
