"""Finds the tensors that share memory."""

from collections.abc import Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from collectives.core.dtypes import Array
from collectives.core.specs import Shape, Tensor, TensorSpec
from collectives.plugins.backend import Backend

_EFFORT = 100_000  # the exact question is NP-hard; past this, the answer is "they may"


class Region(NamedTuple):
    """The memory of a tensor that is not empty. Equal regions are the same elements, in order."""

    space: Hashable
    low: int
    high: int
    address: int
    shape: Shape
    strides: tuple[int, ...]
    itemsize: int

    def overlaps_itself(self) -> bool:
        reach = self.itemsize
        for stride, length in sorted(zip(map(abs, self.strides), self.shape)):
            if stride < reach:
                return True
            reach += stride * (length - 1)
        return False

    def overlaps(self, other: "Region") -> bool:
        try:
            return self == other or np.shares_memory(self._shadow(), other._shadow(), _EFFORT)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def _shadow(self) -> Array:
        """An array at the same addresses, which may be a device's and are never read."""
        interface = {"version": 3, "typestr": f"|V{self.itemsize}", "data": (self.address, True)}
        interface |= {"shape": self.shape, "strides": self.strides}
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def region_of(backend: Backend, tensor: Tensor, spec: TensorSpec) -> Region | None:
    if 0 in spec.shape:
        return None
    memory = backend.memory(tensor)
    if memory is None:
        return Region(id(tensor), 1, 2, 1, (), (), 1)
    address, strides = memory
    shape, itemsize = spec.shape, spec.dtype.itemsize
    if 1 in shape:  # the stride of such a dim means nothing
        strides = tuple(stride for stride, length in zip(strides, shape) if length != 1)
        shape = tuple(length for length in shape if length != 1)
    low, high = address, address + itemsize
    for stride, length in zip(strides, shape):
        if stride < 0:
            low += stride * (length - 1)
        else:
            high += stride * (length - 1)
    space = None if spec.device.on_host else spec.device
    return Region(space, low, high, address, shape, strides, itemsize)


def overlapping(regions: Sequence[Region | None], written: int) -> Iterator[tuple[int, int]]:
    """The pairs `i < j` that overlap, where `i` is among the first `written` regions."""
    spaces: dict[Hashable, list[tuple[int, int, Region]]] = {}
    for index, region in enumerate(regions):
        if region is not None:
            spaces.setdefault(region.space, []).append((region.low, index, region))
    for entries in spaces.values():
        entries.sort()
        open_entries: list[tuple[int, Region]] = []
        for low, index, region in entries:
            open_entries = [entry for entry in open_entries if entry[1].high > low]
            for earlier, other in open_entries:
                if min(earlier, index) < written and region.overlaps(other):
                    yield min(earlier, index), max(earlier, index)
            open_entries.append((index, region))
