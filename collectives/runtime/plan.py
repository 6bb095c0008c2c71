"""`Plan`: what each of the three planners makes, and the runner carries out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from collectives.core.call import Call
from collectives.core.dtypes import DType
from collectives.core.numbers import check_fits
from collectives.core.specs import Specs, Tensor
from collectives.engines.host.staging import Out
from collectives.plugins.backend import Backend
from collectives.runtime.invocation import Invocation
from collectives.runtime.outputs import OutputBuffers, OutputLayout
from collectives.runtime.tracing import CallRecord

if TYPE_CHECKING:
    from collectives.runtime.autograd import Backward


@dataclass(frozen=True)
class Step:
    """One step of a plan: an operation, or work such as `cast` or `pack`, and who does it."""

    action: str
    engine: str
    detail: str
    host_bytes: int = 0

    def __str__(self) -> str:
        return f"{self.action} ({self.engine}): {self.detail}"


@dataclass(frozen=True)
class Explanation:
    """How a call runs, and why.

    `backend` is None for a mixed list. `engine` joins names with `+` where the leaves of a tree
    take different ones. `host_bytes` counts downloads from devices and uploads to them.

    On a group, `engine` is the transport, and `algorithm` says how the payload crosses it. A list
    has no `algorithm`.
    """

    operation: str
    route: str
    backend: str | None
    engine: str
    reason: str
    steps: tuple[Step, ...]
    algorithm: str | None = None

    @property
    def host_bytes(self) -> int:
        """The bytes that cross between the host and other devices."""
        return sum(step.host_bytes for step in self.steps)

    def __str__(self) -> str:
        how = f"on the {self.engine} engine"
        if self.algorithm:
            how = f"by {self.algorithm} on {self.engine}"
        lines = [f"{self.operation}: {self.route}, {how}: {self.reason}"]
        lines += [f"  {number}. {step}" for number, step in enumerate(self.steps, 1)]
        if self.host_bytes:
            lines.append(f"  {self.host_bytes:,} bytes cross to or from the host")
        return "\n".join(lines)


# (the tensors read; an entry of `out` or None for each result, or None; the call) -> the results
Run: TypeAlias = Callable[[Sequence[Tensor], Out, Invocation], Sequence[Tensor]]
Check: TypeAlias = Callable[[Invocation], None]


@dataclass(frozen=True, slots=True)
class Plan:
    """How the calls of one signature run. It is cached, never changes, and holds no tensor."""

    execute: Run
    """Runs all the instructions."""
    outputs: OutputLayout
    explanation: Explanation | None = None
    """None for a plan that only makes nested calls, which are traced in its place."""
    backward: "Backward | None" = None
    checks: Sequence[Check] = ()
    """What has to be checked at every call, since the signature does not settle it."""
    read: Callable[[Invocation], Sequence[Tensor]] | None = None
    """Gives what the instructions read, if that is not the tensors themselves."""
    bytes: int = 0
    received: int = 0
    """This and `bytes` are as in `CallRecord`."""
    replayable: Call | None = None
    """On a list: the call, if the replay may take over others like it."""

    def bind(self, invocation: Invocation) -> None:
        """Make every check that is left, and get the sources ready. Nothing is written."""
        for check in self.checks:
            check(invocation)
        invocation.view = invocation.buffers = invocation.direct = None
        invocation.sources = invocation.tensors
        if self.read and not invocation.options.explain:
            invocation.sources = self.read(invocation)
        if invocation.out is not None and invocation.view is None and self.outputs.takes_out:
            invocation.buffers = buffers = OutputBuffers(self.outputs, invocation)
            invocation.direct = buffers.direct


def check_numbers(numbers: Sequence[tuple[int, DType]], invocation: Invocation) -> None:
    """A `Check` of the Python numbers at these positions, which take the dtypes of tensors."""
    for position, dtype in numbers:
        check_fits(invocation.tensors[position], dtype)


class Instruction(NamedTuple):
    step: Step
    run: Run
    reads: list[int]
    writes: list[int]


class Instructions:
    """The instructions of a plan in the making, which pass tensors on through numbered slots.

    The first slots hold the call's sources, and the next its results.
    """

    def __init__(self, backends: Mapping[str, Backend], sources: int, targets: Specs) -> None:
        self._backends, self._targets = backends, targets
        self._instructions: list[Instruction] = []
        self._last_reader: dict[int, Instruction] = {}
        self._slots = 0
        self.sources, self.results = self.slots(sources), self.slots(len(targets))

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(instruction.step for instruction in self._instructions)

    def slots(self, count: int) -> range:
        """New slots, for tensors between instructions."""
        self._slots += count
        return range(self._slots - count, self._slots)

    def add(self, step: Step, run: Run, reads: Sequence[int], writes: Sequence[int]) -> None:
        instruction = Instruction(step, run, [*reads], [*writes])
        self._instructions.append(instruction)
        self._last_reader |= {slot: instruction for slot in reads if slot >= self.results.stop}

    def joined(self) -> Run:
        """One function that runs them all. A lone instruction is called directly."""
        if len(self._instructions) == 1:
            only = self._instructions[0]
            if (only.reads, only.writes) == ([*self.sources], [*self.results]):
                return only.run
        return self._run

    def _run(self, tensors: Sequence[Tensor], out: Out, invocation: Invocation) -> list[Tensor]:
        values = [*tensors, *[None] * (self._slots - len(self.sources))]
        entries = dict(zip(self.results, out or ()))
        for instruction in self._instructions:
            self._step(instruction, values, entries, invocation)
        return values[self.results.start : self.results.stop]

    def _step(
        self,
        instruction: Instruction,
        values: list[Tensor],
        entries: dict[int, Tensor],
        invocation: Invocation,
    ) -> None:
        """Writes `out` and frees slots at once, so that a long plan holds one batch at a time."""
        _, run, reads, writes = instruction
        out = [*map(entries.get, writes)] if entries else None
        for slot, result in zip(writes, run([values[slot] for slot in reads], out, invocation)):
            values[slot] = result
            if (entry := entries.get(slot)) is not None and entry is not result:
                backend = self._targets[slot - self.results.start].device.backend
                self._backends[backend].write(entry, result)
                values[slot] = entry
        for slot in reads:
            if self._last_reader.get(slot) is instruction:
                values[slot] = None


def explain_nested(operation: str, calls: Sequence[CallRecord]) -> Explanation:
    """The explanation of an operation that consisted of these calls."""

    def listed(field: str, separator: str) -> str:
        return separator.join(dict.fromkeys(filter(None, map(attrgetter(field), calls))))

    route = "emulated" if any(call.route == "emulated" for call in calls) else "native"
    steps = tuple(Step(call.operation, call.engine, call.reason, call.host_bytes) for call in calls)
    how = listed("engine", "+"), listed("reason", "; "), steps, listed("algorithm", "+") or None
    return Explanation(operation, route, None, *how)
