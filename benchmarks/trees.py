"""The mean of four mixed-framework trees, beside a hand-written loop over their leaves."""

import numpy as np

from benchmarks import by_hand
from benchmarks.members import MIXED, check, finished, placed
from benchmarks.report import duration, print_table, timed
from collectives import dispatch
from collectives.cli.timing import race
from collectives.testing import oracle


def resnet50():
    """The shapes in the state of a ResNet-50. Its batch counters are floats here, as in Flax."""

    def normed(outputs, inputs, side):
        return [(outputs, inputs, side, side), *[(outputs,)] * 4, (1,)]

    shapes, inputs = normed(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += normed(4 * width, inputs, 1)
        for _ in range(blocks):
            shapes += (
                normed(width, inputs, 1) + normed(width, width, 3) + normed(4 * width, width, 1)
            )
            inputs = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


def trees_of(shapes):
    rng = np.random.default_rng(0)
    arrays = [
        {
            f"leaf{k}": rng.integers(-8, 8, shape, np.int8).astype("f4")
            for k, shape in enumerate(shapes)
        }
        for _ in MIXED
    ]
    return arrays, placed(arrays, MIXED)


def loop_over_leaves(ops, trees):
    results = [{} for _ in trees]
    for key in trees[0]:
        for result, mean in zip(results, ops.mean([tree[key] for tree in trees])):
            result[key] = mean
    return results


def contenders(shapes, with_peers):
    arrays, trees = trees_of(shapes)
    runs = {"collectives": lambda: dispatch.all_reduce(trees, "mean")}
    for name, way in (
        (("NumPy", by_hand.in_numpy), ("torch", by_hand.in_torch)) if with_peers else ()
    ):
        ops = way([tree["leaf0"] for tree in trees])
        runs[name] = lambda ops=ops: loop_over_leaves(ops, trees)
    expected = {key: oracle.fold([tree[key] for tree in arrays], "mean") for key in arrays[0]}
    for name, run in runs.items():
        for tree in run():
            check(name, tree.values(), expected.values())
    at = MIXED.index("jax:cpu:0")
    return {name: lambda run=run: finished(run()[at].values()) for name, run in runs.items()}


def against_the_loop(name, shapes):
    timings = race(contenders(shapes, with_peers=True), rounds=5)
    ours = timings.pop("collectives")
    best = min(timings, key=lambda peer: timings[peer].median)
    ratio = timings[best].median / ours.median
    return name, timed(ours), f"{timed(timings[best])} ({best})", f"{ratio:.2f}×"


def by_leaf_count(count):
    _, trees = trees_of([(64,)] * count)
    (timing,) = race({"": lambda: dispatch.all_reduce(trees, "mean")}, rounds=2).values()
    return f"{count:,}", duration(timing.first / count), duration(timing.median / count)


if __name__ == "__main__":
    shapes = resnet50()
    megabytes = sum(4 * np.prod(shape) for shape in shapes) / 1e6
    cases = [
        (f"ResNet-50: {len(shapes)} leaves, {megabytes:.0f} MB", shapes),
        ("10,000 leaves of 256 bytes", [(64,)] * 10_000),
    ]
    header = "Tree", "collectives", "Best loop", "Speed"
    print_table("The mean of four trees.", header, (against_the_loop(*case) for case in cases))
    header = "Leaves", "First call, per leaf", "Later calls, per leaf"
    print_table("Growth.", header, map(by_leaf_count, (1000, 10_000, 100_000)))
