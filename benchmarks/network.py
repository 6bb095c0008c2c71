"""The `gloo` and `mpi` transports beside the raw engines, on the same ranks in one run.

    python -m benchmarks.network [gloo | mpi] [ranks]

With no argument it runs both, on two ranks. Speed is the raw engine's time over ours.
"""

import sys
import tempfile
from functools import partial

import numpy as np

import collectives
from benchmarks.ranks import mpiexec, start_gloo
from benchmarks.report import print_table, size, timed
from collectives.cli.timing import race

SIZES = (1 << 10, 64 << 10, 1 << 20, 16 << 20)
SCALARS = 100


class RawGloo:
    def __init__(self, world, folder):
        import torch

        self._dist = start_gloo(world, folder)
        self.tensor, self.close = torch.from_numpy, self._dist.destroy_process_group

    def all_reduce(self, x, out):
        """gloo works in place only."""
        self._dist.all_reduce(out if out is x else out.copy_(x))

    def broadcast(self, x, out):
        self._dist.broadcast(out, 0)


class RawMpi:
    def __init__(self):
        from mpi4py import MPI

        self.tensor, self._comm, self._in_place = np.asarray, MPI.COMM_WORLD, MPI.IN_PLACE

    def all_reduce(self, x, out):
        self._comm.Allreduce(self._in_place if out is x else x, out)

    def broadcast(self, x, out):
        self._comm.Bcast(out)


def one_tensor(world, raw, operation, nbytes, in_place=True):
    """Both are checked first, and then timed on zeros, which stay zeros in place."""
    x = raw.tensor(np.zeros(nbytes // 4, np.float32))
    out = x if in_place else raw.tensor(np.zeros(nbytes // 4, np.float32))
    contenders = {
        "ours": partial(getattr(world, operation), x, out=out),
        "raw": partial(getattr(raw, operation), x, out),
    }
    for run in contenders.values():
        out[:] = 0
        x[:] = world.rank + 1
        run()
        assert (out == (1 if operation == "broadcast" else sum(range(world.size + 1)))).all()
    x[:] = 0
    return contenders


def scalars(world, raw, as_tensors):
    def scalar(value):
        return raw.tensor(np.array(value, np.float32))

    make = scalar if as_tensors else float
    tree = {f"metric_{index}": make(index) for index in range(SCALARS)}
    totals = world.all_reduce(tree)
    assert all(totals[key] == world.size * value for key, value in tree.items())
    zeros = [scalar(0) for _ in range(SCALARS)]
    return {
        "ours": partial(world.all_reduce, tree),
        "raw": lambda: [raw.all_reduce(zero, zero) for zero in zeros],
    }


def cases(world, raw):
    tensor, largest = partial(one_tensor, world, raw), SIZES[-1]
    for nbytes in SIZES:
        yield f"all_reduce, {size(nbytes)}", tensor("all_reduce", nbytes)
    yield f"all_reduce, {size(largest)}, not in place", tensor("all_reduce", largest, False)
    yield f"broadcast, {size(largest)}", tensor("broadcast", largest)
    yield f"dict of {SCALARS} floats, or {SCALARS} calls", scalars(world, raw, False)
    yield f"dict of {SCALARS} 0-d tensors, or {SCALARS} calls", scalars(world, raw, True)


def measure(world, raw):
    rows = []
    for name, contenders in cases(world, raw):
        ours, theirs = race(contenders, 1.2, agree=partial(world.all_reduce, op="max")).values()
        rows.append((name, timed(ours), timed(theirs), f"{theirs.median / ours.median:.3g}×"))
    if world.is_main:
        title = f"{world.transport}, {world.size} processes, float32"
        print_table(title, ["call", "collectives", f"raw {world.transport}", "speed"], rows)


def on_gloo(folder, world):
    raw = RawGloo(world, folder)
    measure(world, raw)
    raw.close()


def run_gloo(ranks):
    with tempfile.TemporaryDirectory() as folder:
        collectives.launch(partial(on_gloo, folder), ranks, "gloo")


def run_mpi(ranks):
    mpiexec(ranks, "benchmarks.network", "--mpi-rank")


def main(arguments):
    if arguments == ["--mpi-rank"]:
        return measure(collectives.init("mpi"), RawMpi())
    runs = {"gloo": run_gloo, "mpi": run_mpi}
    ranks = int(arguments.pop()) if arguments and arguments[-1].isdigit() else 2
    for name in arguments or runs:
        runs[name](ranks)
    return None


if __name__ == "__main__":
    main(sys.argv[1:])
