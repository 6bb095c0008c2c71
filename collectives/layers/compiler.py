"""Turns stages into instructions, following the value and the residual apart. It is pure."""

from typing import NamedTuple

from collectives.core.errors import MismatchError
from collectives.core.reductions import ReduceOp
from collectives.layers.moves import Route, cost, routes
from collectives.layers.places import Place, has_whole_rows, ranks_of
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
        self._value, self._residual = takes._layout, residual._layout if residual else None
        if residual:
            _check_ranks(takes, "the input", residual, "the residual")

    def add(self, stage: Stage | Junction, label: str) -> None:
        if isinstance(stage, Junction):
            self._junctions.append(stage)  # where it runs depends on what comes next
            return
        self.bring_to(stage.takes, label)
        _check_ranks(stage.takes, f"what {label} takes", stage.gives, "what it gives")
        self._place, self._giver, self._value = stage.gives, label, stage.gives._layout
        self._emit(stage)

    def bring_to(self, target: Place, taker: str) -> None:
        _check_ranks(self._place, self._giver, target, taker)
        if self._junctions:
            self._meet(target, taker)
        elif route := next(routes(self._place, target), None):
            self._move(route)
        else:
            raise self._unjoinable(target, taker)

    def _meet(self, target: Place, taker: str) -> None:
        """On the best route that can: where the residual moves least, then rows are fewest."""
        meetings = next(filter(None, map(self._meetings, routes(self._place, target))), None)
        if not meetings:
            raise self._unjoinable(target, taker)
        best = min(
            meetings, key=lambda each: (cost(each.residual)[0], each.place._layout.volumes[0])
        )
        self._move(best.residual, residual=True)
        self._move(best.arriving)
        self._run_junctions(best.place)
        self._move(best.leaving)

    def _meetings(self, route: Route) -> list[_Meeting]:
        meetings = []
        for legs, place in enumerate([self._place, *(leg.end for leg in route)]):
            if has_whole_rows(place):
                fetch = next(routes(self.residual, place)) if self.residual else ()
                meetings.append(_Meeting(place, route[:legs], fetch, route[legs:]))
        return meetings

    def _run_junctions(self, place: Place) -> None:
        self.residual, self._residual = place, place._layout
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
        way = (
            f", with whole rows for {self._junctions[0].name!r} on the way"
            if self._junctions
            else ""
        )
        return MismatchError(
            f"{self._giver} cannot be joined to {taker}: no collectives lead from {self._place} to "
            f"{target}{way}. No collective makes a Partial, so put R in its place."
        )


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
