"""CUDA tensors beside raw torch: staging, mixed lists, and NCCL. `make test-gpu` runs this.

Every contender's results are checked, and each timed call waits for the device.
"""

import os
import tempfile
import time
from datetime import timedelta
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

import collectives
from benchmarks.ranks import run_race
from benchmarks.report import print_table, size, timed
from collectives import dispatch, to_device
from collectives.cli.timing import race
from collectives.testing import oracle

SIZES = (1 << 20, 16 << 20, 64 << 20)
MOST_RANKS = 4
DEADLINE = 60
OURS = "collectives"
HEADER = "Case", OURS, "Best peer", "Speed against it"


def row(name, nbytes, timings):
    peer = min(timings.keys() - {OURS}, key=lambda each: timings[each].median)
    ratio = timings[peer].median / timings[OURS].median
    theirs = f"{timed(timings[peer])} ({peer})"
    return f"{name}, {size(nbytes)}", timed(timings[OURS]), theirs, f"{ratio:.2f}×"


def waited(run, gpu):
    results = run()
    torch.cuda.current_stream(gpu).synchronize()
    return results


def downloaded(x):
    staging = torch.empty(x.shape, dtype=x.dtype, pin_memory=True).copy_(x, non_blocking=True)
    torch.cuda.current_stream(x.device).synchronize()
    return staging


def uploaded(x, gpu):
    staging = torch.empty(x.shape, dtype=x.dtype, pin_memory=True).copy_(x)
    return staging.to(gpu, non_blocking=True)


def staging_cases(array, gpu):
    pageable = torch.from_numpy(array)
    on_gpu = pageable.to(gpu)
    pinned = downloaded(on_gpu)
    contenders = {
        "download": {
            OURS: lambda: [to_device(on_gpu, "numpy")],
            "pinned copy": lambda: [downloaded(on_gpu).numpy()],
        },
        "upload of pinned memory": {
            OURS: lambda: [to_device(pinned, gpu)],
            "pinned copy": lambda: [pinned.to(gpu, non_blocking=True)],
        },
        "upload of pageable memory": {
            OURS: lambda: [to_device(array, gpu)],
            "through a pinned copy": lambda: [uploaded(pageable, gpu)],
            "plain copy": lambda: [pageable.to(gpu)],
        },
    }
    return [(name, each, [array]) for name, each in contenders.items()]


def mixed_by_hand(tensors, place, gpu):
    """Brings the members to one place, works there in torch, and sends the results out."""
    import jax

    from benchmarks.by_hand import ByHand

    def moved(x, to, copy=False):
        if x.device.type == to.type:
            return x.clone() if copy else x
        return downloaded(x) if to.type == "cpu" else uploaded(x, to)

    def ways(member):
        if isinstance(member, torch.Tensor):
            return partial(moved, to=place), partial(moved, to=gpu, copy=True)
        on_gpu = isinstance(member, jax.Array) and member.device.platform == "gpu"
        wrap = jax.numpy.from_dlpack if isinstance(member, jax.Array) else torch.Tensor.numpy
        home = gpu if on_gpu else torch.device("cpu")
        return lambda x: moved(torch.from_dlpack(x), place), lambda y: wrap(moved(y, home, True))

    return ByHand(*zip(*map(ways, tensors)), lambda x: x, torch.cat, torch.chunk)


def mixed_cases(arrays, gpu):
    import jax

    devices = [gpu, jax.devices()[0], "numpy", gpu]
    tensors = list(map(to_device, arrays, devices))
    ways = {
        OURS: dispatch,
        "on the GPU": mixed_by_hand(tensors, gpu, gpu),
        "on the host": mixed_by_hand(tensors, torch.device("cpu"), gpu),
    }
    arguments = {
        "all_reduce": lambda members: [members],
        "all_gather": lambda members: [members],
        "reduce_scatter": lambda members: [members, 0],
        "broadcast": lambda members: [members[0], devices],
    }

    def run(ops, operation):
        results = getattr(ops, operation)(*arguments[operation](tensors))
        results[1].block_until_ready()
        return results

    for operation, given in arguments.items():
        contenders = {name: partial(run, ops, operation) for name, ops in ways.items()}
        yield operation, contenders, getattr(oracle, operation)(*given(arrays))


