"""gloo's and MPI's own collectives: when they run, their traps, and the traffic that they make."""

import socket
import struct
import sys
from functools import partial

import numpy as np
import pytest

import collectives
from collectives import GradientError, MismatchError, to_device
from collectives.testing import oracle
from tests.groups.ranks import assert_same, members
from tests.network.processes import state, tcp_sockets, under_mpiexec

BYTES = (1 << 20) + 24  # enough for an engine's own collective


def whole_numbers(world, dtype, shape=None):
    """Every rank's input. The floats' sums and products are exact in any order."""
    shape = shape or BYTES // collectives.as_dtype(dtype).itemsize
    if "int" in dtype:
        return members(world, shape, dtype)
    return [(x % 7 + 1).astype(collectives.as_dtype(dtype)) for x in members(world, shape, "uint8")]


def traced(call):
    """The result, and whether the engine's own collective made it."""
    with collectives.trace() as calls:
        result = call()
    return result, "collective of its own" in calls[-1].reason


FOLDS = {
    "float32": "sum prod mean",
    "float64": "sum prod mean",
    "int32": "sum prod min max",
    "int64": "sum prod min max",
    "int8": "sum prod min max",
    "uint8": "sum prod min max",
    "int16": "",
    "bfloat16": "",
}


def test_folds_run_on_the_engine_only_where_it_is_right(joined):
    def check(rank):
        world = state.world
        for dtype, ops in FOLDS.items():
            ops = "" if world.transport == "mpi" and "int8" in dtype else ops
            xs = whole_numbers(world, dtype)
            for op in "sum", "prod", "mean", "min", "max":
                result, own = traced(lambda x=xs[rank], op=op: world.all_reduce(x, op))
                assert own == (op in ops), (dtype, op)
                for part in slice(999), slice(-999, None):
                    assert_same(result[part], oracle.fold([x[part] for x in xs], op))

    joined(4).run(check)


def test_nan_wins_and_deterministic_keeps_the_order_at_any_size(joined):
    def check(rank):
        world, count = state.world, BYTES // 4
        x = np.where(np.arange(count) % 4 == rank, np.nan, rank).astype("f4")
        assert all(np.isnan(world.all_reduce(x, op)).all() for op in ("min", "max"))
        x = np.full(count, [1e8, 1, -1e8, 1][rank], "f4")
        assert (world.all_reduce(x, deterministic=True) == 1).all()
        total = world.all_reduce(members(world, count)[rank])
        assert (world.all_gather(total, stack=True) == total).all()

    joined(4).run(check)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("device", ["numpy", "torch:cpu"])
def test_layouts_that_the_engines_would_misread(joined, size, device):
    def check(rank):
        world = state.world
        xs = whole_numbers(world, "float32", (600, 500))
        total, x = oracle.fold(xs), to_device(xs[rank], device)
        column_major = to_device(xs[rank].T.copy(), device).T
        for given in x, column_major if rank == 1 else x:
            assert_same(world.all_reduce(given), total, device)
            assert_same(world.broadcast(given, 1), xs[1], device)
            assert_same(given, xs[rank])

            out = to_device(np.zeros((500, 600), "f4"), device).T
            assert world.all_reduce(given, out=out) is out
            assert_same(out, total)
            assert_same(world.broadcast(given if rank == 1 else None, 1, out=out), xs[1])

        both = to_device(np.stack([xs[rank], xs[0]], -1), device)
        world.all_reduce(both[..., 0], out=both[..., 0])
        assert_same(both, np.stack([total, xs[0]], -1))

        rows = to_device(np.concatenate([xs[rank], xs[0][:1]]), device)
        world.all_reduce(rows[:-1], out=rows[1:])
        assert_same(rows[1:], total)

        swapped = xs[rank].astype(">f4")
        swapped.flags.writeable = False
        assert_same(world.all_reduce(swapped).astype("f4"), total)

    joined(size).run(check)


def test_a_broadcast_is_exact_and_lands_where_each_rank_asks(joined):
    def check(rank):
        world, devices = state.world, ["torch:cpu", "numpy", "torch:cpu"]
        for dtype in "bool", "bfloat16", "uint16", "complex64", "float8_e5m2":
            x = members(world, BYTES, dtype)[0]
            for source in devices[:2]:
                given = to_device(x, source) if rank == 2 else None
                for device in "numpy", devices[rank]:
                    assert_same(world.broadcast(given, 2, device=device), x, device)
                out = collectives.empty(x.shape, dtype, devices[rank])
                assert_same(world.broadcast(given, 2, out=out), x, devices[rank])

    joined(3).run(check)


