"""Plans for trees: one call, bounded memory, and `out`."""

import dataclasses
import pickle
import tracemalloc
from collections import OrderedDict

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import collectives
from collectives import Mesh, ShardSpec, distribute, plan_redistribute
from collectives.sharding import batching, exchanges
from collectives.sharding.participants import Participants
from collectives_jax.interop import from_jax, to_jax
from tests.sharding.reference import (
    assert_holds,
    counting,
    in_mesh_order,
    on_ranks,
    sharded,
    values,
)

LEAVES = {
    "gathered": (counting((6, 4), "float32"), "S[0], R", "R, R"),
    "gathered too": (counting((3,), "int8"), "S[0], R", "R, R"),
    "scattered": (counting((7, 2)), "P, R", "S[0, (1, 6)], R"),
    "scattered otherwise": (counting((7, 2)), "P, R", "S[0, (5, 2)], R"),
    "scattered evenly": (counting((7, 2)), "P, R", "S[0], R"),
    "swapped": (counting((5, 7), "bfloat16"), "S[0], S[1]", "S[1], S[0]"),
    "two steps": (counting((5, 7)), "P, S[1]", "R, R"),
    "kept": (counting((4,)), "S[0], P", "S[0], P"),
    "empty": (counting((0, 2)), "S[0], S[1]", "R, S[0]"),
    "scalar": (counting(()), "P, P", "R, P"),
}


def specs(mesh, side):
    return {
        k: ShardSpec(leaf[0].shape, leaf[0].dtype, mesh, leaf[side]) for k, leaf in LEAVES.items()
    }


def blank(spec, device="numpy"):
    """Strided, so that nothing may take it for dense."""
    shapes = (spec.shard_shape(position) for position in spec.mesh.positions)
    return [collectives.to_device(np.zeros((*s, 2), spec.dtype), device)[..., 0] for s in shapes]


@pytest.mark.parametrize(
    "ranks", [([0, 1, 2, 3],) * 2, ([0, 0, 1, 2],) * 2, ([0, 0, 1, 1], [3, 2, 1, 3])]
)
@pytest.mark.parametrize("into", [False, True])
@pytest.mark.parametrize("limit", [8, 1 << 20])
def test_a_tree_moves_in_one_call(ranks, into, limit, monkeypatch):
    monkeypatch.setattr(batching, "BATCH_BYTES", 12 * limit)
    monkeypatch.setattr(exchanges, "PIECE_BYTES", limit)

    def run(world):
        first, second = (Mesh((2, 2), group=world, ranks=each) for each in ranks)
        source, target = specs(first, 1), specs(second, 2)
        if world.rank % 2:
            target = OrderedDict(reversed(target.items()))
        move = plan_redistribute(source, target)
        x = {key: sharded(whole, first, how) for key, (whole, how, _) in LEAVES.items()}
        if not into:
            y = move(x if first.positions else None)
            assert type(y) is type(target) and list(y) == list(target)
            return {key: each.shards for key, each in y.items()}
        out = {key: blank(spec, "torch:cpu") for key, spec in target.items() if second.positions}
        assert (move(x, out=out or None) is out) == bool(out)
        return {key: list(map(values, out.get(key, []))) for key in target}

    by_rank = on_ranks(run, 4)
    for key, (whole, _, placements) in LEAVES.items():
        shards = in_mesh_order([tree[key] for tree in by_rank], ranks[1])
        assert_holds(shards, whole, (2, 2), placements)


def test_leaves_with_the_same_step_share_a_call():
    mesh = Mesh(2, ["numpy"] * 2)
    x = [distribute(counting((n,)), mesh, "P") for n in range(50)]
    move = plan_redistribute(x, [ShardSpec(each.shape, "int32", mesh, "R") for each in x])
    with collectives.trace() as calls:
        y = move(x)
    assert [(call.operation, call.bytes) for call in calls] == [("all_reduce", move.bytes_moved)]
    assert [each.shards[1].tolist() for each in y] == [list(range(1, n + 1)) for n in range(50)]


def test_leaves_may_go_to_different_meshes():
    def run(world):
        trainer, *stages = (Mesh(1, group=world, ranks=[rank]) for rank in range(3))
        source = [ShardSpec([2], "int32", trainer, "R")] * 2
        move = plan_redistribute(source, [ShardSpec([2], "int32", each, "R") for each in stages])
        y = move([counting((2,)), -counting((2,))] if world.is_main else None)
        return [[shard.tolist() for shard in each.shards] for each in y]

    assert on_ranks(run, 3) == [[[], []], [[[1, 2]], []], [[], [[-1, -2]]]]


