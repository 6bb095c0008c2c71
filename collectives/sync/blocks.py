"""The geometry of views: strided parts of a source tensor, each paired with a part of a result."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from collectives.core.dtypes import Array
from collectives.core.exchange import Box
from collectives.core.specs import Shape


class Axis(NamedTuple):
    """`length` elements along `dim`, which are `step` apart."""

    length: int
    dim: int
    step: int


class Window(NamedTuple):
    """A strided box: the elements that `axes` reach from `start`. Several may run along one dim."""

    start: Shape
    axes: tuple[Axis, ...]

    @property
    def shape(self) -> Shape:
        return tuple(axis.length for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def bounds(self) -> Box:
        """The smallest box around it."""
        low, high = list(self.start), list(self.start)
        for length, dim, step in self.axes:
            (high if step > 0 else low)[dim] += (length - 1) * step
        return tuple((first, last + 1) for first, last in zip(low, high))

    def moved(self, dim: int, by: int) -> "Window":
        start = self.start
        return Window((*start[:dim], start[dim] + by, *start[dim + 1 :]), self.axes)

    def relative_to(self, origin: Sequence[int]) -> "Window":
        return Window(tuple(i - first for i, first in zip(self.start, origin)), self.axes)

    def part(self, axis: int, start: int, stop: int) -> "Window":
        _, dim, step = self.axes[axis]
        return self._with(axis, start, Axis(stop - start, dim, step))

    def reversed(self, axis: int) -> "Window":
        length, dim, step = self.axes[axis]
        return self._with(axis, length - 1, Axis(length, dim, -step))

    def factored(self, axis: int, inner: int) -> "Window":
        """With two axes in place of this one, whose length `inner` divides."""
        length, dim, step = self.axes[axis]
        return self._with(axis, 0, Axis(length // inner, dim, step * inner), Axis(inner, dim, step))

    def _with(self, axis: int, skipped: int, *axes: Axis) -> "Window":
        _, dim, step = self.axes[axis]
        start = self.moved(dim, skipped * step).start
        return Window(start, (*self.axes[:axis], *axes, *self.axes[axis + 1 :]))

    def view_of(self, array: Array) -> Array:
        """These elements of `array`, which must have them all."""
        if len({axis.dim for axis in self.axes}) == len(self.axes):  # in a quarter of the time
            index: list[int | slice] = list(self.start)
            for length, dim, step in self.axes:
                stop = self.start[dim] + length * step
                index[dim] = slice(self.start[dim], stop if stop >= 0 else None, step)
            dims = sorted(axis.dim for axis in self.axes)
            return array[*index, ...].transpose([dims.index(axis.dim) for axis in self.axes])
        corner = array[tuple(slice(i, None) for i in self.start)]
        strides = [array.strides[dim] * step for _, dim, step in self.axes]
        # as_strided goes through the array interface, which cannot name every dtype.
        raw = corner.view(np.dtype((np.void, array.itemsize)))
        return as_strided(raw, self.shape, strides).view(array.dtype)


class Block(NamedTuple):
    """Two windows of one shape. The elements of `source` go to those of `target`."""

    source: Window
    target: Window

    @staticmethod
    def whole(shape: Shape) -> "Block":
        axes = tuple(Axis(length, dim, 1) for dim, length in enumerate(shape) if length > 1)
        window = Window((0,) * len(shape), axes)
        return Block(window, window)

    def part(self, axis: int, start: int, stop: int) -> "Block":
        return Block(self.source.part(axis, start, stop), self.target.part(axis, start, stop))

    def swapped(self) -> "Block":
        return Block(self.target, self.source)

    def simplified(self) -> "Block":
        """With the fewest axes, which run forwards through `target`, in its row-major order."""
        source, target = self
        for axis, (_, _, step) in enumerate(target.axes):
            if step < 0:
                source, target = source.reversed(axis), target.reversed(axis)
        pairs: list[tuple[Axis, Axis]] = []
        for pair in sorted(zip(source.axes, target.axes), key=lambda p: (p[1].dim, -p[1].step)):
            if pair[0].length == 1:
                continue
            if pairs and all(map(_continues, pairs[-1], pair)):
                length = pairs.pop()[0].length * pair[0].length
                pair = pair[0]._replace(length=length), pair[1]._replace(length=length)
            pairs.append(pair)
        ours, theirs = zip(*pairs) if pairs else ((), ())
        return Block(Window(source.start, ours), Window(target.start, theirs))


def _continues(outer: Axis, inner: Axis) -> bool:
    return outer.dim == inner.dim and outer.step == inner.length * inner.step


def clip(block: Block, dim: int, start: int, stop: int) -> Iterator[tuple[Block, bool]]:
    """Cut a block into parts, each with whether its target lies from `start` to `stop` in `dim`.

    Here and in `divide`, the target's steps must be positive.
    """
    pending = [block]
    while pending:
        block = pending.pop()
        low, high = block.target.bounds()[dim]
        if (inside := start <= low and high <= stop) or high <= start or stop <= low:
            yield block, inside
            continue
        axis = _outermost(block.target, dim)
        length, _, step = block.target.axes[axis]
        inner = high - 1 - low - (length - 1) * step
        edges = (-((low + reach - edge) // step) for edge in (start, stop) for reach in (0, inner))
        cuts = sorted({edge for edge in edges if 0 < edge < length}) or [length // 2]
        pending += [block.part(axis, *span) for span in pairwise([0, *cuts, length])][::-1]


def divide(block: Block, dim: int, inner: int) -> Iterator[Block]:
    """The same elements, where the index `i` in the target's `dim` becomes `divmod(i, inner)`.

    A block is cut wherever one of its axes would run along both of the new dims.
    """
    pending = [block]
    while pending:
        source, target = block = pending.pop()
        within = [each for each in target.axes if each.dim == dim and each.step % inner]
        room = inner - target.start[dim] % inner - sum((n - 1) * step for n, _, step in within)
        if room > 0:
            start = *target.start[:dim], *divmod(target.start[dim], inner), *target.start[dim + 1 :]
            axes = tuple(_divided(each, dim, inner) for each in target.axes)
            yield Block(source, Window(start, axes))
            continue
        axis = _outermost(target, dim, inner)
        length, _, step = target.axes[axis]
        period = inner // math.gcd(inner, step)
        if length >= 2 * period:
            cut = length // period * period
            head = Block(*(side.factored(axis, period) for side in block.part(axis, 0, cut)))
        else:
            cut = max(1, length - 1 - (-room) // step)
            head = block.part(axis, 0, cut)
        pending += [block.part(axis, cut, length), head] if cut < length else [head]


def _divided(axis: Axis, dim: int, inner: int) -> Axis:
    if axis.dim == dim and axis.step % inner == 0:
        return axis._replace(step=axis.step // inner)
    return axis._replace(dim=axis.dim + (axis.dim >= dim))


def _outermost(window: Window, dim: int, no_multiple_of: int = 0) -> int:
    """The axis with the longest step along `dim`."""
    steps = (
        (step, axis)
        for axis, (length, its, step) in enumerate(window.axes)
        if its == dim and length > 1 and (not no_multiple_of or step % no_multiple_of)
    )
    return max(steps)[1]


def slabs(block: Block, most: int) -> Iterator[Block]:
    """Parts of at most `most` elements, cut along the first axes."""
    size = block.source.size
    if size <= most:
        yield block
        return
    axis, length = next((k, n) for k, n in enumerate(block.source.shape) if n > 1)
    rows = max(1, most * length // size)
    for start in range(0, length, rows):
        yield from slabs(block.part(axis, start, min(start + rows, length)), most)
