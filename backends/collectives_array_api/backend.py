"""Arrays of any standard library, in host memory. Its devices read `array_api:LIBRARY:INDEX`."""

import sys
from functools import cache
from typing import Any

import numpy as np

from collectives import ArgumentError, Backend, Device, TensorSpec, UnsupportedError, as_dtype

_DLPACK_CPU = 1
# What libraries raise for an array that DLPack cannot carry; the standard asks for the first.
_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)
_as_dtype = cache(as_dtype)


class ArrayApiBackend(Backend):
    name = "array_api"
    priority = -100  # any other backend that owns a type knows it better

    def __init__(self) -> None:
        self._libraries: dict[str | None, Any] = {}
        # The standard's devices can be compared, but need be neither hashable nor named.
        self._places: dict[str | None, list[Any]] = {}

    def owns(self, value: object) -> bool:
        return hasattr(type(value), "__dlpack__") and hasattr(type(value), "__array_namespace__")

    def describe(self, tensor: Any) -> TensorSpec:
        view = self.to_host(tensor)
        device = self._device(tensor.__array_namespace__(), getattr(tensor, "device", None))
        return TensorSpec(view.shape, _as_dtype(view.dtype), device)

    def to_host(self, tensor: Any) -> np.ndarray:
        try:
            if tensor.__dlpack_device__()[0] == _DLPACK_CPU:
                return np.from_dlpack(tensor)
        except _REFUSALS as error:
            raise _unreadable(tensor, f"NumPy cannot read it through DLPack ({error})") from error
        raise _unreadable(tensor, "it is not in host memory")

    def from_host(self, array: np.ndarray, device: Device) -> Any:
        library, place = self._libraries[device.kind], self._places[device.kind][device.index or 0]
        tensor = library.from_dlpack(array)
        return tensor if place is None or tensor.device == place else tensor.to_device(place)

    def devices(self) -> list[Device]:
        return []  # the libraries cannot be listed; `parse_device` finds one by its name

    def parse_device(self, value: object) -> Device | None:
        if not isinstance(value, str):
            return None
        _, name, index, *_ = (*value.split(":", 2), "", "")
        library = self._libraries.get(name) or sys.modules.get(name)
        if library is None or not (
            hasattr(library, "from_dlpack") and self.owns(sample := library.asarray(0))
        ):
            raise ArgumentError(
                f"the device {value!r} names no array library that has been imported. Write it "
                "like 'array_api:array_api_strict', or pass collectives.device_of(x)."
            )
        default = self.describe(sample).device
        known = [self._device(library, place) for place in self._places[default.kind]]
        return (
            next((each for each in known if str(each.index) == index), None) if index else default
        )

    def check_result(self, spec: TensorSpec) -> None:
        """Libraries narrow what they lack without a word, so try one element."""
        try:
            kept = self.to_host(self.from_host(np.zeros(1, spec.dtype), spec.device)).dtype
        except _REFUSALS as error:
            raise _unwritable(spec) from error
        if kept != spec.dtype:
            raise _unwritable(spec)

    def check_writable(self, tensor: Any) -> None:
        if not (hasattr(tensor, "__setitem__") and self.to_host(tensor).flags.writeable):
            super().check_writable(tensor)

    def write(self, out: Any, value: Any) -> None:
        out[...] = value

    def _device(self, library: Any, place: Any) -> Device:
        name = getattr(library, "__name__", type(library).__name__).lower()
        if name not in self._places:
            # Some libraries' arrays have no `device`, and then None is the only place.
            info = place is not None and getattr(library, "__array_namespace_info__", None)
            self._libraries[name] = library
            self._places.setdefault(name, list(info().devices()) if info else [])
        places = self._places[name]
        if place not in places:
            places.append(place)
        return Device(self.name, name, places.index(place), on_host=True)


def _unreadable(tensor: object, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"{cause}, and no plugin knows {type(tensor).__module__}.{type(tensor).__name__}. "
        "Pass one on the CPU in a standard dtype, or install a plugin for its library."
    )


def _unwritable(spec: TensorSpec) -> UnsupportedError:
    usual = {"c": "complex64", "i": "int32", "u": "int32"}.get(spec.dtype.kind, "float32")
    return UnsupportedError(
        f"{spec.device} cannot take {spec.dtype} through DLPack. Cast first, or give a collective "
        f'dtype="{usual}".'
    )
