"""Carries out the plans of a list of tensors on this rank, in batches of a bounded size."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from collectives.core.errors import CollectiveError, GradientError, MismatchError
from collectives.core.specs import Device, Tensor, TensorSpec
from collectives.lists.dispatcher import dispatch
from collectives.lists.protocol import CollectiveOps
from collectives.plugins.registry import registry
from collectives.runtime.tracing import active_traces
from collectives.sharding.checks import Checked, Outs
from collectives.sharding.moves import Move
from collectives.sharding.participants import Participants, team_of
from collectives.sharding.planner import LOCAL, Transition, peak_elements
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

# Tensors share calls up to this many bytes a position. What a batch makes on the way, and what it
# stages for devices, is let go before the next one starts.
BATCH_BYTES = 16 << 20


class _Batch(NamedTuple):
    leaves: list[int]
    stages: list[Stage]


class Executor:
    def __init__(self, moves: Sequence[Move]) -> None:
        self.moves = moves
        self._team = team_of(spec.mesh for move in moves for spec in (move.source, move.target))
        local = all(step.operation in LOCAL for move in moves for step in move.steps)
        self.peers = None if local else self._team
        """The team, unless each rank can carry out its part alone."""
        self._is_one_call = _is_one_call(moves, self._team)
        self._proven: tuple[list[TensorSpec], CollectiveStage] | None = None

    @cached_property
    def _batches(self) -> list[_Batch]:
        batches, turns = [], dict[Transition, int]()
        for leaves in _batched(self.moves):
            batches.append(_Batch(leaves, []))
            for tasks in _tasks(self.moves, leaves, turns):
                step = tasks[0].step
                team = self._team and Participants(
                    self._team.world, (step.before.grid, step.after.grid)
                )
                if team is None or team.takes_part:
                    stage = CollectiveStage if is_named(step) else RoutedStage
                    batches[-1].stages.append(stage(tasks, team))
        return batches

    @cached_property
    def _title(self) -> str:
        """The same on ranks that have the same plan."""
        return "\n".join(
            f"{source._head}{path} on {source.mesh._title} to {target._head} on "
            f"{target.mesh._title}"
            for source, target, _, path in self.moves
        )

    def run(self, checked: Checked, ops: CollectiveOps) -> list[Shards]:
        """The shards of each target. No rank writes anything until all have passed their checks."""
        if self.peers and not self._is_one_call:
            needs = "\n".join(f"a gradient{self.moves[leaf].path}" for leaf in checked.recorded)
            self.peers.agree(self._title, needs)
        values, devices = list(checked.shards), checked.devices
        if checked.recorded:
            values, devices = self._in_one_framework(checked)
        # Where `out` overlaps a source, it is written only after every source has been read.
        work = Work(values, devices, None if checked.overlapping else checked.outs, ops)
        for leaves, stages in self._batches:
            for stage in stages:
                stage.run(work)
            for leaf in leaves:
                fresh = bool(self.moves[leaf].steps)
                values[leaf] = _delivered(leaf, values, checked.devices, work.outs, fresh)
        if checked.overlapping:
            for leaf in range(len(values)):
                values[leaf] = _delivered(leaf, values, checked.devices, checked.outs, True)
        if self._is_one_call:
            self._check_length(values[0])
            self._remember(checked, devices[0])
        return values

    def rerun(self, shards: Shards, ops: CollectiveOps) -> Shards | None:
        """Where the plan is one collective and such shards have passed before, just that call."""
        if self._proven is None or active_traces.get():
            return None
        specs, stage = self._proven
        try:
            if list(map(registry.describe, shards)) != specs:
                return None
        except CollectiveError:
            return None
        return self._check_length(stage.call(shards, None, ops))

    def _remember(self, checked: Checked, worked_on: Sequence[Device]) -> None:
        specs = list(map(registry.describe, checked.shards[0]))
        if not checked.outs and [spec.device for spec in specs] == checked.devices[0] == worked_on:
            for stage in self._batches[0].stages:
                assert isinstance(stage, CollectiveStage)
                self._proven = specs, stage

    def _check_length(self, shards: Shards) -> Shards:
        """A collective compares all that the ranks pass, except the lengths of what it joins."""
        _, target, (step,), path = self.moves[0]
        if self._team and step.concat_dim is not None:
            for shard, position in zip(shards, target.mesh.positions):
                shape = registry.describe(shard).shape
                if shape != target._layout.shapes[position]:
                    raise MismatchError(
                        f"the ranks' shards{path} join to shape {shape}, which is no part of "
                        f"{target._head}. Every rank must move the same tensors, in the same order."
                    )
        return shards

    def _in_one_framework(self, checked: Checked) -> tuple[list[Shards], list[Sequence[Device]]]:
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
                shard if spec.device.backend == home.backend else _copied(shard, home)
                for shard, spec in zip(values[leaf], specs)
            ]
            devices[leaf] = [to if to.backend == home.backend else home for to in devices[leaf]]
        return values, devices


def _is_one_call(moves: Sequence[Move], team: Participants | None) -> bool:
    """Whether the plan is one collective of all its ranks, which compares their arguments."""
    if len(moves) != 1 or len(moves[0].steps) != 1 or not is_named(step := moves[0].steps[0]):
        return False
    grid = step.before.grid
    lines = {tuple(grid.ranks[position] for position in line) for line in grid.lines(step.axes)}
    return team is None or lines == {team.ranks}


def _batched(moves: Sequence[Move]) -> Iterator[list[int]]:
    """Runs of leaves that go between the same two meshes."""
    by_meshes: dict[Hashable, list[int]] = defaultdict(list)
    for leaf, move in enumerate(moves):
        by_meshes[move.source._layout.grid, move.target._layout.grid].append(leaf)
    for leaves in by_meshes.values():
        batch: list[int] = []
        held = 0
        for leaf in leaves:
            source, _, steps, _ = moves[leaf]
            elements = max(peak_elements(steps), int(source._layout.volumes.max()))
            if batch and held + elements * source.dtype.itemsize > BATCH_BYTES:
                yield batch
                batch, held = [], 0
            batch.append(leaf)
            held += elements * source.dtype.itemsize
        yield batch


def _tasks(
    moves: Sequence[Move], batch: list[int], turns: dict[Transition, int]
) -> Iterator[list[Task]]:
    """The steps that share a stage: all first steps that are alike, then all second ones."""
    for depth in range(max(len(moves[leaf].steps) for leaf in batch)):
        alike: dict[Hashable, list[Task]] = defaultdict(list)
        for leaf in batch:
            source, _, steps, _ = moves[leaf]
            if depth < len(steps):
                step = steps[depth]
                # Equal steps, as in a model's layers, go round the replicas, whatever lies between.
                turns[step] = turns.get(step, len(turns)) + 1
                task = Task(leaf, step, source.dtype, depth == len(steps) - 1, turns[step])
                alike[signature(step), step.before.grid, step.after.grid].append(task)
        yield from alike.values()


def _delivered(
    leaf: int,
    values: Sequence[Shards],
    devices: Sequence[Sequence[Device]],
    outs: Outs | None,
    fresh: bool,
) -> Shards:
    """A leaf's shards, each on its device and in its `out`. Unless `fresh`, they are sources."""
    shards = list(values[leaf])
    for k, device in enumerate(devices[leaf]):
        if (out := outs and outs[leaf][k]) is not shards[k]:
            spec = registry.describe(shards[k])
            if out is not None or not (spec.traced or (fresh and spec.device is device)):
                shards[k] = _copied(shards[k], device, out)
    return shards


def _copied(tensor: Tensor, device: Device, out: Tensor | None = None) -> Tensor:
    """A copy within one position, which is no collective, and so is kept out of traces."""
    token = active_traces.set(())
    try:
        return dispatch.broadcast(tensor, [device], out=None if out is None else [out])[0]
    finally:
        active_traces.reset(token)
