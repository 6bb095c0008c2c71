"""Weight sync of SmolLM2-135M between programs that know nothing of each other's layout.

    python examples/weight_sync.py          # a JAX trainer feeds two tensor-parallel torch servers
    python examples/weight_sync.py fsdp     # two ranks of torch's FSDP2 feed a JAX server

Each starts three processes. To start them yourself, in any order, give each its role and the same
address, which is a file path on one machine and host:port across several:

    python examples/weight_sync.py jax_trainer --address /tmp/weights
    torchrun --nproc-per-node 2 examples/weight_sync.py torch_server --address /tmp/weights
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import collectives
from collectives.sync import Publisher, Subscriber, concat

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = [504, 3575, 282, 4649, 314]  # "The capital of France is"

# In JAX, each weight of all layers is one array of shape [layer, input, output]. These are their
# names in `transformers`, where a layer's weight is [output, input].
LAYERS = {
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "o": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "norm1": "input_layernorm",
    "norm2": "post_attention_layernorm",
}


def stacked(state, config, stack):
    """JAX's weights from those of `transformers`, which may be arrays or references."""
    weights = {"embed": state["model.embed_tokens.weight"], "norm": state["model.norm.weight"]}
    for ours, theirs in LAYERS.items():
        keys = (f"model.layers.{i}.{theirs}.weight" for i in range(config.num_hidden_layers))
        weights[ours] = stack([state[key].T[None] for key in keys])
    return weights


def fused(src, config, rank, size, concat=concat):
    """One torch server's weights from JAX's: its heads, its part of the MLP and of the words."""
    q, kv, wide, words = shares(config, rank, size)
    weights = {"embed": src["embed"][words], "norm": src["norm"]}
    for i in range(config.num_hidden_layers):
        w = {name: src[name][i].T for name in LAYERS}
        weights |= {
            f"{i}.qkv": concat([w["q"][q], w["k"][kv], w["v"][kv]]),
            f"{i}.o": w["o"][:, q],
            f"{i}.gate_up": concat([w["gate"][wide], w["up"][wide]]),
            f"{i}.down": w["down"][:, wide],
            f"{i}.norm1": w["norm1"],
            f"{i}.norm2": w["norm2"],
        }
    return weights


# The four sides.


def jax_trainer(address, folder, steps):
    weights = load_into_jax(folder)
    with Publisher(address) as publisher:
        publisher.wait_for(2)
        for step in range(steps):
            publisher.push(weights, version=step)
            weights = {name: w - w / 128 for name, w in weights.items()}  # in place of training


def torch_server(address, folder, steps, world):
    model = TorchLlama(read_config(folder), world)

    def views(src):
        weights = fused(src, model.config, world.rank, world.size)
        return {name: w.astype("bfloat16") for name, w in weights.items()}

    with Subscriber(address, views, out=model.weights) as subscriber:
        for _ in range(steps):
            yield subscriber.pull(), model.logits(PROMPT)


def fsdp_trainer(address, folder, steps, world):
    model = load_into_fsdp(folder)
    with Publisher(address, world) as publisher:
        publisher.wait_for(1)
        for step in range(steps):
            publisher.push(model.state_dict(), version=step)
            for w in model.parameters():  # in place of training
                w.detach().sub_(w.detach() / 128)


def jax_server(address, folder, steps):
    config = read_config(folder)

    def views(src):
        return {name: w.astype("bfloat16") for name, w in stacked(src, config, concat).items()}

    with Subscriber(address, views, device="jax:cpu") as subscriber:
        for _ in range(steps):
            update = subscriber.pull()
            yield update, jax_logits(update.tensors, config, PROMPT)
            del update  # JAX arrays cannot be written, so make room for the next ones


# The models.


def read_config(folder):
    config = SimpleNamespace(**json.loads(Path(folder, "config.json").read_text()))
    config.head_dim = config.hidden_size // config.num_attention_heads
    config.theta = getattr(config, "rope_parameters", vars(config))["rope_theta"]
    return config


def load_into_jax(folder):
    """In float32, with the hidden dim split over four devices."""
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
    import jax
    from safetensors.numpy import load_file

    mesh = jax.sharding.Mesh(jax.devices()[:4], ("fsdp",))
    weights = stacked(load_file(Path(folder, "model.safetensors")), read_config(folder), np.vstack)
    for name, w in weights.items():
        spec = [None] * (w.ndim - 1 if name in ("o", "down", "norm") else 1) + ["fsdp"]
        weights[name] = jax.device_put(w.astype("float32"), jax.NamedSharding(mesh, jax.P(*spec)))
    return weights


def load_into_fsdp(folder, process_group=None):
    import torch
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    mesh = DeviceMesh.from_group(process_group or torch.distributed.group.WORLD, "cpu")
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    return model


