"""Carries out the plans of a list of tensors on this rank, in batches of a bounded size."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from collectives.calls.tracing import active_traces
from collectives.core.dtypes import Kind, kind_of
from collectives.core.errors import CollectiveError, GradientError, MismatchError
from collectives.core.specs import Device, Tensor, TensorSpec
from collectives.lists.protocol import CollectiveOps
from collectives.plugins.registry import registry
from collectives.sharding.checks import Checked
from collectives.sharding.planner import LOCAL, Steps, peak_elements, plan_steps
from collectives.sharding.routes import Router
from collectives.sharding.spec import ShardSpec
from collectives.sharding.stages import (
    CollectiveStage,
    RoutedStage,
    Shards,
    Stage,
    Task,
    Work,
    is_named,
    signature,
)
from collectives.sharding.team import Team, team_of

# Tensors share calls up to this many bytes a position. What a batch makes on the way, and what it
# stages for devices, is let go before the next one starts.
BATCH_BYTES = 16 << 20


class Move(NamedTuple):
    """One tensor's plan. `path` has the words that place it in its tree, if it is in one."""

    source: ShardSpec
    target: ShardSpec
    steps: Steps
    path: str


def plan_move(source: ShardSpec, target: ShardSpec, path: str = "") -> Move:
    if (source.shape, source.dtype) != (target.shape, target.dtype):
        raise MismatchError(
            f"the source{path} is {source.dtype}{list(source.shape)}, but the target is "
            f"{target.dtype}{list(target.shape)}. A move keeps both, so cast or reshape first."
        )
    floating = kind_of(source.dtype) is not Kind.INT
    return Move(source, target, plan_steps(source._layout, target._layout, floating), path)


