"""The moves from one place to another. The planner chooses them, mesh by mesh."""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from collectives.layers.places import (
    Place,
    dims_named,
    holds_rows,
    respelled,
    row_places,
    same_rows,
    stand_in,
)
from collectives.sharding.planner import Transition, plan_steps

# An exchange is routed anew for each shape, and a Partial of zeros is work for nothing.
_UNSUITED = frozenset({"exchange", "to_partial"})


class Leg(NamedTuple):
    """Moves, along axes of the mesh of `end`, that lead there."""

    moves: tuple[Transition, ...]
    end: Place


Route: TypeAlias = tuple[Leg, ...]


def routes(source: Place, target: Place) -> Iterator[Route]:
    """The ways that there are, the best first. Only a Partial target may have none.

    A reduction between groups of different rows leads through the one state that all meshes share,
    in which each rank holds its own share: the producer's groups scatter into it, and the
    consumer's groups gather from it. Anything else goes directly, where one mesh can tell how.
    """
    direct = _direct(source, target)
    regroups = bool(source._layout.partial) and not same_rows(source._layout, target._layout)
    if direct and not regroups:
        yield (direct,)
    inward = _direct(source, row_places(source.mesh)[-1])
    outward = _direct(row_places(target.mesh)[-1], target)
    if inward and outward:
        yield inward, outward
    if direct and regroups:
        yield (direct,)
    yield from sorted(_detours(source, target), key=cost)


def cost(route: Route) -> tuple[float, int]:
    """How many times the whole value the ranks receive, and in how many moves."""
    moves = [move for leg in route for move in leg.moves]
    return sum(move.received.sum() / math.prod(move.after.shape) for move in moves), len(moves)


def _detours(source: Place, target: Place) -> Iterator[Route]:
    """By way of whole rows on each mesh. At worst every rank gathers all, and slices its part."""
    departures = [leg for place in row_places(source.mesh) if (leg := _direct(source, place))]
    for place in row_places(target.mesh):
        if arrival := _direct(place, target):
            yield from ((leg, *next(routes(leg.end, place)), arrival) for leg in departures)


def _direct(source: Place, target: Place) -> Leg | None:
    for mesh in (source.mesh, target.mesh):
        start, end = respelled(source, mesh), respelled(target, mesh)
        if start and end:
            dims = dims_named(start, end)
            moves = plan_steps(stand_in(start, dims), stand_in(end, dims), False)
            return None if any(move.operation in _UNSUITED for move in moves) else Leg(moves, end)
    # No one mesh tells both, but each rank may still hold all the rows that it is to.
    before, after = source._layout, target._layout
    if dims_named(source, target) > 1 or before.partial or after.partial:
        return None
    return Leg((Transition("slice", before, after),), target) if holds_rows(before, after) else None
