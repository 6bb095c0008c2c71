"""Derivatives of traced calls equal those of the function on whole lists, in any framework."""

from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import collectives
from collectives import GradientError, MismatchError
from tests.groups.ranks import DEADLINE, Ranks, assert_usable, error_of, values
from tests.support.soak import always

N, WEIGHTS = 3, [1.0, 0.0, 3.0]
SHARES = [slice(0, 2), slice(2, 3), slice(3, 4)]
XS = [values(rank, (4, 3)) for rank in range(N)]


@pytest.fixture(scope="module", params=always(["threads"], ["threads", "simulated", "shm"]))
def ranks(request):
    with Ranks(request.param) as started:
        yield lambda check: started(N).run(check)


# A rank's call, and its result from all ranks' inputs.
CALLS = {
    "sum": (lambda w, x: w.all_reduce(x), lambda r, xs: sum(xs)),
    "mean": (lambda w, x: w.all_reduce(x, "mean"), lambda r, xs: sum(xs) / N),
    "weighted": (
        lambda w, x: w.all_reduce(x, "mean", weight=WEIGHTS[w.rank]),
        lambda r, xs: (xs[0] + 3 * xs[2]) / 4,
    ),
    "max": (lambda w, x: w.all_reduce(x, "max"), lambda r, xs: jnp.stack(xs).max(0)),
    "prod": (lambda w, x: w.all_reduce(x, "prod"), lambda r, xs: xs[0] * xs[1] * xs[2]),
    "reduce_scatter": (
        lambda w, x: w.reduce_scatter(x, op="mean"),
        lambda r, xs: sum(xs)[SHARES[r]] / N,
    ),
    "all_gather": (lambda w, x: w.all_gather(x, -1), lambda r, xs: jnp.concatenate(xs, -1)),
    "stack": (lambda w, x: w.all_gather(x, 1, stack=True), lambda r, xs: jnp.stack(xs, 1)),
    "all_to_all": (
        lambda w, x: w.all_to_all(x, 0, 1),
        lambda r, xs: jnp.concatenate([x[SHARES[r]] for x in xs], 1),
    ),
    "shift": (lambda w, x: w.shift(x), lambda r, xs: xs[r - 1]),
    "halo": (
        lambda w, x: w.shift(x, wrap=False, fill=2),
        lambda r, xs: xs[r - 1] if r else jnp.full_like(xs[0], 2),
    ),
    "tree": (
        lambda w, x: (lambda y: y["b"] * y["a"].sum() * y["n"])(
            w.all_reduce({"b": x, "n": 1, "a": x[0] * x[1]})
        ),
        lambda r, xs: sum(xs) * sum(x[0] * x[1] for x in xs).sum() * 3,
    ),
    "broadcast": (lambda w, x: w.broadcast(x, 1), lambda r, xs: xs[1]),
    "scatter": (lambda w, x: w.scatter(x, root=2), lambda r, xs: xs[2][SHARES[r]]),
    "reduce": (lambda w, x: w.reduce(x, root=1), lambda r, xs: sum(xs) if r == 1 else None),
    "gather": (
        lambda w, x: w.gather(x, root=2),
        lambda r, xs: jnp.concatenate(xs) if r == 2 else None,
    ),
}
ROOTED = ["reduce", "gather"]
FIRST_ORDER_ONLY = ["broadcast", "scatter", *ROOTED]


def loss_of(rank, y):
    return 0.0 if y is None else ((rank + 1) * y * y * y).sum() / 100


def total(name):
    return lambda xs: sum(loss_of(rank, CALLS[name][1](rank, xs)) for rank in range(N))


def own_loss(name, world):
    return lambda x: loss_of(world.rank, CALLS[name][0](world, x))


def close(found, expected):
    np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", always(["weighted", "all_to_all", "gather"], CALLS))
def test_reverse_and_forward_mode(ranks, name):
    gradients = jax.grad(total(name))(XS)
    tangents = [jax.jvp(lambda xs: CALLS[name][1](r, xs), [XS], [XS[::-1]])[1] for r in range(N)]  # noqa: B023
    gradients, tangents = jax.device_get((gradients, tangents))

    def check(world):
        x, loss, rank = jnp.array(XS[world.rank]), own_loss(name, world), world.rank

        def both(x):
            _, tangent = jax.jvp(lambda x: CALLS[name][0](world, x), [x], [XS[::-1][rank]])
            return jax.grad(loss)(x), tangent

        for gradient, tangent in jax.jit(both)(x), both(x):
            close(gradient, gradients[rank])
            assert (
                tangent is None
                if tangents[rank] is None
                else close(tangent, tangents[rank]) is None
            )

    ranks(check)


