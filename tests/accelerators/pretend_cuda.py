"""Pretend CUDA devices, with real values, for a torch that has none.

Each tensor is a CPU tensor whose storage carries the name of its pretend device. As on real ones,
a kernel's operands must be on one device, the host cannot read device memory, and a non-blocking
download leaves garbage in its target until the stream that it was queued on is waited for.

Kernels and uploads run at once. The zeros that autograd makes for unused results are on the CPU.
"""

import contextlib
import functools
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from collectives_torch import host

CPU = torch.device("cpu")
_landing = threading.Lock()
_real_device, _real_to = torch.Tensor.device.__get__, torch.Tensor.to


def device_of(tensor):
    return getattr(tensor.untyped_storage(), "pretend_device", None) or _real_device(tensor)


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "pretend_pinned")


def _placed(tensor, device):
    tensor.untyped_storage().pretend_device = device
    return tensor


def _parsed(device):
    device = torch.device(device)
    return torch.device("cuda", 0) if device == torch.device("cuda") else device


class Stream:
    def __init__(self, device=0):
        self.device = torch.device("cuda", device) if isinstance(device, int) else _parsed(device)
        self.downloads = []

    def record_event(self):
        return Event(self.downloads)

    def synchronize(self):
        self.record_event().synchronize()

    def wait_stream(self, other):
        """Kernels run at once here, so there is nothing to wait for."""


class Event:
    def __init__(self, queue):
        self._queue, self._before = queue, len(queue)

    def synchronize(self):
        with _landing:  # a second waiter must not return while the first is still copying
            for position in range(self._before):
                land, self._queue[position] = self._queue[position], lambda: None
                land()


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device, non_blocking):
        ctx.home = device_of(tensor)
        target = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        return target.copy_(tensor, non_blocking)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.home), None, None


class PretendCuda(TorchDispatchMode):
    """`log` has an entry for each crossing of the host, and for each download that lands."""

    def __init__(self, count):
        super().__init__()
        self.count, self.log = count, []
        self._streams = {index: Stream(index) for index in range(count)}

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # it takes seconds to import

    def install(self, patch):
        members = {
            "device": property(device_of),
            "is_cuda": property(lambda tensor: device_of(tensor).type == "cuda"),
            "is_cpu": property(lambda tensor: device_of(tensor).type == "cpu"),
            "to": _to,
            "cpu": lambda tensor: _to(tensor, CPU),
            "new_empty": _factory(torch.Tensor.new_empty),
        }
        for name, member in members.items():
            patch.setattr(torch.Tensor, name, member)
        for name in "empty", "zeros", "tensor":
            patch.setattr(torch, name, _factory(getattr(torch, name)))
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
        patch.setattr(torch.accelerator, "device_count", lambda: self.count)
        patch.setattr(torch.accelerator, "synchronize", lambda d: self._current(d).synchronize())
        patch.setattr(torch.cuda, "current_stream", self._current)
        patch.setattr(torch.cuda, "Stream", Stream)
        patch.setattr(torch.cuda, "stream", self._on_stream)
        patch.setattr(torch.cuda, "_sleep", lambda cycles: None)
        patch.setattr(host, "view", functools.partial(_host_view, host.view))

    def _current(self, device="cuda:0"):
        return self._streams[_parsed(device).index]

    @contextlib.contextmanager
    def _on_stream(self, stream):
        before, self._streams[stream.device.index] = self._current(stream.device), stream
        try:
            yield
        finally:
            self._streams[stream.device.index] = before

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.copy_.default:
            return self._copy(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        devices = {device_of(x) for x in tensors if x.ndim or device_of(x) != CPU}
        if len(devices) > 1:
            raise RuntimeError(f"{func} expected all tensors on one device, but found {devices}")
        results = func(*args, **(kwargs or {}))
        for result in tree_leaves(results) if devices - {CPU} else ():
            if isinstance(result, torch.Tensor):
                _placed(result, *devices)
        return results

    def _copy(self, target, source, non_blocking=False):
        if target.is_cuda == source.is_cuda:
            return target.copy_(source)
        on_gpu, on_host = (source, target) if source.is_cuda else (target, source)
        stream, queued = self._current(on_gpu.device), non_blocking and is_pinned(on_host)
        self.log.append(("down" if source.is_cuda else "up", source.nbytes, stream, queued))
        if target.is_cuda or not queued:
            return target.copy_(source)
        # torch applies a lazy sign to the target at once, and the bytes then land on top of it.
        raw = torch.empty(0, dtype=source.dtype)
        raw.set_(source.untyped_storage(), source.storage_offset(), source.shape, source.stride())
        values = raw.clone()
        target.untyped_storage().fill_(0xAB)

        def land():
            self.log.append(("landed", 0, stream, True))
            target.copy_(values)

        stream.downloads.append(land)
        return target


def _to(tensor, *args, copy=False, non_blocking=False, **kwargs):
    if args and isinstance(args[0], str | torch.device):
        device, args = _parsed(args[0]), args[1:]
        if device != device_of(tensor):
            tensor, copy = _Move.apply(tensor, device, non_blocking), False
    return _real_to(tensor, *args, copy=copy, **kwargs) if args or kwargs or copy else tensor


def _factory(real):
    def make(*args, device=None, pin_memory=False, **kwargs):
        tensor = real(*args, **kwargs)
        if pin_memory:
            tensor.untyped_storage().pretend_pinned = True
        return tensor if device is None else _placed(tensor, _parsed(device))

    return make


def _host_view(real, tensor):
    if tensor.is_cuda:
        raise RuntimeError(f"the host read memory on {tensor.device}")
    return real(tensor)
