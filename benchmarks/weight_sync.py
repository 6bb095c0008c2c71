"""The weight sync of examples/weight_sync.py, beside the usual way in the same three processes.

    python -m benchmarks.weight_sync

The usual way gathers each tensor, converts it to torch, broadcasts it over gloo, and slices it.
"""

import tempfile
import warnings
from functools import partial

import numpy as np

import collectives
from benchmarks.memory import MIB, peak_growth
from benchmarks.ranks import run_race, start_gloo
from benchmarks.report import print_table, timed
from examples.weight_sync import Server, Trainer, checkpoint, layouts


def send_as_usual(dist, weights):
    import jax
    import torch

    for array in weights.values():
        # A twin, or JAX would keep the gathered copy from one timed update for the next.
        shards = [shard.data for shard in array.addressable_shards]
        twin = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
        dist.broadcast(torch.from_numpy(np.asarray(twin).view(np.uint8)), 0)


def receive_as_usual(dist, parameters, served):
    import torch

    for key in sorted(parameters):
        whole = torch.empty(served[key].shape, dtype=torch.bfloat16)
        dist.broadcast(whole.view(torch.uint8), 0)
        parameters[key].copy_(whole[served[key].slices()])


def contenders_for(folder, shm, gloo):
    """Each way to run one update, and on a server the parameters that this fills."""
    dist = start_gloo(shm, folder)
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only read
    ours, over_gloo = (Trainer(world) if shm.is_main else Server(world) for world in (shm, gloo))
    served = layouts(shm)[1]
    if shm.is_main:
        usual = partial(send_as_usual, dist, dict(sorted(ours.weights.items())))
    else:
        over_gloo.parameters = ours.parameters
        usual = partial(receive_as_usual, dist, ours.parameters, served)
    ways = {"`shm`": ours.sync, "`gloo`": over_gloo.sync, "the usual way": usual}
    return ways, {} if shm.is_main else ours.parameters, served


def check(parameters, served):
    """Compare with the checkpoint, and clear the parameters for the next contender."""
    file = checkpoint()
    for key, parameter in parameters.items():
        spec = served[key]
        expected = file.get_tensor(key).reshape(spec.shape)[spec.slices()].astype(spec.dtype)
        assert collectives.to_device(parameter, "numpy").tobytes() == expected.tobytes()
        parameter.zero_()


def measure(folder, world):
    with collectives.connect(f"{folder}/meeting", world.rank, 3, transport="gloo") as gloo:
        ways, parameters, served = contenders_for(folder, world, gloo)
        growth = {}
        for name, sync in ways.items():
            growth[name] = world.all_gather(np.array([peak_growth(sync) / MIB]))
            check(parameters, served)

        def until_all_are_done(sync):
            sync()
            world.barrier()

        timed_ways = {name: partial(until_all_are_done, sync) for name, sync in ways.items()}
        times = run_race(world, timed_ways, 1, 9)
    usual = times["the usual way"].median
    return [
        (name, timed(time), f"{usual / time.median:.2g}×", f"{mib[0]:.0f}", f"{max(mib[1:]):.0f}")
        for (name, time), mib in zip(times.items(), growth.values())
    ]


def main():
    checkpoint()
    with tempfile.TemporaryDirectory() as folder:
        rows = collectives.launch(partial(measure, folder), 3, "shm")[0]
    header = ["way", "update", "speed-up", "trainer's growth, MiB", "a server's growth, MiB"]
    print_table("DistilGPT2 in bfloat16, from 4 JAX devices to 2 torch processes", header, rows)


if __name__ == "__main__":
    main()
