"""torch tensors, on any device."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from collectives import (
    ArgumentError,
    Backend,
    Device,
    DirectAccess,
    GradientError,
    HeldShards,
    Memory,
    TensorSpec,
    UnsupportedError,
)
from collectives_torch import direct, host, modes, streams, writes
from collectives_torch.autograd import TorchAutograd
from collectives_torch.batches import batch_container
from collectives_torch.local import TorchLocal, reinterpreted
from collectives_torch.names import numpy_dtype, our_device, torch_device, torch_dtype
from collectives_torch.readable import check_readable
from collectives_torch.shards import held_shards

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


@lru_cache(maxsize=4096)
def _spec(shape: torch.Size, dtype: torch.dtype, device: torch.device, needs: bool) -> TensorSpec:
    if device.type == "meta":
        raise UnsupportedError(
            "it is on the meta device, so it has no values. Load some, as a module's "
            "load_state_dict(..., assign=True) does."
        )
    if str(dtype).startswith("torch.q"):
        raise UnsupportedError("it is quantized. Use .dequantize().")
    return TensorSpec(tuple(shape), numpy_dtype(dtype), our_device(device), needs)


class TorchBackend(Backend):
    name = "torch"
    priority = -10
    raw_dtypes = True
    local = TorchLocal()
    autograd = TorchAutograd()

    def version(self) -> str:
        return str(torch.__version__)

    def owns(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def describe(self, tensor: torch.Tensor) -> TensorSpec:
        try:  # the common case of `check_readable`, in a third of the time
            plain = (
                type(tensor) in _PLAIN_TYPES
                and not modes.active()
                and (shape := tensor.shape) is not None  # a nested tensor raises
                and tensor.is_contiguous()
                and (tensor.is_cpu or tensor.is_cuda)  # elsewhere, a pointer may be no address
                and (address := tensor.data_ptr())
                and address + tensor.nbytes
                <= (storage := tensor.untyped_storage()).data_ptr() + storage.nbytes()
            )
        except RuntimeError:
            check_readable(tensor)  # which says why, unless a signal handler raised this
            raise
        if not plain:
            check_readable(tensor)
            shape = tensor.shape
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            raise GradientError("it has a forward-mode tangent, which would be lost. Use backward.")
        needs = tensor.requires_grad and torch.is_grad_enabled()
        return _spec(shape, tensor.dtype, tensor.device, needs)

    def devices(self) -> list[Device]:
        found = [Device("torch", "cpu")]
        if accelerator := torch.accelerator.current_accelerator(check_available=True):
            count = torch.accelerator.device_count()
            found += [Device("torch", accelerator.type, index) for index in range(count)]
        return found

    def parse_device(self, value: object) -> Device | None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if isinstance(value, str) and accelerator and value == f"torch:{accelerator.type}":
            value = torch.device(accelerator.type)
        if not isinstance(value, torch.device):
            return None
        if value.index is None and accelerator and value.type == accelerator.type:
            value = torch.device(value.type, torch.accelerator.current_device_index())
        device = our_device(value)
        if not device.on_host and device not in (known := self.devices()):
            raise ArgumentError(
                f"there is no device '{device}'. torch has {', '.join(map(str, known))}."
            )
        return device

    def container(self, kind: type) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
        return batch_container(kind)

    def shards(self, tensor: torch.Tensor) -> HeldShards | None:
        return held_shards(tensor)

    def check_result(self, spec: TensorSpec) -> None:
        if modes.active():
            modes.check()
        dtype = torch_dtype(spec.dtype)
        if spec.device.kind == "mps" and dtype in (torch.float64, torch.complex128):
            raise UnsupportedError(
                f"{spec.device} has no {spec.dtype}. Narrow it first, or give a collective dtype=."
            )

    def same_bits(self, a: torch.Tensor, b: torch.Tensor) -> bool:
        if a.is_cpu:
            return super().same_bits(a, b)
        return torch.equal(*(reinterpreted(x.detach(), torch.uint8) for x in (a, b)))

    def synchronize(self, device: Device) -> None:
        if not device.on_host:
            torch.accelerator.synchronize(torch_device(device))

    def thread_state(self) -> Callable[[], AbstractContextManager[object]]:
        inference, recording = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        current, obstacle = streams.current_streams(), modes.obstacle()

        @contextmanager
        def same_state() -> Iterator[None]:
            streams.adopt(current)
            with (
                torch.inference_mode(inference),
                torch.set_grad_enabled(recording),
                modes.carrying(obstacle),
            ):
                yield

        return same_state

    def save_generators(self) -> Callable[[], None]:
        with modes.hidden():
            states = [(generator, generator.get_state()) for generator in _generators()]

        def restore() -> None:
            with modes.hidden():
                for generator, state in states:
                    generator.set_state(state)

        return restore

    def seed_generators(self, seed: int) -> None:
        for generator in _generators():
            generator.manual_seed(seed)

    def to_host(self, tensor: torch.Tensor) -> np.ndarray:
        if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        return host.view(tensor)

    def start_download(self, tensor: torch.Tensor) -> Callable[[], np.ndarray]:
        if not tensor.is_cuda:
            return super().start_download(tensor)
        # torch would apply a lazy sign on the host, before the copy has landed there.
        source = tensor.detach().resolve_conj().resolve_neg()
        staging = _pinned(tensor.shape, tensor.dtype).copy_(source, non_blocking=True)
        copied = torch.cuda.current_stream(tensor.device).record_event()

        def wait() -> np.ndarray:
            copied.synchronize()
            return host.view(staging)

        return wait

    def from_host(self, array: np.ndarray, device: Device) -> torch.Tensor:
        staging, finish = self.allocator(TensorSpec(array.shape, array.dtype, device))()
        staging[...] = array
        return finish()

    def allocator(self, spec: TensorSpec) -> Callable[[], host.Slot]:
        on_host, device = host.allocator(spec), torch_device(spec.device)

        def through_host() -> host.Slot:
            array, finish = on_host()
            return array, lambda: finish().to(device)

        def through_pinned_memory() -> host.Slot:
            # torch keeps pinned memory until the current stream has read it.
            staging = _pinned(spec.shape, torch_dtype(spec.dtype))
            return host.view(staging), lambda: staging.to(device, non_blocking=True)

        if spec.device.on_host:
            return on_host
        return through_pinned_memory if device.type == "cuda" else through_host

    def watch(self, tensor: torch.Tensor) -> Callable[[], bool] | None:
        return writes.watch(tensor)

    def check_writable(self, tensor: torch.Tensor) -> None:
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            raise UnsupportedError(
                "it is an inference tensor, which only inference_mode may write. Pass a clone, or "
                "make the call under torch.inference_mode()."
            )
        if tensor._is_zerotensor():
            raise UnsupportedError("it is one of autograd's read-only zeros. Pass a clone.")

    def write(self, out: torch.Tensor, value: torch.Tensor) -> None:
        writes.announce_write(out)
        if (dtype := numpy_dtype(out.dtype)).names:  # torch may have no copy for it
            bits = torch_dtype(np.dtype(f"i{dtype.itemsize}"))
            out, value = out.view(bits), value.view(bits)
        out.data.copy_(value)

    def writable_view(self, out: torch.Tensor) -> np.ndarray | None:
        if not out.is_cpu or out.is_conj() or out.is_neg():
            return None
        writes.announce_write(out)
        return host.view(out)

    def direct_access(self, kind: type | None, spec: TensorSpec) -> DirectAccess | None:
        plain = kind is None or kind in _PLAIN_TYPES
        return direct.direct_access(torch_dtype(spec.dtype)) if plain else None

    def memory(self, tensor: torch.Tensor) -> Memory | None:
        size = tensor.itemsize
        strides = tuple([s * size for s in tensor.stride()])
        signs = tensor.is_conj(), tensor.is_neg()
        encoding = signs if any(signs) else None
        if not (tensor.is_cpu or tensor.is_cuda):  # on MPS, a pointer is a buffer's handle
            offset = (1 + int(tensor.storage_offset())) * size
            return Memory(offset, strides, tensor.untyped_storage()._cdata, encoding)
        return Memory(address, strides, None, encoding) if (address := tensor.data_ptr()) else None


def _generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]  # none until CUDA is started


def _pinned(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    streams.refuse_capture()
    with modes.hidden():
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
