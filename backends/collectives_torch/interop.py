"""Between sharded tensors and torch's `DTensor`. No shard is copied."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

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

__all__ = ["from_dtensor", "to_dtensor"]

_OP_NAMES = {
    ReduceOp.SUM: "sum",
    ReduceOp.MEAN: "avg",
    ReduceOp.PROD: "product",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
}


def from_dtensor(tensor: DTensor, mesh: Mesh | Group) -> ShardedTensor:
    """The sharded tensor that shares its shard with a DTensor. All ranks of its mesh call this.

    Pass a group whose ranks are torch.distributed's, or else a mesh of the DeviceMesh's shape with
    the same processes in the same places. DTensor's uneven splits are kept, as explicit sizes.
    """
    if isinstance(tensor, DTensor) and not isinstance(mesh, Mesh):
        theirs = tensor.device_mesh
        ranks, names = theirs.mesh.flatten().tolist(), theirs.mesh_dim_names
        named = names and all(name.isidentifier() for name in names)
        mesh = Mesh(theirs.shape, names=names if named else None, group=mesh, ranks=ranks)
    with _on_every_rank("from_dtensor", mesh if isinstance(mesh, Mesh) else None):
        if not (isinstance(tensor, DTensor) and isinstance(mesh, Mesh)):
            raise UnsupportedError(
                f"from_dtensor: it takes a DTensor, but got {type(tensor).__name__}."
            )
        placements = list(map(_our_placement, tensor.placements))
        _check_meshes("from_dtensor", mesh, tensor.device_mesh, placements)
        _check_gradient("from_dtensor", tensor, placements)
        _check_shard(tensor, _chunked(ShardSpec(tensor.shape, tensor.dtype, mesh, placements)))
    # Here the gradients of replicas add up, and each term of a sum gets the whole gradient.
    flipped = {Replicate(): dtensor.Partial(), Partial(): dtensor.Replicate()}
    gradient = [flipped.get(ours, its) for ours, its in zip(placements, tensor.placements)]
    local = tensor.to_local(grad_placements=gradient)
    if hasattr(local, "wait"):
        local = _Awaited.apply(local)  # type: ignore[no-untyped-call]
    shards = [local] * len(mesh.positions)
    return from_shards(shards, mesh, placements, shape=tensor.shape, dtype=tensor.dtype)


def to_dtensor(x: ShardedTensor, device_mesh: DeviceMesh) -> DTensor:
    """The DTensor on `device_mesh` that shares its shard with `x`.

    All ranks of its mesh call this. An uneven split must be DTensor's own, which is
    `torch.chunk`'s. The error gives the placements to redistribute to.
    """
    if not isinstance(x, ShardedTensor):
        raise UnsupportedError(f"to_dtensor: it takes a ShardedTensor, not {type(x).__name__}.")
    with _on_every_rank("to_dtensor", x.mesh):
        _check_meshes("to_dtensor", x.mesh, device_mesh, x.placements)
        chunked = _chunked(x.spec)
        if chunked != x.spec:
            raise UnsupportedError(
                f"to_dtensor: DTensor cannot hold the uneven splits of {x.spec}, since it cuts as "
                f'torch.chunk does. Call .redistribute("{chunked.placements}") first.'
            )
        placements = list(map(_their_placement, x.placements))
        kind = device_mesh.device_type
        (shard,) = x.shards or [torch.empty(0, dtype=torch_dtype(x.dtype), device=kind)]
        if not isinstance(shard, torch.Tensor) or shard.device.type != kind:
            raise MismatchError(
                f"to_dtensor: the shard is on {device_of(shard)}, but the DeviceMesh is on "
                f"torch:{kind}. Redistribute to a mesh of those devices."
            )
        _check_gradient("to_dtensor", shard, x.placements)
    if shard.requires_grad and torch.is_grad_enabled():
        # DTensor gives every replica the whole gradient, and here they add up.
        sizes = (size for size, each in zip(x.mesh.shape, x.placements) if each == Replicate())
        replicas, shard = math.prod(sizes), shard.view_as(shard)
        shard.register_hook(lambda gradient: gradient / replicas)
    strides = torch.empty(x.shape, device="meta").stride()
    return DTensor.from_local(
        shard, device_mesh, placements, shape=torch.Size(x.shape), stride=strides
    )


class _Awaited(torch.autograd.Function):
    """The result of a collective that may be under way. Its own `wait` would cut the graph."""

    @staticmethod
    def forward(ctx: Any, pending: Any) -> Any:
        return pending.wait().detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return gradients


@contextmanager
def _on_every_rank(operation: str, mesh: Mesh | None) -> Iterator[None]:
    """If the block fails on one rank of `mesh`, the others raise too."""
    ranks = sorted(set(mesh.ranks or ())) if mesh and mesh.positions else []
    group = Mesh(-1, group=mesh.group, ranks=ranks).subgroup() if mesh and ranks[1:] else None
    try:
        yield
    except Exception as error:
        if group:
            text = f"rank {ranks[group.rank]} refused: {str(error).removeprefix(f'{operation}: ')}"
            group.all_gather(np.frombuffer(f"{text}\0".encode(), np.uint8))
        raise
    if group and (told := group.all_gather(np.zeros(0, np.uint8)).tobytes()):
        raise MismatchError(f"{operation}: " + told.split(b"\0")[0].decode())


def _check_meshes(
    operation: str, ours: Mesh, theirs: DeviceMesh, placements: Sequence[object]
) -> None:
    here = theirs.get_coordinate()
    held = [ours.coordinates(position) for position in ours.positions]
    if ours.shape != tuple(theirs.shape) or held != ([] if here is None else [tuple(here)]):
        raise MismatchError(
            f"{operation}: this process is at {held} in {ours}, but at {here} in a DeviceMesh of "
            f"shape {tuple(theirs.shape)}. List the same processes in the same order."
        )
    # torch cuts by the place in the DeviceMesh, but scatters and gathers by the rank in a group.
    for axis, (index, placement) in enumerate(zip(here or (), placements)):
        if isinstance(placement, Shard) and theirs.get_local_rank(axis) != index:
            raise MismatchError(
                f"{operation}: along axis {axis} of the DeviceMesh this process is at {index}, but "
                f"it has rank {theirs.get_local_rank(axis)} in that axis's process group, so torch "
                "gives its shard two places. Make a DeviceMesh whose ranks rise along each axis."
            )


def _check_shard(tensor: DTensor, spec: ShardSpec) -> None:
    """Refuse a DTensor whose shard is not the part that `spec` has at this process's position."""
    for dim, axes in tensor._spec.shard_order or ():
        if list(axes) != sorted(axes):
            raise UnsupportedError(
                f"from_dtensor: dim {dim} is split along the axes {axes}, which is not the mesh's "
                "order. Redistribute the DTensor to Replicate first."
            )
    shape = tuple(tensor._local_tensor.shape)
    if spec.mesh.positions and shape != spec.shard_shape():
        raise MismatchError(
            f"from_dtensor: the shard has shape {shape}, but a DTensor of shape {spec.shape} has "
            f"{spec.shard_shape()} here. For splits that are not torch.chunk's, use from_shards."
        )


