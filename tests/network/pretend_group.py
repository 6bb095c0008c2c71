"""A stand-in for `ProcessGroupNCCL` on pretend CUDA devices, with the real one's demands.

gloo moves the data. Both inherit their methods from one class, so arguments meet the real bindings.
The ranks meet as soon as a call is queued, so ranks that queue in different orders hang. Results
land late, on a stream of the group's own, and never if it is aborted first.
"""

import threading
from functools import partialmethod
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from tests.accelerators.pretend_cuda import PretendCuda

_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_DTYPES |= {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
_BITWISE = (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR)


class Work:
    def __init__(self, event, device):
        self._event, self._device = event, device

    def wait(self):
        torch.cuda.current_stream(self._device).wait_event(self._event)

    def is_completed(self):
        """It is by the second time that somebody asks."""
        done = self._event.query()
        self._event.synchronize()
        return done


class PretendGroup:
    """`calls` has the name of each call of this process, `threads` who made them, and `made` each
    of its groups.
    """

    Options = SimpleNamespace
    calls, threads, made = [], set(), []

    def __init__(self, store, rank, size, options):
        own = dist.ProcessGroupGloo._Options()
        own._timeout = options._timeout
        own._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self._gloo = dist.ProcessGroupGloo(store, rank, size, own)
        self._stream, self.ending = torch.cuda.Stream(), None
        self.made.append(self)

    def _call(self, name, *arguments):
        device = self._stream.device
        assert self.ending is None
        assert torch.cuda.current_device() == device.index, "a communicator belongs to one device"
        self.calls.append(name)
        self.threads.add(threading.current_thread().name)
        torch.cuda.current_stream(device).synchronize()
        pairs = []
        with _disable_current_modes():
            copies = tree_map(lambda argument: self._checked(argument, pairs), arguments)
            getattr(self._gloo, name)(*copies).wait()

        def land():  # each call writes its first tensor
            if name != "send" and self.ending != "aborted":
                pairs[0][0].copy_(pairs[0][1])

        self._stream.enqueue(land)
        return Work(self._stream.record_event(), device)

    def _checked(self, argument, pairs):
        if isinstance(argument, torch.Tensor):
            assert argument.device == self._stream.device
            assert argument.dtype in _DTYPES
            assert argument.is_contiguous() and not argument.is_conj() and not argument.is_neg()
            tensor = argument.view(torch.uint8) if argument.dtype is torch.bool else argument
            pairs.append((tensor.detach(), tensor.clone()))
            return pairs[-1][1]
        if isinstance(op := getattr(argument, "reduceOp", argument), dist.ReduceOp.RedOpType):
            assert op not in _BITWISE
        return argument

    allreduce = partialmethod(_call, "allreduce")
    reduce = partialmethod(_call, "reduce")
    broadcast = partialmethod(_call, "broadcast")
    alltoall_base = partialmethod(_call, "alltoall_base")
    _allgather_base = partialmethod(_call, "_allgather_base")
    _reduce_scatter_base = partialmethod(_call, "_reduce_scatter_base")
    send = partialmethod(_call, "send")
    recv = partialmethod(_call, "recv")

    def abort(self):
        self.ending = "aborted"

    def shutdown(self):
        self.ending = "shut down"


def install(count):
    """Gives this process so many pretend GPUs, for good. Those of one index are the same GPU."""
    cuda, patch, run = PretendCuda(count), pytest.MonkeyPatch(), threading.Thread.run

    def run_with_devices(thread):
        torch._C._push_on_torch_dispatch_stack(cuda)
        try:
            run(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    cuda.install(patch)
    patch.setattr(threading.Thread, "run", run_with_devices)
    patch.setattr(dist, "ProcessGroupNCCL", PretendGroup, raising=False)
    patch.setattr(dist, "is_nccl_available", lambda: True)
    patch.setattr(torch.cuda, "is_available", lambda: True)
    patch.setattr(torch.cuda, "is_initialized", lambda: True)
    patch.setattr(torch.cuda, "device_count", lambda: count)
    patch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=index))
    return cuda.__enter__()
