"""Trains one MLP whose halves are in torch and in JAX. Gradients cross in every backward pass."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

import collectives

STEPS, RATE, HIDDEN = 20, 0.05, 16
random = np.random.default_rng(0)
X, TARGET = random.standard_normal((2, 32, 8), "float32")
SHAPES = {"first": (8, 8), "up": (8, HIDDEN), "down": (HIDDEN, 8)}
WEIGHTS = {name: random.standard_normal(shape, "float32") / 3 for name, shape in SHAPES.items()}


def loss_of(group, xp, weights):
    """`first` is the same on all ranks, so its gradient has a term from each framework."""
    x = group.replicate(xp.asarray(X) @ weights["first"])
    y = group.all_reduce(xp.tanh(x @ weights["up"]) @ weights["down"], grad="replicated")
    return ((y - xp.asarray(TARGET)) ** 2).mean()


def share_of(weights, rank, size):
    own = slice(rank * HIDDEN // size, (rank + 1) * HIDDEN // size)
    return {**weights, "up": weights["up"][:, own], "down": weights["down"][own]}


def in_torch(group):
    def step(weights):
        leaves = {name: torch.tensor(w, requires_grad=True) for name, w in weights.items()}
        (loss := loss_of(group, torch, leaves)).backward()
        return loss.item(), {name: leaf.grad.numpy() for name, leaf in leaves.items()}

    return step


def in_jax(group):
    return jax.jit(jax.value_and_grad(lambda weights: loss_of(group, jnp, weights)))


def train(world):
    step = (in_jax if world.rank else in_torch)(world)
    weights, history = share_of(WEIGHTS, world.rank, world.size), []
    for _ in range(STEPS):
        history.append(jax.device_get(step(weights)))
        weights = {name: w - RATE * history[-1][1][name] for name, w in weights.items()}
    return history


def largest_error(halves, whole):
    return max(
        np.abs(gradients[name] - expected).max()
        for rank, history in enumerate(halves)
        for (_, gradients), (_, reference) in zip(history, whole)
        for name, expected in share_of(reference, rank, len(halves)).items()
    )


if __name__ == "__main__":
    halves, (whole,) = collectives.launch(train, 2, "shm"), collectives.launch(train, 1)
    print(f"loss: {halves[0][0][0]:.4f} at first, {halves[0][-1][0]:.4f} after {STEPS} steps")
    print(f"largest difference from one process's gradients: {largest_error(halves, whole):.1e}")
