"""Random expressions on random placements equal those on the whole tensors, as do gradients."""

import math
import operator
import random
from functools import reduce

import jax
import numpy as np
import pytest
import torch

import collectives
from collectives import Mesh, Partial, Replicate, Shard, distribute, from_shards
from tests.sharding.reference import FOLDS, on_ranks, part_of, values

BINARY = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
LENGTHS = [0, 1, 1, 2, 3, 3, 5, 5]
MESHES = [(2,), (3,), (2, 2), (1, 3), (2, 3), (2, 1, 2)]


class Expressions:
    """Draws a function of some inputs, whose shapes and placements it lists as it goes."""

    def __init__(self, seed, mesh_shape, ops):
        self.random, self.mesh_shape, self.ops = random.Random(seed), mesh_shape, ops
        self.inputs = []
        self.function, self.text = self.draw(self.shape(0, 3), 3)

    def shape(self, least, most):
        return tuple(self.random.choices(LENGTHS, k=self.random.randint(least, most)))

    def broadcast(self, shape):
        shape = shape[self.random.choice([0, self.random.randint(0, len(shape))]) :]
        return tuple(self.random.choice([n, n, 1]) for n in shape)

    def placements(self, shape):
        blocks, drawn, partial = [[n] for n in shape], [], Partial(self.random.choice(self.ops))
        for parts in self.mesh_shape:
            choice = self.random.choice([*range(len(shape)), Replicate(), partial])
            if isinstance(choice, int):
                split = self.random.choice([self.shares, collectives.split_sizes])
                blocks[choice] = [size for block in blocks[choice] for size in split(block, parts)]
                choice = Shard(choice, blocks[choice])
            drawn.append(choice)
        return collectives.Placements(drawn)

    def shares(self, length, parts):
        cuts = sorted(self.random.randint(0, length) for _ in range(parts - 1))
        return np.diff([0, *cuts, length]).tolist()

    def input(self, shape, plain=False):
        index, placements = len(self.inputs), None if plain else self.placements(shape)
        self.inputs.append((shape, placements))
        return (lambda xs: xs[index]), f"{list(shape)}({placements})"

    def draw(self, shape, depth):
        pick = self.random.choice
        kind = pick(["binary", "binary", "@", "@", "reduce", "unary"]) if depth else None
        if kind == "binary":
            sign = pick(list(BINARY))
            number, other = pick([2, -1.5, 3]), self.broadcast(shape)
            second = pick(
                [
                    lambda: self.draw(other, depth - 1),
                    lambda: self.draw(other, 0),
                    lambda: self.input(other, plain=True),
                    lambda: (lambda xs: number, number),
                ]
            )
            (f, a), (g, b) = self.random.sample([self.draw(shape, depth - 1), second()], 2)
            if sign == "/":
                return (lambda xs: f(xs) / away_from_zero(g(xs))), f"({a} / away({b}))"
            return (lambda xs: BINARY[sign](f(xs), g(xs))), f"({a} {sign} {b})"
        if kind == "@":
            k, batch = pick(LENGTHS), shape[:-2]
            forms = [((*shape, k), (k,)), ((k,), (*shape[:-1], k, *shape[-1:]))]
            if len(shape) > 1:
                left, right = self.random.sample([batch, self.broadcast(batch)], 2)
                forms += [((*left, shape[-2], k), (*right, k, shape[-1]))] * 3
            (f, a), (g, b) = (self.draw(its, pick([0, depth - 1])) for its in pick(forms))
            return (lambda xs: f(xs) @ g(xs)), f"({a} @ {b})"
        if kind == "reduce":
            name, dim = pick(["sum", "mean"]), self.random.randint(0, len(shape))
            length = pick(LENGTHS if name == "sum" else LENGTHS[1:])
            f, a = self.draw((*shape[:dim], length, *shape[dim:]), depth - 1)
            dim -= pick([0, len(shape) + 1])
            return (lambda xs: getattr(f(xs), name)(dim)), f"{a}.{name}({dim})"
        if kind == "unary":
            step = pick([transposed, transposed, operator.neg, squared, as_float32])
            f, a = self.draw(shape[::-1] if step is transposed else shape, depth - 1)
            return (lambda xs: step(f(xs))), f"{step.__name__}({a})"
        return self.input(shape)


def mapped(x, fn):
    if isinstance(x, np.ndarray):
        return np.asarray(fn(x))  # a scalar would count as a Python number
    return x.map(fn) if isinstance(x, collectives.ShardedTensor) else fn(x)


def squared(x):
    return mapped(x, lambda v: v * v)


def away_from_zero(x):
    return mapped(x, lambda v: v * v + 1)


def transposed(x):
    return x.permute(tuple(range(x.ndim))[::-1]) if isinstance(x, torch.Tensor) else x.T


def as_float32(x):
    return x.float() if isinstance(x, torch.Tensor) else x.astype("float32")


