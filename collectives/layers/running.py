"""Binds instructions to one rank. What a call adds is the bounds of the positions' shares."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

from collectives.core.errors import OutOfRangeError, UnsupportedError
from collectives.core.request import Sizes
from collectives.core.rules import split_sizes
from collectives.core.specs import Tensor
from collectives.groups import Group
from collectives.layers.compiler import Instruction
from collectives.layers.counts import row_check
from collectives.layers.stages import Junction, Stage
from collectives.sharding.layout import Layout
from collectives.sharding.planner import Transition

Pair: TypeAlias = tuple[Tensor, Tensor | None]  # the value and the residual
Action: TypeAlias = Callable[[Tensor, Tensor | None, Sizes, tuple[object, ...]], Pair]
_Move: TypeAlias = Callable[[Tensor, Sizes], Tensor]


def bind(instruction: Instruction, position: int) -> Action:
    value, _, work, move, mesh, moves_residual = instruction
    if isinstance(work, Stage):
        return _stage(work, value, position)
    # Making a subgroup waits for its members, so that is left until all are at this step.
    group: Any = move and mesh and cache(partial(mesh.subgroup, *move.axes))
    if isinstance(work, Junction):
        return _junction(work, group, value, position)
    assert move
    run = _slice(move, position) if move.operation == "slice" else _call(move, position, group)
    if moves_residual:
        return lambda x, residual, bounds, args: (x, run(residual, bounds))
    return lambda x, residual, bounds, args: (run(x, bounds), residual)


def _stage(stage: Stage, layout: Layout, position: int) -> Action:
    fn, check = stage.fn, row_check(layout, position, f"the result of {stage.name!r}")

    def run(x: Tensor, residual: Tensor | None, bounds: Sizes, args: tuple[object, ...]) -> Pair:
        x = fn(x, *args)
        check(x, bounds)
        return x, residual

    return run


def _junction(
    junction: Junction, group: Callable[[], Group] | None, layout: Layout, position: int
) -> Action:
    fn, fused = junction.fn, junction.fused
    check_value = row_check(layout, position, f"the value from {junction.name!r}")
    check_residual = row_check(layout, position, f"the residual from {junction.name!r}")

    def run(x: Tensor, residual: Tensor | None, bounds: Sizes, args: tuple[object, ...]) -> Pair:
        pair = fused(x, residual, group()) if fused and group else fn(x, residual)
        if not isinstance(pair, tuple) or len(pair) != 2:
            what = f"tuple of {len(pair)}" if isinstance(pair, tuple) else type(pair).__name__
            raise UnsupportedError(
                f"{junction.name!r} must return a tuple of the value and the residual, but gave a "
                f"{what}."
            )
        check_value(pair[0], bounds)
        check_residual(pair[1], bounds)
        return pair

    return run


def _slice(move: Transition, position: int) -> _Move:
    """The result is a view."""
    (origin, _), (start, stop) = move.before.boxes[position][0], move.after.boxes[position][0]
    columns = {dim: _new_cuts(move, dim, position) for dim in range(1, len(move.after.cuts))}

    def run(x: Tensor, bounds: Sizes) -> Tensor:
        x = x[bounds[start] - bounds[origin] : bounds[stop] - bounds[origin]]
        for dim, cuts in columns.items():
            for parts, index in cuts:
                sizes = split_sizes(_length(x, dim), parts)
                x = x[(*[slice(None)] * dim, slice(sum(sizes[:index]), sum(sizes[: index + 1])))]
        return x

    return run


def _call(move: Transition, position: int, group: Callable[[], Group]) -> _Move:
    op, split, joined = move.before.op or "sum", move.split_dim or 0, move.concat_dim or 0
    if move.operation == "all_reduce":
        return lambda x, bounds: group().all_reduce(x, op)
    sizes = _sizes(move, position)
    if move.operation == "reduce_scatter":
        return lambda x, bounds: group().reduce_scatter(x, split, op, sizes=sizes(x, bounds))
    # A join takes whatever comes, so this is where ranks whose counts differ find out.
    check = row_check(move.after, position, f"the result of the {move.operation}")

    def run(x: Tensor, bounds: Sizes) -> Tensor:
        if move.split_dim is None:
            x = group().all_gather(x, joined)
        else:
            x = group().all_to_all(x, split, joined, sizes=sizes(x, bounds))
        check(x, bounds)
        return x

    return run


def _sizes(move: Transition, position: int) -> Callable[[Tensor, Sizes], Sequence[int]]:
    """What each member of this rank's group gets of the dim that is split."""
    dim, after = move.split_dim or 0, move.after
    if dim == 0:
        (line,) = (line for line in after.grid.lines(move.axes).tolist() if position in line)
        spans = [after.boxes[member][0] for member in line]
        return lambda x, bounds: [bounds[stop] - bounds[start] for start, stop in spans]
    cuts = _new_cuts(move, dim, position)

    def in_turn(x: Tensor, bounds: Sizes) -> Sequence[int]:
        sizes = [_length(x, dim)]
        for parts, _ in cuts:
            sizes = [share for size in sizes for share in split_sizes(size, parts)]
        return sizes

    return in_turn


def _length(x: Tensor, dim: int) -> int:
    if dim >= len(x.shape):
        raise OutOfRangeError(f"a placement splits dim {dim}, but the shape is {tuple(x.shape)}.")
    return int(x.shape[dim])


def _new_cuts(move: Transition, dim: int, position: int) -> list[tuple[int, int]]:
    """For each axis that comes to split `dim`: into how many parts, and which is this rank's."""
    grid, axes = move.after.grid, move.after.cuts[dim].axes[len(move.before.cuts[dim].axes) :]
    return [(grid.shape[axis], int(grid.indices((axis,))[position])) for axis in axes]
