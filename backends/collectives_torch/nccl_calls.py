"""One rank's part in each operation, on an NCCL communicator.

NCCL reads raw memory, so it gets dense tensors: of bytes for moves, and for reductions of a dtype
that it reduces rightly.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from collectives import Call, Leaf, ReduceOp
from collectives_torch import nccl
from collectives_torch.local import TorchLocal, dense, reinterpreted
from collectives_torch.names import torch_dtype
from collectives_torch.nccl_communicator import NcclCommunicator
from collectives_torch.writes import announce_write

_OPS: dict[ReduceOp, Any] = {
    ReduceOp.SUM: dist.ReduceOp.SUM,
    ReduceOp.MEAN: dist.ReduceOp.SUM,
    ReduceOp.PROD: dist.ReduceOp.PRODUCT,
    ReduceOp.MAX: dist.ReduceOp.MAX,
    ReduceOp.MIN: dist.ReduceOp.MIN,
    ReduceOp.OR: dist.ReduceOp.MAX,
    ReduceOp.AND: dist.ReduceOp.MIN,
}
_EXTREMES = ReduceOp.MIN, ReduceOp.MAX
_local = TorchLocal()


def why_not(leaf: Leaf) -> str | None:
    if leaf.op in _EXTREMES and _is_float(leaf) and _local.computes(leaf.dtype):
        return None
    if leaf.op and leaf.op not in _OPS:
        return f"NCCL has no {leaf.op.value}"
    return leaf.op and nccl.why_not_reduce(leaf)


def run_leaf(
    group: NcclCommunicator, call: Call, leaf: Leaf, x: Tensor | None, out: Tensor | None
) -> Tensor | None:
    """The result, if this rank gets one. `x` is None on a rank that gives nothing."""
    if x is not None and leaf.op in _EXTREMES and _is_float(leaf):
        extreme = _reduce(group, call, leaf, _ordered(x, leaf.op is ReduceOp.MAX), None)
        return None if extreme is None else _floats(extreme, x.dtype)
    if x is not None and leaf.op:
        return _reduce(group, call, leaf, x, out)
    if call.operation == "broadcast":
        return _broadcast(group, call, leaf, x, out)
    if x is not None and call.operation == "all_gather" and leaf.even:
        if leaf.concat_dim == 0:
            return _gather_equal(group, x, leaf.targets[0].shape, out)
        pieces = list(_gather_equal(group, x, (group.size, *x.shape), None).unbind())
    else:
        pieces = _trade_pieces(group, call, leaf, x)
    if not pieces:
        return None
    if leaf.concat_dim is None:
        return pieces[0].clone()
    if leaf.stack:
        pieces = [piece.unsqueeze(leaf.concat_dim) for piece in pieces]
    return _local.concat(pieces, leaf.concat_dim)


def _is_float(leaf: Leaf) -> bool:
    return torch_dtype(leaf.dtype).is_floating_point


def _ordered(x: Tensor, nan_is_highest: bool) -> Tensor:
    """Integers in the order of these floats, since NCCL's min and max of floats drop NaN."""
    floats, integers = (x, torch.int64) if x.dtype is torch.float64 else (x.float(), torch.int32)
    limits = torch.iinfo(integers)
    keys = _mirrored(floats.resolve_neg().view(integers))
    return keys.masked_fill(floats.isnan(), limits.max if nan_is_highest else limits.min)


def _floats(keys: Tensor, dtype: torch.dtype) -> Tensor:
    wide = torch.float64 if keys.dtype is torch.int64 else torch.float32
    return _local.with_quiet_nans(_mirrored(keys).view(wide).to(dtype))