def test_trees_whose_keys_come_in_another_order(joined):
    def check(rank):
        world = state.world
        a, b = whole_numbers(world, "float32"), whole_numbers(world, "int32")
        tree = dict([("a", a[rank].copy()), ("b", b[rank].copy())][:: -1 if rank else 1])
        for out in None, tree:
            result, own = traced(lambda out=out: world.all_reduce(tree, out=out))
            assert own and list(result) == list(tree)
            assert_same(result["a"], oracle.fold(a))
            assert_same(result["b"], oracle.fold(b))
        with pytest.raises(MismatchError):
            world.all_reduce(tree, "prod" if rank else "sum")

    joined(4).run(check)


def test_autograd_sees_what_gloo_does(on_gloo):
    def check(rank):
        import torch

        world, count = state.world, BYTES // 4
        x = torch.full((count,), rank + 1.0, requires_grad=True)
        y, own = traced(lambda: world.all_reduce(x, "mean"))
        (y * (rank + 1)).sum().backward()
        assert own and (y == 2).all() and (x.grad == 2).all()
        with pytest.raises(GradientError):
            world.all_reduce(x, out=x)

        saved = torch.ones(count)
        loss = (x * saved).sum()
        world.all_reduce(saved, out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

        with torch.no_grad():
            assert (world.all_reduce(x, out=x) == 6).all()
        with torch.inference_mode():
            z = torch.ones(count)
            assert (world.all_reduce(z, out=z) == 3).all()
        lazy = torch.full((count,), 1j).conj()
        assert (world.broadcast(lazy) == -1j).all()
        assert (world.all_reduce(lazy.imag) == -3).all()

    on_gloo(3).run(check)


def bytes_received():
    """By this process over TCP, as Linux counts them."""
    states = (each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256) for each in tcp_sockets())
    return sum(struct.unpack_from("Q", info, 128)[0] for info in states)


def assert_traffic_is_least(ranks):
    def traffic(rank):
        world, x, shares = state.world, np.ones(3 << 20, "f4"), []
        for op, options in ("sum", {}), ("sum", {"out": x}), ("max", {}), ("mean", {"weight": 2}):
            before = bytes_received()
            world.barrier()
            world.all_reduce(x, op, **options)
            shares.append((bytes_received() - before) / x.nbytes)
            world.barrier()
        return shares

    size = len(ranks.ranks)
    assert ranks.run(traffic) == [[pytest.approx(2 * (size - 1) / size, rel=0.02)] * 4] * size


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's counters")
@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_large_all_reduce_moves_under_twice_its_payload_on_gloo(on_gloo, size):
    assert_traffic_is_least(on_gloo(size))


def test_a_large_all_reduce_moves_under_twice_its_payload_on_mpi():
    def join(rank):
        state.everyone = state.world = collectives.init("mpi", 60)

    def narrow(size, rank):
        state.world = state.everyone.new_group(range(size))

    with under_mpiexec(5, over_tcp=True) as ranks:
        ranks.run(join)
        for size in 2, 3, 4, 5:
            ranks.run(partial(narrow, size))
            assert_traffic_is_least(ranks.first(size))


def test_more_groups_than_mpi_has_communicators(on_mpi):
    def churn(rank):
        for _ in range(2100):
            with state.world.split(0) as group:
                assert group.size == 2

    on_mpi(2).run(churn)


@pytest.mark.soak
@pytest.mark.parametrize("size", [2, 3])
def test_more_than_two_gibibytes(joined, size):
    def check(rank):
        world, x = state.world, np.zeros(2**31 + 5, np.uint8)
        x[-1] = 9 * (rank == 0)
        assert world.broadcast(x, out=x)[-1] == 9
        assert world.all_reduce(x, out=x)[-1] == 9 * size
        if rank < 2:
            x[-1] = rank
            world.recv(0, out=x) if rank else world.send(x, 1)
            assert x[-1] == 0

    joined(size).run(check)
