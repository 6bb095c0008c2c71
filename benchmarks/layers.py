"""The fused norm beside its parts, and a schedule beside the same collectives called by hand.

python -m benchmarks.layers [norm | schedule]
"""

import sys
from functools import partial

import torch

import collectives
from benchmarks.report import print_table, timed
from collectives import dispatch, split_sizes
from collectives.cli.timing import race
from collectives.layers import (
    Junction,
    ParallelMapping,
    Schedule,
    all_reduce_rms_norm,
    rms_norm,
)

WIDTH, EPS = 4096, 1e-6
NORM_CASES = [(2048, torch.bfloat16), (2048, torch.float32), (8, torch.bfloat16)]


def random_rows(seed, *shape, dtype=torch.bfloat16):
    return torch.randn(*shape, WIDTH, generator=torch.Generator().manual_seed(seed)).to(dtype)


def norm_inputs(member, rows, dtype):
    shapes = [(rows,), (rows,), ()]
    return [random_rows(3 * member + k, *shape, dtype=dtype) for k, shape in enumerate(shapes)]


def add_and_norm(total, residual, scale):
    added = total + residual
    return torch.nn.functional.rms_norm(added, (WIDTH,), scale, EPS), added


def in_step(world):
    return partial(world.all_reduce, op="min")


def norm_row(where, rows, dtype, fused, apart, **options):
    torch.testing.assert_close(fused(), apart(), rtol=2**-6, atol=2**-4)
    times = race({"fused": fused, "apart": apart}, **options)
    case = f"{rows}×{WIDTH} {str(dtype).removeprefix('torch.')}"
    ratio = times["apart"].median / times["fused"].median
    return where, case, *map(timed, times.values()), f"{ratio:.2g}×"


def norm_on_list(count, rows, dtype):
    tensors, residuals, scales = zip(*(norm_inputs(k, rows, dtype) for k in range(count)))

    def apart():
        return tuple(zip(*map(add_and_norm, dispatch.all_reduce(tensors), residuals, scales)))

    fused = partial(all_reduce_rms_norm, tensors, residuals, scales, EPS)
    return norm_row(f"a list of {count}", rows, dtype, fused, apart)


def norm_on_ranks(world):
    def row(rows, dtype):
        x, residual, scale = norm_inputs(world.rank, rows, dtype)

        def apart():
            return add_and_norm(world.all_reduce(x), residual, scale)

        fused = partial(all_reduce_rms_norm, x, residual, scale, EPS, group=world)
        return norm_row(f"{world.size} processes", rows, dtype, fused, apart, agree=in_step(world))

    return [row(*case) for case in NORM_CASES]


def norm_rows():
    for case in NORM_CASES:
        yield norm_on_list(2, *case)
    yield norm_on_list(4, *NORM_CASES[0])
    yield from collectives.launch(norm_on_ranks, 2, "shm")[0]


# The stages do no work, so that all that is timed is what a schedule could slow down.
def idle(x):
    return x


def pass_on(x, residual):
    return x, x


def equal_groups(mapping, norm, x, tokens):
    group = mapping.group("attention", "tp")
    reduce = norm.fused or (lambda x, residual, group: norm.fn(group.all_reduce(x), residual))

    def by_hand():
        y, residual = norm.fn(x, None)
        y, residual = reduce(idle(y), residual, group)
        return reduce(idle(y), residual, group)

    return by_hand


def unequal_groups(mapping, norm, x, tokens):
    """For attention on all ranks, and dense MLPs on one each."""
    group = mapping.group("attention", "tp")

    def by_hand():
        sizes = split_sizes(tokens, group.size)
        start = sum(sizes[: group.rank])
        y, residual = norm.fn(x, None)
        y = group.reduce_scatter(idle(y), sizes=sizes)
        y, residual = norm.fn(y, residual[start : start + sizes[group.rank]])
        y, residual = norm.fn(idle(y), residual)
        return group.all_gather(y), residual

    return by_hand


def schedule_row(world, dense_tp, norm, tokens):
    mapping = ParallelMapping(world, dense={"tp": dense_tp})
    stages = [norm, mapping.stage("attention", idle), norm, mapping.stage("dense", idle), norm]
    x = random_rows(0, tokens)
    scheduled = partial(Schedule(stages), x, counts=[tokens])
    writer = equal_groups if dense_tp == world.size else unequal_groups
    by_hand = writer(mapping, norm, x, tokens)
    torch.testing.assert_close(scheduled(), by_hand(), rtol=0, atol=0)
    times = race({"schedule": scheduled, "by hand": by_hand}, 0.6, 21, in_step(world))
    added = times["schedule"].median / times["by hand"].median - 1
    return f"2, {dense_tp}", norm.name, tokens, *map(timed, times.values()), f"{added:+.0%}"


def schedule_rows(world):
    norms = [rms_norm(random_rows(1), name="RMSNorm"), Junction(pass_on, name="none")]
    cases = [(tp, norm, tokens) for norm in norms for tp in (2, 1) for tokens in (3, 255)]
    return [schedule_row(world, *case) for case in cases]


def main(tables):
    if "norm" in tables:
        header = ["members", "each", "fused", "all_reduce, add, rms_norm", "speed-up"]
        print_table("All-reduce, residual and RMSNorm of torch tensors", header, norm_rows())
    if "schedule" in tables:
        header = ["attention tp, dense tp", "norm", "tokens", "schedule", "by hand", "added"]
        rows = collectives.launch(schedule_rows, 2, "shm")[0]
        print_table("One layer of idle stages, on 2 processes", header, rows)


if __name__ == "__main__":
    main(sys.argv[1:] or ["norm", "schedule"])
