"""Finds the tensors that share memory."""

import math
from collections.abc import Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from collectives.core.dtypes import Array
from collectives.core.specs import Shape, Tensor, TensorSpec
from collectives.plugins.backend import Backend, Memory

_EFFORT = 100_000  # the exact question is NP-hard; past this, the answer is "they may"
_FEW = 8  # regions, whose pairs are quicker to try than to rule out
_Span = tuple[int, int, int]  # low, high, and the region's index


class Region(NamedTuple):
    """The memory of a tensor that is not empty. Equal regions are the same values, in order."""

    space: Hashable
    low: int
    high: int
    address: int
    shape: Shape
    strides: tuple[int, ...]
    itemsize: int
    encoding: Hashable = None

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
    address, strides, buffer, encoding = Memory(*memory)  # a plugin may give a plain pair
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
    space = None if spec.device.on_host else (spec.device, buffer)
    return Region(space, low, high, address, shape, strides, itemsize, encoding)


def overlapping(regions: Sequence[Region | None], written: int) -> Iterator[tuple[int, int]]:
    """The pairs `i < j` that overlap, where `i` is among the first `written` regions."""
    spaces: dict[Hashable, list[_Span]] = {}
    for index, region in enumerate(regions):
        if region is not None:
            spaces.setdefault(region.space, []).append((region.low, region.high, index))
    for spans in spaces.values():
        for cluster in _clusters(spans):
            if len(cluster) > _FEW:
                cluster = _modulo_period([(index, regions[index]) for *_, index in cluster])  # type: ignore[misc]
            for i, j in sorted(set(_intersecting(cluster))):
                if i < written and regions[i].overlaps(regions[j]):  # type: ignore[union-attr, arg-type]
                    yield i, j


def _clusters(spans: list[_Span]) -> Iterator[list[_Span]]:
    """The sets of several spans that reach into each other."""
    cluster: list[_Span] = []
    reach = 0
    for span in sorted(spans):
        if span[0] >= reach:
            if len(cluster) > 1:
                yield cluster
            cluster = []
        cluster.append(span)
        reach = max(reach, span[1])
    if len(cluster) > 1:
        yield cluster


def _modulo_period(regions: list[tuple[int, Region]]) -> list[_Span]:
    """Spans that are apart for interleaved regions, such as the columns of a matrix.

    A region is dense runs at some strides. Modulo a divisor of all those strides, they fall on one.
    """
    runs, period = [], 0
    for _, region in regions:
        run = region.itemsize
        for stride, length in sorted(zip(map(abs, region.strides), region.shape)):
            if stride <= run:
                run += stride * (length - 1)
            else:
                period = math.gcd(period, stride)
        runs.append(run)
    if not period:
        return [(region.low, region.high, index) for index, region in regions]
    spans = []
    for (index, region), run in zip(regions, runs):
        start = region.low % period
        spans += [(start, start + run, index), (start - period, start - period + run, index)]
    return spans


def _intersecting(spans: list[_Span]) -> Iterator[tuple[int, int]]:
    open_spans: list[tuple[int, int]] = []
    for low, high, index in sorted(spans):
        open_spans = [span for span in open_spans if span[0] > low]
        for _, other in open_spans:
            if other != index:
                yield min(other, index), max(other, index)
        open_spans.append((high, index))
