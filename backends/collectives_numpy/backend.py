"""NumPy arrays and scalars."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from collectives import (
    Backend,
    Device,
    DirectAccess,
    Memory,
    TensorSpec,
    UnsupportedError,
    as_dtype,
)

_DEVICE = Device("numpy")
_ARITHMETIC = ("__array_ufunc__", "__array_function__", "__add__", "__mul__", "__truediv__")


@lru_cache(maxsize=4096)
def _spec(shape: tuple[int, ...], dtype: np.dtype) -> TensorSpec:
    if dtype.hasobject or dtype.kind == "T":
        raise UnsupportedError(
            f"its dtype {dtype} has no fixed item size. Pass `x.tolist()`, or convert it, as with "
            "x.astype(float)."
        )
    try:
        return TensorSpec(shape, as_dtype(dtype), _DEVICE)
    except UnsupportedError:
        return TensorSpec(shape, dtype if dtype.isnative else dtype.newbyteorder("="), _DEVICE)


@lru_cache(maxsize=256)
def _check_class(kind: type, dtype: np.dtype[np.generic]) -> None:
    """Refuse a subclass whose values mean more than their numbers."""
    if issubclass(kind, np.ma.MaskedArray):
        raise UnsupportedError(
            "it is a masked array, whose mask would be lost. Pass .filled(value), with a value "
            "that has no effect, as 0 in a sum."
        )
    plain = (np.ndarray, dtype.type, np.matrix)  # a matrix's elements are plain, unlike its *
    for name in _ARITHMETIC:
        if all(getattr(kind, name, ()) is not getattr(base, name, ()) for base in plain):
            raise UnsupportedError(
                f"it is a {kind.__name__}, whose own arithmetic would be lost. Bring the members "
                "to one unit or scale, if they have any, and pass np.asarray(x) of each."
            )


class NumpyBackend(Backend):
    name = "numpy"
    priority = -10
    raw_dtypes = True

    def version(self) -> str:
        return np.__version__

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes)

    def save_generators(self) -> Callable[[], None]:
        return partial(np.random.set_state, np.random.get_state(legacy=False))

    def seed_generators(self, seed: int) -> None:
        np.random.seed(seed)

    def describe(self, tensor: np.ndarray) -> TensorSpec:
        spec = _spec(tensor.shape, tensor.dtype)
        kind: type = type(tensor)
        if kind is not np.ndarray and kind is not tensor.dtype.type and tensor.itemsize:
            _check_class(kind, tensor.dtype)
        return spec

    def to_host(self, tensor: np.ndarray) -> np.ndarray:
        dtype = tensor.dtype
        if type(tensor) is np.ndarray and dtype.isnative:
            return tensor
        return np.asarray(tensor, None if dtype.isnative else dtype.newbyteorder("="))

    def from_host(self, array: np.ndarray, device: Device) -> np.ndarray:
        return array

    def check_writable(self, tensor: np.ndarray) -> None:
        if isinstance(tensor, np.generic) or not tensor.flags.writeable:
            raise UnsupportedError(
                "it is read-only. Pass a writable array, or None to get a new one."
            )

    def write(self, out: np.ndarray, value: np.ndarray) -> None:
        np.copyto(np.asarray(out), value)

    def writable_view(self, out: np.ndarray) -> np.ndarray | None:
        return np.asarray(out) if out.dtype.isnative else None

    def direct_access(self, kind: type | None, spec: TensorSpec) -> DirectAccess | None:
        return DirectAccess(spec.dtype) if kind in (None, np.ndarray) else None

    def memory(self, tensor: np.ndarray) -> Memory | None:
        if isinstance(tensor, np.generic):
            return None
        swapped = None if tensor.dtype.isnative else "swapped"
        return Memory(tensor.__array_interface__["data"][0], tensor.strides, encoding=swapped)
