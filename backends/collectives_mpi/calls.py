"""MPI's own all_reduce and broadcast, for the large NumPy arrays on which they mean what ours do.

Among three or more ranks, they can use what MPI knows of the network.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from collectives import Call, ReduceOp, empty

_LEAST_BYTES, _MOST_BYTES = 1 << 20, 1 << 30  # before MPI 4, a count is an int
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
    if call.operation == "all_reduce" and call.members.bit_count() > 1:
        return "off a power of two, MPI gives some ranks up to three times the payload to send"
    for leaf in call.leaves:
        if any(device.backend != "numpy" for device in leaf.devices):
            return "MPI's own collectives take NumPy arrays"
        if not _LEAST_BYTES <= leaf.sources[0].nbytes <= _MOST_BYTES:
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
        # A collective cannot be cancelled, and writes on after an error. So it never gets `out`.
        result = empty(leaf.sources[0].shape, leaf.dtype, "numpy")
        own = MPI.IN_PLACE
        if leaf.op and _is_dense(x):
            own = x
        elif x is not None:
            result[...] = x
        if leaf.op:
            wait(comm.Iallreduce(own, result, _OPS[leaf.op][0]), timeout)
        else:
            wait(comm.Ibcast(result.reshape(-1).view(np.uint8), call.root), timeout)
        if leaf.op is ReduceOp.MEAN:
            with np.errstate(all="ignore"):
                result /= call.members
        unchanged = not leaf.op and x is not None and x is out
        results.append(out if unchanged else result)
    return results


def _is_dense(array: object) -> bool:
    """MPI would take Fortran order too, and add it to a peer's rows."""
    return type(array) is np.ndarray and array.flags.carray and array.dtype.isnative
