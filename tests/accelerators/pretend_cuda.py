"""Pretend CUDA devices, with real values, for a torch that has none.

Each tensor is a CPU tensor whose storage carries the name of its pretend device. As on real ones,
a kernel's operands must be on one device, the host cannot read device memory, and each thread has
a current device and current streams. Kernels and copies are queued, and their results hold garbage
until their stream is waited for. So a missing wait gives a wrong value.

Memory is never reused early, so a missing `record_stream` goes unseen. The zeros that autograd
makes for unused results are on the CPU.
"""

import contextlib
import functools
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.accelerators.pretend_streams import Stream, enqueue_on_all

CPU = torch.device("cpu")
_real_device, _real_to = torch.Tensor.device.__get__, torch.Tensor.to
_real_tolist = torch.Tensor.tolist
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _OfThread(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


def device_of(tensor):
    return getattr(tensor.untyped_storage(), "pretend_device", None) or _real_device(tensor)


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "pretend_pinned")


def _placed(tensor, device):
    tensor.untyped_storage().pretend_device = device
    return tensor


def _spoil(tensor):
    """Bytes that are no zero, in any dtype, and a valid bool."""
    tensor.untyped_storage().fill_(1 if tensor.dtype is torch.bool else 0x5B)


def _as_now(tensor):
    """For queued work: the same memory, but a copy of a scalar, which a kernel takes by value."""
    return tensor.clone() if device_of(tensor) == CPU else tensor.detach()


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
    """`log` has an entry for each crossing of the host, and for each download that lands.

    `contexts` are the devices that have been used, or that a thread has selected for good.
    """

    def __init__(self, count):
        super().__init__()
        self.count, self.log, self.contexts, self.capturing = count, [], set(), False
        self._defaults, self._thread = (
            [Stream(torch.device("cuda", index)) for index in range(count)],
            _OfThread(),
        )
        self._streams = list(self._defaults)

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # it takes seconds to import

    def install(self, patch):
        members = {
            "device": property(device_of),
            "is_cuda": property(lambda tensor: device_of(tensor).type == "cuda"),
            "is_cpu": property(lambda tensor: device_of(tensor).type == "cpu"),
            "to": lambda *args, **kwargs: self._to(*args, **kwargs),
            "cpu": lambda tensor: tensor.to(CPU),
            "tolist": lambda tensor: _real_tolist(tensor.cpu()),
            "record_stream": lambda tensor, stream: None,
            "new_empty": self._factory(torch.Tensor.new_empty),
        }
        for name, member in members.items():
            patch.setattr(torch.Tensor, name, member)
        for name in "empty", "zeros", "ones", "tensor":
            patch.setattr(torch, name, self._factory(getattr(torch, name)))
        in_accelerator = {
            "current_accelerator": lambda **_: torch.device("cuda"),
            "current_device_index": lambda: self._thread.device,
            "device_count": lambda: self.count,
            "synchronize": self._synchronize,
        }
        in_cuda = {
            "current_device": lambda: self._thread.device,
            "set_device": self._set_device,
            "device": self._on_device,
            "current_stream": self.current_stream,
            "Stream": self._new_stream,
            "set_stream": self._set_stream,
            "stream": self._on_stream,
            "synchronize": self._synchronize,
            "is_current_stream_capturing": lambda: self.capturing,
            "_sleep": lambda cycles: None,
        }
        for module, functions in (torch.accelerator, in_accelerator), (torch.cuda, in_cuda):
            for name, function in functions.items():
                patch.setattr(module, name, function)
        has_context = self.contexts.__contains__
        patch.setattr(torch._C, "_cuda_hasPrimaryContext", has_context, raising=False)

    def _parsed(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return torch.device("cuda", self._thread.device) if str(device) == "cuda" else device

    def _set_device(self, device):
        self._thread.device = self._parsed(device).index
        self.contexts.add(self._thread.device)

    @contextlib.contextmanager
    def _on_device(self, device):
        before = self._thread.device
        self._set_device(device)
        try:
            yield
        finally:
            self._thread.device = before

    def current_stream(self, device="cuda"):
        index = self._parsed(device).index
        return self._thread.streams.get(index, self._defaults[index])

    def _new_stream(self, device="cuda"):
        self._streams.append(stream := Stream(self._parsed(device)))
        return stream

    def _set_stream(self, stream):
        self._set_device(stream.device)
        self._thread.streams[stream.device.index] = stream

    @contextlib.contextmanager
    def _on_stream(self, stream):
        """As torch's, it selects the thread's earlier device again, even an unused one."""
        befores = self.current_stream(stream.device), self.current_stream()
        self._set_stream(stream)
        try:
            yield
        finally:
            for before in befores:
                self._set_stream(before)

    def _synchronize(self, device="cuda"):
        for stream in self._streams:
            if stream.device == self._parsed(device):
                stream.synchronize()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten.copy_.default:
            return self._copy(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        devices = {device_of(x) for x in tensors if x.ndim or device_of(x) != CPU}
        if len(devices) > 1:
            raise RuntimeError(f"{func} expected all tensors on one device, but found {devices}")
        if not devices - {CPU} or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        return self._kernel(func, args, kwargs, tensors, *devices)

    def _kernel(self, func, args, kwargs, tensors, device):
        stream = self.current_stream(device)
        later_args, later_kwargs = tree_map_only(torch.Tensor, _as_now, (args, kwargs))
        if func._schema.is_mutable and not kwargs.keys() & {"out"}:
            stream.enqueue(lambda: func(*later_args, **later_kwargs))
            return None if not func._schema.returns else args[0]
        at_once = func._schema.is_mutable or _NEEDS_VALUES.intersection(func.tags)
        if at_once:
            stream.synchronize()
        results = func(*args, **kwargs)
        given = {x.untyped_storage()._cdata for x in tensors}
        made = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor)]
        fresh = [_placed(x, device) for x in made if x.untyped_storage()._cdata not in given]
        if at_once or not fresh or "empty" in func.__name__:
            return results
        targets = [x.detach() for x in made]
        for tensor in fresh:
            _spoil(tensor)

        def run():
            values = tree_leaves(func(*later_args, **later_kwargs))
            for target, value in zip(targets, (x for x in values if isinstance(x, torch.Tensor))):
                target.copy_(value)

        stream.enqueue(run)
        return results

    def _copy(self, target, source, non_blocking=False):
        if not (target.is_cuda or source.is_cuda):
            return target.copy_(source)
        streams = [self.current_stream(x.device) for x in (source, target) if x.is_cuda]
        into, values = target.detach(), source.detach()
        if len(streams) == 2:
            enqueue_on_all(list(dict.fromkeys(streams)), lambda: into.copy_(values))
            return target
        (stream,), queued = (
            streams,
            non_blocking and is_pinned(target if source.is_cuda else source),
        )
        self.log.append(("down" if source.is_cuda else "up", source.nbytes, stream, queued))
        if not queued:
            stream.synchronize()
            return target.copy_(source)
        if target.is_cuda:
            _spoil(target)
            stream.enqueue(lambda: into.copy_(values))
            return target
        # torch applies a lazy sign to the target at once, and the bytes then land on top of it.
        raw = torch.empty(0, dtype=source.dtype)
        raw.set_(source.untyped_storage(), source.storage_offset(), source.shape, source.stride())
        _spoil(target)

        def land():
            self.log.append(("landed", 0, stream, True))
            into.copy_(raw)

        stream.enqueue(land)
        return target

    def _to(self, tensor, *args, copy=False, non_blocking=False, **kwargs):
        if args and isinstance(args[0], str | torch.device):
            device, args = self._parsed(args[0]), args[1:]
            if device != device_of(tensor):
                tensor, copy = _Move.apply(tensor, device, non_blocking), False
        return _real_to(tensor, *args, copy=copy, **kwargs) if args or kwargs or copy else tensor

    def _factory(self, real):
        @functools.wraps(real)
        def make(*args, device=None, pin_memory=False, **kwargs):
            tensor = real(*args, **kwargs)
            if pin_memory:
                tensor.untyped_storage().pretend_pinned = True
            if device is not None and (device := self._parsed(device)).type == "cuda":
                self.contexts.add(device.index)
            return tensor if device is None else _placed(tensor, device)

        return make
