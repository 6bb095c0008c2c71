"""A JAX trainer sends DistilGPT2's weights to two torch servers, resharded for tensor parallelism.

    python examples/weight_sync.py

That starts three processes. To start them yourself, give each a rank and the same address, which
is a file path on one machine and host:port across several:

    python examples/weight_sync.py --rank 0 --address /tmp/sync    # the trainer; 1 and 2 serve
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from huggingface_hub import hf_hub_download
from safetensors import safe_open

import collectives
from collectives import Mesh, ShardSpec

MODEL = "distilbert/distilgpt2"
TRAINER_DEVICES, SERVERS, HEAD_SIZE = 4, [1, 2], 64
PROMPT = [464, 3139, 286, 4881, 318]  # "The capital of France is"

# As in Megatron: the vocabulary, the heads and the MLP's width are split. The rest is replicated.
SERVED = {
    "wte.weight": "S[0]",
    "attn.c_attn.weight": "S[2]",
    "attn.c_attn.bias": "S[1]",
    "attn.c_proj.weight": "S[0]",
    "mlp.c_fc.weight": "S[1]",
    "mlp.c_fc.bias": "S[0]",
    "mlp.c_proj.weight": "S[0]",
}


def checkpoint():
    return safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy")


def parameter_shapes():
    """Query, key and value get a dim of their own, so that all three can be split by head."""
    shapes, file = {}, checkpoint()
    for key in file.keys():  # noqa: SIM118
        *rows, columns = file.get_slice(key).get_shape()
        if not key.endswith(".attn.bias"):  # which is the causal mask
            fused = "c_attn" in key
            shapes[key] = (*rows, 3, columns // 3) if fused else (*rows, columns)
    return shapes


def trained_dim(shape):
    """FSDP splits the first dim that divides evenly, as JAX needs it to."""
    return next(dim for dim, length in enumerate(shape) if length % TRAINER_DEVICES == 0)


def layouts(world):
    """The specs of the weights as they are trained and as they are served. All ranks make both."""
    devices = [f"jax:cpu:{i}" for i in range(TRAINER_DEVICES)]
    trainer = Mesh(-1, devices, names="fsdp", group=world, ranks=[0] * TRAINER_DEVICES)
    servers = Mesh(-1, names="tp", group=world, ranks=SERVERS)
    trained, served = {}, {}
    for key, shape in parameter_shapes().items():
        placement = next((how for suffix, how in SERVED.items() if key.endswith(suffix)), "R")
        trained[key] = ShardSpec(shape, "bfloat16", trainer, collectives.Shard(trained_dim(shape)))
        served[key] = ShardSpec(shape, "bfloat16", servers, placement)
    return trained, served


class Trainer:
    def __init__(self, world):
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(TRAINER_DEVICES))
        import jax

        from collectives_jax.interop import from_jax

        trained, served = layouts(world)
        self.move = collectives.plan_redistribute(trained, served)
        mesh, file = next(iter(trained.values())).mesh, checkpoint()
        devices = jax.sharding.Mesh(jax.devices("cpu")[:TRAINER_DEVICES], mesh.names)
        self.weights = {}
        for key, spec in trained.items():
            sharding = jax.NamedSharding(devices, jax.P(*[None] * trained_dim(spec.shape), "fsdp"))
            values = file.get_tensor(key).reshape(spec.shape).astype(spec.dtype)
            self.weights[key] = jax.device_put(values, sharding)
        self._sharded = lambda: from_jax(self.weights, mesh)
        self._decayed = jax.jit(lambda weights: jax.tree.map(lambda w: w - w / 128, weights))
        self._wait = jax.block_until_ready

    def step(self):
        """Weight decay stands in for training."""
        self.weights = self._wait(self._decayed(self.weights))

    def sync(self):
        self.move(self._sharded())


class Server:
    def __init__(self, world):
        import torch

        trained, served = layouts(world)
        self.move = collectives.plan_redistribute(trained, served)
        self.parameters = {
            key: torch.nn.Parameter(torch.zeros(spec.shard_shape(), dtype=torch.bfloat16))
            for key, spec in served.items()
        }
        embedding = served["transformer.wte.weight"]
        self._peers, self._tokens = embedding.mesh.subgroup("tp"), embedding.slices()[0]

    def sync(self):
        import torch

        with torch.no_grad():
            self.move(None, out=self.parameters)

    def logits(self, tokens):
        """GPT-2's forward pass over the two servers, computed in float32."""
        import torch
        from torch.nn import functional

        def weight(name):
            return self.parameters[f"transformer.{name}"].detach().float()

        def norm(x, name):
            return functional.layer_norm(x, x.shape[1:], weight(f"{name}.weight"), weight(f"{name}.bias"))

        def split(x, name):
            return torch.tensordot(x, weight(f"{name}.weight"), 1) + weight(f"{name}.bias")

        def summed(x, name):
            return self._peers.all_reduce(x @ weight(f"{name}.weight")) + weight(f"{name}.bias")

        table, ids = weight("wte.weight"), torch.tensor(tokens) - self._tokens.start
        held = (ids >= 0) & (ids < len(table))
        x = self._peers.all_reduce(table[ids * held] * held[:, None])
        x = x + weight("wpe.weight")[: len(tokens)]
        for layer in range(sum(key.endswith("ln_1.bias") for key in self.parameters)):
            qkv = split(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
            q, k, v = qkv.unflatten(2, (-1, HEAD_SIZE)).permute(1, 2, 0, 3)
            heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + summed(heads.transpose(0, 1).flatten(1), f"h.{layer}.attn.c_proj")
            wide = split(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
            x = x + summed(functional.gelu(wide, approximate="tanh"), f"h.{layer}.mlp.c_proj")
        return self._peers.all_gather(norm(x, "ln_f") @ table.T, dim=1)


def run(world, updates):
    role = Trainer(world) if world.rank == 0 else Server(world)
    for update in range(updates):
        if world.rank == 0 and update:
            role.step()
        world.barrier()
        start = time.perf_counter()
        role.sync()
        seconds = time.perf_counter() - start
        if world.rank in SERVERS:
            best = role.logits(PROMPT)[-1].max(0)
        if world.rank == SERVERS[0]:
            print(
                f"update {update}: {role.move.bytes_moved / 2**20:.0f} MiB over {world.transport} "
                f"in {seconds * 1e3:.0f} ms; next token {best.indices}, logit {best.values:.3f}"
            )


def start_ranks(script, *arguments):
    """Run three copies of a script, as three terminals would, and return the worst exit status."""
    checkpoint()  # one download, not three
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *script, "--address", f"{folder}/meeting", *arguments]
        ranks = [subprocess.Popen([*command, "--rank", str(rank)]) for rank in range(3)]
        try:
            return max(abs(rank.wait()) for rank in ranks)
        finally:
            for rank in ranks:
                rank.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rank", type=int, choices=range(3))
    parser.add_argument("--address")
    parser.add_argument("--updates", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.rank is None:
        sys.exit(start_ranks([__file__], *sys.argv[1:]))
    with collectives.connect(arguments.address, rank=arguments.rank, size=3, timeout=120) as world:
        run(world, arguments.updates)


if __name__ == "__main__":
    main()