class Executor:
    def __init__(self, moves: Sequence[Move]) -> None:
        self.moves = moves
        self.team = team_of(spec.mesh for move in moves for spec in move[:2])
        self._proven: tuple[list[TensorSpec], CollectiveStage] | None = None

    @cached_property
    def _stages(self) -> list[Stage]:
        stages: list[Stage] = []
        router = Router()
        for batch in self._batches():
            for tasks in self._tasks(batch):
                step = tasks[0].step
                team = self.team and Team(self.team.world, (step.before.grid, step.after.grid))
                if is_named(step):
                    stage: Stage = CollectiveStage(tasks, team)
                else:
                    stage = RoutedStage(tasks, team, router)
                # A rank routes even what it has no part in, so that all count the same loads.
                if team is None or team.takes_part:
                    stages.append(stage)
        return stages

    def _batches(self) -> Iterator[list[int]]:
        by_meshes: dict[Hashable, list[int]] = defaultdict(list)
        for leaf, move in enumerate(self.moves):
            by_meshes[move.source._layout.grid, move.target._layout.grid].append(leaf)
        for leaves in by_meshes.values():
            batch: list[int] = []
            held = 0
            for leaf in leaves:
                source, _, steps, _ = self.moves[leaf]
                elements = max(peak_elements(steps), int(source._layout.volumes.max()))
                if batch and held + elements * source.dtype.itemsize > BATCH_BYTES:
                    yield batch
                    batch, held = [], 0
                batch.append(leaf)
                held += elements * source.dtype.itemsize
            yield batch

    def _tasks(self, batch: list[int]) -> Iterator[list[Task]]:
        for depth in range(max(len(self.moves[leaf].steps) for leaf in batch)):
            alike: dict[Hashable, list[Task]] = defaultdict(list)
            for leaf in batch:
                source, _, steps, _ = self.moves[leaf]
                if depth < len(steps):
                    step = steps[depth]
                    task = Task(leaf, step, source.dtype, depth == len(steps) - 1)
                    alike[signature(step), step.before.grid, step.after.grid].append(task)
            yield from alike.values()

    @cached_property
    def _crossing(self) -> list[tuple[Move, int]]:
        """Each step that is not local, as its move and its number in that."""
        return [
            (move, k)
            for move in self.moves
            for k, step in enumerate(move.steps)
            if step.operation not in LOCAL
        ]

    @cached_property
    def peers(self) -> Team | None:
        """The team, unless each rank can carry out its part alone."""
        return self.team if self._crossing else None

    @cached_property
    def _checks_itself(self) -> bool:
        """Whether the plan is one collective of all its ranks, which compares their arguments."""
        (move, k), *others = self._crossing
        step = move.steps[k]
        grid = step.before.grid
        ours = tuple(grid.ranks[position] for position in grid.lines(step.axes)[0])
        return not others and is_named(step) and self.team is not None and ours == self.team.ranks

    @cached_property
    def _title(self) -> str:
        """The same on ranks that have the same plan. Only its own rank need know a device."""

        def text(spec: ShardSpec) -> str:
            return f"{spec._head} on a mesh {spec.mesh.shape} of ranks {spec.mesh.ranks}"

        lines = [f"{move.path} {text(move.source)} to {text(move.target)}" for move in self.moves]
        whole = "\n".join(lines).strip()
        if len(lines) == 1 and len(whole) < 400:
            return whole
        return f"{len(lines)} tensors with digest {hashlib.sha256(whole.encode()).hexdigest()[:16]}"

    def run(self, checked: Checked, ops: CollectiveOps) -> list[Shards]:
        """The shards of each target. No rank writes anything until all have passed their checks."""
        if self.peers and not self._checks_itself:
            self.peers.agree(self._title, checked.recorded)
        values, devices = list(checked.shards), checked.devices
        if checked.recorded:
            values, devices = self._in_one_framework(checked, ops)
        work = Work(values, devices, checked.direct, ops)
        for stage in self._stages:
            stage.run(work)
        if not checked.outs and devices == checked.devices and self._is_one_call:
            specs, stage = list(map(registry.describe, checked.shards[0])), self._stages[0]
            if isinstance(stage, CollectiveStage) and [s.device for s in specs] == devices[0]:
                self._proven = specs, stage
        return [self._delivered(leaf, checked, work) for leaf in range(len(self.moves))]

    @cached_property
    def _is_one_call(self) -> bool:
        lone = len(self.moves) == len(self._stages) == 1 and len(self.moves[0].steps) == 1
        return lone and (self.peers is None or self._checks_itself)

    def rerun(self, shards: Shards, ops: CollectiveOps) -> Shards | None:
        """Where the plan is one collective and such shards have passed before, just that call."""
        if self._proven is None or active_traces.get():
            return None
        specs, stage = self._proven
        try:
            alike = list(map(registry.describe, shards)) == specs
        except CollectiveError:
            return None
        return stage.call(shards, None, ops) if alike else None

    def _in_one_framework(
        self, checked: Checked, ops: CollectiveOps
    ) -> tuple[list[Shards], list[Sequence[Device]]]:
        """A gradient would be lost on its way through another framework's position."""
        values, devices = list(checked.shards), list(checked.devices)
        for leaf in checked.recorded:
            source, target, _, path = self.moves[leaf]
            if {*source._layout.grid.ranks} != {*target._layout.grid.ranks}:
                raise GradientError(
                    f"the tensor{path} needs a gradient, but some rank only sends or only "
                    "receives it, and so has no backward pass to run. Detach it, or use no_grad."
                )
            specs: list[TensorSpec] = list(map(registry.describe, values[leaf]))
            home = next(spec.device for spec in specs if spec.needs_gradient)
            values[leaf] = [
                shard if spec.device.backend == home.backend else copied(shard, home, None, ops)
                for shard, spec in zip(values[leaf], specs)
            ]
            devices[leaf] = [to if to.backend == home.backend else home for to in devices[leaf]]
        return values, devices

    def _delivered(self, leaf: int, checked: Checked, work: Work) -> Shards:
        """The results, each on its device, in its `out`, and sharing no memory with a source."""
        shards, fresh = list(work.values[leaf]), bool(self.moves[leaf].steps)
        outs = checked.outs[leaf] if checked.outs else [None] * len(shards)
        for k, (device, out) in enumerate(zip(checked.devices[leaf], outs)):
            if shards[k] is not out:
                spec = registry.describe(shards[k])
                if out is not None or not (spec.traced or (fresh and spec.device is device)):
                    shards[k] = copied(shards[k], device, out, work.ops)
        return shards


def copied(tensor: Tensor, device: Device, out: Tensor | None, ops: CollectiveOps) -> Tensor:
    """A copy within one position, which is no collective, and so is kept out of traces."""
    token = active_traces.set(())
    try:
        return ops.broadcast(tensor, [device], out=None if out is None else [out])[0]
    finally:
        active_traces.reset(token)
