"""One process of the weight sync, which writes down what it held after each of two updates."""

import argparse
import hashlib
import pickle
import sys
from pathlib import Path

import numpy as np

import collectives
from benchmarks.memory import peak_growth
from examples.weight_sync import PROMPT, Server, Trainer


def digest(tensor):
    """Of a bfloat16 torch tensor's shape and bits."""
    import torch

    bits = tensor.contiguous().view(torch.int16).numpy()
    return bits.shape, hashlib.sha256(bits).hexdigest()


def train(world):
    trainer = Trainer(world)
    growth = [peak_growth(trainer.sync)]
    trainer.step()
    growth.append(peak_growth(trainer.sync))
    assert {len(w.devices()) for w in trainer.weights.values()} == {4}
    assert not any(w.is_fully_replicated for w in trainer.weights.values())
    assert "torch" not in sys.modules
    bits = {key: np.asarray(w).view(np.int16) for key, w in trainer.weights.items()}
    return {"growth": growth, "bits": bits}


def serve(world):
    server, report = Server(world), {"growth": [], "digests": [], "logits": []}
    live = {key: (each, each.data_ptr()) for key, each in server.parameters.items()}
    for _ in range(2):
        report["growth"].append(peak_growth(server.sync))
        report["digests"].append({key: digest(each) for key, (each, _) in live.items()})
        report["logits"].append(server.logits(PROMPT).numpy())
    assert all(each.data_ptr() == address for each, address in live.values())
    assert "jax" not in sys.modules
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rank", type=int)
    parser.add_argument("--address")
    given = parser.parse_args()
    with collectives.connect(given.address, rank=given.rank, size=3, timeout=200) as world:
        report = train(world) if world.is_main else serve(world)
    (given.folder / str(given.rank)).write_bytes(pickle.dumps(report))
