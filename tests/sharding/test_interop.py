"""Against JAX's and DTensor's own shards."""

import itertools
import os
from functools import partial

import jax
import numpy as np
import pytest
import torch
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import collectives
from collectives import (
    GradientError,
    Mesh,
    MismatchError,
    UnsupportedError,
    distribute,
    from_shards,
)
from collectives_jax.interop import from_jax, to_jax
from tests.sharding.reference import all_placements, counting, on_ranks

WHOLE = counting((8, 4), "float32")


def jax_mesh():
    return jax.sharding.Mesh(np.array(jax.devices())[[[2, 0], [3, 1]]], ("a", "b"))


def pointers(shards):
    return {shard.device: shard.unsafe_buffer_pointer() for shard in shards}


@pytest.mark.parametrize(
    "spec", [P(), P("a"), P(None, "b"), P("b", "a"), P(("a", "b")), P(None, ("b", "a"))], ids=str
)
def test_a_jax_array_there_and_back_with_no_copy(spec):
    array = jax.device_put(WHOLE, NamedSharding(jax_mesh(), spec))
    x = from_jax(array)
    np.testing.assert_array_equal(x.full(), WHOLE)
    back = to_jax(x, jax_mesh())
    assert back.sharding.is_equivalent_to(array.sharding, 2)
    slices = array.sharding.devices_indices_map(array.shape)
    assert to_jax(x).sharding.devices_indices_map(array.shape) == slices
    held = (pointers(shard.data for shard in each.addressable_shards) for each in (array, back))
    assert next(held) == pointers(x.shards) == next(held)
    np.testing.assert_array_equal(back + array, WHOLE * 2)


def test_our_shards_are_those_that_jax_would_make():
    x = from_jax(jax.device_put(WHOLE, NamedSharding(jax_mesh(), P("a", "b"))))
    for placements in all_placements(2, 2, partial=False):
        y = x.redistribute(placements)
        dims = [[n for n, p in zip("ab", placements) if p == collectives.Shard(d)] for d in (0, 1)]
        theirs = jax.device_put(WHOLE, NamedSharding(jax_mesh(), P(*map(tuple, dims))))
        expected = {shard.device: shard.data.tolist() for shard in theirs.addressable_shards}
        assert {shard.device: shard.tolist() for shard in y.shards} == expected
        assert to_jax(y, jax_mesh()).sharding.is_equivalent_to(theirs.sharding, 2)


def test_a_tree_of_jax_arrays_on_one_rank_of_a_group():
    def run(world):
        trainer, server = Mesh((2, 2), group=world, ranks=[0] * 4), Mesh(1, group=world, ranks=[1])
        source = {"w": collectives.ShardSpec(WHOLE.shape, "f32", trainer, "S[1], S[0]")}
        target = {"w": collectives.ShardSpec(WHOLE.shape, "f32", server, "R")}
        tree = jax.device_put({"w": WHOLE}, NamedSharding(jax_mesh(), P("b", "a")))
        x = from_jax(tree, trainer) if world.is_main else None
        return collectives.plan_redistribute(source, target)(x)["w"].shards

    np.testing.assert_array_equal(on_ranks(run, 2)[1][0], WHOLE, strict=True)


def test_shards_of_differing_memory_layouts_keep_their_values_in_jax():
    second = jax.numpy.from_dlpack(torch.from_numpy(WHOLE[4:].T.copy()).t())
    shards = [jax.device_put(WHOLE[:4], jax.devices()[1]), second]
    x = collectives.from_shards(shards, Mesh(2, ["jax:cpu:1", "jax:cpu:0"]), "S[0]")
    np.testing.assert_array_equal(to_jax(x) + 1, WHOLE + 1)