@pytest.mark.parametrize(("source", "target"), [("S[0]", "S[1]"), ("P", "S[1]")])
def test_memory_on_the_way_is_bounded(source, target, monkeypatch):
    monkeypatch.setattr(batching, "BATCH_BYTES", 1 << 20)
    shapes = [(4096, 2048)] if source != "P" else [(512, 512)] * 32  # 32 MiB

    def run(world):
        meshes = [Mesh(2, group=world, ranks=ranks) for ranks in ([0, 1], [2, 3])]
        ends = [
            [ShardSpec(s, "f32", m, p) for s in shapes] for m, p in zip(meshes, (source, target))
        ]
        held = [np.full(s.shard_shape(), world.rank + 1, "f4") for s in ends[world.rank // 2]]
        move = plan_redistribute(*ends)
        world.barrier()
        if world.is_main:
            collectives.pool.release()
            tracemalloc.start()
        world.barrier()
        move(held) if world.rank < 2 else move(None, out=held)
        return np.unique(held[-1][:: shapes[0][0] // 2, -1]).tolist()

    try:
        results = on_ranks(run, 4)
        assert tracemalloc.get_traced_memory()[1] < 12 << 20  # of all four ranks together
    finally:
        tracemalloc.stop()
    assert results[2] == results[3] == ([3] if source == "P" else [1, 2])


@pytest.mark.parametrize(
    ("source", "target"), [("S0, S1", "S1, S0"), ("P, R", "R, R"), ("R, R", "R, R")]
)
def test_out_may_be_the_input_or_another_leafs(source, target):
    mesh, wholes = Mesh((2, 2), ["numpy"] * 4), [counting((4, 4)), -counting((4, 4))]
    x = [sharded(whole, mesh, source) for whole in wholes]
    move = plan_redistribute(x, [ShardSpec((4, 4), "int32", mesh, target)] * 2)
    out = [x[1].shards, x[0].shards]
    assert move(x, out=out) is out
    for shards, whole in zip(out, wholes):
        assert_holds(shards, whole, (2, 2), target)


def test_a_none_in_out_asks_for_new_memory():
    mesh = Mesh(2, ["numpy", "jax:cpu:0"])
    x = {key: distribute(counting((3,)), mesh, "S[0]") for key in "ab"}
    move = plan_redistribute(x, dict.fromkeys(x, ShardSpec([3], "int32", mesh, "R")))
    given = np.zeros(3, np.int32)
    y = move(x, out={"a": [given, None], "b": None})
    assert y["a"].shards[0] is given
    assert [shard.tolist() for each in y.values() for shard in each.shards] == [[1, 2, 3]] * 4


def test_writing_live_parameters_is_seen_by_autograd():
    mesh, weight = Mesh(1, ["torch:cpu"]), torch.nn.Parameter(torch.zeros(2))
    x = distribute(np.ones(2, "f4"), Mesh(2, ["numpy"] * 2), "S[0]")
    loss = weight.square().sum()
    with torch.no_grad():
        plan_redistribute(x, ShardSpec([2], "f32", mesh, "R"))(x, out=weight)
    assert weight.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


OVERLAPPING = np.zeros(3, "f4")


@pytest.mark.parametrize(
    ("rank", "bad", "text"),
    [
        (2, {"b": np.zeros(3, "f4")}, r"out at \['b'\] of position 1: its shape is \(3,\)"),
        (2, {"b": np.zeros(2, "f8")}, "its dtype is float64"),
        (2, {"b": np.broadcast_to(np.float32(0), 2)}, "read-only"),
        (2, {"b": torch.zeros(2, requires_grad=True)}, "no_grad"),
        (2, {"a": OVERLAPPING[:2], "b": OVERLAPPING[1:]}, "share memory"),
        (2, {"c": np.zeros(2, "f4")}, r"out has a value at \['c'\], but the plan does not"),
        (2, {"b": {}}, r"the plan has a tensor at \['b'\], but out lacks it"),
        (0, {"b": None}, r"x at \['b'\] lacks a shard"),
        (0, {"b": np.ones(5, "f4")}, r"is float32\[5\], but float32\[4\] \(R\) has float32\[4\]"),
    ],
)
def test_a_fault_on_one_rank_stops_all_before_any_write(rank, bad, text):
    def run(world):
        meshes = Mesh(1, group=world, ranks=[0]), Mesh(2, group=world, ranks=[1, 2])
        ends = [ShardSpec([4], "f32", *pair) for pair in zip(meshes, ("R", "S[0]"))]
        move = plan_redistribute(*(dict.fromkeys("ab", spec) for spec in ends))
        good = {key: np.ones(4, "f4") if world.is_main else np.zeros(2, "f4") for key in "ab"}

        def call(tree):
            return move(tree) if world.is_main else move(None, out=tree)

        with pytest.raises(collectives.CollectiveError, match=f"redistribute: .*{text}"):
            call(good | bad if world.rank == rank else good)
        assert world.is_main or not good["a"].any()
        call(good)
        return good["b"].all()

    assert all(on_ranks(run, 3))


@pytest.mark.parametrize(
    ("odd", "text"),
    [
        ({"b": 5}, r"float32\[4\] \(R\) at \['b'\] .* but rank 1 .* float32\[5\] \(R\) at \['b'\]"),
        ({"d": 4}, r"rank 0 asked for nothing more, but rank 1 .* at \['d'\]"),
    ],
)
def test_plans_that_differ_are_told_where(odd, text):
    def run(world):
        lengths = dict.fromkeys("abc", 4) | (odd if world.rank else {})
        ends = (
            {key: ShardSpec([length], "f32", mesh, "R") for key, length in lengths.items()}
            for mesh in (Mesh(1, group=world, ranks=[rank]) for rank in range(2))
        )
        x = {key: np.ones(4, "f4") for key in lengths} if world.is_main else None
        with pytest.raises(collectives.MismatchError, match=text):
            plan_redistribute(*ends)(x)
        return world.all_reduce(1)

    assert on_ranks(run, 2) == [2, 2]


def test_the_leaf_that_needs_a_gradient_on_one_rank_is_named():
    def run(world):
        ends = (ShardSpec([2], "f32", Mesh(1, group=world, ranks=[k]), "R") for k in range(2))
        move = plan_redistribute(*(dict.fromkeys("ab", spec) for spec in ends))
        x = {"a": torch.ones(2), "b": torch.ones(2, requires_grad=True)}
        with pytest.raises(collectives.GradientError, match=r"rank 0 needed a gradient at \['b'\]"):
            move(x if world.is_main else None)

    on_ranks(run, 2)


def test_a_sender_that_leaves_between_batches_is_named(monkeypatch):
    def leave_after_one(self, *arguments):
        exchange(self, *arguments)
        if self.here == 0:
            self.world.close()

    def run(world):
        ends = ([ShardSpec([2], "f32", Mesh(1, group=world, ranks=[k]), "R")] * 2 for k in range(2))
        with pytest.raises(collectives.CollectiveError) as caught:
            plan_redistribute(*ends)([np.ones(2, "f4")] * 2 if world.is_main else None)
        return caught.value

    exchange = Participants.exchange
    monkeypatch.setattr(batching, "BATCH_BYTES", 8)
    monkeypatch.setattr(Participants, "exchange", leave_after_one)
    error = on_ranks(run, 2)[1]
    assert isinstance(error, collectives.PeerError) and error.ranks == (0,)


def test_a_tensor_that_the_plan_was_not_made_for():
    mesh = Mesh(2, ["numpy"] * 2)
    x, other = (distribute(counting((2, 2)), mesh, how) for how in ("P", "R"))
    move = plan_redistribute(x, other)
    for _ in range(2):
        assert_holds(move(x).shards, counting((2, 2)), (2,), "R")
    with pytest.raises(collectives.MismatchError, match=r"x is int32\[2, 2\] \(R\).*\(P\)"):
        move(other)
    with pytest.raises(collectives.ArgumentError, match="a list with a shard for each"):
        move(counting((2, 2)))


def test_out_may_be_the_shards_of_other_positions():
    x = distribute(counting((4,)), Mesh(2, ["numpy"] * 2), "S[0]")
    plan_redistribute(x, x)(x, out=x.shards[::-1])
    assert x.full().tolist() == [3, 4, 1, 2]


def test_a_plan_that_has_run_can_be_pickled():
    x = distribute(counting((3,)), Mesh(2, ["numpy"] * 2), "S[0]")
    move = plan_redistribute(x, ShardSpec([3], "int32", Mesh(1, ["torch:cpu"]), "R"))
    move(x)
    assert pickle.loads(pickle.dumps(move))(x).shards[0].tolist() == [1, 2, 3]


def test_a_root_leaves_functions_to_each_rank_and_sends_numpy_scalars_as_scalars():
    def run(world):
        mesh = Mesh(2, group=world)
        tree = {"w": np.arange(2) + world.rank, "lr": np.float32(world.rank), "fn": abs}
        found = distribute(tree, mesh, "S[0]", root=1)
        alone = distribute({"lr": np.float32(2)} if world.rank else None, mesh, "R", root=1)
        assert type(found["lr"]) is type(alone["lr"]) is np.float32
        return found["w"].full().tolist(), found["lr"], found["fn"]

    assert on_ranks(run, 2) == [([1, 2], 1, abs)] * 2


def test_a_dtype_that_cannot_be_sharded_is_named_by_its_path():
    with pytest.raises(collectives.UnsupportedError, match=r"at \['names'\]: the dtype"):
        distribute({"names": np.array(["a"])}, Mesh(1, ["numpy"]), "R")


def test_jax_conversions_enter_plain_dataclasses_as_distribute_does():
    @dataclasses.dataclass(frozen=True)
    class State:
        w: object
        step: int

    mesh = Mesh(2, ["jax:cpu:0", "jax:cpu:1"])
    joined = to_jax({"state": distribute(State(jnp.arange(2), 3), mesh, "S[0]")})["state"]
    assert (joined.w.tolist(), joined.step) == ([0, 1], 3)
    again = from_jax(joined)
    assert (str(again.w.placements), again.step) == ("S[0]", 3)


def test_an_error_in_a_shared_block_reaches_the_ranks_of_the_mesh_and_no_others():
    def run(world):
        try:
            with Mesh(3, group=world, ranks=[2, 0, 0]).shared_errors("load"):
                if world.rank == 2:
                    raise KeyError
        except Exception as error:
            return repr(error)

    assert on_ranks(run, 3) == [
        "MismatchError('load: rank 2 refused: KeyError')",
        None,
        "KeyError()",
    ]
