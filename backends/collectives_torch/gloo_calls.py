"""gloo's own all_reduce and broadcast, for the large host tensors on which they mean what ours do.

They overlap arithmetic with traffic, and spread a broadcast over a tree.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from collectives import Call, Leaf, ReduceOp, empty
from collectives_torch.local import reinterpreted
from collectives_torch.writes import announce_write

_LEAST_BYTES = 1 << 20  # below this, one exchange and a local fold take fewer round trips
# gloo lacks other integers, adds narrow floats without widening, and drops NaN from min and max.
_FLOATS, _INTEGERS = ("float32", "float64"), ("int8", "uint8", "int32", "int64")
_OPS = {
    ReduceOp.SUM: (dist.ReduceOp.SUM, _FLOATS + _INTEGERS),
    ReduceOp.PROD: (dist.ReduceOp.PRODUCT, _FLOATS + _INTEGERS),
    ReduceOp.MEAN: (dist.ReduceOp.SUM, _FLOATS),
    ReduceOp.MIN: (dist.ReduceOp.MIN, _INTEGERS),
    ReduceOp.MAX: (dist.ReduceOp.MAX, _INTEGERS),
}

# (the process group's method, its tensor, its reduction or root, timeout)
_Perform = Callable[[str, torch.Tensor, Any, float | None], None]


def why_not(call: Call) -> str | None:
    if call.operation not in ("all_reduce", "broadcast") or call.members == 1:
        return "gloo's own collective would be no faster"
    for leaf in call.leaves:
        if not {str(device) for device in leaf.devices} <= {"torch:cpu", "numpy"}:
            return "gloo's own collectives take torch and NumPy tensors in host memory"
        if leaf.sources[0].nbytes < _LEAST_BYTES:
            return "small tensors take fewer round trips as messages"
        if leaf.op and leaf.dtype.name not in _OPS.get(leaf.op, (None, ()))[1]:
            return f"gloo has no such {leaf.op.value} of {leaf.dtype}"
    return None


def run(
    perform: _Perform,
    call: Call,
    rank: int,
    tensors: Sequence[Any],
    outs: Sequence[Any],
    timeout: float | None,
) -> list[Any]:
    results = []
    for leaf, x, out in zip(call.leaves, tensors or [None] * len(outs), outs):
        result, tensor = _filled(leaf, rank, x, out)
        if leaf.op:
            perform("allreduce", tensor, _OPS[leaf.op][0], timeout)
        else:
            perform("broadcast", reinterpreted(tensor, torch.uint8), call.root, timeout)
        if leaf.op is ReduceOp.MEAN:
            tensor.div_(call.members)
        results.append(result)
    return results


def _filled(leaf: Leaf, rank: int, x: Any, out: Any) -> tuple[Any, torch.Tensor]:
    """A result that holds `x`, and a tensor on its memory. It is dense: gloo ignores strides."""
    target = leaf.targets[rank]
    result = out if _is_dense(out) else empty(target.shape, target.dtype, target.device)
    if isinstance(result, torch.Tensor):
        announce_write(result)
        tensor = result.data
        if x is not None and x is not result:
            tensor.copy_(x.detach())
        return result, tensor
    if x is not None and x is not result:
        result[...] = x
    return result, torch.from_numpy(result if leaf.op else result.reshape(-1).view(np.uint8))


def _is_dense(out: object) -> bool:
    if isinstance(out, torch.Tensor):
        return out.is_contiguous() and not out.is_conj() and not out.is_neg()
    return type(out) is np.ndarray and out.flags.carray and out.dtype.isnative
