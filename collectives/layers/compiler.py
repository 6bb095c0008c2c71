"""Turns stages into instructions, following the value and the residual apart. It is pure."""

from collections.abc import Iterator
from typing import NamedTuple

from collectives.core.errors import MismatchError
from collectives.core.reductions import ReduceOp
from collectives.layers.moves import Route, cost, routes
from collectives.layers.places import Place, has_whole_rows, ranks_of, stand_in
from collectives.layers.stages import Junction, Stage
from collectives.sharding import Mesh
from collectives.sharding.layout import Layout
from collectives.sharding.planner import Transition


class Instruction(NamedTuple):
    """A stage, a junction, a move along axes of `mesh`, or a junction that absorbs its move.

    `value` and `residual` are how these lie afterwards.
    """

    value: Layout
    residual: Layout | None
    work: Stage | Junction | None = None
    move: Transition | None = None
    mesh: Mesh | None = None
    moves_residual: bool = False


class _Meeting(NamedTuple):
    """Where junctions run, how the value and the residual get there, and how the value goes on."""

    place: Place
    arriving: Route
    residual: Route
    leaving: Route


class Compiler:
    def __init__(self, takes: Place, residual: Place | None) -> None:
        self.instructions: list[Instruction] = []
        self.residual = residual
        self._place, self._giver = takes, "the input"
        self._junctions: list[Junction] = []
        self._value, self._residual = _layout(takes), _layout(residual) if residual else None
        if residual:
            _check_ranks(takes, "the input", residual, "the residual")

    def add(self, stage: Stage | Junction, label: str) -> None:
        if isinstance(stage, Junction):
            self._junctions.append(stage)  # where it runs depends on what comes next
            return
        self.bring_to(stage.takes, label)
        _check_ranks(stage.takes, f"what {label} takes", stage.gives, "what it gives")
        self._place, self._giver, self._value = stage.gives, label, _layout(stage.gives)
        self._emit(stage)

    def bring_to(self, target: Place, taker: str) -> None:
        _check_ranks(self._place, self._giver, target, taker)
        if self._junctions:
            meeting = self._meeting(target, taker)
            self._move(meeting.residual, residual=True)
            self._move(meeting.arriving)
            self._meet(meeting.place)
            self._move(meeting.leaving)
        elif route := next(routes(self._place, target), None):
            self._move(route)
        else:
            raise self._unjoinable(target, taker)

    def _meeting(self, target: Place, taker: str) -> _Meeting:
        """On the best route that has one: where the residual moves least, then rows are fewest."""
        for route in routes(self._place, target):
            if meetings := list(self._meetings(route)):
                return min(
                    meetings, key=lambda each: (cost(each.residual), _layout(each.place).volumes[0])
                )
        raise self._unjoinable(target, taker)

    def _meetings(self, route: Route) -> Iterator[_Meeting]:
        for legs, place in enumerate([self._place, *(leg.end for leg in route)]):
            if has_whole_rows(place):
                fetch = next(routes(self.residual, place), None) if self.residual else ()
                if fetch is not None:
                    yield _Meeting(place, route[:legs], fetch, route[legs:])

    def _meet(self, place: Place) -> None:
        self.residual, self._residual = place, _layout(place)
        first, *others = self._junctions
        last = self.instructions[-1] if self.instructions else None
        if first.fused and last and _sums_the_value(last):
            self.instructions[-1] = last._replace(work=first, residual=self._residual)
        else:
            self._emit(first)
        for junction in others:
            self._emit(junction)
        self._junctions = []

    def _move(self, route: Route, residual: bool = False) -> None:
        for moves, end in route:
            for move in moves:
                if residual:
                    self._residual = move.after
                else:
                    self._value = move.after
                self._emit(None, move, end.mesh, residual)

    def _emit(
        self,
        work: Stage | Junction | None,
        move: Transition | None = None,
        mesh: Mesh | None = None,
        residual: bool = False,
    ) -> None:
        self.instructions.append(
            Instruction(self._value, self._residual, work, move, mesh, residual)
        )

    def _unjoinable(self, target: Place, taker: str) -> MismatchError:
        between = ""
        if self._junctions:
            between = f", with whole rows for {self._junctions[0].name!r} on the way"
            between += f" and its residual coming from {self.residual}" if self.residual else ""
        way_out = (
            "A Partial can only be passed on as it is: have the taker take R."
            if _layout(target).partial
            else "Put the axes that split the rows first in both meshes, or go by way of R."
        )
        return MismatchError(
            f"{self._giver} cannot be joined to {taker}: no collectives lead from {self._place} to "
            f"{target}{between}. {way_out}"
        )


def _layout(place: Place) -> Layout:
    return stand_in(place)._layout


def _sums_the_value(instruction: Instruction) -> bool:
    move = instruction.move
    if move is None or instruction.work or instruction.moves_residual:
        return False
    return move.operation == "all_reduce" and move.before.op is ReduceOp.SUM


def _check_ranks(first: Place, first_name: str, second: Place, second_name: str) -> None:
    ours, theirs = first.mesh, second.mesh
    if ranks_of(ours) != ranks_of(theirs) or ours.group is not theirs.group:
        groups = "" if ours.group is theirs.group else f", of {ours.group} and {theirs.group}"
        raise MismatchError(
            f"{first_name} cannot be joined to {second_name}: they are on {ours} and {theirs}"
            f"{groups}. A schedule's meshes list the same ranks of one group, in the same order; "
            "to move between others, use redistribute."
        )
