"""The values whose stored forms are pinned in `version_1/`.

Those files were written by the first release, with `python -m tests.stored.samples FOLDER`. They
are never written again: a new format gets a folder of its own.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import collectives
from collectives import Mesh, Partial, Placements, Replicate, Shard, ShardSpec

WHOLE = np.arange(30, dtype=np.float32).reshape(5, 6)


def mixed_mesh():
    return Mesh((2, 2), ["numpy", "torch:cpu", "jax:cpu:0", "numpy"], names=("dp", "tp"))


def named_specs():
    servers, mixed = Mesh(2, names="tp", ranks=[1, 2]), mixed_mesh()
    return {
        "servers": servers,
        "mixed": mixed,
        "bare": Mesh((2, 3)),
        "runs": Mesh(6, ranks=[0, 0, 0, 4, 5, 5], devices=["torch:cuda:0"] * 3 + ["jax:tpu"] * 3),
        "span": Mesh((2, 4), ranks=range(8)),
        "mlp.bias": ShardSpec([6], "bfloat16", servers, "S[0]"),
        "layers/0/w": ShardSpec([5, 6], "float32", mixed, "S[0, sizes=(4, 1)], S[1]"),
        'a "quoted" näme': ShardSpec([], "int64", mixed, "P[max], R"),
        "inline": ShardSpec([0, 3], "float8_e4m3fn", Mesh(3), "P"),
    }


def spec(placements):
    return ShardSpec(WHOLE.shape, WHOLE.dtype, mixed_mesh(), placements)


def plans():
    used = collectives.plan_redistribute(spec("P, S[1]"), spec("S[0], R"))
    used(collectives.distribute(WHOLE, used._moves[0].source.mesh, "P, S[1]"))
    str(used)  # which fills its cached attributes
    return {
        "fresh": collectives.plan_redistribute(spec("S[0], S[1]"), spec("S[1], S[0]")),
        "used": used,
        "tree": collectives.plan_redistribute(
            {"w": spec("S[0], R"), "more": [spec("R, R"), spec("P, P")]},
            {"w": spec("R, S[1]"), "more": [spec("R, R"), spec("R, R")]},
        ),
    }


def values():
    members = [WHOLE, collectives.to_device(WHOLE, "torch:cpu")]
    return {
        "named": named_specs(),
        "placements": [Placements("S[0], R, P[mean]"), Shard(1, [2, 0]), Replicate(), Partial()],
        "steps": plans()["tree"].steps,
        "explanation": collectives.dispatch.explain("all_reduce", members, op="mean"),
        "tensor spec": collectives.TensorSpec((2,), WHOLE.dtype, collectives.Device("numpy")),
        "op": collectives.ReduceOp.MAX,
    }


def write(folder):
    with collectives.trace() as trace:
        collectives.dispatch.all_gather([WHOLE, WHOLE])
    tensors = {
        text: collectives.distribute(WHOLE, mixed_mesh(), text)
        for text in ("S[0, sizes=(4, 1)], S[1]", "P, R")
    }
    pickled = {"values": values(), "plans": plans(), "tensors": tensors}
    pickled |= {"trace": trace, "dispatcher": collectives.emulated}
    for name, value in pickled.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    (folder / "specs.txt").write_text(collectives.format_specs(named_specs()) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
