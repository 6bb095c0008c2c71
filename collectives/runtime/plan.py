"""A plan: the steps of a call, wired together through numbered slots."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from collectives.core.call import Call, Leaf
from collectives.core.errors import PluginError
from collectives.core.specs import Tensor
from collectives.core.weights import Weights
from collectives.plugins.engine import Runner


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
    """

    operation: str
    route: str
    backend: str | None
    engine: str
    reason: str
    steps: tuple[Step, ...]

    @property
    def host_bytes(self) -> int:
        """The bytes that cross between the host and other devices."""
        return sum(step.host_bytes for step in self.steps)

    def __str__(self) -> str:
        lines = [f"{self.operation}: {self.route}, on the {self.engine} engine: {self.reason}"]
        lines += [f"  {number}. {step}" for number, step in enumerate(self.steps, 1)]
        if self.host_bytes:
            lines.append(f"  {self.host_bytes:,} bytes cross to or from the host")
        return "\n".join(lines)


class Wire(NamedTuple):
    """A leaf, with the slots that hold its sources and those that are to hold its targets."""

    leaf: Leaf
    reads: Sequence[int]
    writes: Sequence[int]


class _Instruction(NamedTuple):
    step: Step
    runner: Runner
    reads: list[int]
    writes: list[int]
    takes_out: bool
    takes_weights: bool


class Plan:
    """Slots hold the call's sources, then its results, then what the steps pass to each other."""

    def __init__(self, call: Call) -> None:
        self._instructions: list[_Instruction] = []
        self._last_reader: dict[int, _Instruction] = {}
        self._slots = 0
        reads = [self.slots(len(leaf.sources)) for leaf in call.leaves]
        self._sources = self._slots
        writes = [self.slots(len(leaf.targets)) for leaf in call.leaves]
        self._results = range(self._sources, self._slots)
        self.wires = list(map(Wire, call.leaves, reads, writes))

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(instruction.step for instruction in self._instructions)

    def slots(self, count: int) -> range:
        self._slots += count
        return range(self._slots - count, self._slots)

    def add(
        self,
        step: Step,
        runner: Runner,
        reads: Sequence[int],
        writes: Sequence[int],
        *,
        takes_out: bool = False,
        takes_weights: bool = False,
    ) -> None:
        instruction = _Instruction(step, runner, [*reads], [*writes], takes_out, takes_weights)
        self._instructions.append(instruction)
        self._last_reader |= {slot: instruction for slot in reads if slot >= self._results.stop}

    def runner(self) -> Runner:
        """A function of `(tensors, out, weights)`: for a lone step, that step's own runner."""
        if len(self._instructions) == 1:
            only = self._instructions[0]
            whole = only.reads + only.writes == list(range(self._results.stop))
            if whole and only.step.engine == "host" and only.takes_out:
                return only.runner
        return self._run

    def _run(
        self,
        tensors: Sequence[Tensor],
        out: Sequence[Tensor | None] | None,
        weights: Weights | None,
    ) -> list[Tensor]:
        values = [*tensors, *[None] * (self._slots - self._sources)]
        outs = dict(zip(self._results, out or ()))
        for instruction in self._instructions:
            step, runner, reads, writes, takes_out, takes_weights = instruction
            options: dict[str, Any] = {}
            if out and takes_out:
                options["out"] = [outs.get(slot) for slot in writes]
            if weights and takes_weights:
                options["weights"] = weights
            results = runner([values[slot] for slot in reads], **options)
            if len(results) != len(writes):
                raise PluginError(
                    f"the {step.engine} engine gave {len(results)} results for {len(writes)}."
                )
            for slot, result in zip(writes, results):
                values[slot] = result
            for slot in reads:  # so that a long plan holds one bucket at a time
                if self._last_reader.get(slot) is instruction:
                    values[slot] = None
        return values[self._results.start : self._results.stop]


def all_reads(wires: Sequence[Wire]) -> list[int]:
    return [slot for wire in wires for slot in wire.reads]


def all_writes(wires: Sequence[Wire]) -> list[int]:
    return [slot for wire in wires for slot in wire.writes]
