"""The example's four sides: on threads with a tiny random Llama, and as processes with SmolLM2."""

import hashlib
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import collectives
from benchmarks.memory import MIB, peak_growth
from collectives.sync import Publisher, Subscriber
from examples import weight_sync as example
from tests.network.processes import finished, running, torchrun

STEPS = 2


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Its three groups of heads, and its other sizes, do not divide by two servers."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 48, "intermediate_size": 37, "vocab_size": 5001, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, tie_word_embeddings=True))
        for weight in model.parameters():
            weight.normal_(0, 0.3)
    model.save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return str(folder)


@pytest.fixture(scope="module")
def real():
    try:
        return example.download(example.MODEL)
    except OSError as error:
        pytest.skip(f"{example.MODEL} cannot be downloaded: {error}")


def expectations(folder):
    """For each version, the whole weights in bfloat16, and the logits of `transformers` on them."""
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    weights = dict(model.named_parameters())
    for _ in range(STEPS):
        served = {key: w.bfloat16() for key, w in weights.items()}
        widened = {key: w.float() for key, w in served.items()}
        outputs = torch.func.functional_call(model, widened, torch.tensor([example.PROMPT]))
        yield served, outputs.logits[0], model.config
        weights = {key: w - w / 128 for key, w in weights.items()}


def as_torch_serves(weights, config, rank):
    def half(name, dim=0, units=None):
        whole = weights[f"model.{name}.weight"]
        units = units or whole.shape[dim]
        return whole.tensor_split([units // 2 * (whole.shape[dim] // units)], dim)[rank]

    found = {"embed": half("embed_tokens"), "norm": weights["model.norm.weight"]}
    groups = config.num_key_value_heads
    for i in range(config.num_hidden_layers):
        qkv = [half(f"layers.{i}.self_attn.{x}_proj", 0, groups) for x in "qkv"]
        found |= {
            f"{i}.qkv": torch.cat(qkv),
            f"{i}.o": half(f"layers.{i}.self_attn.o_proj", 1, groups),
            f"{i}.gate_up": torch.cat([half(f"layers.{i}.mlp.{x}_proj") for x in ("gate", "up")]),
            f"{i}.down": half(f"layers.{i}.mlp.down_proj", 1),
            f"{i}.norm1": weights[f"model.layers.{i}.input_layernorm.weight"],
            f"{i}.norm2": weights[f"model.layers.{i}.post_attention_layernorm.weight"],
        }
    return found


def as_jax_serves(weights, config, rank):
    found = {"embed": weights["model.embed_tokens.weight"], "norm": weights["model.norm.weight"]}
    for ours, theirs in example.LAYERS.items():
        keys = (f"model.layers.{i}.{theirs}.weight" for i in range(config.num_hidden_layers))
        found[ours] = torch.stack([weights[key].t() for key in keys])
    return found


def check(folder, reports, layout):
    for version, (weights, logits, config) in enumerate(expectations(folder)):
        for rank, report in enumerate(reports):
            assert report[version][0] == version
            assert report[version][1] == digests(layout(weights, config, rank))
            torch.testing.assert_close(torch.tensor(report[version][2]), logits, rtol=0, atol=1e-3)


def digests(weights):
    arrays = ((key, collectives.to_device(w, "numpy")) for key, w in weights.items())
    return {key: (x.shape, x.dtype, hashlib.sha256(x.tobytes()).digest()) for key, x in arrays}


def recorded(updates):
    return [
        (u.version, digests(u.tensors), np.array(logits.tolist(), "f4")) for u, logits in updates
    ]


def test_from_jax_to_tensor_parallel_torch(tiny, tmp_path):
    arguments = tmp_path, tiny, STEPS
    with ThreadPoolExecutor() as threads:
        trained = threads.submit(example.jax_trainer, *arguments)
        reports = collectives.launch(lambda w: recorded(example.torch_server(*arguments, w)), 2)
        trained.result()
    check(tiny, reports, as_torch_serves)


def test_from_fsdp_to_jax(tiny, tmp_path, run_ranks):
    arguments = tmp_path, tiny, STEPS
    with ThreadPoolExecutor() as threads:
        report = threads.submit(lambda: recorded(example.jax_server(*arguments)))
        run_ranks(partial(example.fsdp_trainer, *arguments), 2, "simulated", torch_distributed=True)
        check(tiny, [report.result()], as_jax_serves)


def measured(roles, arguments, world):
    """A process's report, and how much it grew in each update."""
    growth, role = [], roles[world.rank]
    peers = world.split(role == roles[2])

    def watch(owner, name):
        method = getattr(owner, name)

        def watched(*args, **kwargs):
            if role == "jax_trainer":
                sys.modules["jax"].block_until_ready(args[1])  # its step is not the update's
            results = []
            growth.append(peak_growth(lambda: results.append(method(*args, **kwargs))))
            return results.pop()

        setattr(owner, name, watched)

    watch(Publisher, "push")
    watch(Subscriber, "pull")
    if role == "fsdp_trainer":
        store = f"file://{arguments[0]}.ranks"
        torch.distributed.init_process_group("collectives", store, rank=peers.rank, world_size=2)
    updates = getattr(example, role)(*arguments, *[peers] * (peers.size - 1))
    report = recorded(updates) if updates else None
    return report, growth


@pytest.mark.soak
@pytest.mark.timeout(600)
@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
@pytest.mark.parametrize("trainer", ["jax", "fsdp"])
def test_the_real_model(real, tmp_path, trainer):
    roles = ["jax_trainer", *["torch_server"] * 2]
    roles = roles if trainer == "jax" else ["jax_server", *["fsdp_trainer"] * 2]
    job = partial(measured, roles, (tmp_path / "weights", real, STEPS))
    reports, growth = zip(*collectives.launch(job, 3, "shm"))
    check(real, list(filter(None, reports)), as_torch_serves if trainer == "jax" else as_jax_serves)
    # A JAX server's weights are new arrays, which here are measured beside the old ones.
    new = [os.path.getsize(f"{real}/model.safetensors") * (role == "jax_server") for role in roles]
    assert [len(each) for each in growth] == [STEPS] * 3
    print([[x // MIB for x in each] for each in growth])
    assert max(max(each) - its for each, its in zip(growth, new)) <= 32 * MIB


@pytest.mark.soak
@pytest.mark.timeout(600)
@pytest.mark.parametrize("trainer", ["jax", "fsdp"])
def test_the_script(real, trainer):
    command = [sys.executable, example.__file__, trainer, "--steps", "1"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=500)
    token = next(expectations(real))[1][-1].argmax()
    assert re.fullmatch(rf"version 0: next token {token}, logit [\d.]+\n", output.stdout)


@pytest.mark.soak
@pytest.mark.parametrize("roles", [("jax_trainer", "torch_server"), ("jax_server", "fsdp_trainer")])
def test_the_sides_by_hand_with_torchrun_in_another_network_namespace(tiny, tmp_path, roles):
    options = f"--address={tmp_path}/weights", f"--model={tiny}", "--steps=1"
    command = [sys.executable, example.__file__, roles[0], *options]
    with running(command, stdout=subprocess.PIPE) as alone:
        status, output = finished(torchrun(2, example.__file__, roles[1], *options))
        output += alone.communicate(timeout=60)[0]
    assert (status, alone.returncode) == (0, 0), output
    assert f"version 0: next token {next(expectations(tiny))[1][-1].argmax()}," in output
