"""How time grows with size and with members, and how much memory calls take. Linux only."""

import numpy as np

from benchmarks.members import KIB, MIB, MIXED, MUTABLE, check, placed
from benchmarks.memory import peak_growth, resident
from benchmarks.report import duration, print_table, size
from collectives import dispatch, pool
from collectives.cli.timing import race


def seconds(run):
    return race({"": run}, seconds=0.1, rounds=3)[""].median


def constants(elements, devices):
    return placed((np.full(elements, 1, np.float32) for _ in devices), devices)


def by_size(nbytes):
    tensors, out = constants(nbytes // 4, MIXED), constants(nbytes // 4, MUTABLE)
    out[1] = None
    check("all_reduce", dispatch.all_reduce(tensors)[2:3], [np.full(nbytes // 4, 4, np.float32)])
    fresh = seconds(lambda: dispatch.all_reduce(tensors))
    pool.release()
    reused = seconds(lambda: dispatch.all_reduce(tensors, out=out))
    pool.release()
    return size(nbytes), duration(fresh), *(duration(t * MIB / nbytes) for t in (fresh, reused))


def by_members(count):
    tensors, small = constants(MIB // 4, MIXED * (count // 4)), constants(KIB, MIXED * (count // 4))
    times = [
        seconds(lambda run=run: run(tensors)) / count
        for run in (dispatch.all_reduce, dispatch.reduce_scatter, dispatch.all_to_all)
    ]
    gathered = seconds(lambda: dispatch.all_gather(small)) * MIB / (count * count * 4 * KIB)
    pool.release()
    return count, *map(duration, [*times, gathered])


def peak(operation, **options):
    tensors, results = constants(16 * MIB, MIXED), []
    growth = peak_growth(lambda: results.extend(getattr(dispatch, operation)(tensors, **options)))
    nbytes = sum(x.nbytes for x in results)
    return " ".join([operation, *options]), size(nbytes), f"{(growth - nbytes) / MIB:+.1f} MiB"


def over_many_shapes(calls=100_000, reports=5):
    sources = constants(400_000, MUTABLE)
    # Each shape comes once. In random order, a leak cannot be taken for the shapes' own growth.
    for call, shape in enumerate(np.random.default_rng(0).permutation(calls).tolist()):
        rows, length = 1 + shape // 300, 1 + shape % 300
        tensors = [x[: rows * length].reshape(rows, length) for x in sources]
        dispatch.all_reduce(tensors)
        if (call + 1) % (calls // reports) == 0:
            yield (
                f"{call + 1:,}",
                f"{resident('VmRSS') / MIB:.0f} MiB",
                f"{pool.size / MIB:.0f} MiB",
            )


if __name__ == "__main__":
    header = "Size a member", "Time", "Per MiB", "Per MiB, with `out=`"
    print_table(
        "Mixed all_reduce of 4 members.",
        header,
        map(by_size, (10 * MIB, 40 * MIB, 160 * MIB, 640 * MIB)),
    )
    header = (
        "Members",
        "all_reduce",
        "reduce_scatter",
        "all_to_all",
        "all_gather, per MiB of results",
    )
    print_table("Time per member, at 1 MiB each.", header, map(by_members, (4, 16, 64, 256)))
    calls = [peak(name) for name in ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")]
    calls.append(peak("all_reduce", op="mean", weights=[1, 2, 3, 4]))
    print_table(
        "Peak memory, at 64 MiB a member.", ("Call", "Results", "Beyond the results"), calls
    )
    pool.release()
    print_table(
        "Ever-changing shapes.",
        ("Calls", "Resident", "Idle in the pool"),
        over_many_shapes(),
    )