def _mirrored(bits: Tensor) -> Tensor:
    """A negative float's bits count up as it falls, so turn those round. It is its own inverse."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


def _reduce(
    group: NcclCommunicator, call: Call, leaf: Leaf, x: Tensor, out: Tensor | None
) -> Tensor | None:
    assert leaf.op
    rank, op, dim = group.rank, _OPS[leaf.op], leaf.split_dim
    wide = nccl.widened(x.dtype, leaf.op)
    if dim is not None and leaf.even:
        terms = dense(x.to(wide).movedim(dim, 0))
        total = _room(None if dim else out, (leaf.sizes[0][0], *terms.shape[1:]), wide, x.device)
        options = dist.ReduceScatterOptions()
        options.reduceOp = op
        if total.numel():
            group.call("_reduce_scatter_base", _numbers(total), _numbers(terms), options)
        total = total.movedim(0, dim).contiguous()
    else:
        total = _room(out if dim is None else None, x.shape, wide, x.device).copy_(x)
        if total.numel() and call.operation == "reduce":
            group.call("reduce", _numbers(total), call.root, op)
        elif total.numel():
            group.call("allreduce", _numbers(total), op)
        if dim is not None:
            total = _share_of(total, leaf, 0, rank).clone(memory_format=torch.contiguous_format)
    if rank not in call.receivers:
        return None
    if leaf.op is ReduceOp.MEAN:
        total = _local.divide(total, call.members)
    return _as_given(total.to(x.dtype), out)


def _broadcast(
    group: NcclCommunicator, call: Call, leaf: Leaf, x: Tensor | None, out: Tensor | None
) -> Tensor:
    result = _room(out, leaf.sources[0].shape, torch_dtype(leaf.dtype), group.device)
    if x is not None:
        result.copy_(x)
    if result.numel():
        group.call("broadcast", reinterpreted(result, torch.uint8), call.root)
    return _as_given(result, out)


def _gather_equal(
    group: NcclCommunicator, x: Tensor, shape: tuple[int, ...], out: Tensor | None
) -> Tensor:
    whole = _room(out, shape, x.dtype, x.device)
    if x.numel():
        into, own = reinterpreted(whole, torch.uint8), reinterpreted(x, torch.uint8)
        group.call("_allgather_base", into, own)
    return _as_given(whole, out)


def _trade_pieces(
    group: NcclCommunicator, call: Call, leaf: Leaf, x: Tensor | None
) -> list[Tensor]:
    """Any move, ragged or rooted, as one all-to-all of bytes. Gives this rank's pieces in order."""
    rank, size, dtype, receivers = group.rank, group.size, leaf.dtype, call.receivers
    senders = list(range(size)) if len(leaf.sources) == size else [call.root]
    outgoing = [torch.empty(0, dtype=torch.uint8, device=group.device)] * size
    for peer in receivers:
        if x is not None and (source := senders.index(rank)) in call.senders_to(peer):
            outgoing[peer] = reinterpreted(_share_of(x, leaf, source, peer), torch.uint8)
    shapes = {
        senders[source]: _piece_shape(leaf, source, rank)
        for source in (call.senders_to(rank) if rank in receivers else ())
    }
    lengths = [math.prod(shapes.get(peer, [0])) * dtype.itemsize for peer in range(size)]
    incoming = torch.empty(sum(lengths), dtype=torch.uint8, device=group.device)
    sent = [piece.numel() for piece in outgoing]
    group.call("alltoall_base", incoming, torch.cat(outgoing), lengths, sent)
    arrived = incoming.split(lengths)
    return [reinterpreted(arrived[p], torch_dtype(dtype)).view(s) for p, s in shapes.items()]


def _share_of(x: Tensor, leaf: Leaf, source: int, receiver: int) -> Tensor:
    if leaf.split_dim is None:
        return x
    sizes = leaf.sizes[source]
    return x.narrow(leaf.split_dim, sum(sizes[:receiver]), sizes[receiver])


def _piece_shape(leaf: Leaf, source: int, receiver: int) -> list[int]:
    shape = list(leaf.sources[source].shape)
    if leaf.split_dim is not None:
        shape[leaf.split_dim] = leaf.sizes[source][receiver]
    return shape


def _room(
    out: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """`out`, if NCCL can write it as it is."""
    if out is not None and out.dtype is dtype and out.is_contiguous():
        if not out.is_conj() and not out.is_neg():
            announce_write(out)
            return out.data
    return torch.empty(shape, dtype=dtype, device=device)


def _as_given(result: Tensor, out: Tensor | None) -> Tensor:
    """`out` itself if the result is in its memory, so that nobody copies it there again."""
    if out is None or not result.numel():
        return result
    return out if (out.data_ptr(), out.stride()) == (result.data_ptr(), result.stride()) else result


def _numbers(tensor: Tensor) -> Tensor:
    flat = tensor.view(-1)
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
