"""A JAX trainer sends DistilGPT2's weights to two torch servers, resharded for tensor parallelism.

    python examples/weight_sync.py

That starts three processes. To start them yourself, give each a rank and the same address, which
is a file path on one machine and host:port across several:

    python examples/weight_sync.py --rank 0 --address /tmp/sync    # the trainer; 1 and 2 serve
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time

from huggingface_hub import hf_hub_download
from safetensors import safe_open

import collectives
from collectives import Mesh, Shard, ShardSpec

MODEL, LAYERS, HEAD_SIZE = "distilbert/distilgpt2", 6, 64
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


@functools.cache
def checkpoint():
    return safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy")


def layouts(world):
    """The specs of the weights as they are trained and as they are served. All ranks make both."""
    trainer = Mesh(4, [f"jax:cpu:{i}" for i in range(4)], names="fsdp", group=world, ranks=[0] * 4)
    servers = Mesh(2, names="tp", group=world, ranks=[1, 2])
    trained, served = {}, {}
    for key in checkpoint().offset_keys():
        if key.endswith(".attn.bias"):  # the causal mask
            continue
        shape = checkpoint().get_slice(key).get_shape()
        if "c_attn" in key:  # query, key and value get a dim, so that all three split by head
            shape = [*shape[:-1], 3, shape[-1] // 3]
        even = next(dim for dim, length in enumerate(shape) if length % trainer.size == 0)
        placement = next((how for suffix, how in SERVED.items() if key.endswith(suffix)), "R")
        trained[key] = ShardSpec(shape, "bfloat16", trainer, Shard(even))
        served[key] = ShardSpec(shape, "bfloat16", servers, placement)
    return trained, served


class Trainer:
    """Holds ordinary sharded JAX arrays. This process never imports torch."""

    def __init__(self, world):
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
        from collectives_jax.interop import to_jax

        trained, served = layouts(world)
        self.move = collectives.plan_redistribute(trained, served)
        self.mesh, self.weights = trained["transformer.wte.weight"].mesh, {}
        for key, spec in trained.items():
            values = checkpoint().get_tensor(key).reshape(spec.shape)
            self.weights[key] = to_jax(collectives.constant(values, spec))

    def step(self):
        """Weight decay stands in for training."""
        self.weights = {key: (w - w / 128).block_until_ready() for key, w in self.weights.items()}

    def sync(self):
        from collectives_jax.interop import from_jax

        self.move(from_jax(self.weights, self.mesh))


class Server:
    """Holds its half of the model as torch parameters. This process never imports JAX."""

    def __init__(self, world):
        import torch

        trained, served = layouts(world)
        self.move = collectives.plan_redistribute(trained, served)
        self.parameters = {
            key: torch.nn.Parameter(torch.zeros(spec.shard_shape(), dtype=torch.bfloat16), False)
            for key, spec in served.items()
        }
        embedding = served["transformer.wte.weight"]
        self.peers, self.first_token = embedding.mesh.subgroup("tp"), embedding.slices()[0].start

    def sync(self):
        self.move(None, out=self.parameters)

    def logits(self, tokens):
        """GPT-2's forward pass over the two servers, computed in float32."""
        import torch
        from torch.nn import functional

        def get(name, kind="weight"):
            return self.parameters[f"transformer.{name}.{kind}"].float()

        def norm(x, name):
            return functional.layer_norm(x, x.shape[1:], get(name), get(name, "bias"))

        def split(x, name):
            return torch.tensordot(x, get(name), 1) + get(name, "bias")

        def summed(x, name):
            return self.peers.all_reduce(x @ get(name)) + get(name, "bias")

        table, ids = get("wte"), torch.tensor(tokens) - self.first_token
        held = (ids >= 0) & (ids < len(table))
        x = self.peers.all_reduce(table[ids * held] * held[:, None]) + get("wpe")[: len(tokens)]
        for layer in range(LAYERS):
            qkv = split(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
            q, k, v = qkv.unflatten(2, (-1, HEAD_SIZE)).permute(1, 2, 0, 3)
            heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + summed(heads.transpose(0, 1).flatten(1), f"h.{layer}.attn.c_proj")
            wide = split(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
            x = x + summed(functional.gelu(wide, approximate="tanh"), f"h.{layer}.mlp.c_proj")
        return self.peers.all_gather(norm(x, "ln_f") @ table.T, dim=1)


def run(world, updates):
    role = Trainer(world) if world.is_main else Server(world)
    for update in range(updates):
        world.barrier()
        start = time.perf_counter()
        role.sync()
        seconds = time.perf_counter() - start
        if world.is_main:
            role.step()
            continue
        logit, token = role.logits(PROMPT)[-1].max(0)
        if role.peers.is_main:
            print(
                f"update {update}: {role.move.bytes_moved / 2**20:.0f} MiB over {world.transport} "
                f"in {seconds * 1e3:.0f} ms; next token {token}, logit {logit:.3f}"
            )


def start_ranks(*arguments):
    """Run three Pythons, as three terminals would, and return the worst exit status."""
    checkpoint()  # one download, not three
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *arguments, "--address", f"{folder}/meeting"]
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
        sys.exit(start_ranks(__file__, "--updates", str(arguments.updates)))
    with collectives.connect(arguments.address, rank=arguments.rank, size=3, timeout=120) as world:
        run(world, arguments.updates)


if __name__ == "__main__":
    main()
