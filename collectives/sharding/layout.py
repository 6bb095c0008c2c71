"""The geometry that plans are made of: which box of a tensor each position of a mesh holds."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from collectives.core.dtypes import Array
from collectives.core.exchange import Box, extents
from collectives.core.reductions import ReduceOp
from collectives.core.request import Sizes
from collectives.core.rules import split_sizes
from collectives.core.specs import Shape

Axes: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Grid:
    """What the planner knows of a mesh. Positions are numbered in row-major order.

    A position's owner is its rank or, in one process, its device's name.
    """

    shape: Shape
    owners: tuple[int | str | None, ...]

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """Of each position. One process counts as rank 0."""
        return tuple(owner if isinstance(owner, int) else 0 for owner in self.owners)

    def held_by(self, rank: int) -> list[int]:
        return [position for position, its in enumerate(self.ranks) if its == rank]

    @cached_property
    def places(self) -> dict[Hashable, int]:
        """The positions by what identifies one across meshes: the k-th of the same owner."""
        seen: Counter[Hashable] = Counter()
        places: dict[Hashable, int] = {}
        for position, owner in enumerate(self.owners):
            places[owner, seen[owner]] = position
            seen[owner] += 1
        return places

    def twins(self, other: "Grid") -> list[int]:
        """For each position, the same one's number in `other`, or -1."""
        return [other.places.get(place, -1) for place in self.places]

    def count(self, axes: Iterable[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def lines(self, axes: Axes) -> Array:
        """A row for each set of positions that differ only along `axes`, the last one fastest."""
        others = [axis for axis in range(len(self.shape)) if axis not in axes]
        positions = np.arange(len(self.owners)).reshape(self.shape)
        return positions.transpose(*others, *axes).reshape(-1, self.count(axes))

    def indices(self, axes: Axes) -> Array:
        """Each position's index within its line."""
        indices = np.empty(len(self.owners), np.int64)
        indices[self.lines(axes)] = np.arange(self.count(axes))
        return indices

    def fits_collectives(self, axes: Axes) -> bool:
        """Whether each line is a list within one rank, or a group of distinct ranks."""
        lines = np.array(self.ranks)[self.lines(axes)].tolist()
        return all(len(set(line)) in (1, len(line)) for line in lines)


class Cut(NamedTuple):
    """How one dim is split: by these mesh axes, outermost first, at these bounds."""

    axes: Axes
    bounds: tuple[int, ...]

    @property
    def sizes(self) -> Sizes:
        return tuple(stop - start for start, stop in pairwise(self.bounds))

    def outer(self, grid: Grid, depth: int) -> "Cut":
        """The cut that the first `depth` axes make."""
        return Cut(self.axes[:depth], self.bounds[:: grid.count(self.axes[depth:])])

    def split(self, axes: Axes, sizes: Iterable[int]) -> "Cut":
        """This cut refined by more axes, into blocks of these sizes."""
        return Cut(self.axes + axes, (0, *accumulate(sizes)))

    def default_sizes(self, parts: int) -> Sizes:
        return tuple(share for size in self.sizes for share in split_sizes(size, parts))


@dataclass(frozen=True)
class Layout:
    """A cut for each dim, and the axes along which `op` is pending. Other axes hold replicas.

    Unlike placements, it leaves out axes of size 1, and axes may cut a dim in any order.
    """

    grid: Grid
    cuts: tuple[Cut, ...]
    partial: Axes = ()
    op: ReduceOp | None = None

    @property
    def shape(self) -> Shape:
        return tuple(cut.bounds[-1] for cut in self.cuts)

    def dim_cut_by(self, axis: int) -> int | None:
        return next((dim for dim, cut in enumerate(self.cuts) if axis in cut.axes), None)

    def replicates(self, axis: int) -> bool:
        return axis not in self.partial and self.dim_cut_by(axis) is None

    def with_cut(self, dim: int, cut: Cut) -> "Layout":
        return replace(self, cuts=(*self.cuts[:dim], cut, *self.cuts[dim + 1 :]))

    def with_partial(self, axes: Sequence[int], op: ReduceOp | None) -> "Layout":
        return replace(self, partial=tuple(axes), op=op if axes else None)

    @cached_property
    def corners(self) -> Array:
        """Indexed by position, dim, and start or stop."""
        corners = np.empty((len(self.grid.owners), len(self.cuts), 2), np.int64)
        for dim, cut in enumerate(self.cuts):
            bounds, blocks = np.array(cut.bounds), self.grid.indices(cut.axes)
            corners[:, dim, 0], corners[:, dim, 1] = bounds[blocks], bounds[blocks + 1]
        return corners

    @cached_property
    def volumes(self) -> Array:
        """The number of elements that each position holds."""
        return _volumes(self.corners[..., 0], self.corners[..., 1])

    @cached_property
    def boxes(self) -> list[Box]:
        return [tuple((start, stop) for start, stop in box) for box in self.corners.tolist()]

    @cached_property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(map(extents, self.boxes))

    @cached_property
    def terms(self) -> list[int]:
        """Which term of the pending reduction each position holds."""
        terms: list[int] = self.grid.indices(self.partial).tolist()
        return terms

    @cached_property
    def replicas(self) -> dict[tuple[Box, int], list[int]]:
        """The positions that hold each box of each term."""
        replicas = defaultdict(list)
        for position, held in enumerate(zip(self.boxes, self.terms)):
            replicas[held].append(position)
        return dict(replicas)

    def lacking(self, held: "Layout") -> Array:
        """The number of its elements that each position does not already have under `held`."""
        twins = np.array(self.grid.twins(held.grid))
        ours, theirs = self.corners, held.corners[twins]
        starts = np.maximum(ours[..., 0], theirs[..., 0])
        common = _volumes(starts, np.minimum(ours[..., 1], theirs[..., 1]))
        lacking: Array = self.volumes - common * (twins >= 0)
        return lacking


def _volumes(starts: Array, stops: Array) -> Array:
    volumes: Array = np.maximum(stops - starts, 0).prod(axis=1)
    return volumes
