"""Redistribution on 2 processes beside DTensor in the same ones, and the time that planning takes.

python -m benchmarks.redistribute [shm | gloo | planning ...]
"""

import itertools
import statistics
import sys
import tempfile
import time
from functools import partial

import collectives
from benchmarks.ranks import run_race, start_gloo
from benchmarks.report import duration, print_table, timed

SHAPES = {"16×16": (16, 16), "16 MiB": (2048, 2048)}
TRANSITIONS = [
    ("S[0]", "R"),
    ("S[1]", "R"),
    ("S[0]", "S[1]"),
    ("P", "R"),
    ("P", "S[0]"),
    ("P", "S[1]"),
]


def contenders(x, device_mesh, target):
    from collectives_torch.interop import to_dtensor

    theirs = to_dtensor(x, device_mesh)
    placements = to_dtensor(x.redistribute(target), device_mesh).placements
    return {
        "ours": lambda: x.redistribute(target).shards[0],
        "DTensor": lambda: theirs.redistribute(placements=placements).to_local(),
    }


def transition_rows(folder, world):
    import torch
    from torch.distributed.device_mesh import init_device_mesh

    dist = start_gloo(world, folder)
    mesh, device_mesh = collectives.Mesh(2, group=world), init_device_mesh("cpu", (2,))
    rows = []
    for source, target in TRANSITIONS:
        row = [f"`{source}` to `{target}`"]
        for shape in SHAPES.values():
            whole = torch.arange(shape[0] * shape[1], dtype=torch.float32).view(shape)
            ways = contenders(collectives.distribute(whole, mesh, source), device_mesh, target)
            expected = whole[collectives.ShardSpec(shape, whole.dtype, mesh, target).slices()]
            for name, run in ways.items():
                result = run()
                assert type(result) is torch.Tensor, f"{name} has not waited for its result"
                assert torch.equal(result, expected), name
            ours, theirs = run_race(world, ways, 0.25, 7).values()
            row += [timed(ours), timed(theirs), f"{theirs.median / ours.median:.2g}×"]
        rows.append(row)
    dist.destroy_process_group()
    return rows


def planning_row():
    """Every 13th pair of placements of a 3-d tensor. No plan is in the cache."""
    mesh, seconds = collectives.Mesh((16, 16, 16)), []
    choices = list(itertools.product(["R", "S[0]", "S[1]", "S[2]", "P"], repeat=3))
    for pair in list(itertools.product(choices, repeat=2))[::13]:
        start = time.perf_counter()
        specs = [collectives.ShardSpec((8191, 4096, 100), "bf16", mesh, each) for each in pair]
        str(collectives.plan_redistribute(*specs))
        seconds.append(time.perf_counter() - start)
    return len(seconds), duration(statistics.median(seconds)), duration(max(seconds))


def main(tables):
    for table in tables or ("shm", "gloo", "planning"):
        if table == "planning":
            header = ["plans", "median", "slowest"]
            print_table("Planning on a 16×16×16 mesh", header, [planning_row()])
            continue
        with tempfile.TemporaryDirectory() as folder:
            rows = collectives.launch(partial(transition_rows, folder), 2, table)[0]
        columns = [title for name in SHAPES for title in (name, "DTensor", "ratio")]
        print_table(f"float32 torch tensors on 2 processes, on {table}", ["", *columns], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
