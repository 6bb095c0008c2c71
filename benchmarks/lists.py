"""The list API beside its peers. Words on the command line choose the cases that have them."""

import itertools
import sys
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jax import lax

from benchmarks import by_hand
from benchmarks.members import JAX, KIB, MIB, MIXED, MUTABLE, check, finished, matrices, placed
from benchmarks.report import print_table, size, timed
from collectives import dispatch, pool
from collectives.cli.timing import race
from collectives.testing import oracle


class Case(NamedTuple):
    name: str
    contenders: object  # makes the library's contender, the peers, and the right results


def mixed(operation, nbytes, dtype, *dims):
    arrays = matrices(nbytes, dtype)
    tensors = placed(arrays, MIXED)

    def given(members):
        return (members[0], MIXED) if operation == "broadcast" else (members, *dims)

    def contender(ops):
        run, arguments = getattr(ops, operation), given(tensors)
        at = MIXED.index("jax:cpu:0")
        return lambda: (results := run(*arguments), results[at].block_until_ready())[0]

    peers = {
        "NumPy": contender(by_hand.in_numpy(tensors)),
        "torch": contender(by_hand.in_torch(tensors)),
    }
    if dtype != "float32" and nbytes > MIB:
        del peers["NumPy"]  # ten times slower than torch, as at the smaller size
    return contender(dispatch), peers, getattr(oracle, operation)(*given(arrays))


def into_out(dtype):
    arrays = matrices(64 * MIB, dtype)
    tensors, out = placed(arrays, MUTABLE), placed(arrays, MUTABLE)
    copies = by_hand.threaded_copies(placed(arrays, ["numpy"] * 4), placed(arrays, ["numpy"] * 4))
    peers = {name: lambda copy=copy: copy() and None for name, copy in copies.items()}
    return partial(dispatch.all_reduce, tensors, out=out), peers, oracle.all_reduce(arrays)


LAX = {
    "all_reduce": lambda x: lax.psum(x, "i"),
    "all_gather": lambda x: lax.all_gather(x, "i", tiled=True),
    "reduce_scatter": lambda x: lax.psum_scatter(x, "i", tiled=True),
    "all_to_all": lambda x: lax.all_to_all(x, "i", 0, 0, tiled=True),
}


def on_jax(operation, nbytes, dtype="float32", route="auto"):
    arrays = matrices(nbytes, dtype)
    tensors = placed(arrays, JAX)
    ours = partial(getattr(dispatch, operation), tensors, route=route)
    peers = {"lax": by_hand.lax_by_hand(LAX[operation], tensors)}
    return ours, peers, getattr(oracle, operation)(arrays)


def on_numpy():
    arrays = [array.ravel() for array in matrices(KIB)]
    peers = {"a bare loop": partial(by_hand.bare_numpy_all_reduce, *arrays)}
    return partial(dispatch.all_reduce, arrays), peers, oracle.all_reduce(arrays)


def in_place():
    arrays = [np.zeros(KIB // 4, "float32") for _ in range(4)]  # which stay finite
    peers = {"the allocating call": partial(dispatch.all_reduce, arrays)}
    return partial(dispatch.all_reduce, arrays, out=arrays), peers, oracle.all_reduce(arrays)


def new_lengths():
    """More shapes than a cache of plans holds, of 1 KiB on average."""
    arrays = [array.ravel() for array in matrices(4 * KIB)]
    shapes = [(rows, n) for rows in range(1, 600) for n in range(1, 600 // rows + 1)]
    lists = [[x[: rows * n].reshape(rows, n) for x in arrays] for rows, n in [(16, 16), *shapes]]
    changing, repeated = itertools.cycle(lists), itertools.repeat(lists[0])
    peers = {"a repeated shape": lambda: dispatch.all_reduce(next(repeated))}
    return lambda: dispatch.all_reduce(next(changing)), peers, oracle.all_reduce(lists[0])


def on_gpus(nbytes):
    devices = [f"torch:cuda:{i}" for i in range(min(4, torch.cuda.device_count()))]
    arrays = matrices(nbytes)[: len(devices)]
    tensors = placed(arrays, devices)
    peers = {"nccl": lambda: finished(by_hand.nccl_by_hand(tensors))}
    return lambda: finished(dispatch.all_reduce(tensors)), peers, oracle.all_reduce(arrays)


def cases():
    for dtype, sizes in {
        "float32": (KIB, MIB, 16 * MIB, 64 * MIB),
        "bfloat16": (MIB, 64 * MIB),
        "float16": (MIB, 64 * MIB),
    }.items():
        for nbytes in sizes:
            make = partial(mixed, "all_reduce", nbytes, dtype)
            yield Case(f"mixed all_reduce, {dtype}, {size(nbytes)}", make)
    for dtype in ("float32", "bfloat16"):
        yield Case(f"all_reduce with `out=`, {dtype}, 64 MiB", partial(into_out, dtype))
    for operation in ("all_gather", "broadcast"):
        yield Case(f"mixed {operation}, 16 MiB", partial(mixed, operation, 16 * MIB, "float32"))
    for operation, count in (("reduce_scatter", 1), ("all_to_all", 2)):
        for which, dim in (("first", 0), ("last", -1)):
            make = partial(mixed, operation, 16 * MIB, "float32", *[dim] * count)
            yield Case(f"mixed {operation}, {which} dim, 16 MiB", make)
    for operation in LAX:
        yield Case(f"all-JAX {operation}, 1 MiB", partial(on_jax, operation, MIB))
    for dtype in ("bfloat16", "float16"):
        make = partial(on_jax, "all_reduce", MIB, dtype)
        yield Case(f"all-JAX all_reduce, {dtype}, 1 MiB", make)
    for nbytes in (KIB, MIB, 16 * MIB):
        make = partial(on_jax, "all_reduce", nbytes, route="emulated")
        yield Case(f"all-JAX all_reduce, emulated, {size(nbytes)}", make)
    yield Case("all-NumPy all_reduce, 1 KiB", on_numpy)
    yield Case("all-NumPy all_reduce, 1 KiB, in place", in_place)
    yield Case("all-NumPy all_reduce, 1 KiB, new shapes", new_lengths)
    for nbytes in (KIB, MIB, 64 * MIB) if torch.cuda.device_count() > 1 else ():
        yield Case(f"all-CUDA all_reduce, {size(nbytes)}", partial(on_gpus, nbytes))


def measure(case):
    ours, peers, expected = case.contenders()
    for name, run in {"collectives": ours, **peers}.items():
        if (results := run()) is not None:  # a bare copy has none
            check(name, results, expected)
    del results, expected
    timings = race({"collectives": ours, **peers}, seconds=0.3)
    pool.release()
    ours = timings.pop("collectives")
    best = min(timings, key=lambda name: timings[name].median)
    ratio = timings[best].median / ours.median
    return case.name, timed(ours), f"{timed(timings[best])} ({best})", f"{ratio:.2f}×"


if __name__ == "__main__":
    chosen = (
        case
        for case in cases()
        if len(sys.argv) == 1 or any(word in case.name for word in sys.argv[1:])
    )
    header = "Case", "collectives", "Best peer", "Speed"
    print_table("Four members; sizes are per member.", header, map(measure, chosen))
