"""The weight sync of examples/weight_sync.py, beside the usual way in the same processes.

    python -m benchmarks.weight_sync [1] [2] [4] [fsdp]

A number is that many torch servers of a JAX trainer; `fsdp` is a JAX server of an FSDP2 trainer.
The usual way gathers each tensor, converts it to bfloat16, broadcasts it over gloo, and slices it.
"""

import hashlib
import sys
import tempfile
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import load_file

import collectives
from benchmarks.memory import MIB, peak_growth
from benchmarks.ranks import run_race, start_gloo
from benchmarks.report import print_table, timed
from collectives.sync import Publisher, Subscriber, concat
from examples import weight_sync as example

BF16 = collectives.as_dtype("bfloat16")
USUAL, COPY = "the usual way", "a memory copy"


def checkpoint(folder):
    return load_file(Path(folder, "model.safetensors"))


class JaxTrainer:
    def __init__(self, folder, dist):
        self.state, self.dist = example.load_into_jax(folder), dist

    def as_usual(self):
        import jax
        import torch

        for array in self.state.values():
            # A twin, or JAX would keep the gathered copy from one timed update for the next.
            shards = [shard.data for shard in array.addressable_shards]
            twin = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
            self.dist.broadcast(torch.from_numpy(np.asarray(twin)).bfloat16(), 0)


class TorchServer:
    """One of `size` that split the model."""

    def __init__(self, folder, dist, rank, size):
        self.dist, config = dist, example.read_config(folder)
        self.fused = partial(example.fused, config=config, rank=rank, size=size)
        self.weights = example.TorchLlama(config, SimpleNamespace(rank=rank, size=size)).weights
        whole = example.stacked(checkpoint(folder), config, np.vstack)
        self.shapes = {name: w.shape for name, w in whole.items()}
        self.expected = digest(self.fused(whole, concat=np.vstack))

    def subscribe(self, address, transport):
        def views(src):
            return {name: w.astype(BF16) for name, w in self.fused(src).items()}

        return Subscriber(address, views, self.weights, transport=transport)

    def pull(self, subscriber):
        subscriber.pull()

    def as_usual(self):
        import torch

        whole = {
            key: torch.empty(shape, dtype=torch.bfloat16) for key, shape in self.shapes.items()
        }
        for tensor in whole.values():
            self.dist.broadcast(tensor, 0)
        for name, parts in self.fused(whole, concat=list).items():
            parts = parts if isinstance(parts, list) else [parts]
            for place, part in zip(self.weights[name].split(list(map(len, parts))), parts):
                place.copy_(part)

    def clear(self):
        for tensor in self.weights.values():
            tensor.zero_()


class FsdpTrainer:
    def __init__(self, folder, dist, shards, with_server):
        self.dist, self.with_server = dist, with_server
        self.state = example.load_into_fsdp(folder, shards).state_dict()

    def as_usual(self):
        for key in sorted(self.state.keys() - {"lm_head.weight"}):
            whole = self.state[key].full_tensor()
            if self.dist.get_rank() == 0:
                self.dist.broadcast(whole.bfloat16(), 0, self.with_server)


class JaxServer:
    """It lets go of its weights before each update, as the example's does."""

    def __init__(self, folder, dist, with_trainer):
        self.dist, self.with_trainer = dist, with_trainer
        self.stacked = partial(example.stacked, config=example.read_config(folder))
        state = checkpoint(folder)
        self.shapes = {key: state[key].shape for key in sorted(state)}
        self.weights = self.stacked(state, stack=np.vstack)
        self.expected = digest(self.weights)

    def subscribe(self, address, transport):
        def views(src):
            return {name: w.astype(BF16) for name, w in self.stacked(src, stack=concat).items()}

        return Subscriber(address, views, device="jax:cpu", transport=transport)

    def pull(self, subscriber):
        self.weights = None
        self.weights = subscriber.pull().tensors

    def as_usual(self):
        import jax
        import torch

        self.weights, state = None, {}
        for key, shape in self.shapes.items():
            state[key] = torch.empty(shape, dtype=torch.bfloat16)
            self.dist.broadcast(state[key], 0, self.with_trainer)
        stacked = self.stacked(state, stack=torch.cat)
        weights = {name: jax.numpy.from_dlpack(w.contiguous()) for name, w in stacked.items()}
        self.weights = jax.block_until_ready(weights)

    def clear(self):
        self.weights = {name: w * 0 for name, w in self.weights.items()}


