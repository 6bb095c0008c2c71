"""torch tensors in host memory: NumPy views of them, and pooled storage for large results."""

import ctypes
import mmap
import sys
import weakref
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from collectives import TensorSpec, UnsupportedError, pool
from collectives_torch import modes
from collectives_torch.names import numpy_dtype, torch_dtype

Slot = tuple[np.ndarray, Callable[[], torch.Tensor]]

_CPU = torch.device("cpu")
_HUGE_PAGES_FROM = 4 << 20  # as NumPy does
_use_count = getattr(torch._C, "_storage_Use_Count", None)


class _Window(ctypes.c_char * sys.maxsize):  # type: ignore[misc]
    """Memory from some address on. The array over it has the bounds; this keeps it alive."""

    __slots__ = ("owner",)


def view(tensor: torch.Tensor) -> np.ndarray:
    """The memory of a CPU tensor, whatever its conjugate and negative bits say.

    `Tensor.numpy` would make the caller's storage unresizable for good, and DLPack has no bfloat16
    on NumPy's side.
    """
    if not tensor.is_cpu:
        raise UnsupportedError(f"the host cannot read memory on {tensor.device}.")
    dtype, address = numpy_dtype(tensor.dtype), tensor.data_ptr()
    if not address:
        if tensor.numel() and not tensor._is_zerotensor():
            raise UnsupportedError(f"a {type(tensor).__name__} has no memory to read or write.")
        return np.zeros(tensor.shape, dtype)
    window = _Window.from_address(address)
    window.owner = tensor.untyped_storage()
    if tensor.is_contiguous():
        return np.ndarray(tensor.shape, dtype, window)
    return np.ndarray(tensor.shape, dtype, window, 0, [s * dtype.itemsize for s in tensor.stride()])


def allocator(spec: TensorSpec) -> Callable[[], Slot]:
    """Makes CPU tensors like those of `torch.empty`, in pooled memory if they are large."""
    shape, dtype, nbytes = spec.shape, spec.dtype, spec.nbytes
    # torch parses `size=` a microsecond sooner than a positional shape.
    make = partial(torch.empty, size=shape, dtype=torch_dtype(dtype), device=_CPU)
    if nbytes >= pool.smallest and _use_count:
        make = partial(_pooled, spec, make)

    def allocate() -> Slot:
        if modes.dispatch_modes() or modes.function_modes():
            with modes.hidden():
                address = (tensor := make()).data_ptr()
        else:
            address = (tensor := make()).data_ptr()
        window = _Window.from_address(address if nbytes else 1)  # an empty tensor's is null
        window.owner = tensor
        return np.ndarray(shape, dtype, window), lambda: tensor

    return allocate


def _pooled(spec: TensorSpec, fresh: Callable[[], torch.Tensor]) -> torch.Tensor:
    fills = torch._C._get_deterministic_fill_uninitialized_memory
    if torch.are_deterministic_algorithms_enabled() and fills():  # as `torch.empty` then promises
        return fresh()
    lent: torch.Tensor = pool.lend(_StorageBlock, spec)
    return lent


class _StorageBlock:
    """A storage of torch's own, since no other kind can be resized."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._renew()

    def _renew(self) -> None:
        self._storage = torch.UntypedStorage(self._nbytes, device=_CPU)
        self._address = self._storage.data_ptr()
        self._made_for: tuple[TensorSpec, bool] | None = None
        if self._nbytes >= _HUGE_PAGES_FROM and sys.platform == "linux":
            skip = -self._address % mmap.PAGESIZE
            start, length = ctypes.c_void_p(self._address + skip), self._nbytes - skip
            ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)

    def _counts(self) -> tuple[int, int, int]:
        """Tensors hold the storage in C++; a caller of `untyped_storage()` holds it in Python."""
        assert _use_count
        return (
            _use_count(self._storage._cdata),
            sys.getrefcount(self._storage),
            weakref.getweakrefcount(self._storage),
        )

    def idle(self) -> bool:
        return self._counts() == self._idle_counts

    def lend(self, spec: TensorSpec) -> torch.Tensor:
        if self._altered():
            self._renew()
        wanted = spec, torch.is_inference_mode_enabled()  # which makes another kind of tensor
        if wanted != self._made_for:
            self._template = torch.empty(0, dtype=torch_dtype(spec.dtype), device=_CPU)
            self._template.set_(self._storage, 0, spec.shape)  # type: ignore[call-overload]
            self._made_for, self._idle_counts = wanted, self._counts()
        return self._template.data  # a new tensor, with a version counter of its own

    def _altered(self) -> bool:
        """Whether its last holder resized it, froze its size, or shared it with another process."""
        storage = self._storage
        moved = storage.nbytes() != self._nbytes or storage.data_ptr() != self._address
        return moved or storage.is_shared() or not storage.resizable()
