"""Between sharded tensors and torch's `DTensor`. No shard is copied."""

import math
from collections.abc import Sequence
from typing import Any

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
    if not isinstance(tensor, DTensor):
        raise UnsupportedError(
            f"from_dtensor: it takes a DTensor, but got {type(tensor).__name__}."
        )
    theirs = tensor.device_mesh
    if not isinstance(mesh, Mesh):
        ranks, names = theirs.mesh.flatten().tolist(), theirs.mesh_dim_names
        named = names and all(name.isidentifier() for name in names)
        mesh = Mesh(theirs.shape, names=names if named else None, group=mesh, ranks=ranks)
    _check_meshes("from_dtensor", mesh, theirs)
    placements = list(map(_our_placement, tensor.placements))
    _check_gradient("from_dtensor", tensor, placements)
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

    An uneven split must be DTensor's own, which is `torch.chunk`'s. The error gives the placements
    to redistribute to.
    """
    if not isinstance(x, ShardedTensor):
        raise UnsupportedError(f"to_dtensor: it takes a ShardedTensor, not {type(x).__name__}.")
    _check_meshes("to_dtensor", x.mesh, device_mesh)
    chunked = _chunked(x.spec)
    if chunked != x.spec:
        raise UnsupportedError(
            f"to_dtensor: DTensor cannot hold the uneven splits of {x.spec}, since it cuts as "
            f'torch.chunk does. Call .redistribute("{chunked.placements}") first.'
        )
    placements = list(map(_their_placement, x.placements))
    (shard,) = x.shards or [torch.empty(0, dtype=torch_dtype(x.dtype))]
    if not isinstance(shard, torch.Tensor) or shard.device.type != device_mesh.device_type:
        raise MismatchError(
            f"to_dtensor: the shard is on {device_of(shard)}, but the DeviceMesh is on "
            f"torch:{device_mesh.device_type}. Redistribute to a mesh of those devices."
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


def _check_meshes(operation: str, ours: Mesh, theirs: DeviceMesh) -> None:
    here = theirs.get_coordinate()
    held = [ours.coordinates(position) for position in ours.positions]
    if ours.shape != tuple(theirs.shape) or held != ([] if here is None else [tuple(here)]):
        raise MismatchError(
            f"{operation}: this process is at {held} in {ours}, but at {here} in a DeviceMesh of "
            f"shape {tuple(theirs.shape)}. List the same processes in the same order."
        )


def _check_gradient(operation: str, tensor: torch.Tensor, placements: Sequence[Any]) -> None:
    for each in placements if tensor.requires_grad and torch.is_grad_enabled() else ():
        if isinstance(each, Partial) and each != Partial():
            raise GradientError(
                f"{operation}: DTensor's gradient of {each} is not its adjoint. Reduce it first, "
                "or detach it."
            )


def _our_placement(placement: Any) -> Replicate | Shard | Partial:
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
        raise UnsupportedError(f"to_dtensor: DTensor has no {placement}. Reduce it first.")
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
