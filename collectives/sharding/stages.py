"""A stage runs one step for several tensors at once: by a named collective, or by their routes."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

from collectives.core.dtypes import DType
from collectives.core.rules import split_sizes
from collectives.core.specs import Device, Tensor
from collectives.lists.protocol import CollectiveOps
from collectives.plugins.registry import registry
from collectives.runtime.tracing import CallRecord, Trace, active_traces, record
from collectives.sharding.lowering import route
from collectives.sharding.mover import Mover
from collectives.sharding.participants import Participants
from collectives.sharding.planner import LOCAL, REDUCTIONS, Transition

Shards: TypeAlias = Sequence[Tensor]  # of one tensor, for the positions held here


class Task(NamedTuple):
    """One step of one leaf. `turn` is as in `route`."""

    leaf: int
    step: Transition
    dtype: DType
    last: bool
    turn: int


class Work(NamedTuple):
    """By leaf: the shards so far, where the final ones belong, and the `out` for those."""

    values: list[Shards]
    devices: Sequence[Sequence[Device]]
    outs: Sequence[Sequence[Tensor | None]] | None
    ops: CollectiveOps


def signature(step: Transition) -> Hashable:
    """Equal for steps between the same meshes that may share a stage."""
    if not is_named(step):
        return step.operation
    sizes = None
    if step.split_dim is not None:
        cut, parts = step.before.cuts[step.split_dim], step.before.grid.count(step.axes)
        if step.after.cuts[step.split_dim].sizes != cut.default_sizes(parts):
            sizes = step.after.cuts[step.split_dim]
    return step.operation, step.axes, step.split_dim, step.concat_dim, step.before.op, sizes


def is_named(step: Transition) -> bool:
    named = step.operation not in LOCAL and step.operation != "exchange"
    return named and step.before.grid.fits_collectives(step.axes)


class Stage(ABC):
    def __init__(self, tasks: Sequence[Task], team: Participants | None) -> None:
        self._tasks, self._step, self._team = tasks, tasks[0].step, team
        self._here = team.here if team else 0
        self._positions = self._step.after.grid.held_by(self._here)

    def run(self, work: Work) -> None:
        """A trace gets one record for a step that communicates, with the bytes received here."""
        if not active_traces.get() or self._step.operation in LOCAL:
            return self._run(work)
        inner, start = Trace(), perf_counter()
        token = active_traces.set((inner,))
        try:
            self._run(work)
        finally:
            active_traces.reset(token)
        received = sum(
            int(task.step.received[self._positions].sum()) * task.dtype.itemsize
            for task in self._tasks
        )
        way = "emulated" if any(call.route == "emulated" for call in inner) else "native"
        engine = "+".join(dict.fromkeys(call.engine for call in inner))
        reason = "; ".join(dict.fromkeys(call.reason for call in inner))
        sizes, seconds = (received, sum(call.host_bytes for call in inner)), perf_counter() - start
        return record(
            CallRecord(self._step.operation, way, engine, reason, *sizes, seconds, received)
        )

    @abstractmethod
    def _run(self, work: Work) -> None: ...


class CollectiveStage(Stage):
    """A call for each line of the mesh: on a list if this rank holds it all, else on a group."""

    def __init__(self, tasks: Sequence[Task], team: Participants | None) -> None:
        super().__init__(tasks, team)
        grid, slot = self._step.before.grid, {p: k for k, p in enumerate(self._positions)}
        self._lines = []
        # All ranks take the lines in one order, so that none waits for a rank that waits for it.
        for line in grid.lines(self._step.axes).tolist():
            if slots := [slot[position] for position in line if position in slot]:
                on_list = len(slots) == len(line)
                ranks = None if on_list else tuple(grid.ranks[position] for position in line)
                self._lines.append((slots, ranks, self._arguments(line, on_list)))

    def _arguments(self, line: list[int], on_list: bool) -> dict[str, Any]:
        step, both_dims = self._step, self._step.operation == "all_to_all"
        arguments: dict[str, Any] = {"op": step.before.op} if step.operation in REDUCTIONS else {}
        if step.concat_dim is not None:
            arguments["concat_dim" if both_dims else "dim"] = step.concat_dim
        if step.split_dim is not None:
            arguments["split_dim" if both_dims else "dim"] = step.split_dim
            sizes = tuple(step.after.shapes[position][step.split_dim] for position in line)
            if sizes != split_sizes(sum(sizes), len(line)):
                arguments["sizes"] = [sizes] * len(line) if both_dims and on_list else sizes
        return arguments

    def _run(self, work: Work) -> None:
        tasks = self._tasks
        members = self._members([work.values[task.leaf] for task in tasks])
        results = self.call(members, self._outs(work), work.ops)
        for task, shards in zip(tasks, [results] if len(tasks) == 1 else zip(*results)):
            work.values[task.leaf] = shards

    def call(
        self, members: Sequence[Any], outs: Sequence[Any] | None, ops: CollectiveOps
    ) -> Shards:
        name, results = self._step.operation, list(members)
        for slots, ranks, arguments in self._lines:
            if ranks and self._team:
                (slot,), operation = slots, getattr(self._team.world._among(ranks), name)
                results[slot] = operation(members[slot], out=outs and outs[slot], **arguments)
                continue
            line, out = [members[slot] for slot in slots], outs and [outs[slot] for slot in slots]
            for slot, result in zip(slots, getattr(ops, name)(line, out=out, **arguments)):
                results[slot] = result
        return results

    def _members(self, by_leaf: Sequence[Shards]) -> Sequence[Any]:
        """For each position, its one tensor or a list with that of each leaf."""
        return by_leaf[0] if len(by_leaf) == 1 else list(map(list, zip(*by_leaf)))

    def _outs(self, work: Work) -> Sequence[Any] | None:
        if work.outs is None:
            return None
        by_leaf = []
        for leaf, _, _, last, _ in self._tasks:
            shards = work.values[leaf]
            outs: list[Tensor | None] = [None] * len(shards)
            for k, device in enumerate(work.devices[leaf] if last else ()):
                if registry.describe(shards[k]).device is device:
                    outs[k] = work.outs[leaf][k]
            by_leaf.append(outs)
        return self._members(by_leaf)


class RoutedStage(Stage):
    def __init__(self, tasks: Sequence[Task], team: Participants | None) -> None:
        super().__init__(tasks, team)
        routes = [route(task.step, task.dtype, self._here, task.turn) for task in tasks]
        trades = team and team.has_peers and any(task.step.received.any() for task in tasks)
        self._mover = Mover(routes, self._here, team if trades else None)

    def _run(self, work: Work) -> None:
        tensors: list[Tensor] = []
        devices: list[Device] = []
        outs: list[Tensor | None] = []
        for leaf, step, _, last, _ in self._tasks:
            tensors += work.values[leaf]
            if last or step.before.grid != step.after.grid:
                devices += work.devices[leaf]
            else:
                devices += (registry.describe(shard).device for shard in work.values[leaf])
            outs += work.outs[leaf] if work.outs and last else [None] * len(self._positions)
        itinerary = self._mover.itinerary(tensors, tuple(devices))
        results = iter(self._mover.run(itinerary, tensors, work.outs and outs))
        for task in self._tasks:
            work.values[task.leaf] = list(islice(results, len(self._positions)))
        if active_traces.get() and self._step.operation not in LOCAL:
            way = "emulated" if itinerary.mixed else "native"
            reason = "pieces go straight from holders to targets"
            record(CallRecord("", way, itinerary.engine, reason, 0, itinerary.host_bytes, 0))
