"""Shards that are copied from whole tensors."""

from collections.abc import Sequence

from collectives.core.specs import Device, Specs, Tensor
from collectives.sharding.mesh import Mesh
from collectives.sharding.moves import plan_move
from collectives.sharding.participants import Participants
from collectives.sharding.spec import ShardSpec
from collectives.sharding.steps import MeshPlanner


def parts_of(
    tensors: Sequence[Tensor],
    wholes: Specs,
    mesh: Mesh,
    targets: Sequence[ShardSpec],
    paths: Sequence[str],
    ranks: Participants | None,
) -> list[list[Tensor]]:
    """The shards held here of tensors that every rank has. Each rank gets the whole gradient."""
    tensors = list(tensors)
    if ranks is not None and mesh.positions:
        recorded = [k for k, whole in enumerate(wholes) if whole.needs_gradient or whole.traced]
        ranks.agree(
            "\n".join(f"{its._head}{path} on {mesh._title}" for its, path in zip(targets, paths))
            or "a tree with no tensor",
            "\n".join(f"a gradient{paths[k]}" for k in recorded),
        )
        for k in recorded:
            tensors[k] = ranks.group.replicate(tensors[k])
    origins = [mesh._firsts if ranks else Mesh._around(whole.device) for whole in wholes]
    return from_copies(tensors, origins, targets, paths)


def from_copies(
    tensors: Sequence[Tensor],
    origins: Sequence[Mesh],
    targets: Sequence[ShardSpec],
    paths: Sequence[str] = ("",),
    home: Device | None = None,
) -> list[list[Tensor]]:
    """The shards held here of each target. Each position of its origin has a copy of its tensor."""
    if not targets:
        return []
    mesh = targets[0].mesh
    key = (*origins, *(origin._device(0) for origin in origins), *targets, *paths)
    planner: MeshPlanner | None = mesh._cache.get(key)
    if planner is None:
        moves = [
            plan_move(ShardSpec(target.shape, target.dtype, origin, "R"), target, path)
            for origin, target, path in zip(origins, targets, paths)
        ]
        planner = MeshPlanner(moves, places=True)
        mesh._cache.put(key, planner, weight=mesh.size * len(moves))
    copies = [tensor for tensor, origin in zip(tensors, origins) for _ in origin.positions]
    shards = planner.call(copies, home=home)
    return [shards[its.start : its.stop] for its in planner.writes]
