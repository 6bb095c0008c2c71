"""Between sharded tensors and torch's `DTensor`. No shard is copied."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils import _pytree as pytree

from collectives import (
    GradientError,
    Group,
    Mesh,
    MismatchError,
    Partial,
    ReduceOp,
    Replicate,
    Shard,
    ShardedTensor,
    ShardSpec,
    UnsupportedError,
    device_of,
    from_shards,
)
from collectives_torch.names import torch_dtype
from collectives_torch.shards import check_place, nested

__all__ = ["from_dtensor", "to_dtensor"]

_MOST_AXES = 6  # whose orders are all tried
_OP_NAMES = {
    ReduceOp.SUM: "sum",
    ReduceOp.MEAN: "avg",
    ReduceOp.PROD: "product",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
}


def from_dtensor(tensor: Any, mesh: Mesh | Group) -> Any:
    """The sharded tensor that shares its shard with a DTensor. All ranks of its mesh call this.

    Pass a group whose ranks are torch.distributed's, or else a mesh of the DeviceMesh's shape with
    the same processes in the same places. DTensor's uneven splits are kept, as explicit sizes. For
    the strided shards of FSDP over tensor parallelism, the result's mesh has its axes reordered.

    `tensor` may be a tree. Its plain tensors then count as replicated on the mesh of its first
    DTensor, and its other leaves stay as they are.
    """
    if pytree.tree_is_leaf(tensor):
        return _from_one(tensor, mesh)
    first = next((x for x in pytree.tree_leaves(tensor) if isinstance(x, DTensor)), None)

    def convert(leaf: object) -> object:
        if isinstance(leaf, DTensor):
            return _from_one(leaf, mesh)
        if not isinstance(leaf, torch.Tensor):
            return leaf
        ours = _mesh_for(first, mesh)
        shards, placements = [leaf] * len(ours.positions), "R" * len(ours.shape)
        if leaf.requires_grad and torch.is_grad_enabled() and shards and ours.group:
            ranks = sorted(set(ours.ranks or ()))  # so that each gets the whole gradient
            group = Mesh(-1, group=ours.group, ranks=ranks).subgroup()
            shards = [group.replicate(leaf) if group else leaf] * len(shards)
        return from_shards(shards, ours, placements, shape=leaf.shape, dtype=leaf.dtype)

    return pytree.tree_map(convert, tensor)


def _mesh_for(tensor: DTensor | None, mesh: Mesh | Group) -> Mesh:
    if isinstance(mesh, Mesh):
        return mesh
    if tensor is None:
        return Mesh(-1, group=mesh)
    theirs = tensor.device_mesh
    ranks, names = theirs.mesh.flatten().tolist(), theirs.mesh_dim_names
    named = names and all(name.isidentifier() for name in names)
    return Mesh(theirs.shape, names=names if named else None, group=mesh, ranks=ranks)


def _from_one(tensor: object, given: Mesh | Group) -> ShardedTensor:
    mesh = _mesh_for(tensor, given) if isinstance(tensor, DTensor) else given
    with (mesh if isinstance(mesh, Mesh) else Mesh(1)).shared_errors("from_dtensor"):
        if not (isinstance(tensor, DTensor) and isinstance(mesh, Mesh)):
            raise UnsupportedError(f"it takes a DTensor, but got {type(tensor).__name__}.")
        placements = list(map(_our_placement, tensor.placements))
        _check_meshes(mesh, tensor.device_mesh, placements)
        _check_gradient(tensor, placements)
        order = _order_of_splits(tensor)
        mesh, ordered = _transposed(mesh, order), [placements[axis] for axis in order]
        _check_shard(tensor, _chunked(ShardSpec(tensor.shape, tensor.dtype, mesh, ordered)))
    # Here the gradients of replicas add up, and each term of a sum gets the whole gradient.
    flipped = {Replicate(): dtensor.Partial(), Partial(): dtensor.Replicate()}
    gradient = [flipped.get(ours, its) for ours, its in zip(placements, tensor.placements)]
    local = tensor.to_local(grad_placements=gradient)
    if hasattr(local, "wait"):
        local = _Awaited.apply(local)  # type: ignore[no-untyped-call]
    shards = [local] * len(mesh.positions)
    return from_shards(shards, mesh, ordered, shape=tensor.shape, dtype=tensor.dtype)


def to_dtensor(x: Any, device_mesh: DeviceMesh) -> Any:
    """The DTensor on `device_mesh` that shares its shard with `x`.

    All ranks of its mesh call this. An uneven split must be DTensor's own, which is
    `torch.chunk`'s. The error gives the placements to redistribute to.

    `x` may be a tree. Its replicated 0-d tensors, such as counters, then become plain ones, and
    its other leaves stay as they are. A mesh that has only some of the DeviceMesh's named axes
    stands for that part of it.
    """
    if not isinstance(x, ShardedTensor) and pytree.tree_is_leaf(x):
        raise UnsupportedError(f"to_dtensor: it takes a ShardedTensor, not {type(x).__name__}.")

    def convert(leaf: ShardedTensor) -> torch.Tensor:
        made = _to_one(leaf, device_mesh)
        is_counter = not made.ndim and all(each.is_replicate() for each in made.placements)
        return made.to_local() if is_counter and leaf is not x else made

    return pytree.tree_map_only(ShardedTensor, convert, x)


def _to_one(x: ShardedTensor, device_mesh: DeviceMesh) -> DTensor:
    ours, theirs = x.mesh.names or (), device_mesh.mesh_dim_names or ()
    if ours and set(ours) < set(theirs):
        device_mesh = device_mesh[tuple(name for name in theirs if name in ours)]
    with x.mesh.shared_errors("to_dtensor"):
        order = _order_of_axes(x.mesh, device_mesh)
        _check_meshes(_transposed(x.mesh, order), device_mesh, [x.placements[k] for k in order])
        chunked = _chunked(x.spec)
        if chunked != x.spec:
            raise UnsupportedError(
                f"DTensor cannot hold the uneven splits of {x.spec}, since it cuts as "
                f'torch.chunk does. Call .redistribute("{chunked.placements}") first.'
            )
        placements = [_their_placement(x.spec, order[at:]) for at in range(len(order))]
        kind = device_mesh.device_type
        (shard,) = x.shards or [torch.empty(0, dtype=torch_dtype(x.dtype), device=kind)]
        if not isinstance(shard, torch.Tensor) or shard.device.type != kind:
            raise MismatchError(
                f"the shard is on {device_of(shard)}, but the DeviceMesh is on "
                f"torch:{kind}. Redistribute to a mesh of those devices."
            )
        _check_gradient(shard, x.placements)
    if shard.requires_grad and torch.is_grad_enabled():
        # DTensor gives every replica the whole gradient, and here they add up.
        sizes = (size for size, each in zip(x.mesh.shape, x.placements) if each == Replicate())
        replicas, shard = math.prod(sizes), shard.view_as(shard)
        shard.register_hook(lambda gradient: gradient / replicas)
    strides = torch.empty(x.shape, device="meta").stride()
    return DTensor.from_local(
        shard, device_mesh, placements, shape=torch.Size(x.shape), stride=strides
    )


def _order_of_splits(tensor: DTensor) -> list[int]:
    """The mesh's axes, so ordered that those which split one dim do so one after another."""
    order = list(range(tensor.device_mesh.ndim))
    for dim in range(tensor.ndim):
        if (splits := nested(tensor, dim)) is None:
            raise UnsupportedError(
                f"the placements {tensor.placements} give each rank several parts of dim {dim}. "
                "Redistribute the DTensor to Replicate first."
            )
        axes = [split.axis for split in splits]
        for place, axis in zip(sorted(axes), axes):
            order[place] = axis
    return order


