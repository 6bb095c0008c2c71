"""Values. Calls are made twice, since a repeated call takes a shorter path than the first."""

import math

import numpy as np
import pytest

import collectives
from collectives.testing import oracle
from tests.groups.ranks import LARGE, MIXED, SMALL, assert_same, members, values


def check_every_operation(world, shape, dtype="float32", dim=0, device="numpy", op="sum"):
    xs, rank, last = members(world, shape, dtype), world.rank, world.size - 1
    x, fold, everyone = (
        collectives.to_device(xs[rank], device),
        {"deterministic": True},
        [0] * len(xs),
    )
    on_root = (lambda value: value) if rank == last else (lambda value: None)
    for call, expected in [
        (lambda: world.all_reduce(x, op, **fold), oracle.fold(xs, op)),
        (lambda: world.reduce(x, op, root=last, **fold), on_root(oracle.fold(xs, op))),
        (
            lambda: world.reduce_scatter(x, dim, op, **fold),
            oracle.reduce_scatter(xs, dim, op)[rank],
        ),
        (lambda: world.all_gather(x, dim), oracle.gather(xs, dim)),
        (lambda: world.all_gather(x, dim, stack=True), oracle.gather(xs, dim, stack=True)),
        (lambda: world.gather(x, dim, root=last), on_root(oracle.gather(xs, dim))),
        (lambda: world.all_to_all(x, dim, 0), oracle.all_to_all(xs, dim, 0)[rank]),
        (lambda: world.broadcast(x, last), xs[last]),
        (lambda: world.scatter(x, dim, root=last), oracle.scatter(xs[last], everyone, dim)[rank]),
        (lambda: world.shift(x, -1), oracle.shift(xs, -1)[rank]),
        (lambda: world.shift(x, wrap=False), oracle.shift(xs, wrap=False)[rank]),
    ]:
        for _ in range(2):
            assert_same(call(), expected, device)
    assert_same(x, xs[rank])


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize(
    ("shape", "dim"), [((SMALL,), 0), ((2, 0, 3), 1), ((3, 4, 2), -1), ((401, 803), 1)]
)
def test_every_operation_gives_the_references_bits(ranks, size, shape, dim):
    ranks(size).run(lambda world: check_every_operation(world, shape, dim=dim))


@pytest.mark.parametrize("size", [2, 3])
def test_payloads_of_several_rounds(ranks, size):
    ranks(size).run(lambda world: check_every_operation(world, (LARGE,)))