def shares(config, rank, size):
    """A server's rows of Q, of K and V, of the MLP, and of the words. Heads are never cut."""

    def share(count, rows=1):
        return slice(count * rank // size * rows, count * (rank + 1) // size * rows)

    groups = config.num_key_value_heads
    heads = share(groups, config.hidden_size // groups), share(groups, config.head_dim)
    return *heads, share(config.intermediate_size), share(config.vocab_size)


class TorchLlama:
    """One server's part of the model, in bfloat16, with QKV and gate-up fused."""

    def __init__(self, config, world):
        import torch

        self.config, self.world = config, world
        self.shares = shares(config, world.rank, world.size)
        q, kv, wide, words = (each.stop - each.start for each in self.shares)
        n = config.hidden_size
        layer = {"qkv": (q + 2 * kv, n), "o": (n, q), "gate_up": (2 * wide, n), "down": (n, wide)}
        shapes = {"embed": (words, n), "norm": (n,)}
        for i in range(config.num_hidden_layers):
            shapes |= {f"{i}.{name}": shape for name, shape in layer.items()}
            shapes |= {f"{i}.norm1": (n,), f"{i}.norm2": (n,)}
        self.weights = {k: torch.zeros(shape, dtype=torch.bfloat16) for k, shape in shapes.items()}

    def logits(self, tokens):
        """The forward pass over all servers, computed in float32."""
        import torch

        config, total = self.config, self.world.all_reduce
        q, kv, _, _ = (each.stop - each.start for each in self.shares)
        table, ids = self.weights["embed"].float(), torch.tensor(tokens) - self.shares[3].start
        held = (ids >= 0) & (ids < len(table))
        x = total(table[ids * held] * held[:, None])
        for i in range(config.num_hidden_layers):
            names = "norm1", "qkv", "o", "norm2", "gate_up", "down"
            norm1, qkv, o, norm2, gate_up, down = (self.weights[f"{i}.{n}"].float() for n in names)
            projected = (norm(x, norm1, config) @ qkv.T).split([q, kv, kv], 1)
            x = x + total(attention(torch, *projected, config) @ o.T)
            gate, up = (norm(x, norm2, config) @ gate_up.T).chunk(2, 1)
            x = x + total((torch.nn.functional.silu(gate) * up) @ down.T)
        return self.world.all_gather(norm(x, self.weights["norm"], config) @ table.T, dim=1)


def jax_logits(weights, config, tokens):
    """The forward pass, computed in float32."""
    import jax

    def layer(x, w):
        h = norm(x, w["norm1"], config)
        x = x + attention(jax.numpy, h @ w["q"], h @ w["k"], h @ w["v"], config) @ w["o"]
        h = norm(x, w["norm2"], config)
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], None

    x = weights["embed"][np.array(tokens)].astype("float32")
    x, _ = jax.lax.scan(layer, x, {name: weights[name] for name in LAYERS})
    return norm(x, weights["norm"], config) @ weights["embed"].T


def norm(x, weight, config):
    return x * ((x * x).mean(-1)[:, None] + config.rms_norm_eps) ** -0.5 * weight


def attention(xp, q, k, v, config):
    """Causal attention with rotary positions and grouped queries, in torch or jax.numpy."""
    count, size = len(q), config.head_dim
    angles = np.outer(range(count), config.theta ** (-np.arange(0, size, 2) / size))
    cos, sin = (xp.asarray(f(angles).astype("float32"))[:, None, None] for f in (np.cos, np.sin))
    q, k, v = (x.reshape(count, v.shape[1] // size, -1, size) for x in (q, k, v))

    def rotated(x):
        low, high = x[..., : size // 2], x[..., size // 2 :]
        return xp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    scores = xp.einsum("igqd,jgkd->gqij", rotated(q), rotated(k)) * size**-0.5
    scores = xp.where(xp.asarray(np.tri(count, dtype=bool)), scores, -np.inf)
    odds = xp.exp(scores - xp.amax(scores, -1)[..., None])
    return xp.einsum("gqij,jgkd->igqd", odds / odds.sum(-1)[..., None], v).reshape(count, -1)


# Starting the processes.


def download(model):
    if os.path.isdir(model):
        return model
    from huggingface_hub import snapshot_download

    return snapshot_download(model, allow_patterns=["config.json", "model.safetensors"])


def show(updates, prints=True):
    for update, logits in updates:
        if prints:
            last = np.asarray(logits[-1])
            print(f"version {update.version}: next token {last.argmax()}, logit {last.max():.3f}")
        del update


def run(role, arguments, report=show):
    """Play one of the four sides. Those of two ranks join the job that started them."""
    if role == "jax_trainer":
        jax_trainer(*arguments)
    elif role == "jax_server":
        report(jax_server(*arguments))
    elif role == "torch_server":
        world = collectives.init()
        report(torch_server(*arguments, world), world.is_main)
    else:
        import torch.distributed as dist

        world = collectives.init()
        store = f"file://{arguments[0]}.ranks" if "MASTER_ADDR" not in os.environ else None
        dist.init_process_group("collectives", store, rank=world.rank, world_size=world.size)
        fsdp_trainer(*arguments, world)
        dist.destroy_process_group()


def run_both(trainer, folder, steps):
    """JAX gets a process, and torch two ranks, as if from two terminals."""
    roles = ("jax_trainer", "torch_server") if trainer == "jax" else ("jax_server", "fsdp_trainer")
    with tempfile.TemporaryDirectory() as temporary:
        arguments = f"{temporary}/weights", folder, steps
        options = [f"--{name}={x}" for name, x in zip(("address", "model", "steps"), arguments)]
        with subprocess.Popen([sys.executable, __file__, roles[0], *options]) as alone:
            try:
                collectives.launch(functools.partial(_rank, roles[1], arguments), 2, "shm")
                return alone.wait(60)
            finally:
                alone.kill()


def _rank(role, arguments, world):
    run(role, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    roles = "jax", "fsdp", "jax_trainer", "torch_server", "fsdp_trainer", "jax_server"
    parser.add_argument("role", nargs="?", choices=roles, default="jax")
    parser.add_argument("--address", default="127.0.0.1:29600")
    parser.add_argument("--model", default=MODEL, help="a Llama with tied embeddings")
    parser.add_argument("--steps", type=int, default=3)
    given = parser.parse_args()
    if given.role in roles[:2]:
        sys.exit(run_both(given.role, download(given.model), given.steps))
    run(given.role, (given.address, download(given.model), given.steps))


if __name__ == "__main__":
    main()
