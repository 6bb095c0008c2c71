"""Between `distribute` and `full`, a model gets the unsharded model's gradients."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import collectives
from collectives import GradientError, Mesh, distribute, from_shards, global_map, local_map
from tests.sharding import strategies
from tests.sharding.reference import counting, on_ranks

# The ranks of a 2 x 2 mesh, or None for one process.
WORLDS = [None, [0, 1, 2, 3], [0, 0, 1, 1], [0, 0, 0, 1]]


def on_meshes(fn, ranks, shape=(2, 2)):
    if ranks is None:
        return [fn(Mesh(shape, ["torch:cpu"] * math.prod(shape)))]
    return on_ranks(lambda world: fn(Mesh(shape, group=world, ranks=ranks)), max(ranks) + 1)


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(s, generator=generator, dtype=torch.float64).requires_grad_() for s in shapes
    ]


def gradients(model, *shapes):
    inputs = leaves(*shapes)
    return torch.autograd.grad(model(*inputs).sin().sum(), inputs)


@pytest.mark.parametrize("ranks", WORLDS)
@settings(max_examples=40)
@given(st.data(), strategies.shapes)
def test_any_chain_of_placements_is_the_identity(ranks, data, shape):
    first, *others = (data.draw(strategies.placements(shape, (2, 2))) for _ in range(3))
    weights = torch.from_numpy(counting(shape, "float32"))

    def run(mesh):
        whole = torch.ones(shape, requires_grad=True)
        x = distribute(whole, mesh, first)
        for placements in others:
            x = x.redistribute(placements)
        (x.full() * weights).sum().backward()
        return whole.grad

    for gradient in on_meshes(run, ranks):
        assert torch.equal(gradient, weights)


@pytest.mark.parametrize("ranks", WORLDS)
def test_a_data_and_tensor_parallel_mlp(ranks):
    def mlp(x, w1, w2):
        return torch.nn.functional.gelu(x @ w1) @ w2

    def run(mesh):
        parallel = local_map(mlp, "S[0], P", ["S[0], R", "R, S[1]", "R, S[0]"])

        def model(x, w1, w2, scale):
            inputs = [distribute(each, mesh, "S[1], S[0]") for each in (x, w1, w2)]
            scaled = local_map(torch.mul, "S[0], R", ["S[0], R", None])
            y = scaled(parallel(*inputs), distribute(scale, mesh, "R, R"))
            return global_map(lambda a: a.softmax(0), "P, S[1]")(y).full()

        return gradients(model, *shapes)

    shapes = (5, 3), (3, 7), (7, 3), (3,)
    expected = gradients(lambda x, w1, w2, scale: (mlp(x, w1, w2) * scale).softmax(0), *shapes)
    for found in on_meshes(run, ranks):
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("ranks", WORLDS)
@pytest.mark.parametrize("op", ["mean", "max", "prod"])
def test_other_kinds_of_partial(ranks, op):
    reduce = getattr(torch, "amax" if op == "max" else op)

    def run(mesh):
        term = local_map(lambda row: row[0], f"P[{op}], P[{op}]")
        return gradients(lambda x: term(distribute(x, mesh, "S[0], S[0]")).full(), (4, 3))

    if op != "mean" and ranks and len(set(ranks)) < 4:
        with pytest.raises(GradientError, match="holds several of its terms"):
            on_meshes(run, ranks)
        return
    for found in on_meshes(run, ranks):
        torch.testing.assert_close(found, gradients(lambda x: reduce(x, 0), (4, 3)))


def test_between_meshes_of_the_same_ranks():
    def run(mesh):
        other = Mesh(4, group=mesh.group, ranks=[3, 0, 2, 1])

        def model(x):
            return distribute(x, mesh, "P, S[1]").redistribute("S[0]", mesh=other).full()

        return gradients(model, (5, 3))

    for found in on_meshes(run, [0, 1, 2, 3]):
        torch.testing.assert_close(found, gradients(lambda x: x, (5, 3)))


@pytest.mark.parametrize("ranks", WORLDS)
def test_second_derivatives(ranks):
    def curvature(model):
        (x,) = leaves((3, 2))
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    def run(mesh):
        squares = local_map(torch.square, "S[1], S[0]", ["S[1], S[0]"])
        return curvature(lambda x: squares(distribute(x, mesh, "P, S[1]")).full())

    for found in on_meshes(run, ranks):
        torch.testing.assert_close(found, curvature(torch.square))


@pytest.mark.parametrize("ranks", WORLDS)
def test_the_gradients_of_replicas_add_up(ranks):
    def run(mesh):
        shards = leaves(*[(3,)] * len(mesh.positions))
        from_shards(shards, mesh, "R, R").full().sum().backward()
        return from_shards([shard.grad for shard in shards], mesh, "P, P").full().tolist()

    assert all(found == [1, 1, 1] for found in on_meshes(run, ranks))


def test_a_gradient_is_not_lost_on_its_way_through_another_framework():
    (term,) = leaves((4,))
    mesh = Mesh(2, ["torch:cpu", "numpy"])
    from_shards([term, np.ones(4)], mesh, "P").full().sum().backward()
    assert term.grad.tolist() == [1] * 4


def test_jax_differentiates_it_in_one_process():
    import jax

    mesh = Mesh((2, 2), [f"jax:cpu:{i}" for i in range(4)])

    def loss(a):
        return (distribute(a, mesh, "S[0], R").redistribute("S[1], S[0]").full() ** 2).sum()

    whole = counting((3, 4), "float32")
    np.testing.assert_array_equal(jax.grad(loss)(jax.numpy.asarray(whole)), 2 * whole)

    def product(w):
        matmul = local_map(jax.numpy.matmul, "S[0], P", ["S[0], S[1]", "R, S[0]"])
        return matmul(inputs, distribute(w, mesh, "R, R")).full().sum()

    inputs = distribute(whole, mesh, "R, R")
    gradient = jax.jit(jax.grad(product))(np.ones((4, 1), "float32"))
    np.testing.assert_array_equal(gradient[:, 0], whole.sum(0))


@pytest.mark.parametrize("case", ["one rank", "root", "other ranks", "out"])
def test_a_gradient_that_cannot_flow_is_an_error_on_every_rank(case):
    def run(world):
        mesh, (whole,) = Mesh(2, group=world), leaves((4,))
        with pytest.raises(GradientError, match="no_grad"):
            if case == "one rank":
                distribute(whole if world.rank else whole.detach(), mesh, "S[0]")
            elif case == "root":
                distribute(None if world.rank else whole, mesh, "S[0]", root=0)
            elif case == "other ranks":
                from_shards([whole], mesh, "S[0]").redistribute(
                    "R", Mesh(1, group=world, ranks=[0])
                )
            else:
                x = from_shards([whole], mesh, "R")
                collectives.plan_redistribute(x, x)(x, out=torch.empty_like(whole))
        return world.all_reduce(1)

    assert on_ranks(run, 2) == [2, 2]


def test_ranks_that_run_different_backward_passes_are_told():
    def run(world):
        x = from_shards(leaves((2,)), Mesh(2, group=world), "S[0]")
        results = [x.redistribute("S[0, sizes=(1, 3)]") for _ in range(2)]
        with pytest.raises(collectives.MismatchError, match="backward pass of exchange 2"):
            results[world.rank].shards[0].sum().backward()

    on_ranks(run, 2)


def test_local_map_refuses_a_plain_argument_whose_gradient_would_be_partial():
    def run(mesh):
        x = distribute(torch.ones(4).double(), mesh, "S[0], S[0]")
        return gradients(lambda scale: local_map(torch.mul, "S[0], S[0]")(x, scale).full(), ())

    torch.testing.assert_close(*on_meshes(run, None), gradients(lambda s: s.expand(4), ()))
    with pytest.raises(GradientError, match="argument 1 needs a gradient but is not sharded"):
        on_meshes(run, [0, 1, 2, 3])
