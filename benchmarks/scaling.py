"""How the cost of a call grows with the ranks, the leaves and the tensors in `out`. Linux only."""

import time

import numpy as np

import collectives
from benchmarks.memory import MIB, peak_growth
from benchmarks.report import duration, print_table
from collectives.cli.timing import race


def ragged_cpu_time(ranks, calls=30):
    """Of one rank in one call. The ranks are processes, and waiting costs them little."""

    def run(world):
        random = np.random.default_rng(0)  # every rank draws the same table
        rank, x, spent = world.rank, np.full(8 * world.size, world.rank, "float32"), []
        for table in random.integers(0, 8, (calls, world.size, world.size)):
            sizes, start = table[rank].tolist(), time.thread_time()
            result = world.all_to_all(x[: sum(sizes)], sizes=sizes)
            spent.append(time.thread_time() - start)
            np.testing.assert_array_equal(result, np.arange(world.size).repeat(table[:, rank]))
        return spent[0], np.median(spent)

    first, later = np.median(collectives.launch(run, ranks, transport="shm"), axis=0)
    return ranks, duration(first), duration(later)


def memory_of_threads(ranks):
    def run(world):
        world.barrier()
        assert world.all_reduce(np.ones(256)).sum() == 256 * ranks
        assert world.all_gather(world.rank, stack=True).tolist() == list(range(ranks))

    return ranks, f"{peak_growth(lambda: collectives.launch(run, ranks)) / MIB:.0f} MiB"


def repeated_tree(leaves, ranks=8):
    def run(world):
        tree, spent = {f"leaf{i}": np.ones(4, "float32") for i in range(leaves)}, []
        for _ in range(4):
            start = time.thread_time()
            total = world.all_reduce(tree)
            spent.append((time.thread_time() - start) / leaves)
        assert all(leaf[0] == ranks for leaf in total.values())
        return spent[0], np.median(spent[1:])

    first, later = np.median(collectives.launch(run, ranks, transport="shm"), axis=0)
    return f"{leaves * ranks:,}", duration(first), duration(later)


def columns_as_out(count):
    columns = list(np.zeros((16, count), "float32").T)
    timing = race({"": lambda: collectives.dispatch.all_reduce(columns, out=columns)}, 0.1, 3)
    return f"{count:,}", duration(timing[""].median / count)


if __name__ == "__main__":
    print_table(
        "CPU time of a rank on shm, in an all_to_all with new sizes at every call.",
        ("Ranks", "First call", "Later calls"),
        map(ragged_cpu_time, (16, 32, 64)),
    )
    print_table(
        "Peak memory of ranks on threads.", ("Ranks", "Memory"), map(memory_of_threads, (64, 256))
    )
    print_table(
        "CPU time of a rank for each leaf of a tree, on 8 ranks.",
        ("Leaves × ranks", "First call", "Later calls"),
        map(repeated_tree, (10_000, 40_000)),
    )
    print_table(
        "all_reduce in place on the columns of one matrix.",
        ("Columns", "Time per column"),
        map(columns_as_out, (100, 1000, 10_000)),
    )
