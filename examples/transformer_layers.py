"""Two transformer layers on 8 ranks, some torch and some JAX, against the unsharded model.

The first has attention and a dense MLP; the second, attention and a top-2 mixture of experts. The
model's code has no collective in it but the experts' all-to-all. The schedule inserts the others.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

import collectives
from collectives.layers import ParallelMapping, Schedule, rms_norm

RANKS, WIDTH, HEADS, HIDDEN, EXPERTS = 8, 32, 4, 64, 8
JAX_RANKS = (1, 6)
LAYOUTS = [(2, 4), (4, 2), (2, 2)]  # attention's tp, and the dense MLP's
# The tokens of each attention replica, which holds one sequence, for two calls of one schedule.
TOKENS = {4: [[5, 3, 7, 4], [0, 9, 0, 1]], 2: [[6, 11], [1, 0]]}


def make_weights(rng):
    def matrix(*shape):
        return (rng.standard_normal(shape) / shape[-2] ** 0.5).astype("f4")

    def heads():
        qkv, out = matrix(HEADS, 3, WIDTH, WIDTH // HEADS), matrix(HEADS, WIDTH // HEADS, WIDTH)
        return {"qkv": qkv, "out": out}

    def mlps(*count):
        return {"up": matrix(*count, WIDTH, HIDDEN), "down": matrix(*count, HIDDEN, WIDTH)}

    norms = rng.uniform(0.5, 1.5, (5, WIDTH)).astype("f4")
    experts = {"router": matrix(WIDTH, EXPERTS), **mlps(EXPERTS)}
    return {"norms": norms, "attention": [heads(), heads()], "dense": mlps(), "moe": experts}


def portable(fn):
    """For a function of `xp`, which is numpy, torch or jax.numpy. JAX gets it compiled."""
    compiled = jax.jit(fn, static_argnums=0)
    return lambda xp, *args, **kwargs: (compiled if xp is jnp else fn)(xp, *args, **kwargs)


@portable
def attention(xp, x, qkv, out):
    q, k, v = xp.einsum("tw,hswd->shtd", x, qkv)
    scores = xp.tril(xp.exp(xp.einsum("htd,hud->htu", q, k) / q.shape[-1] ** 0.5))
    return xp.einsum("htu,hud,hdw->tw", scores / scores.sum(-1, keepdims=True), v, out)


@portable
def mlp(xp, x, up, down):
    return xp.tanh(x @ up) @ down


@portable
def top_two(xp, x, router):
    """Each token's two experts, and the gates of all experts, which are 0 but for those two."""
    logits = x @ router
    ranking = xp.argsort(-logits)
    gates = xp.exp(logits) * (xp.argsort(ranking) < 2)
    return ranking[:, :2], gates / gates.sum(-1, keepdims=True)


def unsharded(weights, x, tokens):
    def attend(x, heads):
        sequences = np.split(x, np.cumsum(tokens)[:-1])
        return np.concatenate([attention(np, each, **heads) for each in sequences])

    def mixture(x, router, up, down):
        return np.einsum("te,etw->tw", top_two(np, x, router)[1], mlp(np, x, up, down))

    def norm(x, scale):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale

    x, scales = x.astype("f8"), weights["norms"]
    x = x + attend(norm(x, scales[0]), weights["attention"][0])
    x = x + mlp(np, norm(x, scales[1]), **weights["dense"])
    x = x + attend(norm(x, scales[2]), weights["attention"][1])
    x = x + mixture(norm(x, scales[3]), **weights["moe"])
    return norm(x, scales[4])


@portable
def pick(xp, x, *indices):
    return x[indices]


@portable
def weigh(xp, results, gates, tokens, experts):
    """Each token's two results, weighted and added."""
    weighted = results * gates[tokens, experts][:, None]
    return weighted[tokens.argsort()].reshape(len(gates), 2, WIDTH).sum(1)


def routed_experts(xp, group, x, router, up, down):
    """Send each token to the ranks of its two experts, and add up what comes back."""
    experts, gates = top_two(xp, x, router)
    order = np.argsort(experts := np.asarray(experts, "i4").ravel())
    tokens, experts, held = order // 2, experts[order], len(up)
    sizes = np.bincount(experts // held, minlength=group.size)
    sent = {"x": pick(xp, x, tokens), "expert": experts % held}
    got, got_sizes = group.all_to_all(sent, sizes=sizes, return_sizes=True)
    results = pick(xp, mlp(xp, got["x"], up, down), got["expert"], np.arange(len(got["x"])))
    return weigh(xp, group.all_to_all(results, sizes=got_sizes["x"]), gates, tokens, experts)


def compile_layers(mapping, weights, xp):
    """This rank's shards of the weights, bound into a schedule."""

    def shard(weight, layer, **dims):
        for axis, dim in dims.items():
            parts = np.array_split(weight, len(mapping.ranks(layer, axis)), dim)
            weight = parts[mapping.coordinates(layer)[axis]]
        return xp.asarray(weight)

    def attend(heads):
        own = {name: shard(weight, "attention", tp=0) for name, weight in heads.items()}
        return mapping.stage("attention", partial(attention, xp, **own))

    def mlps(layer, **dims):
        up, down = weights[layer]["up"], weights[layer]["down"]
        return {"up": shard(up, layer, tp=-1, **dims), "down": shard(down, layer, tp=-2, **dims)}

    router, experts = xp.asarray(weights["moe"]["router"]), mapping.group("moe", "ep")
    mixture = partial(routed_experts, xp, experts, router=router, **mlps("moe", ep=0))
    norms = [rms_norm(xp.asarray(scale)) for scale in weights["norms"]]
    return Schedule(
        [
            *(norms[0], attend(weights["attention"][0])),
            *(norms[1], mapping.stage("dense", partial(mlp, xp, **mlps("dense")))),
            *(norms[2], attend(weights["attention"][1])),
            *(norms[3], mapping.stage("moe", mixture)),
            norms[4],
        ]
    )


def run_rank(world, attention_tp, dense_tp):
    """The schedule, and for each batch this rank's largest error and the calls that it made."""
    xp, rng = jnp if world.rank in JAX_RANKS else torch, np.random.default_rng(0)
    mapping = ParallelMapping(
        world, attention={"tp": attention_tp, "cp": 1}, dense={"tp": dense_tp}, moe={"tp": 2}
    )
    weights = make_weights(rng)
    schedule, outcomes = compile_layers(mapping, weights, xp), []
    for tokens in TOKENS[RANKS // attention_tp]:
        x = rng.standard_normal((sum(tokens), WIDTH)).astype("f4")
        own = schedule.takes.rows(tokens)
        with collectives.trace() as calls:
            y, _ = schedule(xp.asarray(x[own]), counts=tokens)
        error = np.abs(np.asarray(y) - unsharded(weights, x, tokens)[own]).max(initial=0)
        outcomes.append((error, calls))
    return schedule, outcomes


def main():
    for attention_tp, dense_tp in LAYOUTS:
        job = partial(run_rank, attention_tp=attention_tp, dense_tp=dense_tp)
        schedules, outcomes = zip(*collectives.launch(job, RANKS))
        print(f"\nattention tp {attention_tp}, dense tp {dense_tp}, MoE tp 2 and ep 4")
        print(schedules[0])
        for tokens, batch in zip(TOKENS[RANKS // attention_tp], zip(*outcomes)):
            error = np.max([error for error, _ in batch])
            print(f"tokens {tokens}: within {error:.1e} of the unsharded model")
            assert error < 1e-4


if __name__ == "__main__":
    main()