def test_what_jax_cannot_hold_is_refused():
    mesh = Mesh(3, jax.devices()[:3])
    for x, text in [
        (distribute(WHOLE, mesh, "S[0]"), "even splits"),
        (distribute(WHOLE, mesh, "P"), "even splits"),
        (distribute(WHOLE, Mesh(2, ["jax:cpu:0"] * 2), "R"), "distinct devices"),
        (distribute(WHOLE, Mesh(1, ["numpy"]), "R"), "a shard is on numpy"),
        (WHOLE, "takes a ShardedTensor"),
    ]:
        with pytest.raises(UnsupportedError, match=text):
            to_jax(x)
    with pytest.raises(UnsupportedError, match="NamedSharding"):
        from_jax(jax.numpy.ones(2))
    with pytest.raises(UnsupportedError, match=r"must be a collectives\.Mesh"):
        from_jax(jax.device_put(WHOLE, NamedSharding(jax_mesh(), P())), jax_mesh())
    with pytest.raises(UnsupportedError, match=r"must be a jax\.sharding\.Mesh"):
        to_jax(distribute(WHOLE, mesh, "R"), mesh)
    with pytest.raises(MismatchError, match="differs from"):
        to_jax(distribute(WHOLE, Mesh((2, 2), jax.devices()), "R, R"), jax_mesh())
    reordered = jax.device_put(WHOLE, NamedSharding(jax_mesh(), P(("b", "a"))))
    with pytest.raises(MismatchError, match="in the mesh's order"):
        from_jax(reordered, Mesh((2, 2), list(jax_mesh().devices.flat)))