def digest(weights):
    arrays = {name: collectives.to_device(w, "numpy") for name, w in weights.items()}
    return {name: hashlib.sha256(w.tobytes()).digest() for name, w in arrays.items()}


def role_of(case, folder, world, dist):
    """This rank's side, and the group of the trainer's ranks if it is one of them."""
    trainers = world.new_group([0, 1] if case == "fsdp" else [0])
    if case == "fsdp":
        shards, link = dist.new_group([0, 1]), dist.new_group([0, 2])
        side = (
            FsdpTrainer(folder, dist, shards, link) if trainers else JaxServer(folder, dist, link)
        )
    elif trainers:
        side = JaxTrainer(folder, dist)
    else:  # four servers are two copies of the model, since it has three groups of heads
        size = min(int(case), 2)
        side = TorchServer(folder, dist, (world.rank - 1) % size, size)
    return side, trainers


def measure(case, folder, temporary, world):
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only read
    warnings.filterwarnings("ignore", "The use of `x.T`")  # on a norm's weight
    side, trainers = role_of(case, folder, world, start_gloo(world, temporary))
    held = 0 if trainers else sum(w.nbytes for w in side.weights.values())
    nbytes, ways = world.all_reduce(held), {}
    with ExitStack() as stack:
        for transport in "shm", "gloo":
            address = f"{temporary}/{transport}"
            if trainers:
                publisher = stack.enter_context(Publisher(address, trainers))
                publisher.wait_for(world.size - trainers.size)
                ways[f"`{transport}`"] = partial(publisher.push, side.state)
            else:
                subscriber = stack.enter_context(side.subscribe(address, transport))
                ways[f"`{transport}`"] = partial(side.pull, subscriber)
        ways[USUAL], growth = side.as_usual, {}
        for name, update in ways.items():
            growth[name] = world.all_gather(np.array([peak_growth(update) / MIB]))
            if not trainers:
                assert digest(side.weights) == side.expected, name
                side.clear()
        ways[COPY] = partial(np.copyto, *np.ones((2, nbytes * world.is_main), np.uint8))

        def until_all_are_done(update):
            update()
            world.barrier()

        times = run_race(world, {k: partial(until_all_are_done, f) for k, f in ways.items()}, 1, 7)
    rows, count = [], 2 if case == "fsdp" else 1
    for name, time in times.items():
        ratios = times[USUAL].median / time.median, time.median / times[COPY].median
        sides = np.split(growth[name], [count]) if name in growth else ()
        grown = [f"{max(0, each.max()):.0f}" for each in sides] or ["", ""]
        rows.append((name, timed(time), *(f"{ratio:.2f}×" for ratio in ratios), *grown))
    return nbytes, rows


def main():
    folder = example.download(example.MODEL)
    header = ["way", "update", "speed-up", "in copies", "trainer grows, MiB", "server grows, MiB"]
    for case in sys.argv[1:] or ["1", "2", "4", "fsdp"]:
        with tempfile.TemporaryDirectory() as temporary:
            ranks = 3 if case == "fsdp" else 1 + int(case)
            nbytes, rows = collectives.launch(
                partial(measure, case, folder, temporary), ranks, "shm"
            )[0]
        sides = "FSDP2 on 2 ranks to JAX" if case == "fsdp" else f"JAX to {case} of torch"
        print_table(f"SmolLM2-135M from {sides}, {nbytes / MIB:.0f} MiB in all", header, rows)


if __name__ == "__main__":
    main()
