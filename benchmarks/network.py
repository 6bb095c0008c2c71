"""The `gloo` and `mpi` transports beside the raw engines, on the same ranks in one run.

    python -m benchmarks.network gloo [ranks]
    mpiexec -n 2 python -m benchmarks.network mpi
"""

import os
import sys
import tempfile
from functools import partial

import numpy as np

import collectives
from benchmarks.report import print_table, size, timed
from collectives.cli.timing import race

SIZES = (1 << 10, 64 << 10, 1 << 20, 16 << 20)
SCALARS = 100


class RawGloo:
    def __init__(self, world, folder):
        import torch
        import torch.distributed as dist

        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group("gloo", f"file://{folder}/s", rank=world.rank, world_size=world.size)
        self.tensor, self.all_reduce = torch.from_numpy, dist.all_reduce
        self.broadcast = partial(dist.broadcast, src=0)
        self.close = dist.destroy_process_group


class RawMpi:
    def __init__(self):
        from mpi4py import MPI

        self.tensor, self.broadcast = np.asarray, MPI.COMM_WORLD.Bcast
        self.all_reduce = partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE)


def one_tensor(world, raw, operation, nbytes):
    """Both work in place, so they are checked first, and then timed on zeros."""
    x = raw.tensor(np.zeros(nbytes // 4, np.float32))
    contenders = {
        "ours": partial(getattr(world, operation), x, out=x),
        "raw": partial(getattr(raw, operation), x),
    }
    for run in contenders.values():
        x[:] = world.rank + 1
        run()
        assert (x == (1 if operation == "broadcast" else sum(range(world.size + 1)))).all()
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
    return {"ours": partial(world.all_reduce, tree), "raw": lambda: list(map(raw.all_reduce, zeros))}


def measure(world, raw):
    cases = {
        **{f"all_reduce, {size(n)}": partial(one_tensor, world, raw, "all_reduce", n) for n in SIZES},
        f"broadcast, {size(SIZES[-1])}": partial(one_tensor, world, raw, "broadcast", SIZES[-1]),
        f"dict of {SCALARS} floats": partial(scalars, world, raw, False),
        f"dict of {SCALARS} 0-d tensors": partial(scalars, world, raw, True),
    }
    rows = []
    for name, contenders in cases.items():
        ours, theirs = race(contenders(), 0.7, agree=partial(world.all_reduce, op="max")).values()
        rows.append((name, timed(ours), timed(theirs), f"{theirs.median / ours.median:.2f}×"))
    if world.is_main:
        title = f"{world.transport}, {world.size} processes, float32"
        print_table(title, ["call", "collectives", f"raw {world.transport}", "speed"], rows)


def on_gloo(folder, world):
    raw = RawGloo(world, folder)
    measure(world, raw)
    raw.close()


if __name__ == "__main__":
    if sys.argv[1:2] == ["mpi"]:
        measure(collectives.init("mpi"), RawMpi())
    else:
        with tempfile.TemporaryDirectory() as folder:
            collectives.launch(partial(on_gloo, folder), int([2, *sys.argv[2:]][-1]), "gloo")