def test_dtensor(tmp_path):
    def compare(device_mesh, world, whole, placements):
        from torch.distributed.tensor import distribute_tensor

        from collectives_torch.interop import from_dtensor, to_dtensor

        theirs = distribute_tensor(whole, device_mesh, placements, src_data_rank=None)
        with pytest.raises(UnsupportedError, match=r"DTensor.*call \.full_tensor\(\)"):
            world.all_reduce(theirs)
        x = from_dtensor(theirs, world)
        back = to_dtensor(x, device_mesh)
        assert (back.placements, back.shape) == (theirs.placements, theirs.shape)
        assert (
            len({x.shards[0].data_ptr(), *(t.to_local().data_ptr() for t in (theirs, back))}) == 1
        )
        assert torch.equal(x.full(), whole)
        assert torch.equal(distribute(whole, x.mesh, x.placements).shards[0], theirs.to_local())
        return x

    def gradients(device_mesh, world, mesh):
        from torch.distributed import tensor as dt

        from collectives_torch.interop import from_dtensor, to_dtensor

        weights = torch.arange(8.0).view(4, 2)
        for ours in ("R, S[0]", "P, R"):
            whole = torch.ones(4, 2, requires_grad=True)
            theirs = to_dtensor(distribute(whole, mesh, ours), device_mesh)
            (theirs.full_tensor() * weights).sum().backward()
            assert torch.equal(whole.grad, weights)
            leaf = theirs.detach().requires_grad_()
            (from_dtensor(leaf, mesh).full() * weights).sum().backward()
            assert torch.equal(leaf.grad.full_tensor(), weights)
        leaf = dt.distribute_tensor(torch.ones(4, 2), device_mesh, [dt.Shard(0)] * 2)
        under_way = leaf.requires_grad_().redistribute(None, [dt.Replicate()] * 2, async_op=True)
        (from_dtensor(under_way, mesh).full() * weights).sum().backward()
        assert torch.equal(leaf.grad.full_tensor(), weights)
        terms = dt.DTensor.from_local(weights * world.rank, device_mesh, [dt.Partial("avg")] * 2)
        assert torch.equal(from_dtensor(terms, world).full(), weights * 1.5)

    def misplaced(world, line, whole):
        from torch.distributed import tensor as dt
        from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry

        from collectives_torch.interop import from_dtensor, to_dtensor

        theirs = dt.distribute_tensor(whole, line, [dt.Shard(0)])
        swapped = Mesh(4, group=world, ranks=[0, 2, 1, 3])  # which is right for two of the ranks
        with pytest.raises(MismatchError, match="same processes in the same order"):
            from_dtensor(theirs, swapped)
        with pytest.raises(MismatchError, match="same processes in the same order"):
            to_dtensor(distribute(whole, swapped, "S[0]"), line)
        assert torch.equal(from_dtensor(theirs, Mesh(4, group=world)).full(), whole)

        unsorted = dt.DeviceMesh("cpu", [0, 2, 1, 3])
        with pytest.raises(MismatchError, match="ranks rise along each axis"):
            from_dtensor(dt.distribute_tensor(whole, unsorted, [dt.Shard(0)]), world)
        with pytest.raises(MismatchError, match="ranks rise along each axis"):
            to_dtensor(distribute(whole, swapped, "S[0]"), unsorted)
        copies = dt.distribute_tensor(whole, unsorted, [dt.Replicate()])
        assert torch.equal(from_dtensor(copies, world).full(), whole)

        square = dt.DeviceMesh("cpu", [[0, 2], [1, 3]])
        both = dt.distribute_tensor(whole, square, [dt.Shard(0)] * 2)
        assert torch.equal(from_dtensor(both, world).full(), whole)
        order = (ShardOrderEntry(0, (1, 0)),)
        spec = DTensorSpec(square, both.placements, both._spec.tensor_meta, order)
        backwards = dt.DTensor(theirs.to_local(), spec, requires_grad=False)
        strided = dt.DTensor.from_local(
            theirs.to_local(),
            square,
            [dt.placement_types._StridedShard(0, split_factor=2), dt.Shard(0)],
        )
        for other in (backwards, strided):
            assert torch.equal(from_dtensor(other, world).full(), whole)
            plain = other.redistribute(placements=[dt.Replicate()] * 2)
            assert torch.equal(from_dtensor(plain, world).full(), whole)

        part = whole.split([1, 3, 2, 2])[world.rank]
        ragged = dt.DTensor.from_local(part, line, [dt.Shard(0)], shape=whole.shape, stride=(1,))
        with pytest.raises(MismatchError, match="use from_shards"):
            from_dtensor(ragged, world)
        assert torch.equal(from_shards([part], Mesh(4, group=world), "S[0]").full(), whole)

    def advised(world, line, whole):
        from torch.distributed import tensor as dt

        from collectives_torch.interop import from_dtensor, to_dtensor

        for placement in (dt.Shard(0), dt.Replicate(), dt.Partial()):
            theirs = dt.distribute_tensor(whole, line, [placement])
            with pytest.raises(UnsupportedError, match=r"call \.full_tensor\(\) on every rank"):
                world.all_reduce(theirs, "mean")
            assert torch.equal(world.all_reduce(theirs.full_tensor(), "mean"), whole)

        mesh, bits = Mesh(4, group=world), torch.tensor([1 << world.rank])
        terms = dt.DTensor.from_local(bits.float().requires_grad_(), line, [dt.Partial("avg")])
        with pytest.raises(GradientError, match="that axis to Replicate first, or detach it"):
            from_dtensor(terms, world)
        for each in (terms.redistribute(placements=[dt.Replicate()]), terms.detach()):
            assert from_dtensor(each, world).full().tolist() == [3.75]
        for x, advice, follow in (
            (from_shards([bits], mesh, "P[or]"), "that axis to R", ("R",)),
            (distribute(whole[:5], mesh, "S[0]"), "2, 2, 1, 0", ("S[0, sizes=(2, 2, 1, 0)]",)),
            (
                distribute(whole.numpy(), mesh, "S[0]"),
                "a mesh of those devices",
                ("S[0]", Mesh(4, ["torch:cpu"] * 4, group=world)),
            ),
        ):
            with pytest.raises((UnsupportedError, MismatchError), match=advice):
                to_dtensor(x, line)
            moved = to_dtensor(x.redistribute(*follow), line)
            assert moved.full_tensor().tolist() == x.full().tolist()

    def run(folder, world):
        import torch.distributed as dist
        from torch.distributed import tensor as dt

        from collectives_torch.interop import from_dtensor, to_dtensor

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = dist.FileStore(f"{folder}/store", 4)
        dist.init_process_group("gloo", store=store, rank=world.rank, world_size=4)
        line, square = dt.init_device_mesh("cpu", (4,)), dt.init_device_mesh("cpu", (2, 2))
        whole = torch.arange(15.0).view(5, 3)
        for pair in itertools.product([dt.Replicate(), dt.Shard(0), dt.Shard(1)], repeat=2):
            mesh = compare(square, world, whole, pair).mesh
        gradients(square, world, mesh)

        x = compare(line, world, whole, [dt.Shard(0)])
        assert str(x.placements) == "S[0, sizes=(2, 2, 1, 0)]"
        with pytest.raises(UnsupportedError, match=r'redistribute\("S\[0, sizes=\(2, 2, 1, 0\)\]"'):
            to_dtensor(x.redistribute("S[0]"), line)
        with pytest.raises(MismatchError, match="same order"):
            from_dtensor(to_dtensor(x, line), Mesh(4, group=world, ranks=[1, 2, 3, 0]))
        misplaced(world, line, torch.arange(8.0))
        advised(world, line, torch.arange(8.0))
        dist.destroy_process_group()

    collectives.launch(partial(run, tmp_path), 4, transport="shm", timeout=100)
