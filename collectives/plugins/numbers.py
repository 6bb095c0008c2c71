"""The backend of Python numbers, which is always there."""

import numpy as np

from collectives.core.dtypes import Array
from collectives.core.errors import ArgumentError
from collectives.core.numbers import NUMBER_DTYPES, PYTHON, Number
from collectives.core.specs import Device, Tensor, TensorSpec
from collectives.plugins.backend import Backend, Memory

_SPECS = {kind: TensorSpec((), dtype, PYTHON) for kind, dtype in NUMBER_DTYPES.items()}


class NumberBackend(Backend):
    name = PYTHON.backend
    priority = -50  # below NumPy, whose float64 is also a float

    def owns(self, value: object) -> bool:
        return isinstance(value, Number)

    def describe(self, tensor: Number) -> TensorSpec:
        return _SPECS.get(type(tensor)) or next(
            spec for kind, spec in _SPECS.items() if isinstance(tensor, kind)
        )

    def to_host(self, tensor: Number) -> Array:
        try:
            return np.array(tensor, self.describe(tensor).dtype)
        except OverflowError as error:
            raise ArgumentError(f"the Python int {tensor} does not fit in an int64.") from error

    def from_host(self, array: Array, device: Device) -> Tensor:
        """A number again, or a NumPy array where numbers were stacked."""
        return array if array.ndim else array.item()

    def devices(self) -> list[Device]:
        return []

    def memory(self, tensor: Number) -> Memory | None:
        return None
