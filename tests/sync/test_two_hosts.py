"""A JAX trainer that spans two hosts, which are network namespaces, and a server on the second."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import collectives
from collectives.sync import Publisher, Subscriber
from tests.network.test_two_hosts import ADDRESSES, hosts, job, pytestmark  # noqa: F401
from tests.sync.support import assert_same_bits

W = np.arange(1200 * 1000, dtype="float32").reshape(1200, 1000)
ADDRESS = f"{ADDRESSES[0]}:29700"


def serve():
    def views(src):
        return [w.T[::3].astype("float16") for w in src]

    with Subscriber(ADDRESS, views, timeout=60, token="secret") as subscriber:
        return subscriber.pull(), [each.group.transport for each in subscriber._membership.pairs]


@pytest.mark.soak
def test_the_near_rank_sends_over_shm_and_the_far_one_over_gloo(job):  # noqa: F811
    def run(rank):
        import jax

        jax.config.update("jax_num_cpu_devices", 2)
        coordinator = f"{ADDRESSES[0]}:29701"
        jax.distributed.initialize(coordinator, 2, rank, coordinator_bind_address=coordinator)
        mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2).T, ("x", "y"))
        shardings = (jax.NamedSharding(mesh, spec) for spec in (jax.P("y", "x"), jax.P()))
        state = [jax.make_array_from_callback(W.shape, s, (W / 64).__getitem__) for s in shardings]
        with (
            collectives.init(timeout=60) as world,
            ThreadPoolExecutor() as threads,
            Publisher(ADDRESS, world, 60, "secret") as publisher,
        ):
            served = threads.submit(serve if rank else list)
            assert publisher.wait_for(1) == publisher.push(state) == 1
            return served.result()

    _, (update, transports) = job.run(run)
    assert transports == ["gloo", "shm"]
    assert len(update.tensors) == 2
    for tensor in update.tensors:
        assert_same_bits(tensor, (W / 64).T[::3].astype("float16"))