def _check_gradient(operation: str, tensor: torch.Tensor, placements: Sequence[object]) -> None:
    for each in placements if tensor.requires_grad and torch.is_grad_enabled() else ():
        if isinstance(each, Partial) and each != Partial():
            raise GradientError(
                f"{operation}: DTensor's gradient of {each} is not its adjoint. Redistribute that "
                "axis to Replicate first, or detach it."
            )


def _our_placement(placement: object) -> Replicate | Shard | Partial:
    # Subclasses, such as the strided shards of FSDP over tensor parallelism, mean something else.
    if type(placement) is dtensor.Replicate:
        return Replicate()
    if type(placement) is dtensor.Shard:
        return Shard(placement.dim)
    if type(placement) is dtensor.Partial and placement.reduce_op in _OP_NAMES.values():
        return Partial(placement.reduce_op)
    raise UnsupportedError(
        f"from_dtensor: the placement {placement!r} has no counterpart. Redistribute the DTensor "
        "to plain Shard, Replicate or Partial first."
    )


def _their_placement(placement: Replicate | Shard | Partial) -> dtensor.Placement:
    if isinstance(placement, Replicate):
        return dtensor.Replicate()
    if isinstance(placement, Shard):
        return dtensor.Shard(placement.dim)
    if placement.op not in _OP_NAMES:
        raise UnsupportedError(
            f"to_dtensor: DTensor has no {placement}. Redistribute that axis to R first."
        )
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
