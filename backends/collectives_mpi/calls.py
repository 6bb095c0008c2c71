"""MPI's own all_reduce and broadcast, for the large NumPy arrays on which they mean what ours do.

Among three or more ranks, they can use what MPI knows of the network.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from collectives import Call, ReduceOp, empty

_LEAST_BYTES, MOST_BYTES = 1 << 20, 1 << 30  # before MPI 4, a count is an int
# Not every MPI has narrow floats, and its min and max drop NaN. Some saturate narrow integers.
_FLOATS, _INTEGERS = ("float32", "float64"), ("int32", "int64")
_OPS = {
    ReduceOp.SUM: (MPI.SUM, _FLOATS + _INTEGERS),
    ReduceOp.PROD: (MPI.PROD, _FLOATS + _INTEGERS),
    ReduceOp.MEAN: (MPI.SUM, _FLOATS),
    ReduceOp.MIN: (MPI.MIN, _INTEGERS),
    ReduceOp.MAX: (MPI.MAX, _INTEGERS),
}


def why_not(call: Call) -> str | None:
    if call.operation not in ("all_reduce", "broadcast") or call.members < 3:
        return "MPI's own collective would be no faster"
    for leaf in call.leaves:
        if any(device.backend != "numpy" for device in leaf.devices):
            return "MPI's own collectives take NumPy arrays"
        if not _LEAST_BYTES <= leaf.sources[0].nbytes <= MOST_BYTES:
            return "an array is too small or too large for MPI's own collective"
        if leaf.op and leaf.dtype.name not in _OPS.get(leaf.op, (None, ()))[1]:
            return f"MPI has no such {leaf.op.value} of {leaf.dtype}"
    return None


def run(
    comm: MPI.Intracomm,
    wait: Callable[[MPI.Request, float | None], None],
    call: Call,
    arrays: Sequence[Any],
    outs: Sequence[Any],
    timeout: float | None,
) -> list[Any]:
    results = []
    for leaf, x, out in zip(call.leaves, arrays or [None] * len(outs), outs):
        # MPI would take Fortran order too, and add it to a peer's rows.
        dense = type(out) is np.ndarray and out.flags.carray and out.dtype.isnative
        result = out if dense else empty(leaf.sources[0].shape, leaf.dtype, "numpy")
        if x is not None and x is not result:
            result[...] = x
        if leaf.op:
            wait(comm.Iallreduce(MPI.IN_PLACE, result, _OPS[leaf.op][0]), timeout)
        else:
            wait(comm.Ibcast(result.reshape(-1).view(np.uint8), call.root), timeout)
        if leaf.op is ReduceOp.MEAN:
            with np.errstate(all="ignore"):
                result /= call.members
        results.append(result)
    return results
