"""`Place`: how a value lies on a mesh, whatever its shape is on a given call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from collectives.core.errors import ArgumentError
from collectives.core.reductions import ReduceOp
from collectives.layers.counts import share_bounds
from collectives.sharding import Mesh, Partial, Placements, Replicate, Shard, ShardSpec
from collectives.sharding.layout import Layout
from collectives.sharding.placements import Placement, PlacementsLike, partial_op
from collectives.sharding.spec import check_count

_ROWS = Shard(0)


@dataclass(frozen=True, init=False)
class Place:
    """A mesh of ranks, and a placement along each of its axes. Dim 0 is the rows.

    The rows are cut into as many shares as there are positions, with sizes that may change from
    call to call. `S[0]` deals out whole shares.

    >>> from collectives.layers import Place
    >>> place = Place(collectives.Mesh((2, 2)), "S[0], R")
    >>> place.rows([5, 0, 1, 2], position=3)
    slice(5, 8, None)
    """

    mesh: Mesh
    placements: Placements

    def __init__(self, mesh: Mesh, placements: PlacementsLike) -> None:
        placements = check_count(placements, mesh)
        if len(set(ranks_of(mesh))) < mesh.size or (mesh.ranks is None and mesh.devices):
            raise ArgumentError(
                f"{mesh} must have a rank of its own for each position. To run in one process, "
                "make the ranks threads with collectives.launch."
            )
        for each in placements:
            if isinstance(each, Shard) and (each.dim < 0 or each.sizes is not None):
                raise ArgumentError(
                    f"{each} depends on the value's shape, which is not known yet. Count dims "
                    "from 0, and pass the rows' counts with each call."
                )
        vars(self).update(mesh=mesh, placements=placements)

    def rows(self, counts: Sequence[int], position: int | None = None) -> slice:
        """Which of all the rows a position holds; by default, this rank.

        `counts` is as in a call of a `Schedule`.
        """
        self.mesh.coordinates(position)  # refuses what is no position
        start, stop = self._layout.boxes[self.mesh.positions[0] if position is None else position][
            0
        ]
        bounds = share_bounds(counts, self.mesh.size)
        return slice(bounds[start], bounds[stop])

    @cached_property
    def _layout(self) -> Layout:
        return stand_in(self, dims_named(self))

    def __str__(self) -> str:
        return f"({self.placements}) on {self.mesh}"


def ranks_of(mesh: Mesh) -> tuple[int, ...]:
    return mesh.ranks or tuple(range(mesh.size))


def dims_named(*places: Place) -> int:
    shards = (each for place in places for each in place.placements if isinstance(each, Shard))
    return 1 + max((shard.dim for shard in shards), default=0)


def stand_in(place: Place, dims: int) -> Layout:
    """The layout that is planned with. Each of its rows stands for one share."""
    logical = partial_op(place.placements) in (ReduceOp.ANY, ReduceOp.ALL)
    shape, dtype = (place.mesh.size,) * dims, "bool" if logical else "int8"
    return ShardSpec(shape, dtype, place.mesh, place.placements)._layout


def row_places(mesh: Mesh) -> list[Place]:
    """Those in which ever more leading axes split the rows.

    In the last, each position holds its own share. That is the same on all meshes of its ranks.
    """
    axes = len(mesh.shape)
    return [Place(mesh, [_ROWS] * k + [Replicate()] * (axes - k)) for k in range(axes + 1)]


def holds_rows(outer: Layout, inner: Layout) -> bool:
    """Whether each position has under `outer` all the rows that it has under `inner`."""
    (start, stop), (first, end) = outer.corners[:, 0].T, inner.corners[:, 0].T
    return bool(((start <= first) & (end <= stop)).all())


def same_rows(first: Layout, second: Layout) -> bool:
    return holds_rows(first, second) and holds_rows(second, first)


def has_whole_rows(place: Place) -> bool:
    return all(each in (_ROWS, Replicate()) for _, each in _runs(place))


def settled(place: Place) -> Place:
    """With no reduction pending."""
    placements = (Replicate() if isinstance(each, Partial) else each for each in place.placements)
    return Place(place.mesh, placements)


def respelled(place: Place, mesh: Mesh) -> Place | None:
    """The same place on another mesh of the same ranks, if its axes can tell it."""
    sizes, placements = list(mesh.shape), list[Placement]()
    for size, placement in _runs(place):
        taken: list[int] = []
        while math.prod(taken) < size:
            taken.append(sizes.pop(0))
        if math.prod(taken) != size or (not _joins(placement) and size not in taken):
            return None
        placements += [placement] * len(taken)
    return Place(mesh, placements + [Replicate()] * len(sizes))


def outline(layout: Layout) -> str:
    """The placements with their axes' sizes, such as `S[0]×4, P×2`. It names no mesh."""
    placements: list[Placement] = []
    for axis in range(len(layout.grid.shape)):
        if layout.op and axis in layout.partial:
            placements.append(Partial(layout.op))
        else:
            placements.append(
                Replicate() if (dim := layout.dim_cut_by(axis)) is None else Shard(dim)
            )
    runs = _joined(layout.grid.shape, placements)
    return ", ".join(f"{placement}×{size}" for size, placement in runs) or "R×1"


def _runs(place: Place) -> list[tuple[int, Placement]]:
    return _joined(place.mesh.shape, place.placements)


def _joined(shape: Sequence[int], placements: Sequence[Placement]) -> list[tuple[int, Placement]]:
    """The axes without those of size 1, and with neighbours that act as one made one."""
    runs: list[tuple[int, Placement]] = []
    for size, placement in zip(shape, placements):
        if runs and runs[-1][1] == placement and _joins(placement):
            runs[-1] = (runs[-1][0] * size, placement)
        elif size > 1:
            runs.append((size, placement))
    return runs


def _joins(placement: Placement) -> bool:
    """Two axes that split a dim in turn cut it elsewhere than one would, but for the rows."""
    return not isinstance(placement, Shard) or placement == _ROWS
