"""The moves from one place to another. The planner chooses them, mesh by mesh."""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from collectives.layers.places import Place, dims_named, respelled, scattered, settled, stand_in
from collectives.sharding.planner import Transition, plan_steps

# An exchange is routed anew for each shape, and a Partial of zeros is work for nothing.
_UNSUITED = frozenset({"exchange", "to_partial"})


class Leg(NamedTuple):
    """Moves, along axes of the mesh of `end`, that lead there."""

    moves: tuple[Transition, ...]
    end: Place


Route: TypeAlias = tuple[Leg, ...]


def routes(source: Place, target: Place) -> Iterator[Route]:
    """The ways that there are, the best first.

    Where the same ranks hold the same rows before and after, or nothing need be sent, the way is
    direct. Otherwise it leads through the one state that all meshes share, in which each rank holds
    its own share: the producer's groups scatter into it, and the consumer's groups gather from it.
    """
    direct = _direct(source, target)
    first = direct and (_same_rows(source, target) or not cost((direct,)))
    if direct and first:
        yield (direct,)
    inward = _direct(source, scattered(source.mesh))
    outward = _direct(scattered(target.mesh), target)
    if inward and outward:
        yield inward, outward
    if direct and not first:
        yield (direct,)
    # Groups that are not runs of neighbours cannot scatter into the shares, but can all-reduce.
    if (reduced := settled(source)) != source and (reducing := _direct(source, reduced)):
        yield from ((reducing, *rest) for rest in routes(reduced, target))


def cost(route: Route) -> float:
    """How many times the whole value the ranks receive."""
    moves = (move for leg in route for move in leg.moves)
    return sum(float(move.received.sum() / np.prod(move.after.shape)) for move in moves)


def _same_rows(source: Place, target: Place) -> bool:
    ours, theirs = (stand_in(place)._layout.corners[:, 0] for place in (source, target))
    return np.array_equal(ours, theirs)


def _direct(source: Place, target: Place) -> Leg | None:
    for mesh in (source.mesh, target.mesh):
        start, end = respelled(source, mesh), respelled(target, mesh)
        if start and end:
            moves = _planned(start, end)
            return None if moves is None else Leg(moves, end)
    # No one mesh tells both, but each rank may still hold all the rows that it is to.
    before, after = stand_in(source)._layout, stand_in(target)._layout
    if dims_named(source, target) > 1 or before.partial or after.partial:
        return None
    (had, wanted) = before.corners[:, 0], after.corners[:, 0]
    inside = (had[:, 0] <= wanted[:, 0]).all() and (wanted[:, 1] <= had[:, 1]).all()
    return Leg((Transition("slice", before, after),), target) if inside else None


def _planned(source: Place, target: Place) -> tuple[Transition, ...] | None:
    dims = dims_named(source, target)
    before, after = stand_in(source, dims)._layout, stand_in(target, dims)._layout
    moves = plan_steps(before, after, False)
    return None if any(move.operation in _UNSUITED for move in moves) else moves
