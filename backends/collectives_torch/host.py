"""torch tensors in host memory: NumPy views of them, and pooled storage for large results."""

import ctypes
import mmap
import sys
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from collectives import TensorSpec, pool
from collectives_torch.names import numpy_dtype, torch_dtype

_CPU = torch.device("cpu")
_HUGE_PAGES_FROM = 4 << 20  # as NumPy does
_use_count = getattr(torch._C, "_storage_Use_Count", None)


class _Export:
    __slots__ = ("__array_interface__", "storage")
    __array_interface__: dict[str, Any]
    storage: torch.UntypedStorage


def view(tensor: torch.Tensor) -> NDArray[Any]:
    """The memory of a CPU tensor, whatever its conjugate and negative bits say.

    `Tensor.numpy` would make the caller's storage unresizable for good, and DLPack has no bfloat16
    on NumPy's side.
    """
    dtype, address = numpy_dtype(tensor.dtype), tensor.data_ptr()
    if not address:
        return np.zeros(tensor.shape, dtype)
    size = dtype.itemsize
    export = _Export()
    export.storage = tensor.untyped_storage()
    export.__array_interface__ = {
        "version": 3,
        "data": (address, False),
        "shape": tensor.shape,
        "typestr": f"|V{size}",
        "strides": None if tensor.is_contiguous() else tuple([s * size for s in tensor.stride()]),
    }
    return np.asarray(export).view(dtype)


def empty(spec: TensorSpec) -> torch.Tensor:
    """A CPU tensor like one from `torch.empty`, in pooled memory if it is large."""
    if spec.nbytes >= pool.smallest and _use_count:
        pooled: torch.Tensor = pool.lend(_StorageBlock, spec)
        return pooled
    return torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device=_CPU)


class _StorageBlock:
    """A storage of torch's own, since no other kind can be resized."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._renew()

    def _renew(self) -> None:
        self._storage = torch.UntypedStorage(self._nbytes, device=_CPU)
        self._address = self._storage.data_ptr()
        self._idle_counts = self._counts()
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
        tensor = torch.empty(0, dtype=torch_dtype(spec.dtype), device=_CPU)
        return tensor.set_(self._storage, 0, spec.shape)  # type: ignore[call-overload,no-any-return]

    def _altered(self) -> bool:
        """Whether its last holder resized it, froze its size, or shared it with another process."""
        storage = self._storage
        moved = storage.nbytes() != self._nbytes or storage.data_ptr() != self._address
        return moved or storage.is_shared() or not storage.resizable()