def on_one_gpu(sizes, seconds, rounds):
    from benchmarks.members import check, matrices  # imports JAX, which the ranks do without

    gpu = torch.device("cuda", 0)

    def rows(cases):
        for nbytes in sizes:
            for name, contenders, expected in cases(matrices(nbytes)):
                contenders = {who: partial(waited, run, gpu) for who, run in contenders.items()}
                for who, run in contenders.items():
                    check(f"{name} ({who})", run(), expected)
                yield row(name, nbytes, race(contenders, seconds, rounds))

    print_table("Staging.", HEADER, rows(lambda arrays: staging_cases(arrays[0], gpu)))
    title = "A list of CUDA, JAX, NumPy and CUDA members, against torch by hand."
    print_table(title, HEADER, rows(partial(mixed_cases, gpu=gpu)))


def nccl_cases(world, raw, arrays, x):
    """For each call: our way and NCCL's, which write into a tensor, and what it must then hold."""
    rank = world.rank

    def there_and_back(send, recv, out):
        if rank == 0:
            send(x, 1), recv(out, 1)
        elif rank == 1:
            recv(out, 0), send(x, 0)

    return {
        "all_reduce": (
            lambda out: world.all_reduce(out, out=out),
            lambda out: raw.allreduce(out).wait(),
            oracle.fold(arrays),
        ),
        "all_gather": (
            lambda out: world.all_gather(x, out=out),
            lambda out: raw._allgather_base(out, x).wait(),
            oracle.gather(arrays),
        ),
        "reduce_scatter": (
            lambda out: world.reduce_scatter(x, out=out),
            lambda out: raw._reduce_scatter_base(out, x).wait(),
            oracle.reduce_scatter(arrays)[rank],
        ),
        "broadcast": (
            lambda out: world.broadcast(out, out=out),
            lambda out: raw.broadcast(out, 0).wait(),
            arrays[0],
        ),
        "all_to_all": (
            lambda out: world.all_to_all(x, out=out),
            lambda out: raw.alltoall_base(out, x, [], []).wait(),
            oracle.all_to_all(arrays)[rank],
        ),
        "send and recv, there and back": (
            partial(there_and_back, world.send, lambda out, peer: world.recv(peer, out=out)),
            partial(
                there_and_back,
                lambda tensor, peer: raw.send([tensor], peer, 0).wait(),
                lambda tensor, peer: raw.recv([tensor], peer, 0).wait(),
            ),
            arrays[1 - rank if rank < 2 else rank],
        ),
    }


def nccl_rows(world, raw, gpu, nbytes, seconds, rounds):
    length = nbytes // 4 // world.size * world.size
    arrays = [(np.arange(length) % (7 + rank)).astype("float32") for rank in range(world.size)]
    x = to_device(arrays[world.rank], gpu)
    for name, (ours, theirs, expected) in nccl_cases(world, raw, arrays, x).items():
        contenders = {}
        for who, run in {OURS: ours, "NCCL": theirs}.items():
            out = to_device(np.resize(arrays[world.rank], expected.shape), gpu)
            contenders[who] = partial(waited, partial(run, out), gpu)
            contenders[who]()
            if not np.array_equal(to_device(out, "numpy"), expected):
                raise RuntimeError(f"{name} ({who}) gave a wrong result")
        yield row(name, nbytes, run_race(world, contenders, seconds, rounds))


def on_a_rank(prepare, folder, sizes, seconds, rounds, launched):
    """`launched` only starts the ranks, since `prepare` must come before any use of NCCL."""
    prepare()
    rank, count, gpu = launched.rank, launched.size, torch.device("cuda", launched.rank)
    with (
        torch.cuda.device(gpu),
        collectives.connect(os.path.join(folder, "ours"), rank, count, DEADLINE, "nccl") as world,
    ):
        # What the functions of torch.distributed call, without their own microseconds.
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=DEADLINE)
        store = dist.FileStore(os.path.join(folder, "raw"), count)
        raw = dist.ProcessGroupNCCL(store, rank, count, options)
        rows = [r for n in sizes for r in nccl_rows(world, raw, gpu, n, seconds, rounds)]
        raw.shutdown()
    return rows


def main(sizes=SIZES, seconds=0.3, rounds=5, prepare=lambda: None):
    """`prepare` runs first in each process."""
    start = time.monotonic()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")
    prepare()
    if not (count := min(MOST_RANKS, torch.cuda.device_count())):
        raise SystemExit("No GPU, so nothing was timed.")
    on_one_gpu(sizes, seconds, rounds)
    if count == 1:
        print("\nNCCL was not timed: that needs two GPUs, and there is one.")
    else:
        with tempfile.TemporaryDirectory() as folder:
            job = partial(on_a_rank, prepare, folder, sizes, seconds, rounds)
            rows, *_ = collectives.launch(job, count, "gloo", DEADLINE)
        print_table(f"{count} ranks on `nccl`, against torch's ProcessGroupNCCL.", HEADER, rows)
    print(f"\nSizes are per member. The benchmark took {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
