"""Chooses the steps from one layout to another. It is pure: it sees no tensor and no group.

A plan has three phases: pending reductions are carried out, the values move, and the axes that are
to be Partial become so. One exchange moves the fewest bytes possible, since each position receives
just what it lacks. Named collectives take its place wherever they move no more than that.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise, takewhile

import numpy as np

from collectives.core.dtypes import Array
from collectives.core.reductions import ReduceOp
from collectives.sharding.layout import Axes, Layout

LOCAL = frozenset({"slice", "to_partial"})
REDUCTIONS = frozenset({"all_reduce", "reduce_scatter"})


@dataclass(frozen=True)
class Transition:
    """One step: a collective along `axes`, an `exchange`, or one of the `LOCAL` operations."""

    operation: str
    before: Layout
    after: Layout
    axes: Axes = ()
    split_dim: int | None = None
    concat_dim: int | None = None

    @cached_property
    def received(self) -> Array:
        """The elements that each position gets from others."""
        grid, volumes = self.after.grid, self.after.volumes
        if self.operation in LOCAL:
            return np.zeros_like(volumes)
        if self.operation not in REDUCTIONS:
            return self.after.lacking(self.before)
        members = grid.count(self.axes)
        if self.operation == "reduce_scatter" or not grid.fits_collectives(self.axes):
            return (members - 1) * volumes
        # An all-reduce costs what a reduce-scatter and an all-gather of its flat shares do.
        shares = volumes // members + (grid.indices(self.axes) < volumes % members)
        received: Array = (members - 1) * shares + volumes - shares
        return received


Steps = tuple[Transition, ...]


@lru_cache(maxsize=1024)
def plan_steps(source: Layout, target: Layout, floating: bool) -> Steps:
    """The steps that receive the fewest bytes, and of those, that hold the fewest at once."""
    same_grid = source.grid == target.grid
    kept = [axis for axis in source.partial if axis in target.partial]
    # A mean of integers truncates, so it cannot be taken one axis at a time.
    at_once = source.op is ReduceOp.MEAN and not floating
    if not same_grid or source.op != target.op or (at_once and kept != [*source.partial]):
        kept = []
    pending = tuple(axis for axis in source.partial if axis not in kept)
    goal = _before_partial(source, target, tuple(kept))
    guide = goal if same_grid else source
    plans = [
        (*draft.steps, *_moves(draft.layout, goal))
        for draft in _reductions(source, guide, pending, at_once)
    ]
    made = tuple(axis for axis in target.partial if axis not in kept)
    return min(plans, key=_cost) + ((Transition("to_partial", goal, target, made),) if made else ())


def elements_moved(steps: Steps) -> int:
    return sum(int(step.received.sum()) for step in steps)


def peak_elements(steps: Steps) -> int:
    """The most that one position holds at once, beside the source, which stays the caller's."""
    held = [0, *(int(step.after.volumes.max()) for step in steps)]
    return max(map(sum, pairwise(held)), default=0)


def _cost(steps: Steps) -> tuple[int, ...]:
    exchanges = sum(step.operation == "exchange" for step in steps)
    return elements_moved(steps), exchanges, peak_elements(steps), len(steps)


def _before_partial(source: Layout, target: Layout, kept: Axes) -> Layout:
    """The layout from which `target` is reached with no communication.

    Along an axis that becomes Partial, each position needs only a share, which it pads with the
    reduction's identity. A mean has no identity, so there each needs everything.
    """
    goal, shape = target.with_partial(kept, target.op), target.shape
    if target.op is ReduceOp.MEAN or not shape:
        return goal
    for axis in (axis for axis in target.partial if axis not in kept):
        if source.grid != target.grid or axis in source.partial:
            dim: int | None = shape.index(max(shape))
        else:
            dim = source.dim_cut_by(axis)
        if dim is not None:
            goal = _split(goal, dim, (axis,), source)
    return goal


def _split(layout: Layout, dim: int, axes: Axes, guide: Layout) -> Layout:
    """`layout` with `dim` also cut by `axes`: as `guide` cuts it, if that can be done."""
    grid, cut = layout.grid, layout.cuts[dim]
    if axes and grid == guide.grid and _to_come(layout, guide, dim)[: len(axes)] == axes:
        return layout.with_cut(dim, guide.cuts[dim].outer(grid, len(cut.axes) + len(axes)))
    return layout.with_cut(dim, cut.split(axes, cut.default_sizes(grid.count(axes))))


def _excess(layout: Layout, goal: Layout, dim: int) -> Axes:
    """The innermost axes that cut `dim` otherwise than `goal` does."""
    ours, theirs, grid = layout.cuts[dim], goal.cuts[dim], layout.grid
    depth = len(ours.axes)
    while ours.outer(grid, depth) != theirs.outer(grid, depth):
        depth -= 1
    return ours.axes[depth:]


