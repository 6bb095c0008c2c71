"""The `nccl` engine: `torch.cuda.nccl`, for one process with a tensor on each of several GPUs.

That module writes raw memory and checks little, so each call here gives it dense tensors of a dtype
that it reduces rightly, and new outputs. Work goes on each device's current stream.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.cuda import nccl

from collectives import Call, Declined, Engine, Leaf, ReduceOp, Weights
from collectives_torch.local import TorchLocal, dense, reinterpreted
from collectives_torch.names import torch_device, torch_dtype

# NCCL's own numbers. Its average is not used: it rounds 1/n first, and wraps integer sums.
_SUM, _PROD, _MAX, _MIN = range(4)
_CODES = {
    ReduceOp.SUM: _SUM,
    ReduceOp.MEAN: _SUM,
    ReduceOp.PROD: _PROD,
    ReduceOp.MAX: _MAX,
    ReduceOp.MIN: _MIN,
    ReduceOp.OR: _MAX,
    ReduceOp.AND: _MIN,
}
# The communicator cache has no lock, and calls on one device must not interleave.
_one_at_a_time = threading.Lock()
_local = TorchLocal()


class NcclEngine(Engine):
    name = "nccl"
    takes_host_memory = False
    priority = -10
    backends = ("torch",)
    operations = ("all_reduce", "reduce", "reduce_scatter", "all_gather", "broadcast")
    reductions = tuple(_CODES)
    options = ("weights",)

    def prepare(self, call: Call) -> Callable[..., list[Tensor]] | Declined:
        leaf = call.leaf
        members = leaf.targets if call.operation == "broadcast" else leaf.sources
        if any(device.kind != "cuda" for device in leaf.devices):
            return Declined("not all members are on CUDA devices")
        if not hasattr(torch._C, "_nccl_all_reduce"):  # `is_available` would warn
            return Declined("this build of torch has no NCCL")
        if len({member.device for member in members}) < len(members):
            return Declined("two members share a GPU")
        if leaf.sources[0].size == 0:
            return Declined("the members are empty")
        if call.operation == "broadcast" and len(members) == 1:
            return Declined("one copy is not worth a communicator")
        if leaf.op and (reason := why_not_reduce(leaf)):
            return Declined(reason)
        if leaf.op:
            return partial(_reduce, call)
        return partial(_broadcast if call.operation == "broadcast" else _all_gather, leaf)


def _reduce(call: Call, tensors: Sequence[Tensor], weights: Weights | None = None) -> list[Tensor]:
    leaf, dtype = call.leaf, torch_dtype(call.leaf.dtype)
    assert leaf.op is not None
    code, dim, wide = _CODES[leaf.op], leaf.split_dim, widened(dtype, leaf.op)
    terms = [tensor.detach().to(wide) for tensor in tensors]
    if weights:
        terms = [x * w if w else torch.zeros_like(x) for x, w in zip(terms, weights.factors)]
    terms = [dense(x if dim is None else x.movedim(dim, 0)) for x in terms]
    shape = terms[0].shape if dim is None else (leaf.sizes[0][0], *terms[0].shape[1:])
    totals = [terms[member].new_empty(shape) for member in call.receivers]
    inputs, outputs = list(map(_as_nccl_reduces, terms)), list(map(_as_nccl_reduces, totals))

    # Each order of devices costs a communicator for good, so sort where order is free.
    order = sorted(range(call.members), key=lambda i: leaf.sources[i].device.index or 0)
    with _one_at_a_time:
        if call.operation == "reduce_scatter":
            nccl.reduce_scatter(inputs, outputs, op=code)
        elif call.operation == "reduce":
            root = order.index(call.root)
            nccl.reduce([inputs[i] for i in order], outputs[0], root=root, op=code)
        else:
            nccl.all_reduce([inputs[i] for i in order], [outputs[i] for i in order], op=code)

    if leaf.op is ReduceOp.MEAN:
        totals = [_local.divide(x, weights.total if weights else call.members) for x in totals]
    return [(x if dim is None else x.movedim(0, dim).contiguous()).to(dtype) for x in totals]


def _all_gather(leaf: Leaf, tensors: Sequence[Tensor]) -> list[Tensor]:
    stacks = [x.new_empty((len(tensors), *x.shape)) for x in tensors]
    inputs, outputs = list(map(_as_bytes, tensors)), list(map(_as_bytes, stacks))
    with _one_at_a_time:
        nccl.all_gather(inputs, outputs)
    shape, dim = leaf.targets[0].shape, leaf.concat_dim or 0
    return [stack.movedim(0, dim).contiguous().view(shape).detach() for stack in stacks]


def _broadcast(leaf: Leaf, tensors: Sequence[Tensor]) -> list[Tensor]:
    (source,), home = tensors, leaf.sources[0].device
    results = {
        target.device: _local.copy(source.detach(), home)
        if target.device is home
        else source.new_empty(target.shape, device=torch_device(target.device))
        for target in leaf.targets
    }
    others = sorted(set(results) - {home}, key=lambda device: device.index or 0)
    buffers = [_as_bytes(source), *(_as_bytes(results[device]) for device in others)]
    with _one_at_a_time:
        nccl.broadcast(buffers, root=0)  # up to torch 2.13, any root means member 0
    return list(results.values())


def widened(dtype: torch.dtype, op: ReduceOp) -> torch.dtype:
    """What NCCL reduces in: sums of halves overflow on the way, and it has no 16-bit integers."""
    if dtype is torch.float16 or (dtype is torch.bfloat16 and op is ReduceOp.MEAN):
        return torch.float32
    return torch.int32 if dtype is torch.int16 else dtype


def why_not_reduce(leaf: Leaf) -> str | None:
    dtype = torch_dtype(leaf.dtype)
    if not _local.computes(leaf.dtype):
        return f"NCCL cannot reduce {leaf.dtype}"
    if dtype.is_floating_point:
        return "NCCL's min and max drop NaN" if leaf.op in (ReduceOp.MIN, ReduceOp.MAX) else None
    if dtype.is_complex:
        return "NCCL has no complex product" if leaf.op is ReduceOp.PROD else None
    if leaf.op is ReduceOp.MEAN:
        return "NCCL's mean of integers wraps"
    if dtype is not torch.bool and leaf.op in (ReduceOp.AND, ReduceOp.OR):
        return "NCCL has no bitwise reductions"
    return None


def _as_bytes(tensor: Tensor) -> Tensor:
    return reinterpreted(tensor.detach(), torch.uint8)


def _as_nccl_reduces(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
