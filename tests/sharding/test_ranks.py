"""Redistribution between ranks, against slices of the full array."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import collectives
from collectives import Mesh, ShardSpec, distribute, from_shards, plan_redistribute
from collectives.transports.threads import ThreadLink
from tests.sharding import strategies
from tests.sharding.reference import (
    all_placements,
    assert_holds,
    counting,
    in_mesh_order,
    on_ranks,
    part_of,
    sharded,
    values,
)

MIXED = ["numpy", "torch:cpu", "jax:cpu:1"]


@pytest.mark.parametrize(
    ("mesh_shape", "shape", "ranks"),
    [
        ((3,), (7, 2), [2, 0, 1]),
        ((2,), (), [0, 1]),
        ((2, 2), (5, 3), [0, 1, 2, 3]),
        ((2, 2), (1, 3), [0, 0, 1, 1]),
        ((3, 2), (7,), [0, 0, 0, 1, 1, 2]),
        pytest.param((2, 2, 2), (5,), [0, 1, 2, 3, 3, 2, 1, 0], marks=pytest.mark.soak),
    ],
)
def test_every_pair_of_placements(mesh_shape, shape, ranks):
    whole, choices = counting(shape), all_placements(len(mesh_shape), len(shape))

    def run(world):
        mesh = Mesh(mesh_shape, group=world, ranks=ranks)
        sources = [sharded(whole, mesh, source) for source in choices]
        for x in sources:
            np.testing.assert_array_equal(x.full(), whole, strict=True)
        return [x.redistribute(target).shards for x in sources for target in choices]

    results = zip(*on_ranks(run, max(ranks) + 1))
    for (_, target), by_rank in zip(itertools.product(choices, choices), results, strict=True):
        assert_holds(in_mesh_order(by_rank, ranks), whole, mesh_shape, target)


@settings(max_examples=40)
@given(st.data(), strategies.shapes)
def test_three_axes_of_one_position_a_rank(data, shape):
    whole = counting(shape)
    path = [data.draw(strategies.placements(shape, (2, 2, 2))) for _ in range(4)]

    def run(world):
        steps = [sharded(whole, Mesh((2, 2, 2), group=world), path[0])]
        for target in path[1:]:
            steps.append(steps[-1].redistribute(target))
        return [x.shards[0] for x in steps]

    for placements, shards in zip(path, zip(*on_ranks(run, 8)), strict=True):
        assert_holds(shards, whole, (2, 2, 2), placements)


@settings(max_examples=120)
@given(st.data(), strategies.shapes, strategies.mesh_shapes, strategies.mesh_shapes)
def test_between_meshes_of_any_ranks(data, shape, first, second):
    whole = counting(shape, "float32")
    ranks = [
        data.draw(st.lists(st.integers(0, 3), min_size=size, max_size=size))
        for size in map(math.prod, (first, second))
    ]
    source, target = (data.draw(strategies.placements(shape, each)) for each in (first, second))

    def run(world):
        world.device = MIXED[world.rank % 3]
        x = sharded(whole, Mesh(first, group=world, ranks=ranks[0]), source, world.device)
        with collectives.trace() as calls:
            y = x.redistribute(target, mesh=Mesh(second, group=world, ranks=ranks[1]))
        assert all(collectives.device_of(shard) is world.device for shard in y.shards)
        planned = plan_redistribute(x.spec, y.spec).bytes_moved
        return list(map(values, y.shards)), sum(call.bytes for call in calls), planned

    shards, traced, planned = zip(*on_ranks(run, 4))
    assert_holds(in_mesh_order(shards, ranks[1]), whole, second, target)
    assert sum(traced) == planned[0]


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("S[0], S[1]", "S[1], S[0]"),
        ("S[0], S[1]", "R, R"),
        ("P, S[1]", "S[0], R"),
        ("P, P", "R, R"),
    ],
)
def test_the_transport_carries_the_planned_bytes(source, target, monkeypatch):
    whole, carried, exchange = counting((512, 512)), [], ThreadLink.exchange

    def counted(link, sends, receives, *args, **kwargs):
        carried.extend(array.nbytes for _, array in receives if array.size != link.frame_bytes)
        return exchange(link, sends, receives, *args, **kwargs)

    def run(world):
        x = sharded(whole, Mesh((2, 2), group=world), source)
        return plan_redistribute(x.spec, x.redistribute(target).spec).bytes_moved

    monkeypatch.setattr(ThreadLink, "exchange", counted)
    assert on_ranks(run, 4)[0] == sum(carried)


@pytest.mark.parametrize(
    ("rows", "source", "target", "receivers", "each_sends"),
    [
        ([8], "R, R", "S[0], S[1]", [4, 4, 5, 5], 16),
        ([8], "R, S[1]", "S[0], S[1]", [4, 4, 5, 5], 16),
        ([8], "S[0], R", "S[0], R", [4, 5, 6, 7], 32),
        ([8], "S[0], R", "R, R", [4, 4, 5, 5], 32),  # a rank's replicas are served once
        ([8, 1] * 4, "R, R", "R, R", [4] * 4, 72),  # weights and biases, layer after layer
    ],
)
def test_sending_is_spread_over_the_replicas(
    rows, source, target, receivers, each_sends, monkeypatch
):
    sent, exchange = Counter(), ThreadLink.exchange

    def counted(link, sends, *arguments):
        sent[link.rank] += sum(array.nbytes for _, array in sends if array.size != link.frame_bytes)
        return exchange(link, sends, *arguments)

    def run(world):
        first, second = (Mesh((2, 2), group=world, ranks=ranks) for ranks in (range(4), receivers))
        x = [distribute(counting((length, 8), "int8"), first, source) for length in rows]
        plan_redistribute(x, [ShardSpec(each.shape, "int8", second, target) for each in x])(x)

    monkeypatch.setattr(ThreadLink, "exchange", counted)
    on_ranks(run, max(receivers) + 1)
    assert +sent == dict.fromkeys(range(4), each_sends)


@pytest.mark.parametrize("placements", ["S[0]", "S[1]", "R", "P"])
def test_one_jax_rank_with_four_devices_to_two_torch_ranks(placements):
    whole = counting((7, 5), "bfloat16")

    def run(world):
        devices = [f"jax:cpu:{i}" for i in range(4)]
        trainer = Mesh((2, 2), devices, group=world, ranks=[0] * 4)
        servers = Mesh(2, ["torch:cpu"] * 2, group=world, ranks=[1, 2])
        x = distribute(whole if world.rank == 0 else None, trainer, "S[0], S[1]")
        y = x.redistribute(placements, mesh=servers)
        assert y.shape == whole.shape
        assert all(isinstance(shard, torch.Tensor) for shard in y.shards)
        back = y.redistribute("R, S[0]", mesh=trainer)
        assert [str(collectives.device_of(s)) for s in back.shards] == devices * (world.rank == 0)
        return list(map(values, y.shards)), list(map(values, back.shards))

    there, back = zip(*on_ranks(run, 3))
    assert_holds(in_mesh_order(there, [1, 2]), whole, (2,), placements)
    assert_holds(back[0], whole, (2, 2), "R, S[0]")


def test_meshes_that_split_a_world_work_apart():
    def run(world):
        half = world.rank // 2
        mesh = Mesh(2, group=world, ranks=[2 * half, 2 * half + 1])
        x = distribute(counting((3,)) + half, mesh, "S[0]")
        for _ in range(1 + 2 * half):
            x = x.redistribute("P").redistribute("S[0]")
        return x.full().tolist()

    assert on_ranks(run, 4) == [[1, 2, 3]] * 2 + [[2, 3, 4]] * 2


def test_a_rank_outside_the_mesh_waits_for_nobody():
    def run(world):
        mesh = Mesh(2, group=world, ranks=[0, 1])
        if world.rank == 2:
            x = from_shards([], mesh, "S[0]").redistribute("R")
            assert (x.shards, x.full(), mesh.subgroup()) == ([], None, None)
            with pytest.raises(collectives.ArgumentError, match="shape= and dtype="):
                _ = x.shape
            return from_shards([], mesh, "S[0]", shape=[4], dtype="f32").redistribute("R").shape
        return None

    assert on_ranks(run, 3)[2] == (4,)


def test_a_rank_outside_the_mesh_is_told_the_uneven_sizes():
    whole = counting((4,))

    def run(world):
        holders, shards = Mesh(2, group=world, ranks=[0, 1]), [[whole[:1]], [whole[1:]], []]
        x = from_shards(shards[world.rank], holders, "S[0]", shape=[4], dtype="int32")
        return x.redistribute("R", Mesh(1, group=world, ranks=[2])).full()

    np.testing.assert_array_equal(on_ranks(run, 3)[2], whole)


@pytest.mark.parametrize("root", [0, 2, 3])
@pytest.mark.parametrize("placements", ["S[1, sizes=(0, 1, 2)]", "R", "P"])
def test_distribute_scatters_from_a_root(root, placements):
    whole = counting((2, 3))

    def run(world):
        world.device = "torch:cpu"
        mesh = Mesh(3, group=world, ranks=[2, 1, 0])
        return distribute(whole if world.rank == root else None, mesh, placements, root=root).shards

    by_rank = on_ranks(run, 4)
    assert all(isinstance(by_rank[rank][0], torch.Tensor) for rank in {0, 1, 2} - {root})
    assert_holds([*map(values, in_mesh_order(by_rank, [2, 1, 0]))], whole, (3,), placements)


def test_a_constant_lands_on_each_ranks_default_device():
    def run(world):
        world.device = MIXED[world.rank]
        x = collectives.constant(7, ShardSpec([2], "int16", Mesh(3, group=world), "P"))
        return str(collectives.device_of(x.shards[0])), x.full().tolist()

    assert on_ranks(run, 3) == [(device, [7, 7]) for device in MIXED]


def test_each_axis_gives_its_subgroup():
    def run(world):
        mesh = Mesh((2, -1, 2), names=("a", "b", "c"), group=world, ranks=[3, 1, 2, 0])
        assert mesh.subgroup("a") is mesh.subgroup(0)
        total = mesh.subgroup("a").all_reduce(world.rank)
        groups = [mesh.subgroup(*axes).ranks for axes in ("a", "b", "c", "ac", "ca")]
        return mesh.coordinates(), total, groups

    assert on_ranks(run, 4)[2] == ((1, 0, 0), 5, [(3, 2), (2,), (2, 0), (3, 1, 2, 0), (3, 2, 1, 0)])


def test_a_mesh_on_the_same_ranks_in_another_framework():
    def run(world):
        x = distribute(counting((4, 2)), Mesh(2, group=world), "S[0]")
        other = Mesh(2, ["torch:cpu"] * 2, group=world)
        return [x.redistribute(p, mesh=other).shards[0] for p in ("S[0]", "R", "P")]

    for placements, shards in zip(("S[0]", "R", "P"), zip(*on_ranks(run, 2))):
        assert_holds([shard.numpy() for shard in shards], counting((4, 2)), (2,), placements)


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_processes(transport):
    whole = counting((1031, 1024))  # several buckets

    def run(world):
        mesh = collectives.Mesh((2, 2), group=world, ranks=[0, 1, 1, 2])
        x = collectives.distribute(whole if world.rank == 0 else None, mesh, "S[0], S[1]", root=0)
        y = x.redistribute("S[1], S[0]").redistribute("P, S[0]").redistribute("R, S[1]")
        return y.redistribute("S[1]", mesh=collectives.Mesh(2, group=world, ranks=[2, 0])).shards

    last, _, first = collectives.launch(run, 3, transport=transport, timeout=90)
    for position, (shard,) in enumerate([first, last]):
        expected = part_of(whole, (2,), [collectives.Shard(1)], position)
        np.testing.assert_array_equal(shard, expected, strict=True)
