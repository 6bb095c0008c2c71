"""Between tensors and host arrays: reading the sources, and making room for the results."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import call
from typing import TypeAlias

import numpy as np

from collectives.core.dtypes import Array, DType, accumulator
from collectives.core.specs import Tensor, TensorSpec
from collectives.engines.host.pool import array_maker
from collectives.plugins.backend import Allocator, Backend

Out: TypeAlias = Sequence[Tensor | None] | None


class Reader:
    """Gets tensors of known specs as host arrays of given dtypes, with no copy where it can."""

    def __init__(
        self, backends: Mapping[str, Backend], sources: Sequence[tuple[TensorSpec, DType]]
    ) -> None:
        self._starts: list[Callable[[Tensor], Tensor]] = []
        self._downloads: list[int] = []
        self._casts: list[tuple[int, DType]] = []
        for i, (spec, dtype) in enumerate(sources):
            backend = backends[spec.device.backend]
            self._starts.append(backend.to_host if spec.device.on_host else backend.start_download)
            if not spec.device.on_host:
                self._downloads.append(i)
            if spec.dtype != dtype:
                self._casts.append((i, dtype))

    def read(self, tensors: Sequence[Tensor]) -> list[Array]:
        # Every download starts before any is waited for, so that they overlap.
        arrays = list(map(call, self._starts, tensors))
        for i in self._downloads:
            arrays[i] = arrays[i]()
        for i, dtype in self._casts:
            arrays[i] = cast(arrays[i], dtype)
        return arrays


def cast(array: Array, dtype: DType) -> Array:
    if array.dtype == dtype:  # even this cast would cost a narrow float its NaN payloads
        return array
    with np.errstate(all="ignore"):
        # Widening is exact, and NumPy lacks some casts from one narrow float to another.
        return array.astype(accumulator(array.dtype), copy=False).astype(dtype, copy=False)


class Allocation:
    """Makes room for results of known specs: an array to fill, and a way to finish each."""

    def __init__(self, backends: Mapping[str, Backend], specs: Sequence[TensorSpec]) -> None:
        self._backends = [backends[spec.device.backend] for spec in specs]
        made = {spec: allocator(backends[spec.device.backend], spec) for spec in set(specs)}
        self._allocators = [made[spec] for spec in specs]

    def slots(self, out: Out = None) -> list[tuple[Array, Callable[[], Tensor]]]:
        """One for each spec: in the memory of `out` wherever that can be written directly."""
        if out is None:
            return list(map(call, self._allocators))
        slots = []
        for backend, allocate, tensor in zip(self._backends, self._allocators, out):
            view = None if tensor is None else backend.writable_view(tensor)
            slots.append(allocate() if view is None else (view, partial(_itself, tensor)))
        return slots


def allocator(backend: Backend, spec: TensorSpec) -> Allocator:
    if own := backend.allocator(spec):
        return own
    make_array, from_host, device = array_maker(spec), backend.from_host, spec.device

    def allocate() -> tuple[Array, Callable[[], Tensor]]:
        array = make_array()
        return array, partial(from_host, array, device)

    return allocate


def _itself(tensor: Tensor) -> Tensor:
    return tensor