def with_terms(rng, shape, placements, mesh, dtype, device):
    """A whole tensor, and a sharded one in which each term of a Partial is random."""
    axes = [k for k, each in enumerate(placements or ()) if isinstance(each, Partial)]
    counts = [mesh.shape[k] for k in axes]
    terms = np.array(rng.integers(-3, 4, (*counts, *shape)), dtype)
    if placements is None:
        return terms, terms
    flat, op = terms.reshape(math.prod(counts), *shape), placements[axes[0]].op if axes else "sum"
    whole = np.asarray(flat.mean(0) if op == "mean" else reduce(FOLDS[op], flat)).astype(dtype)
    shards = []
    for position in mesh.positions:
        term = np.asarray(terms[tuple(mesh.coordinates(position)[k] for k in axes)])
        part = part_of(term, mesh.shape, placements, position)
        shards.append(collectives.to_device(part, device or mesh.devices[position]))
    return whole, from_shards(shards, mesh, placements)


def assert_close(found, expected, text):
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape, text
    scale = max(1, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(found, expected, atol=1e-4 * scale, rtol=0, err_msg=text)


def check_values(seed, mesh, dtypes, device=None):
    drawn = Expressions(seed, mesh.shape, ["sum", "sum", "sum", "mean", "mean", "max", "prod"])
    rng, text = np.random.default_rng(seed), f"seed {seed}: {drawn.text}"
    made = [with_terms(rng, *its, mesh, rng.choice(dtypes), device) for its in drawn.inputs]
    expected, result = (drawn.function(inputs) for inputs in zip(*made))
    # This checks each shard's shape, dtype and device, on all ranks.
    assert from_shards(result.shards, mesh, result.placements).spec == result.spec, text
    for replica in result.redistribute("R" * len(mesh.shape)).shards:
        assert_close(values(replica), expected, text)
    return result.dtype, np.asarray(expected).dtype


def seeds(count):
    return [range(count), pytest.param(range(count, 8 * count), marks=pytest.mark.soak)]


def list_mesh(seed, devices):
    shape = MESHES[seed % len(MESHES)]
    return Mesh(shape, (devices * 6)[: math.prod(shape)])


@pytest.mark.parametrize("seeds", seeds(120))
def test_on_numpy(seeds):
    for seed in seeds:
        dtypes = ["float32", "float64", "int32", "int64"]
        found, expected = check_values(seed, list_mesh(seed, ["numpy"]), dtypes)
        assert found == expected, seed


@pytest.mark.parametrize("seeds", seeds(12))
def test_with_frameworks_mixed(seeds):
    for seed in seeds:
        mesh = list_mesh(seed, ["torch:cpu", "jax:cpu:1", "numpy", "torch:cpu", "numpy"])
        check_values(1000 + seed, mesh, ["float32", "float32", "int32"])


@pytest.mark.parametrize("ranks", [[0, 1, 2, 3], [1, 1, 0, 2]])
@pytest.mark.parametrize("seeds", seeds(12))
def test_on_ranks(seeds, ranks):
    def run(world):
        mesh, device = (
            Mesh((2, 2), group=world, ranks=ranks),
            ["numpy", "torch:cpu"][world.rank % 2],
        )
        dtypes = ["float32", "float64", "int32"]
        return [check_values(2000 + seed, mesh, dtypes, device)[0] for seed in seeds]

    first, *others = on_ranks(run, max(ranks) + 1)
    assert all(each == first for each in others)


def losses(seed, mesh):
    """Inputs, and one loss of them twice: by sharded tensors, and by whole ones."""
    drawn, rng = Expressions(seed, mesh.shape, ["sum", "mean"]), np.random.default_rng(seed)
    inputs = [rng.normal(size=shape).astype("float32") for shape, _ in drawn.inputs]

    def sharded(xs):
        placed = [distribute(x, mesh, its) if its else x for x, (_, its) in zip(xs, drawn.inputs)]
        return (drawn.function(placed).full() ** 2).sum()

    return inputs, sharded, lambda xs: (drawn.function(xs) ** 2).sum(), drawn.text


def check_torch_gradients(seed, mesh):
    inputs, sharded, whole, text = losses(seed, mesh)
    leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
    for pair in zip(*(torch.autograd.grad(loss(leaves), leaves) for loss in (sharded, whole))):
        assert_close(*pair, f"seed {seed}: {text}")


@pytest.mark.parametrize("seeds", seeds(30))
def test_torch_gradients(seeds):
    for seed in seeds:
        check_torch_gradients(3000 + seed, list_mesh(seed, ["torch:cpu"]))


@pytest.mark.parametrize("ranks", [[0, 1, 2, 3], [1, 1, 0, 2]])
@pytest.mark.parametrize("seeds", seeds(6))
def test_torch_gradients_on_ranks(seeds, ranks):
    def run(world):
        for seed in seeds:
            check_torch_gradients(4000 + seed, Mesh((2, 2), group=world, ranks=ranks))

    on_ranks(run, max(ranks) + 1)


@pytest.mark.parametrize("seeds", seeds(4))
def test_jax_gradients(seeds):
    for seed in seeds:
        mesh = list_mesh(seed, [f"jax:cpu:{k}" for k in range(4)])
        inputs, sharded, whole, text = losses(5000 + seed, mesh)
        for pair in zip(*(jax.jit(jax.grad(loss))(inputs) for loss in (sharded, whole))):
            assert_close(*pair, f"seed {seed}: {text}")