@pytest.mark.parametrize(
    "name", always(["prod", "all_gather"], [name for name in CALLS if name not in FIRST_ORDER_ONLY])
)
def test_second_order_and_batches(name):
    products = jax.jit(lambda xs: jax.jvp(jax.grad(total(name)), [xs], [xs])[1])(XS)
    gradients = [jax.jit(jax.grad(total(name)))([x * k for x in XS]) for k in (1, 2)]

    def check(world):
        x, loss, rank = jnp.array(XS[world.rank]), own_loss(name, world), world.rank
        gradient = jax.grad(loss)

        def derivatives(x, batch):
            return (
                jax.jvp(gradient, [x], [x])[1],
                jax.grad(lambda y: jnp.vdot(gradient(y), x))(x),
                jax.grad(lambda y: jax.jvp(loss, [y], [x])[1])(x),
                jax.vmap(gradient, 1)(batch),
                jax.grad(lambda xs: jax.vmap(loss, 1)(xs).sum())(batch).swapaxes(0, 1),
            )

        found = jax.jit(derivatives)(x, jnp.stack([x, 2 * x], 1))
        for each in found[:3]:
            close(each, products[rank])
        for each in found[3:]:
            close(each, np.stack([its[rank] for its in gradients]))

    collectives.launch(check, N, timeout=DEADLINE)


@pytest.mark.parametrize(
    "name",
    always(["max", "halo", "tree", "scatter"], [name for name in CALLS if name not in ROOTED]),
)
def test_a_torch_rank_shares_the_call_with_jax_ranks(name):
    gradients = jax.grad(total(name))(XS)
    second = name not in FIRST_ORDER_ONLY
    products = jax.jvp(jax.grad(total(name)), [XS], [XS])[1]

    def check(world):
        loss, rank, own = own_loss(name, world), world.rank, XS[world.rank]
        if rank == 1:
            x = torch.tensor(own, requires_grad=True)
            found = [*torch.autograd.grad(loss(x), x, allow_unused=True, materialize_grads=True)]
            if second:
                (gradient,) = torch.autograd.grad(loss(x), x, create_graph=True)
                found += torch.autograd.grad((gradient * x.detach()).sum(), x)
        else:
            found = [jax.jit(jax.grad(loss))(own)]
            if second:
                found += [jax.jit(jax.grad(lambda y: jnp.vdot(jax.grad(loss)(y), own)))(own)]
        for each, expected in zip(found, (gradients, products)):
            close(each, expected[rank])

    collectives.launch(check, N, timeout=DEADLINE)


def test_complex_gradients_cross_frameworks():
    zs = [values(rank, 2, "complex64") for rank in range(2)]
    expected = jax.grad(lambda zs: (3 * (zs[0] * zs[1]) ** 2).real.sum())(zs)

    def check(world):
        def loss(z):
            return ((world.rank + 1) * world.all_reduce(z, "prod") ** 2).real.sum()

        if world.rank:
            return jax.grad(loss)(zs[1])
        z = torch.tensor(zs[0], requires_grad=True)
        return torch.autograd.grad(loss(z), z)[0].numpy().conj()

    close(collectives.launch(check, 2, timeout=DEADLINE), np.stack(expected))


@pytest.mark.parametrize("torch_rank", [None, 0])
def test_a_replicated_loss_counts_once_to_second_order(torch_rank):
    def whole(x):
        hidden = [jnp.tanh(x * weight) for weight in XS]
        return (sum(hidden) ** 2).sum() + (jnp.concatenate(hidden) ** 3).mean()

    x = values(9, (4, 3))
    expected = jax.jvp(jax.grad(whole), [x], [x])

    def check(world):
        xp = torch if world.rank == torch_rank else jnp

        def loss(x):
            hidden = xp.tanh(world.replicate({"x": x})["x"] * xp.asarray(XS[world.rank]))
            summed = world.all_reduce(hidden, grad="replicated")
            return (summed**2).sum() + (world.all_gather(hidden, grad="replicated") ** 3).mean()

        if xp is jnp:
            first = jax.jit(jax.grad(loss))(x)
            return first, jax.jit(jax.grad(lambda y: jnp.vdot(jax.grad(loss)(y), x)))(x)
        y = torch.tensor(x, requires_grad=True)
        (first,) = torch.autograd.grad(loss(y), y)
        (gradient,) = torch.autograd.grad(loss(y), y, create_graph=True)
        return first, torch.autograd.grad((gradient * y.detach()).sum(), y)[0]

    for found in collectives.launch(check, N, timeout=DEADLINE):
        close(np.stack(found), np.stack(expected))


def test_trees_in_another_order_keep_their_gradients_apart():
    def check(world):
        def loss(a, b):
            tree = world.all_reduce({"a": a, "b": b} if world.rank else OrderedDict(b=b, a=a))
            return tree["a"] + 10 * tree["b"]

        if world.rank:
            return [x.item() for x in jax.grad(loss, (0, 1))(1.0, 1.0)]
        xs = [torch.tensor(1.0, requires_grad=True) for _ in "ab"]
        return [x.item() for x in torch.autograd.grad(loss(*xs), xs)]

    assert collectives.launch(check, 2, timeout=DEADLINE) == [[2, 20]] * 2