def _order_of_axes(ours: Mesh, theirs: DeviceMesh) -> Sequence[int]:
    """For each axis of the DeviceMesh, that of our mesh: by the ranks, or else by the names."""
    axes = range(len(ours.shape))
    if ours.group and ours.ranks and len(axes) == theirs.ndim <= _MOST_AXES:
        ranks = np.array(ours.group.ranks)[list(ours.ranks)].reshape(ours.shape)
        for order in itertools.permutations(axes):
            if np.array_equal(ranks.transpose(order), theirs.mesh):
                return order
    if ours.names and sorted(ours.names) == sorted(theirs.mesh_dim_names or ()):
        return list(map(ours.names.index, theirs.mesh_dim_names or ()))
    return axes


def _transposed(mesh: Mesh, order: Sequence[int]) -> Mesh:
    if list(order) == sorted(order):
        return mesh
    positions = np.arange(mesh.size).reshape(mesh.shape).transpose(order)
    devices, ranks = (x and [x[at] for at in positions.flat] for x in (mesh.devices, mesh.ranks))
    names = mesh.names and [mesh.names[axis] for axis in order]
    return Mesh(positions.shape, devices, names=names, group=mesh.group, ranks=ranks)  # type: ignore[arg-type]


class _Awaited(torch.autograd.Function):
    """The result of a collective that may be under way. Its own `wait` would cut the graph."""

    @staticmethod
    def forward(ctx: Any, pending: Any) -> Any:
        return pending.wait().detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return gradients


