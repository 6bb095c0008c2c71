"""A stand-in for `ProcessGroupNCCL` on pretend CUDA devices, with the real one's demands.

gloo moves the data. Both inherit their methods from one class, so arguments meet the real bindings.
"""

import contextlib
from functools import partialmethod
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from tests.accelerators.pretend_cuda import PretendCuda

_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_DTYPES |= {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
_BITWISE = (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR)


class PretendGroup:
    """`calls` has the name of each call of this process, and `made` each of its groups."""

    Options = SimpleNamespace
    calls, made, current_device = [], [], None

    def __init__(self, store, rank, size, options):
        own = dist.ProcessGroupGloo._Options()
        own._timeout = options._timeout
        own._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self._gloo = dist.ProcessGroupGloo(store, rank, size, own)
        self.rank, self.size = self._gloo.rank, self._gloo.size
        self._device, self.ending = self.current_device, None
        self.made.append(self)

    def _call(self, name, *arguments):
        assert self.ending is None
        assert self.current_device == self._device, "a communicator belongs to one device"
        self.calls.append(name)
        with _disable_current_modes():
            work = getattr(self._gloo, name)(*map(self._checked, arguments))
        return SimpleNamespace(wait=_disable_current_modes()(work.wait))

    def _checked(self, argument):
        if isinstance(argument, torch.Tensor):
            assert argument.device == self._device
            assert argument.dtype in _DTYPES
            assert argument.is_contiguous() and not argument.is_conj() and not argument.is_neg()
            return argument.view(torch.uint8) if argument.dtype is torch.bool else argument
        if isinstance(op := getattr(argument, "reduceOp", argument), dist.ReduceOp.RedOpType):
            assert op not in _BITWISE
        return argument

    allreduce = partialmethod(_call, "allreduce")
    reduce = partialmethod(_call, "reduce")
    broadcast = partialmethod(_call, "broadcast")
    alltoall_base = partialmethod(_call, "alltoall_base")
    _allgather_base = partialmethod(_call, "_allgather_base")
    _reduce_scatter_base = partialmethod(_call, "_reduce_scatter_base")

    def abort(self):
        self.ending = "aborted"

    def shutdown(self):
        self.ending = "shut down"


@contextlib.contextmanager
def _on_device(device):
    before, PretendGroup.current_device = PretendGroup.current_device, device
    try:
        yield
    finally:
        PretendGroup.current_device = before


def install(count):
    """Gives this process so many pretend GPUs, for good. Those of one index are the same GPU."""
    cuda, patch = PretendCuda(count), pytest.MonkeyPatch()
    cuda.install(patch)
    patch.setattr(dist, "ProcessGroupNCCL", PretendGroup, raising=False)
    patch.setattr(dist, "is_nccl_available", lambda: True)
    patch.setattr(torch.cuda, "is_available", lambda: True)
    patch.setattr(torch.cuda, "device_count", lambda: count)
    patch.setattr(torch.cuda, "device", _on_device)
    patch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=index))
    return cuda.__enter__()
