"""The `nccl` transport. A test that takes `ranks` runs on a stand-in, and, marked, on real GPUs."""

import logging
import os
import threading
from concurrent.futures import wait
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist

import collectives
from collectives import MismatchError, PeerError, RouteError, as_dtype, dispatch, to_device
from collectives.testing import oracle
from collectives_torch import nccl_communicator
from tests.accelerators.pretend_streams import Stream
from tests.groups.ranks import assert_same, members
from tests.network import pretend_group
from tests.network.pretend_group import PretendGroup
from tests.network.processes import PROMPTLY, blamed, forked, state


def join(address, size, rank, transport="auto"):
    state.world = world = collectives.connect(address, rank, size, 60, transport)
    state.gpu = f"torch:cuda:{size - 1 - rank}"  # so that rank order is not device order
    return world.transport


def pretend(rank):
    state.cuda = pretend_group.install(4)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((False, 1), id="pretend-1"),
        pytest.param((False, 3), id="pretend-3"),
        pytest.param((True, 1), id="cuda-1", marks=pytest.mark.gpu(1)),
        pytest.param((True, 2), id="cuda-2", marks=pytest.mark.gpu(2)),
    ],
)
def ranks(request, parent, tmp_path_factory):
    (real, size), path = request.param, tmp_path_factory.mktemp("nccl") / "meeting"
    if real and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} CUDA device(s)")
    with forked(parent, size) as processes:
        if not real:
            processes.run(pretend)
        processes.run(lambda rank: join(path, size, rank, "nccl"))
        yield processes


def small_numbers(shape, dtype):
    """Every rank's input. Their sums are exact in any order, in every dtype."""
    xs = [x % 5 for x in members(state.world, shape, "uint8")]
    xs = [x + 1j * x[..., ::-1] if "complex" in dtype else x for x in xs]
    return [np.asarray(x).astype(as_dtype(dtype)) for x in xs]


def expect(expected, call, route="native"):
    with collectives.trace() as calls:
        result = call()
    assert_same(result, expected, state.gpu)
    assert result is None or result.is_contiguous()
    if state.world.size > 1 or route == "native":
        assert (calls[-1].route, calls[-1].host_bytes == 0) == (route, route == "native")


@pytest.mark.parametrize("dtype", ["float32", "bool", "uint16", "float8_e5m2", "complex64"])
@pytest.mark.parametrize(("shape", "dim"), [((6,), 0), ((2, 0, 3), 1), ((3, 4, 2), -1)])
def test_moves_stay_on_the_devices(ranks, dtype, shape, dim):
    def check(rank):
        world, last = state.world, state.world.size - 1
        xs = members(world, shape, dtype)
        x = to_device(xs[rank], state.gpu)
        expect(oracle.gather(xs, dim), lambda: world.all_gather(x, dim))
        expect(oracle.gather(xs, dim, stack=True), lambda: world.all_gather(x, dim, stack=True))
        whole = oracle.gather(xs, dim) if rank == last else None
        expect(whole, lambda: world.gather(x, dim, root=last))
        expect(oracle.all_to_all(xs, dim, 0)[rank], lambda: world.all_to_all(x, dim, 0))
        expect(xs[last], lambda: world.broadcast(x, last))
        given = x if rank == last else None
        expect(xs[last], lambda: world.broadcast(given, last, device=state.gpu))
        share = oracle.scatter(xs[last], xs, dim)[rank]
        expect(share, lambda: world.scatter(given, dim, root=last, device=state.gpu))
        expect(oracle.shift(xs, -1)[rank], lambda: world.shift(x, -1))
        if last:
            expect(oracle.shift(xs, wrap=False)[rank], lambda: world.shift(x, wrap=False))
        assert_same(x, xs[rank])

    ranks.run(check)


