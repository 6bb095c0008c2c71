"""One model for scikit-learn's digits, trained by torch ranks and JAX ranks together.

    python examples/mixed_training.py
    torchrun --nproc-per-node 2 examples/mixed_training.py
    mpiexec -n 2 python examples/mixed_training.py

The ranks take unequal shares of each batch, so their gradients are averaged with weights.
"""

import numpy as np
from sklearn.datasets import load_digits

import collectives

STEPS, BATCH, HIDDEN, RATE = 100, 96, 32, 0.5


def batches():
    images, labels = load_digits(return_X_y=True)
    for rows in np.random.default_rng(0).integers(len(labels), size=(STEPS, BATCH)):
        yield np.float32(images[rows] / 16), np.int32(labels[rows])


def initial_parameters():
    random = np.random.default_rng(1)
    shapes = {"w1": (64, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, 10), "b2": (10,)}
    return {name: np.float32(random.normal(0, 0.1, shape)) for name, shape in shapes.items()}


def torch_model():
    """The device, and a function that gives the loss and its gradients."""
    import torch

    def loss(p, images, labels):
        logits = torch.tanh(images @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]
        return torch.nn.functional.cross_entropy(logits, labels.long())

    def loss_and_gradients(p, images, labels):
        p = {name: value.detach().requires_grad_() for name, value in p.items()}
        (value := loss(p, images, labels)).backward()
        return value.detach(), {name: p[name].grad for name in p}

    return "torch:cpu", loss_and_gradients


def jax_model():
    import jax

    def loss(p, images, labels):
        logits = jax.nn.tanh(images @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, 10)).sum(1).mean()

    return "jax:cpu:0", jax.jit(jax.value_and_grad(loss))


def descend(parameters, gradients):
    return {name: value - RATE * gradients[name] for name, value in parameters.items()}


def train_together(world):
    device, loss_and_gradients = jax_model() if world.rank % 2 else torch_model()
    parameters = world.broadcast(initial_parameters() if world.is_main else None, device=device)
    start, stop = (BATCH * rank**2 // world.size**2 for rank in (world.rank, world.rank + 1))
    losses = []
    for images, labels in batches():
        share = collectives.to_device((images[start:stop], labels[start:stop]), device)
        own = loss_and_gradients(parameters, *share)
        loss, gradients = world.all_reduce(own, "mean", weight=stop - start)
        parameters = descend(parameters, gradients)
        losses.append(float(loss))
    return losses


def train_alone():
    device, loss_and_gradients = torch_model()
    parameters, losses = collectives.to_device(initial_parameters(), device), []
    for batch in batches():
        loss, gradients = loss_and_gradients(parameters, *collectives.to_device(batch, device))
        parameters = descend(parameters, gradients)
        losses.append(float(loss))
    return losses


def main(world):
    together = train_together(world)
    if world.is_main:
        alone = train_alone()
        print(f"{world.size} ranks on {world.transport}\nstep  together     alone")
        for step in (*range(0, STEPS, 20), STEPS - 1):
            print(f"{step:4}  {together[step]:.6f}  {alone[step]:.6f}")
        print(f"largest difference: {np.abs(np.subtract(together, alone)).max():.1e}")


if __name__ == "__main__":
    with collectives.init() as world:
        if world.size > 1:
            main(world)
        else:  # no launcher started this, so it starts its own ranks
            collectives.launch(main, 2, "gloo")
