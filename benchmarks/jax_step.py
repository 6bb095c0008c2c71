"""A jitted data-parallel step on two processes, beside `jax.distributed` on gloo, and mpi4jax.

    python -m benchmarks.jax_step

mpi4jax takes part if it is installed. Speed is the peer's time over ours.
"""

import os
import sys
from functools import partial
from importlib.util import find_spec

import numpy as np

import collectives
from benchmarks.ranks import mpiexec, run_race
from benchmarks.report import print_table, size, timed

LAYERS, ROWS, WIDTHS = 4, 8, (256, 1024)


def steps(world, width):
    """Each contender's step, which takes and returns its weights; and those at the start."""
    import jax
    import jax.numpy as jnp

    def step(mean, weights, x):
        def loss(weights):
            y = x
            for weight in weights:
                y = jnp.tanh(y @ weight)
            return (y**2).mean()

        return [w - 0.1 * g for w, g in zip(weights, mean(jax.grad(loss)(weights)))]

    weights = list(np.random.default_rng(0).standard_normal((LAYERS, width, width), "f4") / 16)
    x = np.random.default_rng(world.rank).standard_normal((ROWS, width), "f4")
    means = {"collectives": partial(world.all_reduce, op="mean")}
    if find_spec("mpi4jax"):
        import mpi4jax
        from mpi4py import MPI

        means["mpi4jax"] = lambda gs: [mpi4jax.allreduce(g, MPI.SUM) / world.size for g in gs]
    own, own_x = [jnp.asarray(w) for w in weights], jnp.asarray(x)
    found = {
        name: partial(jax.jit(partial(step, mean)), own, own_x) for name, mean in means.items()
    }

    mesh = jax.sharding.Mesh(np.array(jax.devices()), "dp")
    specs = {"in_specs": (jax.P(), jax.P("dp")), "out_specs": jax.P(), "check_vma": False}
    mapped = jax.shard_map(
        partial(step, partial(jax.lax.pmean, axis_name="dp")), mesh=mesh, **specs
    )

    def spread(value, *axes):
        return jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P(*axes)), value)

    found["gloo"] = partial(jax.jit(mapped), list(map(spread, weights)), spread(x, "dp"))
    return found


def measure(world):
    import jax

    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize("127.0.0.1:29500", world.size, world.rank)
    rows = []
    for width in WIDTHS:
        runs = steps(world, width)
        first, *others = (run()[0].addressable_data(0) for run in runs.values())
        for other in others:
            np.testing.assert_allclose(first, other, 1e-5, 1e-6)
        waited = {name: lambda run=run: jax.block_until_ready(run()) for name, run in runs.items()}
        ours, *peers = (times := run_race(world, waited, 2, 15)).values()
        speeds = [f"{timed(peer)}, {peer.median / ours.median:.3g}×" for peer in peers]
        rows.append((size(4 * LAYERS * width**2), timed(ours), *speeds))
    x, call = jax.numpy.ones(256), jax.jit(world.all_reduce)
    (lone,) = run_race(world, {"lone": lambda: call(x).block_until_ready()}, 1, 15).values()
    if world.is_main:
        print_table("A jitted step on 2 processes, float32", ["gradients", *times], rows)
        print(f"\nOne lone jitted all_reduce of 1 KiB: {timed(lone)}")


if __name__ == "__main__":
    if sys.argv[1:]:
        os.environ.update(JAX_NUM_CPU_DEVICES="1", JAX_PLATFORMS="cpu")
        measure(collectives.init())
    else:
        mpiexec(2, "benchmarks.jax_step", "--rank")