def _to_come(layout: Layout, goal: Layout, dim: int) -> Axes:
    """The axes that would refine the cut of `dim` into that of `goal`."""
    return () if _excess(layout, goal, dim) else goal.cuts[dim].axes[len(layout.cuts[dim].axes) :]


class _Draft:
    """A plan in the making, on one mesh. Each method adds a step towards `goal`, if it can."""

    def __init__(self, layout: Layout, goal: Layout) -> None:
        self.layout, self._goal = layout, goal
        self.steps: Steps = ()
        self._dims = range(len(layout.cuts))

    def _add(self, operation: str, after: Layout, axes: Axes, **dims: int) -> bool:
        self.steps += (Transition(operation, self.layout, after, axes, **dims),)
        self.layout = after
        return True

    def slice(self, in_any_order: bool = False) -> bool:
        after, sliced = self.layout, tuple[int, ...]()
        for dim in self._dims:
            if in_any_order:
                axes = tuple(filter(after.replicates, self._goal.cuts[dim].axes))
            else:
                axes = tuple(takewhile(after.replicates, _to_come(after, self._goal, dim)))
            after, sliced = _split(after, dim, axes, self._goal), sliced + axes
        return bool(sliced) and self._add("slice", after, sliced)

    def reduce(self, axes: Axes, dim: int | None) -> bool:
        layout = self.layout
        after = layout.with_partial([a for a in layout.partial if a not in axes], layout.op)
        if dim is None:
            return self._add("all_reduce", after, axes)
        after = _split(after, dim, axes, self._goal)
        return self._add("reduce_scatter", after, axes, split_dim=dim)

    def all_to_all(self) -> bool:
        for joined in self._dims:
            excess = _excess(self.layout, self._goal, joined)
            for axes in (excess[start:] for start in range(len(excess))):
                for split in self._dims:
                    if _to_come(self.layout, self._goal, split)[: len(axes)] == axes:
                        after = _split(self._joined(joined, axes), split, axes, self._goal)
                        dims = {"split_dim": split, "concat_dim": joined}
                        return self._add("all_to_all", after, axes, **dims)
        return False

    def all_gather(self) -> bool:
        """The smallest first, so that what is held in between is least."""
        choices = []
        for dim in self._dims:
            innermost_first = _excess(self.layout, self._goal, dim)[::-1]
            if axes := tuple(takewhile(self._goal.replicates, innermost_first))[::-1]:
                choices.append((self.layout.grid.count(axes), dim, axes))
        if not choices:
            return False
        _, dim, axes = min(choices)
        return self._add("all_gather", self._joined(dim, axes), axes, concat_dim=dim)

    def _joined(self, dim: int, axes: Axes) -> Layout:
        cut = self.layout.cuts[dim]
        return self.layout.with_cut(dim, cut.outer(self.layout.grid, len(cut.axes) - len(axes)))


def _reductions(source: Layout, goal: Layout, pending: Axes, at_once: bool) -> Iterator[_Draft]:
    """Ways to reduce along the pending axes. Slicing first leaves less to reduce."""
    if not pending:
        yield _Draft(source, goal)
        return
    for in_any_order in (False, True):
        for dim in (None, *range(len(source.cuts))):
            draft = _Draft(source, goal)
            draft.slice(in_any_order)
            draft.reduce(pending, dim)
            yield draft
        if len(pending) > 1 and not at_once:
            yield _axis_by_axis(source, goal, pending, in_any_order)


def _axis_by_axis(source: Layout, goal: Layout, pending: Axes, in_any_order: bool) -> _Draft:
    """Scatter along each axis the dim that the goal has it cut, then all-reduce along the rest."""
    draft = _Draft(source, goal)
    draft.slice(in_any_order)
    for dim, cut in enumerate(goal.cuts):
        if axes := tuple(axis for axis in cut.axes if axis in pending):
            draft.reduce(axes, dim)
            draft.slice()
    if rest := tuple(axis for axis in pending if axis in draft.layout.partial):
        draft.reduce(rest, None)
    return draft


def _moves(layout: Layout, goal: Layout) -> Steps:
    exchange = Transition("exchange", layout, goal)
    if layout.grid != goal.grid:
        return (exchange,)
    draft = _Draft(layout, goal)
    while draft.slice() or draft.all_to_all() or draft.all_gather():
        pass
    if draft.layout == goal and elements_moved(draft.steps) <= elements_moved((exchange,)):
        return draft.steps
    axes = range(len(goal.grid.shape))
    idle = (a for a in axes if a in goal.partial or (layout.replicates(a) and goal.replicates(a)))
    return (replace(exchange, axes=tuple(sorted({*axes} - {*idle}))),)
