"""NumPy arrays and scalars."""

import sys
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collectives import Backend, Device, Memory, TensorSpec, UnsupportedError, as_dtype

_DEVICE = Device("numpy")


@lru_cache(maxsize=4096)
def _spec(shape: tuple[int, ...], dtype: np.dtype[Any]) -> TensorSpec:
    return TensorSpec(shape, as_dtype(dtype), _DEVICE)


class NumpyBackend(Backend):
    name = "numpy"
    priority = -10

    def version(self) -> str:
        return np.__version__

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray | np.generic)

    def describe(self, tensor: NDArray[Any]) -> TensorSpec:
        if type(tensor) is not np.ndarray and "numpy.ma" in sys.modules and np.ma.isMA(tensor):
            raise UnsupportedError("it is a masked array, whose mask would be lost. Use .filled().")
        return _spec(tensor.shape, tensor.dtype)

    def to_host(self, tensor: NDArray[Any]) -> NDArray[Any]:
        dtype = tensor.dtype
        if type(tensor) is np.ndarray and dtype.isnative:
            return tensor
        return np.asarray(tensor, None if dtype.isnative else dtype.newbyteorder("="))

    def from_host(self, array: NDArray[Any], device: Device) -> NDArray[Any]:
        return array

    def check_writable(self, tensor: NDArray[Any]) -> None:
        if isinstance(tensor, np.generic) or not tensor.flags.writeable:
            raise UnsupportedError(
                "it is read-only. Pass a writable array, or None to get a new one."
            )

    def write(self, out: NDArray[Any], value: NDArray[Any]) -> None:
        np.copyto(np.asarray(out), value)

    def writable_view(self, out: NDArray[Any]) -> NDArray[Any] | None:
        return np.asarray(out) if out.dtype.isnative else None

    def memory(self, tensor: NDArray[Any]) -> Memory | None:
        if isinstance(tensor, np.generic):
            return None
        return Memory(tensor.__array_interface__["data"][0], tensor.strides)