def test_ragged_and_0_d_members(ranks):
    def check(rank):
        world = state.world
        table = [row[: world.size] for row in ([2, 0, 1], [0, 0, 0], [5, 0, 3])[: world.size]]
        xs = members(world, lambda rank: (sum(table[rank]), 3))
        x = to_device(xs[rank], state.gpu)
        expect(oracle.gather(xs), lambda: world.all_gather(x))
        mine = oracle.all_to_all(xs, sizes=table)[rank]
        expect(mine, lambda: world.all_to_all(x, sizes=table[rank]))
        xs = small_numbers((), "float32")
        x = to_device(xs[rank], state.gpu)
        expect(oracle.gather(xs, stack=True), lambda: world.all_gather(x, stack=True))
        expect(oracle.fold(xs), lambda: world.all_reduce(x))
        expect(xs[0], lambda: world.broadcast(x))

    ranks.run(check)


@pytest.mark.parametrize(
    ("dtype", "ops", "route"),
    [
        ("float32", "sum mean prod", "native"),
        ("bfloat16", "sum mean", "native"),
        ("float16", "sum mean", "native"),
        ("int16", "sum prod min max", "native"),
        ("int64", "sum min", "native"),
        ("bool", "any all min", "native"),
        ("complex64", "sum mean", "native"),
        ("float32", "min max", "native"),
        ("bfloat16", "min max", "native"),
        ("float64", "min max", "native"),
        ("int8", "mean and or xor", "native"),
        ("bool", "xor", "native"),
        ("uint32", "sum", "emulated"),
        ("float8_e4m3fn", "sum", "emulated"),
        ("complex64", "prod", "native"),
    ],
)
def test_folds_stay_on_the_devices_where_torch_computes(ranks, dtype, ops, route):
    def check(rank, op, shape):
        world, last, xs = state.world, state.world.size - 1, small_numbers(shape, dtype)
        x, total = to_device(xs[rank], state.gpu), oracle.fold(xs, op)
        expect(total, lambda: world.all_reduce(x, op), route)
        expect(total if rank == last else None, lambda: world.reduce(x, op, root=last), route)
        share = oracle.reduce_scatter(xs, 1, op)[rank]
        expect(share, lambda: world.reduce_scatter(x, 1, op), route)
        assert_same(x, xs[rank])

    ranks.run(lambda rank: [check(rank, op, (2, n)) for op in ops.split() for n in (6, 7)])


def test_the_values_that_nccl_alone_would_get_wrong(ranks):
    def check(rank):
        world = state.world
        halves = np.float16([40000, 2**-24])
        expect(halves, lambda: world.all_reduce(to_device(halves, state.gpu), "mean"))
        first, others = [-np.nan, 0.0, -0.0, -np.inf, 1e-40, -3], [2, -0.0, 0.0, -1, -1e-40, -2]
        for dtype in "float16", "float32", "float64":
            xs = [np.array(others if r else first, dtype) for r in range(world.size)]
            for op in ("max", "min") if world.size > 1 else ():
                x = to_device(xs[rank], state.gpu)
                expect(dispatch.reduce(xs, op), partial(world.all_reduce, x, op))
        lazy = to_device(np.complex64([1j, 2j]), state.gpu).conj()
        expect(np.complex64([0 - 1j, 0 - 2j]) * world.size + 0, lambda: world.all_reduce(lazy) + 0)
        expect(np.float32([-1, -2] * world.size), lambda: world.all_gather(lazy.imag))

    ranks.run(check)


def test_out_in_place_strided_and_in_trees(ranks):
    def check(rank):
        world, xs = state.world, small_numbers((4, 2), "float32")
        total, x = oracle.fold(xs), to_device(xs[rank], state.gpu)
        expect(total, lambda: world.all_reduce(x, out=x))
        assert_same(x, total)

        x = to_device(xs[rank], state.gpu)
        world.all_reduce(x[:, 1], out=x[:, 1])
        assert_same(x, np.stack([xs[rank][:, 0], total[:, 1]], 1))

        x = to_device(xs[rank], state.gpu)
        world.broadcast(x.T, out=x.T)
        assert_same(x, xs[0])

        tree = {"w": xs[rank], "h": xs[rank].astype("f2"), "n": xs[rank].astype("i8")}
        tree = to_device(dict(sorted(tree.items(), reverse=bool(rank))), state.gpu)
        assert world.all_reduce(tree, out=tree, route="native") is tree
        for key, dtype in ("w", "f4"), ("h", "f2"), ("n", "i8"):
            assert_same(tree[key], total.astype(dtype), state.gpu)

    ranks.run(check)


