"""A stand-in for the C++ half of `torch.cuda.nccl`, with the real one's checks and quirks.

The Python half, with its defaults, is torch's own and runs on top of this.
"""

import functools
import threading
import time

import ml_dtypes
import numpy as np
import torch

from collectives import as_dtype
from tests.accelerators.pretend_streams import enqueue_on_all

_NATIVE = {"float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64"}
_AS_BYTES = {"bool", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"}
_FOLDS = [np.add, np.multiply, np.fmax, np.fmin, np.add]  # fmax and fmin drop NaN
_AVERAGE = 4


def _memory(tensor):
    """The raw elements, whatever the tensor's lazy signs and its autograd history say."""
    name = as_dtype(tensor.dtype).name
    if not tensor.numel():
        return np.empty(0, np.uint8)
    raw = np.ctypeslib.as_array(
        (np.ctypeslib.as_ctypes_type(np.uint8) * tensor.nbytes).from_address(tensor.data_ptr())
    )
    return raw if name in _AS_BYTES else raw.view(getattr(ml_dtypes, name, name))


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _check(inputs, outputs, gathered=1, scattered=1, op=0):
    """An output is None where the member has none. Shapes are not compared; counts are."""
    _require(op in range(len(_FOLDS)), "invalid argument")
    _require(inputs, "there are no inputs")
    _require(len(inputs) == len(outputs), "inputs and outputs differ in length")
    _require(len({x.device for x in inputs}) == len(inputs), "a device comes twice")
    for given, taken in zip(inputs, outputs):
        for tensor in [given] if taken is None else [given, taken]:
            _require(tensor.is_cuda, "a tensor is not on a CUDA device")
            _require(tensor.dtype == inputs[0].dtype, "the dtypes differ")
            name = as_dtype(tensor.dtype).name
            _require(name in _NATIVE | _AS_BYTES, f"Unconvertible NCCL type {name}")
            _require(tensor.is_contiguous(), "a tensor is not contiguous")
        _require(given.numel() == inputs[0].numel(), "the inputs differ in size")
        if taken is not None:
            _require(taken.device == given.device, "an output is not on its input's device")
            _require(taken.numel() * scattered == given.numel() * gathered, "an output's size")


def _fold(inputs, op):
    """Around the ring from member 1, so not in the reference's order, rounding at each step."""
    terms = list(map(_memory, [*inputs[1:], inputs[0]]))
    dtype, count = terms[0].dtype, len(terms)
    with np.errstate(all="ignore"):
        if op == _AVERAGE and dtype.kind in "iu":
            return np.trunc(functools.reduce(np.add, terms) / count).astype(dtype)
        if op == _AVERAGE:
            terms = [term * dtype.type(1 / count) for term in terms]
        return functools.reduce(_FOLDS[op], terms).copy()


class PretendNccl:
    """`calls` has each call's name, and `communicators` each order of devices ever used."""

    def __init__(self):
        self.calls, self.communicators = [], set()
        self._busy = threading.Lock()

    def install(self, patch):
        for name in "all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter":
            entry = functools.partial(self._enter, name)
            patch.setattr(torch._C, f"_nccl_{name}", entry, raising=False)

    def _enter(self, name, inputs, *arguments):
        *arguments, streams, communicators = arguments
        _require(streams is None, "torch would not order these streams after the current ones")
        _require(communicators is None, "these are not communicators")
        _require(self._busy.acquire(blocking=False), "two threads are in NCCL at once")
        try:
            time.sleep(1e-4)  # the real one releases the GIL too
            streams = [torch.cuda.current_stream(x.device) for x in inputs if x.is_cuda]
            work = getattr(self, f"_{name}")(list(inputs), *arguments)
            next(work)  # the checks
            enqueue_on_all(streams, lambda: next(work, None))
            self.calls.append(name)
            self.communicators.add(tuple(x.device.index for x in inputs))
        finally:
            self._busy.release()

    def _all_reduce(self, inputs, outputs, op):
        _check(inputs, outputs, op=op)
        yield
        total = _fold(inputs, op)
        for output in outputs:
            _memory(output)[:] = total

    def _reduce(self, inputs, output, root, op):
        _require(root in range(len(inputs)), "invalid root")
        _check(inputs, [output if i == root else None for i in range(len(inputs))], op=op)
        yield
        _memory(output)[:] = _fold(inputs, op)

    def _broadcast(self, inputs, root):
        _require(root in range(len(inputs)), "invalid root")
        _check(inputs, inputs)
        yield
        for tensor in inputs:
            _memory(tensor)[:] = _memory(inputs[0])  # the root is checked, and then ignored

    def _all_gather(self, inputs, outputs):
        _check(inputs, outputs, gathered=len(inputs))
        yield
        whole = np.concatenate(list(map(_memory, inputs)))
        for output in outputs:
            _memory(output)[:] = whole

    def _reduce_scatter(self, inputs, outputs, op):
        _check(inputs, outputs, scattered=len(inputs), op=op)
        yield
        for output, block in zip(outputs, np.split(_fold(inputs, op), len(inputs))):
            _memory(output)[:] = block
