"""Each rank compares its gradient with that of the same computation done whole, in one process."""

from collections import OrderedDict

import numpy as np
import pytest

import collectives
from collectives import GradientError, MismatchError
from tests.groups.ranks import assert_usable, error_of, values

WEIGHTS, TABLE = [2, 0, 1], [[2, 0, 4], [1, 0, 5], [6, 0, 0]]


def leaf(seed, shape):
    return collectives.to_device(values(seed, shape, "float64"), "torch:cpu").requires_grad_()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.detach().numpy(), expected.detach().numpy(), 1e-10, 1e-12)


def _whole(name, xs, rank):
    """Rank `rank`'s result in plain torch."""
    import torch

    stacked, weights = torch.stack(xs), torch.tensor(WEIGHTS).reshape(3, 1, 1)
    return {
        "sum": lambda: stacked.sum(0),
        "mean": lambda: stacked.mean(0),
        "weighted": lambda: (stacked * weights).sum(0) / 3,
        "max": lambda: stacked.amax(0),
        "prod": lambda: stacked.prod(0),
        "reduce_scatter": lambda: stacked.mean(0).tensor_split(3, 1)[rank],
        "scattered min": lambda: stacked.amin(0).split(TABLE[0])[rank],
        "all_gather": lambda: torch.cat([x[:i] for i, x in enumerate(xs)]),
        "stack": lambda: torch.stack(xs, 1),
        "all_to_all": lambda: torch.cat([x.tensor_split(3, 1)[rank] for x in xs]),
        "ragged": lambda: torch.cat([x.split(row)[rank] for x, row in zip(xs, TABLE)]),
        "broadcast": lambda: xs[1],
        "scatter": lambda: xs[2].tensor_split(3, 1)[rank],
        "shift": lambda: xs[rank - 1],
        "tree": lambda: torch.cat([stacked.sum(0), 2 * stacked.sum(0)[:2]]),
    }[name]()


def _of_tree(world, x, **options):
    import torch

    tree = world.all_reduce({"b": x, "n": 1, "a": 2 * x[:2], "c": x.detach()}, **options)
    assert not tree["c"].requires_grad
    return torch.cat([tree["b"], tree["a"]])


CALLS = {
    "sum": lambda w, x, **o: w.all_reduce(x, **o),
    "mean": lambda w, x, **o: w.all_reduce(x, "mean", **o),
    "weighted": lambda w, x, **o: w.all_reduce(x, "mean", weight=WEIGHTS[w.rank], **o),
    "max": lambda w, x, **o: w.all_reduce(x, "max", **o),
    "prod": lambda w, x, **o: w.all_reduce(x, "prod", **o),
    "all_gather": lambda w, x, **o: w.all_gather(x[: w.rank], **o),
    "stack": lambda w, x, **o: w.all_gather(x, 1, stack=True, **o),
    "tree": _of_tree,
    "reduce_scatter": lambda w, x: w.reduce_scatter(x, 1, "mean"),
    "scattered min": lambda w, x: w.reduce_scatter(x, 0, "min", sizes=TABLE[0]),
    "all_to_all": lambda w, x: w.all_to_all(x, 1, 0),
    "ragged": lambda w, x: w.all_to_all(x, sizes=TABLE[w.rank]),
    "broadcast": lambda w, x: w.broadcast(x, 1),
    "scatter": lambda w, x: w.scatter(x, 1, root=2),
    "shift": lambda w, x: w.shift(x),
}


def _loss(y, rank):
    return (y * y * leaf(10 + rank, tuple(y.shape)).detach()).sum()


@pytest.mark.parametrize("name", CALLS)
def test_the_ranks_losses_add_up(ranks, name):
    def check(world):
        xs, x = [leaf(rank, (6, 4)) for rank in range(3)], leaf(world.rank, (6, 4))
        total = sum(_loss(_whole(name, xs, rank), rank) for rank in range(3))
        (total + 0 * sum(xs).sum()).backward()
        for _ in range(2):
            x.grad = None
            _loss(CALLS[name](world, x), world.rank).backward()
            assert_close(x.grad, xs[world.rank].grad)

    ranks(3).run(check)


@pytest.mark.parametrize("name", list(CALLS)[:8])
def test_a_replicated_loss_counts_once(ranks, name):
    def check(world):
        xs, x = [leaf(rank, (6, 4)) for rank in range(3)], leaf(world.rank, (6, 4))
        _loss(_whole(name, xs, 0), 0).backward()
        _loss(CALLS[name](world, x, grad="replicated"), 0).backward()
        assert_close(x.grad, xs[world.rank].grad)

    ranks(3).run(check)


@pytest.mark.parametrize("name", ["sum", "prod", "all_gather", "ragged"])
def test_backward_is_differentiable(ranks, name):
    def check(world):
        from torch.autograd import grad

        xs, x = [leaf(rank, (6, 4)) for rank in range(3)], leaf(world.rank, (6, 4))
        total = sum(_loss(_whole(name, xs, rank), rank) for rank in range(3))
        sum(g.square().sum() for g in grad(total, xs, create_graph=True)).backward()
        (first,) = grad(_loss(CALLS[name](world, x), world.rank), x, create_graph=True)
        first.square().sum().backward()
        assert_close(x.grad, xs[world.rank].grad)

    ranks(3).run(check)


