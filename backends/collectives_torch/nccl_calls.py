"""One rank's part in each operation, on a `ProcessGroupNCCL`.

NCCL reads raw memory, so it gets dense tensors: of bytes for moves, and for reductions of a dtype
that it reduces rightly. A `wait` here orders the current stream behind NCCL's, and returns at once.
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
_local = TorchLocal()


def why_not(leaf: Leaf) -> str | None:
    if leaf.op and leaf.op not in _OPS:
        return f"NCCL has no {leaf.op.value}"
    return leaf.op and nccl.why_not_reduce(leaf)


def run_leaf(
    group: Any, call: Call, leaf: Leaf, device: torch.device, x: Tensor | None, out: Tensor | None
) -> Tensor | None:
    """The result, if this rank gets one. `x` is None on a rank that gives nothing."""
    if x is not None and leaf.op:
        return _reduce(group, call, leaf, x, out)
    if call.operation == "broadcast":
        return _broadcast(group, call, leaf, device, x, out)
    if x is not None and call.operation == "all_gather" and leaf.even:
        pieces = _gather_equal(group, x)
    else:
        pieces = _trade_pieces(group, call, leaf, device, x)
    if not pieces:
        return None
    if leaf.concat_dim is None:
        return pieces[0].clone()
    if leaf.stack:
        pieces = [piece.unsqueeze(leaf.concat_dim) for piece in pieces]
    return _local.concat(pieces, leaf.concat_dim)


def _reduce(group: Any, call: Call, leaf: Leaf, x: Tensor, out: Tensor | None) -> Tensor | None:
    assert leaf.op
    rank, op, dim = group.rank(), _OPS[leaf.op], leaf.split_dim
    wide = nccl.widened(x.dtype, leaf.op)
    if dim is not None and leaf.even:
        terms = dense(x.to(wide).movedim(dim, 0))
        total = terms.new_empty((leaf.sizes[0][0], *terms.shape[1:]))
        options = dist.ReduceScatterOptions()
        options.reduceOp = op
        if total.numel():
            group._reduce_scatter_base(_numbers(total), _numbers(terms), options).wait()
        total = total.movedim(0, dim).contiguous()
    else:
        total = _room(out if dim is None else None, x.shape, wide, x.device).copy_(x)
        if total.numel() and call.operation == "reduce":
            group.reduce(_numbers(total), call.root, op).wait()
        elif total.numel():
            group.allreduce(_numbers(total), op).wait()
        if dim is not None:
            total = _share_of(total, leaf, 0, rank).clone(memory_format=torch.contiguous_format)
    if rank not in call.receivers:
        return None
    if leaf.op is ReduceOp.MEAN:
        total = _local.divide(total, call.members)
    return total.to(x.dtype)


def _broadcast(
    group: Any, call: Call, leaf: Leaf, device: torch.device, x: Tensor | None, out: Tensor | None
) -> Tensor:
    result = _room(out, leaf.sources[0].shape, torch_dtype(leaf.dtype), device)
    if x is not None:
        result.copy_(x)
    if result.numel():
        group.broadcast(reinterpreted(result, torch.uint8), call.root).wait()
    return result


def _gather_equal(group: Any, x: Tensor) -> list[Tensor]:
    stack = x.new_empty((group.size(), *x.shape))
    if x.numel():
        into, own = reinterpreted(stack, torch.uint8), reinterpreted(x, torch.uint8)
        group._allgather_base(into, own).wait()
    return list(stack.unbind())


def _trade_pieces(
    group: Any, call: Call, leaf: Leaf, device: torch.device, x: Tensor | None
) -> list[Tensor]:
    """Any move, ragged or rooted, as one all-to-all of bytes. Gives this rank's pieces in order."""
    rank, size, dtype, receivers = group.rank(), group.size(), leaf.dtype, call.receivers
    senders = list(range(size)) if len(leaf.sources) == size else [call.root]
    outgoing = [torch.empty(0, dtype=torch.uint8, device=device)] * size
    for peer in receivers:
        if x is not None and (source := senders.index(rank)) in call.senders_to(peer):
            outgoing[peer] = reinterpreted(_share_of(x, leaf, source, peer), torch.uint8)
    shapes = {
        senders[source]: _piece_shape(leaf, source, rank)
        for source in (call.senders_to(rank) if rank in receivers else ())
    }
    lengths = [math.prod(shapes.get(peer, [0])) * dtype.itemsize for peer in range(size)]
    incoming = torch.empty(sum(lengths), dtype=torch.uint8, device=device)
    sent = [piece.numel() for piece in outgoing]
    group.alltoall_base(incoming, torch.cat(outgoing), lengths, sent).wait()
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


def _numbers(tensor: Tensor) -> Tensor:
    flat = tensor.view(-1)
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