def test_gradients(ranks):
    def check(rank):
        world = state.world
        x = to_device(np.float32([1, 2]), state.gpu).requires_grad_()
        (world.all_gather(x).sum() + world.all_reduce(x).sum() * (rank + 1)).backward()
        each = world.size + sum(range(world.size + 1))
        assert_same(x.grad, np.float32([each, each]), state.gpu)

        saved = to_device(np.float32([3, 4]), state.gpu)
        loss = (x * saved).sum()
        world.broadcast(saved, out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    ranks.run(check)


def test_subgroups_messages_host_tensors_and_non_blocking_calls(ranks):
    def check(rank):
        world, xs = state.world, members(state.world, 5)
        x = to_device(xs[rank], state.gpu)
        with world.split(0, key=-rank) as backwards:
            expect(np.concatenate(xs[::-1]), lambda: backwards.all_gather(x))
        assert_same(world.all_gather(xs[rank]), np.concatenate(xs), "numpy")
        expect(np.concatenate(xs), lambda: world.all_gather(x, async_op=True).result())
        if rank == 1:
            assert_same(world.recv(0, device=state.gpu), xs[0], state.gpu)
        elif rank == 0 and world.size > 1:
            world.send(x, 1)

    ranks.run(check)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_weights_casts_and_ordered_sums_stay_on_the_devices(ranks, dtype):
    def check(rank):
        world, last = state.world, state.world.size - 1
        rng = np.random.default_rng(0)
        xs = [(rng.normal(size=(7, 5)) * 10**r).astype(as_dtype(dtype)) for r in range(world.size)]
        xs[0][0, 0] = -np.nan
        x, weights = to_device(xs[rank], state.gpu), [0 if last else 1, 0.3, 7][: world.size]
        for op in ("sum", "prod", "mean") if last else ():
            expect(dispatch.reduce(xs, op), partial(world.all_reduce, x, op, deterministic=True))
        if last:
            share = dispatch.reduce_scatter(xs, 1)[rank]
            expect(share, lambda: world.reduce_scatter(x, 1, deterministic=True))
            mean, how = dispatch.reduce(xs, "mean", weights=weights), {"weight": weights[rank]}
            expect(mean, lambda: world.all_reduce(x, "mean", **how))
            expect(mean if rank == 1 else None, lambda: world.reduce(x, "mean", root=1, **how))
        xs = [x.astype("i8") if r else x for r, x in enumerate(small_numbers((3,), dtype))]
        x, wide = to_device(xs[rank], state.gpu), [x.astype("f8") for x in xs]
        expect(oracle.fold(wide), lambda: world.all_reduce(x, dtype="float64"))
        expect(oracle.gather(wide), lambda: world.all_gather(x, dtype="float64"))

    ranks.run(check)


def model(rank, on_gpu):
    """As a real state: small and large weights, an integer buffer, a CPU scalar and a number."""
    place = partial(to_device, device=state.gpu if on_gpu else "numpy")
    tree = {"step": to_device(np.float32(rank), "torch:cpu" if on_gpu else "numpy"), "lr": rank / 2}
    tree |= {f"b{i}": place(np.arange(i, i + 6, dtype="f4") * (1 + rank)) for i in range(20)}
    tree |= {"seen": place(np.arange(3) + 3 * rank), "w": place(np.arange(9e4, dtype="f4") + rank)}
    return tree


def assert_tree(result, expected):
    assert result.keys() == expected.keys() and result["lr"] == expected["lr"]
    for key in result.keys() - {"lr"}:
        assert_same(result[key], expected[key], "torch:cpu" if key == "step" else state.gpu)


@pytest.mark.parametrize("in_place", [False, True])
def test_each_leaf_of_a_model_takes_its_own_route(ranks, in_place):
    def check(rank):
        world = state.world
        trees = [model(r, on_gpu=False) for r in range(world.size)]
        for call, expected in [
            (partial(world.all_reduce, op="mean"), dispatch.reduce(trees, "mean")),
            (partial(world.broadcast, root=world.size - 1), trees[-1]),
            (world.shift, trees[rank - 1]),
        ]:
            tree = model(rank, on_gpu=True)
            with collectives.trace() as calls:
                result = call(tree, out=tree if in_place else None, route="native")
            assert [each.host_bytes for each in calls] == [0]
            assert_tree(result, expected)

    ranks.run(check)


def test_messages_stay_on_the_devices(ranks):
    def check(rank):
        world, out = state.world, model(5, on_gpu=True)
        if world.size == 1:
            return
        tree, before = model(rank, on_gpu=True), (rank - 1) % world.size
        with collectives.trace() as calls:
            arriving = world.recv(before, out=out, async_op=True)
            world.send(tree, (rank + 1) % world.size)
            assert arriving.result() is out
            sent = world.send(tree["w"][::2], (rank + 1) % world.size, async_op=True)
            strided = world.recv(before, device=state.gpu)
            sent.result()
        assert [(each.route, each.host_bytes) for each in calls] == [("native", 0)] * 4
        assert_tree(out, model(before, on_gpu=False))
        assert_same(strided, model(before, on_gpu=False)["w"][::2], state.gpu)

    ranks.run(check)


@pytest.mark.parametrize("target", ["S[0]", "S[1]", "R", "P"])
def test_mesh_moves_stay_on_the_devices(ranks, target):
    def check(rank):
        world = state.world
        wholes = {"a": np.arange(35, dtype="f4").reshape(7, 5), "b": np.arange(12).reshape(4, 3)}
        wholes["counter"] = np.float32([[3, 4]])
        mesh = collectives.Mesh(world.size, group=world)
        turned = collectives.Mesh(world.size, group=world, ranks=range(world.size)[::-1])
        own = {
            k: to_device(x, "torch:cpu" if k == "counter" else state.gpu) for k, x in wholes.items()
        }
        parts = {key: collectives.distribute(x, mesh, "S[0]") for key, x in own.items()}
        sources = {key: part.spec for key, part in parts.items()}
        targets = {
            key: collectives.ShardSpec(x.shape, x.dtype, turned, target)
            for key, x in wholes.items()
        }
        with collectives.trace() as calls:
            moved = collectives.plan_redistribute(sources, targets)(parts)
        assert sum(each.host_bytes for each in calls) == 0
        assert calls or world.size == 1
        for key, whole in wholes.items():
            assert_same(moved[key].full(), whole, "torch:cpu" if key == "counter" else state.gpu)

    ranks.run(check)


@pytest.fixture
def three(processes, tmp_path):
    ranks = processes(3)
    ranks.run(pretend)
    ranks.run(lambda rank: join(tmp_path / "meeting", 3, rank, "nccl"))
    return ranks


def ones(device=None, length=4):
    return to_device(np.ones(length, "f4"), device or state.gpu)


def test_nothing_crosses_the_host_and_one_communicator_serves(three):
    def work(rank):
        world, x = state.world, ones(length=6)
        state.cuda.log.clear()
        for call in world.all_reduce, world.reduce_scatter, world.all_gather, world.broadcast:
            call(x)
        world.close()
        return state.cuda.log, PretendGroup.calls, [group.ending for group in PretendGroup.made]

    calls = ["allreduce", "_reduce_scatter_base", "_allgather_base", "broadcast"]
    assert three.run(work) == [([], calls, ["shut down"])] * 3


@pytest.mark.parametrize(
    ("device", "reason"),
    [("torch:cuda:1", "two ranks share a GPU"), ("torch:cpu", "one CUDA device"), ("numpy", "mix")],
)
def test_other_placements_go_through_the_host(three, device, reason):
    def work(rank):
        x = ones(None if rank else device)
        with pytest.raises(RouteError, match=reason):
            state.world.all_reduce(x, route="native")
        assert_same(state.world.all_reduce(x), np.full(4, 3, "f4"), state.gpu if rank else device)
        return PretendGroup.calls

    assert three.run(work) == [[]] * 3


def test_small_leaves_share_nccl_calls(three):
    def work(rank):
        tree = model(rank, on_gpu=True)
        state.cuda.log.clear()
        state.world.broadcast(tree, out=tree)
        state.world.all_reduce(tree, out=tree)
        return PretendGroup.calls, state.cuda.log

    assert three.run(work) == [(["broadcast"] * 2 + ["allreduce"] * 3, [])] * 3


def test_what_must_cross_the_host_says_so_and_warns_once(three):
    def work(rank):
        logging.getLogger("collectives").addHandler(handler := logging.Handler())
        handler.emit = (records := []).append
        tree = {"w": ones(), "odd": to_device(np.ones(3 << 20, "u4"), state.gpu)}
        explanation = state.world.explain("all_reduce", tree)
        for length in 3 << 20, 4 << 20:
            total = state.world.all_reduce(tree | {"odd": tree["odd"].new_ones(length)})
        assert_same(total["odd"], np.full(length, 3, "u4"), state.gpu)
        assert (explanation.route, explanation.host_bytes) == ("emulated", 24 << 20)
        assert "torch does not compute in uint32" in explanation.reason
        return [record.getMessage() for record in records]

    for (warning,) in three.run(work):
        assert "all_reduce copies 24 MiB" in warning and "uint32" in warning


def test_a_leaf_may_land_elsewhere_than_the_rest(three):
    def work(rank):
        tree = {"a": ones() * rank, "b": ones("numpy" if rank == 1 else None) * (rank + 1)}
        state.world.broadcast(tree, root=2, out=tree)
        assert_same(tree["a"], np.full(4, 2, "f4"), state.gpu)
        assert_same(tree["b"], np.full(4, 3, "f4"), "numpy" if rank == 1 else state.gpu)
        tree = {key: value + rank for key, value in tree.items()}
        with collectives.trace() as calls:
            if rank == 1:
                state.world.recv(2, out=tree)
                assert (tree["a"].tolist(), tree["b"].tolist()) == ([4] * 4, [5] * 4)
                assert calls[0].host_bytes == 16
            elif rank == 2:
                state.world.send(tree, 1)

    three.run(work)


def test_messages_that_cannot_stay_on_the_devices_cross_the_host(three):
    def work(rank):
        world = state.world
        with collectives.trace() as calls:
            if rank == 0:
                for tag in range(4):
                    world.send({"x": ones() * tag, "n": np.int8(tag)}, 1, tag)
            elif rank == 1:  # tag 0 is passed over, and GPU 2 is the sender's
                for tag, device in (
                    (1, state.gpu),
                    (0, state.gpu),
                    (2, "numpy"),
                    (3, "torch:cuda:2"),
                ):
                    got = world.recv(0, tag, out={"x": ones(device), "n": np.zeros((), "i1")})
                    assert_same(got["x"], np.full(4, tag, "f4"), device)
                    assert got["n"] == tag
        return [each.host_bytes for each in calls if each.operation in ("send", "recv")]

    assert three.run(work) == [[16, 0, 16, 16], [0, 16, 0, 16], []]


def test_non_blocking_calls_are_queued_in_program_order_by_the_caller(three):
    def work(rank):
        groups, x = [state.world.split(0) for _ in range(2)], ones()
        for trial in range(20):
            futures = [
                group.all_reduce(x * (trial + i), async_op=True) for i, group in enumerate(groups)
            ]
            for i, future in enumerate(futures):
                assert_same(future.result(), np.full(4, 3 * (trial + i), "f4"), state.gpu)
        return PretendGroup.threads == {threading.current_thread().name}

    assert three.run(work) == [True] * 3


def elsewhere(work):
    with torch.cuda.stream(torch.cuda.Stream(state.gpu.removeprefix("torch:"))):
        return work()


def message_round_the_ring():
    world = state.world
    arriving = world.recv((world.rank - 1) % 3, async_op=True)
    world.send(1, (world.rank + 1) % 3)
    arriving.result()


LOOKS = {
    "result": lambda future: future.result(),
    "done": lambda future: future.done(),
    "wait": lambda future: wait([future]),
    "callback": lambda future: future.add_done_callback(lambda _: None),
    "barrier": lambda future: state.world.barrier(),
    "synchronize": lambda future: state.world.synchronize(),
    "close": lambda future: state.world.close(),
    "a host call": lambda future: state.world.all_reduce(1, async_op=True).result(),
    "elsewhere, then a barrier": lambda future: (elsewhere(future.done), state.world.barrier()),
    "a message": lambda future: message_round_the_ring(),
    "a later call": lambda future: state.world.all_reduce(ones(), async_op=True).result(),
}


def summed_without_blocking(look):
    x = ones() + 1
    look(state.world.all_reduce(x, out=x, async_op=True))
    return x.tolist()


def test_the_callers_stream_waits_once_it_looks_and_no_sooner(three):
    def work(rank):
        state.world.barrier()
        assert summed_without_blocking(lambda future: None) == [2] * 4
        looks = sorted(LOOKS, key=lambda name: name == "close")
        return {name: summed_without_blocking(LOOKS[name]) for name in looks}

    assert three.run(work) == [dict.fromkeys(LOOKS, [6] * 4)] * 3


@pytest.mark.parametrize(
    ("owner", "name"),
    [(pretend_group.Work, "wait"), (Stream, "wait_stream"), (Stream, "wait_event")],
)
def test_the_stand_in_notices_a_missing_wait(three, owner, name):
    def work(rank):
        setattr(owner, name, lambda *arguments: None)
        return summed_without_blocking(LOOKS["result"])

    assert [6] * 4 not in three.run(work)


def test_any_stream_may_take_a_result(three):
    def work(rank):
        world, x, out = state.world, ones() + 1, ones()
        world.all_reduce(x, out=x, async_op=True)
        assert elsewhere(lambda: world.all_reduce(x, async_op=True).result().tolist()) == [18] * 4
        torch.cuda.synchronize(out.device)
        arriving = elsewhere(partial(world.recv, (rank - 1) % 3, out=out, async_op=True))
        world.send(x, (rank + 1) % 3)
        return arriving.result().tolist()

    assert three.run(work) == [[6] * 4] * 3


def test_ties_padding_and_the_senders_device_stay_off_the_host(three):
    def work(rank):
        world, weight = state.world, ones() * rank
        ids = to_device(np.ones((1, rank + 1), "u2"), state.gpu)
        torch.cuda.set_device(weight.device)
        state.cuda.log.clear()
        world.broadcast(tied := {"embed": weight, "head": weight}, 2, out=tied)
        padded = world.all_gather(ids, pad=7)
        arrived = world.broadcast(
            None if rank else {"step": torch.ones(()), "w": weight}, device="sender"
        )
        assert state.cuda.log == []
        assert_same(padded, np.uint16([[1, 7, 7], [1, 1, 7], [1, 1, 1]]), state.gpu)
        assert_same(arrived["w"], np.full(4, 2, "f4"), state.gpu)
        assert arrived["step"].is_cpu

    three.run(work)


def test_a_mismatch_in_a_non_blocking_call_reaches_its_future(three):
    def work(rank):
        future = state.world.all_reduce(ones(length=4 + rank), async_op=True)
        assert isinstance(future.exception(), MismatchError)
        return summed_without_blocking(LOOKS["result"])

    assert three.run(work) == [[6] * 4] * 3


def test_no_thread_touches_a_gpu_that_the_rank_does_not_use(three):
    def work(rank):
        world, x = state.world, ones()
        world.all_reduce(x, async_op=True).result()
        world.all_reduce(np.ones(1 << 16), async_op=True).result()
        arriving = world.recv((rank - 1) % 3, device=state.gpu, async_op=True)
        world.send(x, (rank + 1) % 3, async_op=True).result()
        arriving.result()
        world.close()
        return state.cuda.contexts

    assert three.run(work) == [{2}, {1}, {0}]


def test_a_failure_does_not_cut_the_calls_that_have_returned(three):
    def work(rank):
        total = state.world.all_reduce(ones())
        state.world.__exit__(KeyError, KeyError(), None)
        return total.tolist(), PretendGroup.made[0].ending

    assert three.run(work) == [([3] * 4, "aborted")] * 3


def test_close_does_not_wait_long_for_nccl(three):
    def work(rank):
        nccl_communicator._GRACE_SECONDS = 0.1
        PretendGroup.shutdown = lambda group: threading.Event().wait(60)
        state.world.all_reduce(ones())
        state.world.close()
        return PretendGroup.made[0].ending

    assert three.attempt(work, within=PROMPTLY) == ["aborted"] * 3


def test_a_rank_may_change_its_device(three):
    def work(rank):
        for device in state.gpu, state.gpu if rank else "torch:cuda:3", state.gpu:
            total = state.world.all_reduce(ones(device), route="native")
            assert_same(total, np.full(4, 3, "f4"), device)
        return len(PretendGroup.made)

    assert three.run(work) == [2] * 3


def test_nccl_never_sees_a_call_that_ranks_disagree_on_or_miss(three):
    def work(rank):
        world = state.world
        world.all_reduce(ones())
        with pytest.raises(MismatchError):
            world.all_reduce(ones(length=4 + rank))
        world.timeout = 60 if rank else 0.5
        if rank < 2:
            with pytest.raises(PeerError, match="2 did not come"):
                world.all_reduce(ones())
        return PretendGroup.calls, PretendGroup.made[0].ending

    assert three.run(work) == [(["allreduce"], "aborted")] * 2 + [(["allreduce"], None)]


def test_an_error_of_nccls_is_a_peer_error_that_ends_the_group(three):
    def fail(*arguments):
        raise dist.DistBackendError("remote process exited")

    def work(rank):
        PretendGroup.allreduce = fail
        state.world.all_reduce(ones())

    errors = three.attempt(work, within=PROMPTLY)
    assert blamed(errors) == [(1, 2), (0, 2), (0, 1)]
    assert "failed earlier" in str(three.attempt(lambda rank: state.world.barrier(), [0])[0])


def test_auto_chooses_it_when_all_have_gpus(processes, address):
    ranks = processes(2)
    ranks.run(pretend)
    assert ranks.run(lambda rank: join(address, 2, rank)) == ["nccl"] * 2
    ranks.run(lambda rank: expect(np.full(4, 2, "f4"), lambda: state.world.all_reduce(ones())))


def test_ranks_with_gpus_use_nccl_among_themselves_if_rank_0_has_none(processes, address):
    def work(rank):
        collectives.transports.shm.unavailable = lambda: "they are on several machines"
        assert join(address, 3, rank) == "gloo"
        if pair := state.world.new_group([1, 2]):
            expect(np.full(4, 2, "f4"), lambda: pair.all_reduce(ones()))
        return state.world.all_reduce(ones(None if rank else "torch:cpu")).sum().item()

    ranks = processes(3)
    ranks.run(pretend, [1, 2])
    assert ranks.run(work) == [12] * 3


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_wrap_follows_the_process_groups_backend(processes, tmp_path, backend):
    def work(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        handle = dist.ProcessGroup(dist.FileStore(str(tmp_path / "store"), 2), rank, 2)
        handle._set_default_backend(getattr(dist.ProcessGroup.BackendType, backend.upper()))
        with collectives.wrap(handle, 60) as world, collectives.trace() as calls:
            assert world.all_reduce(ones(f"torch:cuda:{rank}")).sum().item() == 8
            return world.transport, calls[-1].route

    ranks = processes(2)
    ranks.run(pretend)
    assert ranks.run(work) == [(backend, "native" if backend == "nccl" else "emulated")] * 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_without_a_gpu_it_says_so(tmp_path):
    with pytest.raises(collectives.UnsupportedError, match=r"no NCCL|no CUDA device"):
        collectives.connect(tmp_path, 0, 1, 5, "nccl")