def test_the_backward_of_a_replicated_loss_is_differentiable(ranks):
    def check(world):
        from torch.autograd import grad

        def second_order(x, y):
            (first,) = grad(_loss(y, 0), x, create_graph=True)
            return grad(first.square().sum(), x)[0]

        x, same_x = leaf(0, 4), leaf(0, 4)
        whole = sum((x * leaf(rank + 1, 4).detach()).tanh() for rank in range(3))
        part = (world.replicate(same_x) * leaf(world.rank + 1, 4).detach()).tanh()
        total = world.all_reduce(part, grad="replicated")
        assert_close(second_order(same_x, total), second_order(x, whole))

    ranks(3).run(check)


def test_a_megatron_mlp_has_the_unsharded_gradients(ranks):
    def check(world):
        x, up, down = leaf(0, (5, 4)), leaf(1, (4, 8)), leaf(2, (8, 4))
        _loss((x @ up).tanh() @ down + x, 0).backward()

        def own(whole, dim):
            return whole.detach().tensor_split(3, dim)[world.rank]

        same_x = leaf(0, (5, 4))
        columns, rows = own(up, 1).requires_grad_(), own(down, 0).requires_grad_()
        hidden = (world.replicate(same_x) @ columns).tanh()
        _loss(world.all_reduce(hidden @ rows, grad="replicated") + same_x, 0).backward()
        assert_close(same_x.grad, x.grad)
        assert_close(columns.grad, own(up.grad, 1))
        assert_close(rows.grad, own(down.grad, 0))

    ranks(3).run(check)


def test_leaves_whose_shares_are_alike_on_some_ranks_only(ranks):
    def check(world):
        import torch

        def loss(ys, rank):
            return sum(_loss(y, rank) for y in ys)

        trees = [[leaf(7 * rank + length, length) for length in (4, 5, 7, 8)] for rank in range(3)]
        own = [x.detach().requires_grad_() for x in trees[world.rank]]
        for rank in range(3):
            ys = [torch.cat([x.tensor_split(3)[rank] for x in xs]) for xs in zip(*trees)]
            loss(ys, rank).backward()
        loss(world.all_to_all(own), world.rank).backward()
        for x, whole in zip(own, trees[world.rank]):
            assert_close(x.grad, whole.grad)

    ranks(3).run(check)


def test_the_backward_of_replicate_matches_leaves_by_key(ranks):
    def check(world):
        keys = ["a", "b"] if world.rank else ["b", "a"]
        tree = OrderedDict((key, leaf(0, 2)) for key in keys)
        copies = world.replicate(tree)
        (copies["a"] + 10 * copies["b"]).sum().backward()
        assert (tree["a"].grad.tolist(), tree["b"].grad.tolist()) == ([3, 3], [30, 30])

        tree[keys[0]].requires_grad_(False)
        error = error_of(world.replicate(tree)[keys[1]].sum().backward, MismatchError)
        assert "'a'" in str(error)

    ranks(3).run(check)


def test_receivers_that_pass_nothing_take_part_in_backward(ranks):
    def check(world):
        x = leaf(0, 3) if world.is_main else None
        (world.broadcast(x, device="torch:cpu") * (world.rank + 1)).sum().backward()
        return x is None or x.grad.tolist()

    assert ranks(3).run(check) == [[6, 6, 6], True, True]


def test_backward_through_different_calls_is_a_mismatch(ranks):
    def check(world):
        x = leaf(world.rank, 3)
        for make in (world.all_reduce, world.replicate):
            results = [make(x), make(x)]
            error = error_of(results[world.rank == 1].sum().backward, MismatchError)
            assert "rank 1 ran the backward of" in str(error)
        y = world.all_reduce(x)
        call = y.sum().backward if world.is_main else lambda: world.all_reduce(x.detach())
        assert "all_reduce in a backward pass" in str(error_of(call, MismatchError))
        assert_usable(world)

    ranks(3).run(check)


def test_a_gradient_is_never_cut_in_silence(ranks):
    def check(world):
        import torch

        x, root = leaf(world.rank, 3), world.is_main

        def receive_unrecorded():
            with torch.set_grad_enabled(root):
                world.broadcast(x if root else None, device="torch:cpu")

        for call in (
            lambda: world.all_reduce(x if root else x.detach()),
            lambda: world.broadcast(x if root else None),
            lambda: world.broadcast(x.detach() if root else x),
            receive_unrecorded,
            lambda: world.reduce(x),
            lambda: world.gather(x),
            lambda: world.shift(x, wrap=False),
            lambda: world.all_reduce(x, out=torch.zeros_like(x)),
            lambda: world.all_reduce(x, async_op=True).result(),
        ):
            message = str(error_of(call, GradientError))
            assert "detach" in message and "no_grad" in message
        if world.rank < 2:
            error_of(lambda: world.send(x, 1) if root else world.recv(0), GradientError)
        assert_usable(world)

    ranks(3).run(check)