def _check_meshes(ours: Mesh, theirs: DeviceMesh, placements: Sequence[object]) -> None:
    here = theirs.get_coordinate()
    held = [ours.coordinates(position) for position in ours.positions]
    if ours.shape != tuple(theirs.shape) or held != ([] if here is None else [tuple(here)]):
        raise MismatchError(
            f"this process is at {held} in {ours}, but at {here} in a DeviceMesh of "
            f"shape {tuple(theirs.shape)}. List the same processes in the same order."
        )
    for axis, placement in enumerate(placements if here else ()):
        if isinstance(placement, Shard):
            check_place(theirs, axis)


def _check_shard(tensor: DTensor, spec: ShardSpec) -> None:
    """Refuse a DTensor whose shard is not the part that `spec` has at this process's position."""
    shape = tuple(tensor._local_tensor.shape)
    if spec.mesh.positions and shape != spec.shard_shape():
        raise MismatchError(
            f"the shard has shape {shape}, but a DTensor of shape {spec.shape} has "
            f"{spec.shard_shape()} here. For splits that are not torch.chunk's, use from_shards."
        )


def _check_gradient(tensor: torch.Tensor, placements: Sequence[object]) -> None:
    for each in placements if tensor.requires_grad and torch.is_grad_enabled() else ():
        if isinstance(each, Partial) and each != Partial():
            raise GradientError(
                f"DTensor's gradient of {each} is not its adjoint. Redistribute that "
                "axis to Replicate first, or detach it."
            )


def _our_placement(placement: object) -> Replicate | Shard | Partial:
    # Other subclasses mean something else.
    if type(placement) is dtensor.Replicate:
        return Replicate()
    if type(placement) is dtensor.Shard or type(placement) is _StridedShard:
        return Shard(placement.dim)
    if type(placement) is dtensor.Partial and placement.reduce_op in _OP_NAMES.values():
        return Partial(placement.reduce_op)
    raise UnsupportedError(
        f"the placement {placement!r} has no counterpart. Redistribute the DTensor "
        "to plain Shard, Replicate or Partial first."
    )


def _their_placement(spec: ShardSpec, axes: Sequence[int]) -> dtensor.Placement:
    """That of the first of `axes`. In the DeviceMesh, the others follow it."""
    placement = spec.placements[axes[0]]
    if isinstance(placement, Replicate):
        return dtensor.Replicate()
    if isinstance(placement, Shard):
        dim, earlier = placement.dim, (axis for axis in axes if axis < axes[0])
        outer = (k for k in earlier if getattr(spec.placements[k], "dim", None) == dim)
        factor = math.prod(spec.mesh.shape[axis] for axis in outer)
        return dtensor.Shard(dim) if factor == 1 else _StridedShard(dim, split_factor=factor)
    if placement.op not in _OP_NAMES:
        raise UnsupportedError(f"DTensor has no {placement}. Redistribute that axis to R first.")
    return dtensor.Partial(_OP_NAMES[placement.op])


def _chunked(spec: ShardSpec) -> ShardSpec:
    """The spec with DTensor's sizes: full chunks first, then what is left, then nothing."""
    blocks = [[length] for length in spec.shape]
    placements = []
    for placement, parts in zip(spec.placements, spec.mesh.shape):
        if isinstance(placement, Shard):
            chunks = ((length, -(-length // parts)) for length in blocks[placement.dim])
            sizes = [max(0, min(full, n - k * full)) for n, full in chunks for k in range(parts)]
            blocks[placement.dim], placement = sizes, Shard(placement.dim, sizes)
        placements.append(placement)
    return ShardSpec(spec.shape, spec.dtype, spec.mesh, placements)