def test_ragged_calls_and_traced_sizes_and_weights(ranks):
    def check(world):
        rank = world.rank

        def loss(x, sizes, weight):
            gathered = world.all_gather(x, out=jax.ShapeDtypeStruct((6,), "float32"))
            routed = world.all_to_all(gathered, sizes=sizes, out=jnp.zeros(3 * rank + 3))
            mean = world.all_reduce(x.sum(), "mean", weight=weight)
            return (routed**2).sum() * (rank + 1) + mean

        x = jnp.arange(rank + 1.0) + 1
        close(jax.jit(jax.grad(loss))(x, jnp.array([1, 2, 3]), rank), 6 * (rank + 1) * x + rank)

    ranks(check)


@pytest.mark.parametrize("way", ["scan", "remat", "cond"])
def test_through_control_flow(ranks, way):
    def through(step):
        return {
            "scan": lambda x: jax.lax.scan(lambda x, _: (step(x), None), x, length=3)[0],
            "remat": lambda x: jax.checkpoint(step)(jax.checkpoint(step)(x)),
            "cond": lambda x: jax.lax.cond(True, step, lambda x: x, x),
        }[way]

    def whole(xs):
        return through(lambda xs: jnp.sin(xs.sum(0) + jnp.roll(xs, 1, 0)))(xs).sum()

    expected = np.asarray(jax.grad(whole)(np.stack(XS)))

    def check(world):
        step = through(lambda x: jnp.sin(world.all_reduce(x) + world.shift(x)))
        close(jax.jit(jax.grad(lambda x: step(x).sum()))(XS[world.rank]), expected[world.rank])

    ranks(check)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
def test_a_loop_under_grad_makes_its_constant_calls_at_every_turn(ranks, wrap):
    def check(world):
        def step(x, _):
            if world.is_main:
                return x * jax.jit(lambda: world.recv(1, out=jnp.zeros(())))(), None
            return x, None

        def loss(x):
            return jax.lax.scan(step, x, length=3)[0]

        if world.rank == 1:
            for factor in 2, 3, 5:
                world.send(np.float32(factor), 0)
        return jax.jit(jax.grad(wrap(loss)))(1.0).item()

    assert ranks(check) == [30, 1, 1]


def test_a_call_in_the_users_own_rule_and_a_jacobian_through_a_root(ranks):
    def check(world):
        total = jax.custom_jvp(lambda x: world.all_reduce(x))
        total.defjvp(lambda xs, tangents: (total(*xs), 2 * world.all_reduce(*tangents)))
        assert jax.jit(jax.grad(total))(1.0) == 2 * N
        rows = jax.jacrev(lambda x: world.scatter(world.all_reduce(x)))(jnp.ones(N))
        assert rows.tolist() == [[1] * N]

    ranks(check)


def test_a_gradient_is_never_dropped_in_silence(ranks):
    def check(world):
        x, rank, stop = jnp.ones(2), world.rank, jax.lax.stop_gradient
        ragged = jax.ShapeDtypeStruct((6,), "float32")
        cases = {
            "stop_gradient": lambda x: world.send(x, (rank + 1) % N) or 0.0,
            "weight has no gradient": lambda x: world.all_reduce(x, "mean", weight=x[0]).sum(),
            "Pass fill=": lambda x: (world.shift(x, wrap=False), 0.0)[1],
            "or none": lambda x: world.all_reduce(x if rank else stop(x)).sum() + x[0],
            "one tensor for each call": lambda x: world.all_gather(
                jnp.resize(x, rank + 1), out=ragged, grad="replicated"
            ).sum(),
        }
        for words, loss in cases.items():
            assert words in str(error_of(lambda: jax.jit(jax.grad(loss))(x), GradientError))  # noqa: B023

        def another_each(x):
            return [world.all_reduce(x), world.all_reduce(2 * x)][rank % 2].sum()

        assert "backward" in str(error_of(lambda: jax.grad(another_each)(x), MismatchError))
        assert_usable(world)

    ranks(check)


def test_a_torch_rank_shares_a_gradient_through_a_tree_with_static_leaves():
    def work(world):
        def loss(x, constant):
            tree = world.all_reduce({"a": "text", "b": constant, "c": len, "d": x})
            return (tree["b"] * tree["d"]).sum() * (world.rank + 1)

        if world.is_main:
            return jax.jit(jax.grad(loss))(jnp.ones(2), jnp.arange(2.0)).tolist()
        x = torch.ones(2, requires_grad=True)
        return torch.autograd.grad(loss(x, torch.ones(2)), x)[0].tolist()

    assert collectives.launch(work, 2, "threads", timeout=DEADLINE) == [[3, 6]] * 2


def test_a_jax_rank_that_alone_needs_a_gradient_gets_advice_that_works():
    def logged(detach):
        def work(world):
            loss = lambda x: (x, world.all_reduce(detach(x)))  # noqa: E731
            return float((jax.grad(loss, has_aux=True) if world.is_main else loss)(1.0)[1])

        return collectives.launch(work, 2, "threads", timeout=DEADLINE)

    with pytest.raises(GradientError, match=r"jax\.lax\.stop_gradient\(x\)"):
        logged(jnp.asarray)
    assert logged(jax.lax.stop_gradient) == [2, 2]
