"""`from_jax` and `to_jax` put no shard in the wrong place, and each refusal reaches every rank."""

import numpy as np
import pytest

from collectives import Mesh, MismatchError, UnsupportedError
from tests.network.processes import state


def test_a_jax_that_spans_processes(on_gloo, address):
    def run(rank):
        import jax
        from jax.experimental.multihost_utils import process_allgather

        from collectives_jax.interop import from_jax, to_jax

        jax.config.update("jax_num_cpu_devices", 2)
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
        world, whole = state.world, np.arange(4, dtype="int32")
        crossed = jax.sharding.Mesh(np.array(jax.devices())[[0, 2, 1, 3]], "x")
        half_crossed = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2).T, ("x", "y"))
        in_order = Mesh(4, group=world, ranks=[0, 0, 1, 1])

        def on(mesh, *spec):
            sharding = jax.NamedSharding(mesh, jax.P(*spec))
            return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

        array, advice = on(crossed, "x"), r"ranks=\[device\.process_index for device in jax_mesh"
        with pytest.raises(MismatchError, match=advice):
            from_jax(array, in_order)
        with pytest.raises(MismatchError, match=advice):
            from_jax({"w": on(half_crossed, "y")}, Mesh((2, 2), group=world, ranks=[0, 0, 1, 1]))
        with pytest.raises(UnsupportedError, match="Pass a mesh over their ranks"):
            from_jax(array)
        advised = Mesh(4, group=world, ranks=[each.process_index for each in crossed.devices.flat])
        x = from_jax(array, advised)
        assert x.full().tolist() == [0, 1, 2, 3]
        assert from_jax(on(crossed), in_order).full().tolist() == [0, 1, 2, 3]  # replicas

        with pytest.raises(MismatchError, match=advice):
            to_jax(x.redistribute("S[0]", in_order), crossed)
        with pytest.raises(UnsupportedError, match="pass its mesh"):
            to_jax(x)
        for shard in to_jax(x, crossed).addressable_shards:
            assert shard.data.tolist() == whole[shard.index].tolist()

        for one_sided in (
            lambda: from_jax(whole if rank else array, advised),
            lambda: to_jax(x, "x" if rank else crossed),
        ):
            with pytest.raises(UnsupportedError if rank else MismatchError, match=r"must be|takes"):
                one_sided()

        with pytest.raises(UnsupportedError, match=r"process_allgather\(x, tiled=True\)"):
            world.all_reduce(array)
        assert world.all_reduce(process_allgather(array, tiled=True)).tolist() == [0, 2, 4, 6]
        with pytest.raises(UnsupportedError, match="Name a device or a sharding of this one"):
            world.broadcast(whole, device=array.sharding)
        assert world.broadcast(whole, device=jax.local_devices()[1]).tolist() == [0, 1, 2, 3]

    on_gloo(2).run(run)
