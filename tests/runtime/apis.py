"""One `all_reduce` of two members, made through each of the three APIs."""

import optree

import collectives
from collectives import Mesh, ShardedTensor, ShardSpec
from tests.groups.ranks import DEADLINE


def on_list(members, op, outs):
    return collectives.dispatch.all_reduce(members, op, out=outs)


def on_group(members, op, outs):
    def rank(world):
        return world.all_reduce(members[world.rank], op, out=outs and outs[world.rank])

    return collectives.launch(rank, 2, timeout=DEADLINE)


def _move(mesh, members, op, outs):
    """From Partial to Replicate. `members` and `outs` have a tree for each position held here."""

    def specs(placement):
        return optree.tree_map(lambda x: ShardSpec(x.shape, x.dtype, mesh, placement), members[0])

    def by_leaf(trees):
        return optree.tree_map(lambda *shards: list(shards), *trees, none_is_leaf=True)

    move = collectives.plan_redistribute(specs(f"P[{op}]"), specs("R"))
    moved = move(by_leaf(members), out=outs and by_leaf(outs))

    def shard(k, _, leaf):
        return (leaf.shards if isinstance(leaf, ShardedTensor) else leaf)[k]

    return [
        optree.tree_map(lambda *pair, k=k: shard(k, *pair), members[0], moved)
        for k in range(len(members))
    ]


def on_mesh(members, op, outs):
    devices = [collectives.device_of(optree.tree_leaves(member)[0]) for member in members]
    return _move(Mesh(2, devices), members, op, outs)


def on_mesh_of_ranks(members, op, outs):
    def rank(world):
        mesh, rank = Mesh(2, group=world), world.rank
        return _move(mesh, [members[rank]], op, outs and [outs[rank]])[0]

    return collectives.launch(rank, 2, timeout=DEADLINE)


APIS = [on_list, on_group, on_mesh, on_mesh_of_ranks]
