"""`Schedule`: stages and the collectives between them, worked out once and run many times."""

from collections.abc import Sequence
from dataclasses import dataclass

from collectives.core.errors import ArgumentError, CollectiveError, UnsupportedError, add_context
from collectives.core.request import Sizes, parse_list
from collectives.core.specs import Tensor
from collectives.layers.compiler import Compiler, Instruction
from collectives.layers.counts import gathered_bounds, own_bounds, row_check, share_bounds
from collectives.layers.places import Place, outline, ranks_of, same_rows, settled
from collectives.layers.running import bind
from collectives.layers.stages import Junction, Stage, check_place
from collectives.runtime.tracing import table


@dataclass(frozen=True)
class ScheduleStep:
    """One step. `operation` is a collective, the local `slice`, or `run`.

    `subject` is the stage or junction that runs, or what moves: `"value"` or `"residual"`. An
    `all_reduce` whose subject is a junction is fused with it. `groups` has the ranks that call a
    collective together.
    """

    operation: str
    subject: str
    groups: tuple[tuple[int, ...], ...] = ()

    def __str__(self) -> str:
        if self.operation == "run":
            return self.subject
        joint = " " if self.subject in ("value", "residual") else " + "
        return f"{self.operation}{joint}{self.subject}"


class Schedule:
    """Compiles a sequence of `Stage`s and `Junction`s, with no communication.

    The input lies at `takes`, which is by default where the first `Stage` takes it, and the result
    at `gives`, which is by default where the input lies, with no reduction pending. If a residual
    comes with the input, `residual` is where that lies.

    >>> from collectives.layers import ParallelMapping, Schedule
    >>> mapping = ParallelMapping(4, attention={"tp": 2, "cp": 1})
    >>> stages = [mapping.stage("attention", np.tanh), mapping.stage("dense", np.exp)]
    >>> [step.operation for step in Schedule(stages).steps]
    ['run', 'reduce_scatter', 'all_gather', 'run', 'reduce_scatter', 'all_gather']
    """

    takes: Place
    gives: Place
    final_residual: Place | None
    """Where the residual that a call returns lies. Pass it to the schedule that goes on."""
    steps: tuple[ScheduleStep, ...]

    def __init__(
        self,
        stages: Sequence[Stage | Junction],
        *,
        takes: Place | None = None,
        gives: Place | None = None,
        residual: Place | None = None,
    ) -> None:
        stages = _parse_stages(stages)
        self.takes = _first_place(stages) if takes is None else check_place(takes, "takes")
        self.gives = settled(self.takes) if gives is None else check_place(gives, "gives")
        self._residual = None if residual is None else check_place(residual, "residual")
        compiler = Compiler(self.takes, self._residual)
        for index, stage in enumerate(stages):
            compiler.add(stage, f"stage {index} ({stage.name!r})")
        compiler.bring_to(self.gives, "the output")
        self._instructions, self.final_residual = compiler.instructions, compiler.residual
        self.steps = tuple(map(_step, self._instructions))

        self._mesh, self._size = self.takes.mesh, self.takes.mesh.size
        given, residual_given = self.takes._layout, (residual or self.takes)._layout
        layouts = [layout for each in self._instructions for layout in (each.value, each.residual)]
        self._keeps_rows = all(same_rows(given, x) for x in [residual_given, *layouts] if x)
        for position in self._mesh.positions:  # one, or none if the schedule is only for show
            self._actions = [bind(instruction, position) for instruction in self._instructions]
            self._check_input = row_check(given, position, "the input")
            self._check_residual = row_check(residual_given, position, "the residual")

    def __call__(
        self, x: Tensor, *args: object, counts: Sequence[int] | None = None, residual: Tensor = None
    ) -> tuple[Tensor, Tensor]:
        """Run on this rank's part of the input, and return its parts of the result and residual.

        `args` go to every `Stage`. `counts`, the same on all ranks, has the number of rows in each
        rank's share; a shorter list has a total for each equal run of ranks, which they split as
        `numpy.array_split` would. Without it, the ranks that hold the same rows of the input
        split those so, and a schedule in which rows change hands begins with an all_gather.
        """
        if not self._mesh.positions:
            raise ArgumentError(
                f"this schedule can be printed but not run: this is no rank of {self._mesh}."
                + ("" if self._mesh.group else " Make its meshes with group=.")
            )
        if (residual is None) != (self._residual is None):
            raise ArgumentError(
                f"this schedule was compiled with residual= at {self._residual}, so pass one."
                if residual is None
                else "a residual was passed, but this schedule was not compiled with residual=, "
                "which says where it lies."
            )
        bounds = self._find_bounds(x) if counts is None else share_bounds(counts, self._size)
        self._check_input(x, bounds)
        if residual is not None:
            self._check_residual(residual, bounds)
        for index, action in enumerate(self._actions):
            try:
                x, residual = action(x, residual, bounds, args)
            except CollectiveError as error:
                add_context(error, f"step {index} ({self.steps[index]})")
                raise
        return x, residual

    def _find_bounds(self, x: Tensor) -> Sizes:
        if self._keeps_rows:
            return own_bounds(x, self.takes._layout, self._mesh.positions[0])
        group = self._mesh.subgroup()
        assert group
        return gathered_bounds(x, self.takes._layout, group)

    def __str__(self) -> str:
        residual = outline(self._residual._layout) if self._residual else ""
        rows = [("", "step", "groups", "value", "residual")]
        rows.append(("", "input", "", outline(self.takes._layout), residual))
        for index, (step, instruction) in enumerate(zip(self.steps, self._instructions)):
            residual = outline(instruction.residual) if instruction.residual else ""
            groups = _groups_text(step.groups)
            rows.append((str(index), str(step), groups, outline(instruction.value), residual))
        return table(rows, right_aligned=(0,))

    def __repr__(self) -> str:
        return f"<Schedule of {len(self.steps)} steps on {self._size} ranks>"


def _parse_stages(given: object) -> list[Stage | Junction]:
    stages = parse_list(given, "stages")
    for index, stage in enumerate(stages):
        if not isinstance(stage, Stage | Junction):
            raise UnsupportedError(f"stage {index} is {stage!r}. Wrap it in a Stage or a Junction.")
    return stages


def _first_place(stages: Sequence[Stage | Junction]) -> Place:
    for stage in stages:
        if isinstance(stage, Stage):
            return stage.takes
    raise ArgumentError("there is no Stage to say where the input lies. Pass takes=.")


def _step(instruction: Instruction) -> ScheduleStep:
    _, _, work, move, mesh, moves_residual = instruction
    subject = work.name if work else "residual" if moves_residual else "value"
    if move is None or mesh is None:
        return ScheduleStep("run", subject)
    ranks, lines = ranks_of(mesh), [] if move.operation == "slice" else mesh.lines(*move.axes)
    groups = tuple(tuple(ranks[position] for position in line) for line in lines)
    return ScheduleStep(move.operation, subject, groups)


def _groups_text(groups: Sequence[Sequence[int]]) -> str:
    def text(group: Sequence[int]) -> str:
        shown = [*group[:2], "..", group[-1]] if len(group) > 4 else group
        return f"({' '.join(map(str, shown))})"

    return " ".join([*map(text, groups[:2]), *(["..."] if len(groups) > 2 else [])])