@pytest.mark.parametrize("shape", [(4, 3), (300, 701)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ranks_in_different_frameworks(ranks, shape, dtype):
    ranks(3).run(lambda world: check_every_operation(world, shape, dtype, 1, MIXED[world.rank]))


REDUCTIONS = {
    "bool": "any all xor",
    "int8": "sum mean prod min and",
    "int16": "max or",
    "uint64": "sum mean",
    "float8_e4m3fn": "sum max",
    "bfloat16": "sum mean min",
    "float16": "mean prod",
    "float64": "sum mean max",
    "complex64": "sum mean",
}


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("dtype", REDUCTIONS)
def test_dtypes_and_reductions(ranks, size, dtype):
    def check(world):
        first, *others = REDUCTIONS[dtype].split()
        check_every_operation(world, (5, 3), dtype, op=first)
        large = 300_001 // collectives.as_dtype(dtype).itemsize
        for xs in (members(world, SMALL, dtype), members(world, large, dtype)):
            for op in (first, *others):
                result = world.all_reduce(xs[world.rank], op, deterministic=True)
                assert_same(result[-999:], oracle.fold([x[-999:] for x in xs], op))

    ranks(size).run(check)


def test_every_length_around_the_edges_of_frames_and_rounds(ranks):
    def check(world):
        for edge in (
            world._communicator.link.frame_bytes - 256,
            world._communicator.link.round_bytes,
        ):
            for length in range(edge - 192, edge + 193, 48):
                xs = members(world, length + 1, "uint8")
                assert_same(world.all_reduce(xs[world.rank], "xor"), oracle.fold(xs, "xor"))

    ranks(2).run(check)
    ranks(3).run(check)


@pytest.mark.parametrize("width", [2, 40_000])
def test_ragged_sizes_are_found_and_returned(ranks, width):
    table = [[2, 0, 1], [0, 0, 0], [5, 0, 3]]

    def check(world):
        rank = world.rank
        xs = members(world, lambda rank: (sum(table[rank]), width))
        for _ in range(2):
            joined, sizes = world.all_gather(xs[rank], return_sizes=True)
            assert_same(joined, oracle.gather(xs))
            assert sizes == [3, 0, 8]
            mine, sizes = world.all_to_all(xs[rank], sizes=np.array(table[rank]), return_sizes=True)
            assert_same(mine, oracle.all_to_all(xs, sizes=table)[rank])
            assert sizes == [row[rank] for row in table]
        shares = oracle.scatter(xs[2], table, sizes=table[2])
        x, sizes = (xs[2], table[2]) if rank == 2 else (None, None)
        assert_same(world.scatter(x, root=2, sizes=sizes), shares[rank])
        whole = members(world, (8, width))
        expected = oracle.reduce_scatter(whole, sizes=table[2])[rank]
        assert_same(world.reduce_scatter(whole[rank], sizes=table[2], deterministic=True), expected)

    ranks(3).run(check)


def test_a_change_on_one_rank_is_noticed_by_those_that_repeat_their_call(ranks):
    def check(world):
        for length in (2, 2, 5, 2, 100_000, 5):
            xs = members(world, lambda rank, length=length: length if rank == 1 else 3)
            assert_same(world.all_gather(xs[world.rank]), oracle.gather(xs))
            assert_same(world.broadcast(xs[1] if world.rank == 1 else None, 1), xs[1])

    ranks(3).run(check)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("rows", [2, 150_000])
def test_out_may_be_the_input_or_strided_or_overlap_it(ranks, size, rows):
    def check(world):
        rank, exact = world.rank, {"deterministic": True}
        xs = members(world, (rows, 2))
        for _ in range(2):
            x = xs[rank].copy()
            assert world.all_reduce(x, out=x, **exact) is x
            assert_same(x, oracle.fold(xs))

            x = xs[rank].copy()
            world.all_reduce(x[:, 1], out=x[:, 1], **exact)
            assert_same(x, np.stack([xs[rank][:, 0], oracle.fold(xs)[:, 1]], 1))

            x = xs[rank].copy()
            world.all_reduce(x[:-1], out=x[1:], **exact)
            assert_same(x[1:], oracle.fold(xs)[:-1])

            x = xs[rank].copy()
            world.all_reduce(x[::-1], out=x, **exact)
            assert_same(x, oracle.fold(xs)[::-1])

            x = xs[rank].copy()
            assert_same(world.shift(x, out=x), xs[rank - 1])
            assert_same(world.broadcast(x, 1, out=x), xs[0])

            joined = np.zeros((size * rows, 2), "f4")
            own = joined[rank * rows : (rank + 1) * rows]
            own[:] = xs[rank]
            assert_same(world.all_gather(own, out=joined), oracle.gather(xs))
            assert_same(world.all_to_all(joined, out=joined), np.concatenate([xs[rank]] * size))

    ranks(size).run(check)


def test_results_share_memory_with_nothing(ranks):
    def check(world):
        x = np.arange(4.0)
        results = [world.all_reduce(x), world.broadcast(x), world.shift(x), world.replicate(x)]
        kept = [result.copy() for result in results]
        x += 1
        for _ in range(3):
            world.all_reduce(x)
        assert all(map(np.array_equal, results, kept))

    ranks(1).run(check)
    ranks(2).run(check)


def test_a_value_lands_in_out_then_on_device_then_beside_x_then_on_the_default(ranks):
    def check(world):
        value, torch_zeros = np.arange(3, dtype="f4"), collectives.empty(3, "f4", "torch:cpu")
        if world.is_main:
            for _ in range(5):
                assert_same(world.broadcast(value), value, "numpy")
            return
        assert world.broadcast(np.zeros(1), device="numpy", out=torch_zeros) is torch_zeros
        assert_same(torch_zeros, value)
        assert_same(world.broadcast(np.zeros(1), device="torch:cpu"), value, "torch:cpu")
        assert_same(world.broadcast(torch_zeros[:0]), value, "torch:cpu")
        assert_same(world.broadcast(), value, "numpy")
        world.device = "torch:cpu"
        assert_same(world.broadcast(), value, "torch:cpu")
        world.device = "numpy"

    ranks(3).run(check)


@pytest.mark.parametrize("length", [3, 200_000])
def test_weighted_means(ranks, length):
    def check(world):
        rank = world.rank
        for dtype in ("float32", "int8"):
            xs = members(world, length, dtype)
            for weights in ([2, 1, 4], [0.5, 0, 3]):
                x = (
                    np.full(length, np.nan, dtype)
                    if dtype == "float32" and not weights[rank]
                    else xs[rank]
                )
                result = world.all_reduce(x, "mean", weight=weights[rank])
                assert_same(result[:999], oracle.fold([x[:999] for x in xs], "mean", weights))
        metrics = {"loss": [1.5, 6, math.nan][rank], "ok": rank < 2, "mask": np.array([rank == 2])}
        mean = world.all_reduce(metrics, "mean", weight=[2, 1, 0][rank])
        assert mean == {"loss": 3, "ok": True, "mask": [False]}
        assert world.all_reduce(float(rank), "mean", weight=rank > 0) == 1.5

    ranks(3).run(check)


def test_dtype_casts_every_rank_first(ranks):
    def check(world):
        x = np.full(3, 100, ["int8", "float64", "float16"][world.rank])
        assert_same(world.all_reduce(x, dtype="float32"), np.full(3, 300, "f4"))

    ranks(3).run(check)


def test_cases_that_broke_other_libraries(ranks):
    def check(world):
        rank, bf16 = world.rank, collectives.as_dtype("bf16")
        patterns = np.arange(65536, dtype="u2").view(bf16)
        got = world.broadcast(patterns if rank == 2 else None, 2, device=MIXED[rank])
        assert_same(got, patterns, MIXED[rank])
        for op in ("min", "max"):
            assert np.isnan(world.all_reduce(np.roll([2, np.nan, 5], rank), op)).all()
        halves = np.array([40000, 2**-24], "f2")
        assert_same(world.all_reduce(halves, "mean"), halves)
        assert world.all_reduce(np.array([[-36, -23, -8][rank]], "i4"), "mean") == -22
        assert world.all_reduce(np.float32([1e8, 1, -1e8][rank]), deterministic=True) == 0
        assert world.all_reduce(np.array([True]), "any").view("u1") == 1
        assert_same(world.all_reduce(np.array(rank + 4)), np.array(15))

    ranks(3).run(check)


def test_a_trace_counts_the_bytes_received(ranks):
    def check(world):
        x = np.zeros(6, "f4")
        with collectives.trace() as calls:
            for name in ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast"):
                getattr(world, name)(x)
            world.replicate(x)  # which is no communication
        assert {call.engine for call in calls} == {world.transport}
        return [(call.operation, call.bytes, call.received) for call in calls]

    first, _, last = ranks(3).run(check)
    assert first[-1] == ("broadcast", 24, 0)
    assert last == [
        ("all_reduce", 24, 32),
        ("reduce_scatter", 24, 16),
        ("all_gather", 24, 48),
        ("all_to_all", 24, 16),
        ("broadcast", 0, 24),
    ]


def test_a_ragged_exchange_of_strided_pieces(ranks):
    shapes = [(3, 2), (0, 2), (5, 1), (400_001, 4), (2, 3)]

    def check(world):
        mesh = collectives.Mesh(3, group=world)
        other = collectives.Mesh(3, group=world, ranks=[2, 0, 1])
        wholes = [values(7, shape) for shape in shapes]
        x = [collectives.distribute(whole, mesh, "S[0]") for whole in wholes]
        targets = [collectives.ShardSpec(shape, "f4", other, "S[1]") for shape in shapes]
        out = [np.empty(spec.shard_shape(), "f4", order="F") for spec in targets]
        collectives.plan_redistribute(x, targets)(x, out=out)
        for result, whole, spec in zip(out, wholes, targets):
            assert_same(result, whole[spec.slices()])

    ranks(3).run(check)


@pytest.mark.parametrize("shift", [0, 1])
def test_a_gathered_input_may_be_its_own_part_of_out_or_miss_that(ranks, shift):
    def check(world):
        parts = members(world, lambda rank: (100_000 + rank, 2))
        start, expected = sum(map(len, parts[: world.rank])) + shift, np.concatenate(parts)
        memory = np.zeros((len(expected) + 1, 2), "f4")
        (x := memory[start:][: len(parts[world.rank])])[:] = parts[world.rank]
        assert_same(world.all_gather(x, out=memory[:-1]), expected)

    ranks(3).run(check)
