"""Advice to ranks works when every rank follows it to the letter."""

from functools import partial

import jax
import numpy as np
import torch

import collectives
from collectives import Mesh, distribute, from_shards, local_map
from collectives.layers import Place, Schedule, Stage
from tests.advice.following import follow, table

SUM = [11, 22]


def own(world):
    return np.array([1.0, 2.0]) * 10**world.rank


def leaf(world, needs_gradient=True):
    return torch.tensor(own(world), requires_grad=needs_gradient)


def same(needs_gradient=True):
    return torch.tensor([1.0, 2.0], requires_grad=needs_gradient)


def mesh(world, ranks=(0, 1)):
    return Mesh(len(ranks), group=world, ranks=ranks)


def swap(world, x):
    if world.rank == 0:
        world.send(x, 1)
    return world.broadcast(None if world.rank == 0 else world.recv(0), root=1)


def moved(world, x):
    source = distribute(x, mesh(world, [0]), "R")
    return world.broadcast(source.redistribute("R", mesh(world, [1])).full(), root=1)


def scaled(world, weight):
    return local_map(torch.mul, "R")(distribute(same(False), mesh(world), "R"), weight)


def backward(world, use_both):
    x = leaf(world)
    results = [world.all_reduce(x), world.all_reduce(2 * x)]
    loss, unused = results[world.rank].sum(), results[1 - world.rank]
    (loss + 0 * unused.sum() if use_both else loss).backward()
    return x.grad


def doubling(world, **options):
    return Schedule([Stage(lambda x: 2 * x, Place(mesh(world), "R"))], **options)


@table(
    (
        lambda w: w.all_reduce(leaf(w), out=leaf(w, False)),
        r"x.detach\(\)",
        lambda w: w.all_reduce(leaf(w).detach(), out=leaf(w, False)),
        SUM,
    ),
    (
        lambda w: w.all_reduce(leaf(w), async_op=True).result(),
        r"torch.no_grad\(\) on every rank",
        torch.no_grad()(lambda w: w.all_reduce(leaf(w), async_op=True).result()),
        SUM,
    ),
    (
        lambda w: w.all_reduce(leaf(w, w.rank == 0)),
        r"torch.no_grad\(\)",
        torch.no_grad()(lambda w: w.all_reduce(leaf(w, w.rank == 0))),
        SUM,
    ),
    (
        lambda w: w.reduce(leaf(w)),
        "gives every rank a result",
        lambda w: w.all_reduce(leaf(w)),
        SUM,
    ),
    (lambda w: swap(w, same()), "or shift", lambda w: w.shift(same()), [1, 2]),
    (
        lambda w: swap(w, same()),
        r"x.detach\(\) or torch.no_grad",
        torch.no_grad()(lambda w: swap(w, same())),
        [1, 2],
    ),
    (
        partial(backward, use_both=False),
        r"add 0 \* y.sum\(\)",
        partial(backward, use_both=True),
        [3, 3],
    ),
    (
        lambda w: w.all_reduce(own(w), out={"w": own(w)}),
        "Pass a tensor",
        lambda w: w.all_reduce(own(w), out=own(w)),
        SUM,
    ),
    (
        lambda w: w.all_reduce(own(w), weight=1),
        r"goes with op='(\w+)'",
        lambda w, op: w.all_reduce(own(w), op, weight=1),
        [5.5, 11],
    ),
    (
        lambda w: w.all_gather(w.rank),
        "Pass stack=True",
        lambda w: w.all_gather(w.rank, stack=True),
        [0, 1],
    ),
    (
        lambda w: w.all_reduce({"on": w.rank == 0}, "mean"),
        r"op='(\w+)' or op='(\w+)'",
        lambda w, *ops: [w.all_reduce(w.rank == 0, op) for op in ops],
        [False, True],
    ),
    (
        lambda w: jax.jit(lambda x: distribute(x, mesh(w), "R", root=1).full())(own(w)),
        "outside the transformed function",
        lambda w: distribute(jax.jit(abs)(own(w)), mesh(w), "R", root=1),
        [10, 20],
    ),
    (
        lambda w: w.broadcast({frozenset([1]): own(w)} if w.rank == 0 else None),
        "strings or numbers as keys",
        lambda w: w.broadcast({1: own(w)} if w.rank == 0 else None),
        {1: [1, 2]},
    ),
    (
        lambda w: w.all_reduce(own(w), ["sum", "max"][w.rank]),
        "make the same calls",
        lambda w: w.all_reduce(own(w)),
        SUM,
    ),
    (
        lambda w: distribute(None, mesh(w), "R"),
        "name its root=",
        lambda w: distribute(None if w.rank else own(w), mesh(w), "R", root=0),
        [1, 2],
    ),
    (
        lambda w: distribute(same(), mesh(w), "S[0]", root=0),
        "same tensor on every rank and no root",
        lambda w: distribute(same(), mesh(w), "S[0]"),
        [1, 2],
    ),
    (
        lambda w: distribute(same(), mesh(w), "S[0]", root=0),
        "use no_grad",
        torch.no_grad()(lambda w: distribute(same(), mesh(w), "S[0]", root=0)),
        [1, 2],
    ),
    (
        lambda w: from_shards(own(w), mesh(w), "P"),
        r"Pass \[shard\]",
        lambda w: from_shards([own(w)], mesh(w), "P"),
        SUM,
    ),
    (
        lambda w: moved(w, same()),
        r"Use detach\(\) or torch.no_grad",
        torch.no_grad()(lambda w: moved(w, same())),
        [1, 2],
    ),
    (
        lambda w: scaled(w, same()),
        "Use distribute if the ranks hold the same",
        lambda w: scaled(w, distribute(same(), mesh(w), "R")),
        [1, 4],
    ),
    (
        lambda w: distribute(same(False), mesh(w), "R").redistribute("R", mesh(w.split(0))),
        "Make both with one group",
        lambda w: distribute(same(False), mesh(w), "R").redistribute("R", mesh(w, [1, 0])),
        [1, 2],
    ),
    (
        lambda w: Mesh((2, 2), group=w, ranks=[0, 1, 1, 0]).subgroup(1),
        "with new_group",
        lambda w: w.new_group([0, 1]).all_reduce(own(w)),
        SUM,
    ),
    (
        lambda w: Schedule([Stage(abs, Place(Mesh(2), "R"))])(same()),
        "meshes with group=",
        lambda w: doubling(w)(same())[0],
        [2, 4],
    ),
    (
        lambda w: doubling(w)(same(), residual=same()),
        "compiled with residual=",
        lambda w: doubling(w, residual=Place(mesh(w), "R"))(same(), residual=same()),
        [[2, 4], [1, 2]],
    ),
)
def test_ranks(row):
    wrong, advice, right, expected = row

    def run(world):
        follow(partial(wrong, world), advice, partial(right, world), expected)

    collectives.launch(run, 2, transport="threads", timeout=10)
