"""Redistribution on a simulated accelerator, which counts what crosses to and from the host."""

import itertools
import tracemalloc

import numpy as np
import pytest

import collectives
from collectives import Mesh, ShardSpec, plan_redistribute
from collectives.sharding import batching
from tests.sharding.reference import all_placements, assert_holds, counting, on_ranks, shards_of
from tests.support.accelerator import Accelerator


@pytest.fixture
def sim():
    with Accelerator(chips=6) as accelerator:
        yield accelerator


def placed(sim, whole, mesh, placements):
    every = shards_of(whole, mesh.shape, collectives.Placements(placements))
    shards = [sim.tensor(every[position], position) for position in mesh.positions]
    return collectives.from_shards(shards, mesh, placements)


def test_nothing_passes_through_the_host(sim):
    whole, mesh = counting((5, 7), "float32"), Mesh((2, 2), sim.devices()[:4])
    other = Mesh((1, 3), sim.devices()[3:])
    for source, target, to in itertools.product(*[all_placements(2, 2)] * 2, [mesh, other]):
        x = placed(sim, whole, mesh, source)
        sim.reset()
        with collectives.trace() as calls:
            y = x.redistribute(target, to)
        assert sim.host_bytes == sum(call.host_bytes for call in calls) == 0
        assert all(call.route == "native" for call in calls)
        assert [str(shard.device) for shard in y.shards] == list(to.devices)
        assert_holds(list(map(sim.values, y.shards)), whole, to.shape, target)
        if collectives.Partial() not in source:  # the device engine has its own way to reduce
            assert sum(sim.peer_copies) == plan_redistribute(x, y).bytes_moved


@pytest.mark.parametrize("op", ["sum", "prod", "min", "max"])
@pytest.mark.parametrize("dtype", ["bfloat16", "uint8", "int64"])
def test_identities_are_made_on_the_device(sim, op, dtype):
    whole = counting((3, 2), dtype)
    x = placed(sim, whole, Mesh((2, 2), sim.devices()[:4]), "S[0], R")
    y = x.redistribute(f"P[{op}], P[{op}]")
    np.testing.assert_array_equal(sim.values(y.full()), whole, strict=True)
    assert sim.host_bytes == 0


def test_to_another_framework_each_needed_shard_is_downloaded_once(sim):
    whole = counting((6, 4))
    x = placed(sim, whole, Mesh(2, sim.devices()[:2]), "S[0]")
    with collectives.trace() as calls:
        y = x.redistribute("R", Mesh(3, ["numpy"] * 3))
    assert_holds(y.shards, whole, (3,), "R")
    assert [(call.route, call.host_bytes) for call in calls] == [("emulated", whole.nbytes)]
    assert sim.host_bytes == whole.nbytes


@pytest.mark.parametrize("local", [True, False])
def test_into_device_tensors_on_other_ranks(local):
    whole = counting((5, 7))

    def run(world):
        x = placed(sim, whole, Mesh((2, 2), group=world, ranks=[0, 0, 1, 1]), "S[0], S[1]")
        target = ShardSpec(whole.shape, "int32", x.mesh, "S[1], S[0]")
        out = [sim.tensor(np.zeros(target.shard_shape(i), "i4"), i) for i in x.mesh.positions]
        plan_redistribute(x, target)(x, out=out)
        return list(map(sim.values, out))

    with Accelerator(local=local) as sim:
        first, second = on_ranks(run, 2)
    assert_holds(first + second, whole, (2, 2), "S[1], S[0]")


def test_filling_device_tensors_never_holds_a_second_copy_of_the_tree(sim, monkeypatch):
    monkeypatch.setattr(batching, "BATCH_BYTES", 1 << 20)
    meshes = Mesh(1, ["numpy"]), Mesh(1, sim.devices()[:1])
    move = plan_redistribute(*([ShardSpec([1 << 20], "int8", each, "R")] * 32 for each in meshes))
    x = [np.full(1 << 20, k, np.int8) for k in range(32)]
    out = [sim.tensor(np.zeros_like(each)) for each in x]
    collectives.pool.release()
    tracemalloc.start()  # the simulated chips' memory is NumPy's, so this counts it
    try:
        move(x, out=out)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert [sim.values(each)[-1] for each in out] == list(range(32))


def test_a_download_that_fails_is_raised_on_the_receiver_too(sim, monkeypatch):
    def fail(tensor):
        raise MemoryError("no pinned memory is left")

    def run(world):
        x = placed(sim, counting((4,)), Mesh(1, group=world, ranks=[0]), "R")
        with pytest.raises((MemoryError, collectives.MismatchError), match="no pinned memory"):
            x.redistribute("R", Mesh(1, group=world, ranks=[1]))
        return world.all_reduce(1)

    monkeypatch.setattr(sim, "to_host", fail)
    assert on_ranks(run, 2) == [2, 2]
