"""The planner of calls on meshes: from some moves to a plan whose instructions are nested calls."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain
from time import perf_counter

from collectives.core.errors import GradientError
from collectives.core.request import Request
from collectives.core.specs import Device, Specs, Tensor, TensorSpec
from collectives.engines.host.staging import Out
from collectives.groups.group import communicator_of
from collectives.lists.dispatcher import dispatch
from collectives.lists.protocol import CollectiveOps
from collectives.plugins.registry import registry
from collectives.runtime.cache import BoundedCache
from collectives.runtime.invocation import CallOptions, Invocation, describe, refuse_traced
from collectives.runtime.outputs import OutputLayout, inherited, result_checks
from collectives.runtime.plan import Instructions, Plan, Run, Step, explain_nested
from collectives.runtime.runner import run
from collectives.runtime.tracing import active_traces, nested_calls, record
from collectives.sharding.batching import Batch, Task, batched, is_collective
from collectives.sharding.checks import check_shards, device_of_out, result_specs
from collectives.sharding.exchanges import RaggedExchange, spans
from collectives.sharding.lines import LineCollectives
from collectives.sharding.lowering import lower_step
from collectives.sharding.moves import Move
from collectives.sharding.participants import Participants, fail_all, participants_of
from collectives.sharding.planner import LOCAL, Transition
from collectives.sharding.traced import check_traceable, run_traced

_OPTIONS = CallOptions(Request("redistribute"))


class MeshPlanner:
    """Runs some moves on this rank, and caches their plans by the specs of the shards.

    Shards and results are listed move by move, with one for each position that is held here. With
    `places`, results inherit no framework state, such as a weak type, from their sources.
    """

    def __init__(self, moves: Sequence[Move], places: bool = False) -> None:
        self.moves, self._places = moves, places
        self.ranks = participants_of(spec.mesh for move in moves for spec in move[:2])
        local = all(step.operation in LOCAL for move in moves for step in move.steps)
        self.peers = None if local else self.ranks
        """The ranks to agree with and report errors to; None if every step is local."""
        self.reads = spans([len(move.source.mesh.positions) for move in moves])
        self.writes = spans([len(move.target.mesh.positions) for move in moves])
        self._communicator = self.ranks and communicator_of(self.ranks.world)
        self._plans: BoundedCache[Plan] = BoundedCache(entries=8)

    def call(
        self,
        shards: Sequence[Tensor],
        out: list[Tensor | None] | None = None,
        ops: CollectiveOps = dispatch,
        home: Device | None = None,
    ) -> list[Tensor]:
        """The targets' shards. No rank writes anything until all have passed their checks.

        Results go where the mesh says, else to `out`, `home`, the sources or the default device.
        """
        try:
            invocation = Invocation(_OPTIONS, describe(shards, self._name_shard, trees=False), out)
            outs = tuple(map(device_of_out, out, self._outs)) if out else None
            default = self._communicator and self._communicator.world.device
            key = invocation.specs, invocation.weak, outs, home, default, registry.catalog
            if (plan := self._plans.get(key)) is None:
                if self.ranks and any(spec.traced for spec in invocation.specs):
                    self._check_traced(self.ranks, invocation.specs, out)
                else:
                    self._plans.put(key, plan := self._plan(invocation, outs, home))
            if plan:
                plan.bind(invocation)
        except Exception as error:
            fail_all(self.peers, error)
        if plan is None:
            return self._call_traced(shards, invocation.specs, home)
        invocation.ops = ops
        results: list[Tensor] = run(plan, invocation)
        return results

    def _check_traced(self, ranks: Participants, specs: Specs, out: object) -> None:
        if out:
            refuse_traced(specs)
        for move, reads in zip(self.moves, self.reads):
            check_traceable(move, ranks)
            check_shards(specs[reads.start : reads.stop], move.source, move.path)

    def _call_traced(
        self, shards: Sequence[Tensor], specs: Specs, home: Device | None
    ) -> list[Tensor]:
        """On ranks, where each move has one shard here. Those that are no tracers move now."""
        assert self.ranks
        if self.peers:
            traced = (move for move, spec in zip(self.moves, specs) if spec.traced)
            self.peers.agree(self.title, "\n".join(f"a tracer{move.path}" for move in traced))
        return [
            run_traced(move, shard, self.ranks)
            if spec.traced
            else MeshPlanner([move], self._places).call([shard], home=home)[0]
            for move, shard, spec in zip(self.moves, shards, specs)
        ]

    def _name_shard(self, index: int) -> str:
        held = [(move, position) for move in self.moves for position in move.source.mesh.positions]
        return f"the shard{held[index][0].path} of position {held[index][1]}"

    @cached_property
    def _outs(self) -> list[tuple[Move, int]]:
        """The move and the position of each result."""
        return [(move, position) for move in self.moves for position in move.target.mesh.positions]

    @cached_property
    def batches(self) -> list[Batch]:
        return batched(self.moves)

    @cached_property
    def title(self) -> str:
        """The same on ranks that have the same plan, with a line for each tensor."""
        return "\n".join(
            f"{source._head}{path} on {source.mesh._title} to {target._head} on "
            f"{target.mesh._title}"
            for source, target, _, path in self.moves
        )

    def _plan(
        self, invocation: Invocation, outs: Sequence[Device | None] | None, home: Device | None
    ) -> Plan:
        sources, leaves, made = invocation.specs, list(zip(self.reads, self.writes)), []
        for move, (reads, writes) in zip(self.moves, leaves):
            own = sources[reads.start : reads.stop]
            check_shards(own, move.source, move.path)
            made += result_specs(move.target, own, outs and outs[writes.start : writes.stop], home)
        targets, backends, weak = tuple(made), registry.wake().backends, set(invocation.weak)
        recorded = [
            k for k, its in enumerate(self.reads) if any(sources[i].needs_gradient for i in its)
        ]

        def is_weak(leaf: int) -> bool:
            return bool(self.reads[leaf]) and weak.issuperset(self.reads[leaf])

        like = [(range(0), its) for its in self.writes] if self._places else leaves
        outputs = OutputLayout(
            backends,
            sources,
            targets,
            leaves,
            len(targets),
            range(len(targets)),
            name_of=lambda i: f"out{self._outs[i][0].path} of position {self._outs[i][1]}",
            inherited=inherited(backends, sources, targets, like, is_weak),
            batched=len(self.batches) > 1,
        )
        if recorded:
            outputs.gradient_error = (
                f"the tensor{self.moves[recorded[0]].path} needs a gradient, and out= does not "
                "support automatic differentiation. Use the returned value, or call under no_grad."
            )
        checks = result_checks(
            backends,
            targets,
            lambda i, _: f"the result{self._outs[i][0].path} on {targets[i].device}",
        )
        instructions = _Writer(self, sources, targets, recorded).instructions
        return Plan(instructions.joined(), outputs, checks=checks)


class _Writer:
    """Writes the instructions of one plan. It follows each leaf's slots and devices as it goes."""

    def __init__(
        self, planner: MeshPlanner, sources: Specs, targets: Specs, recorded: list[int]
    ) -> None:
        self._planner, self._ranks = planner, planner.ranks
        self._here = self._ranks.here if self._ranks else 0
        self.instructions = Instructions(registry.catalog.backends, len(sources), targets)
        self._slots: list[Sequence[int]] = list(planner.reads)
        self._devices = [[sources[i].device for i in its] for its in planner.reads]
        self._final = [[targets[i].device for i in its] for its in planner.writes]
        self._goals = list(self._final)  # where the last step leaves each leaf
        self._results = [self.instructions.results[its.start : its.stop] for its in planner.writes]

        stages = [stage for batch in planner.batches for stage in batch.stages]
        self._one_call = len(planner.moves) == len(stages) == 1 and self._all_join(stages[0])
        opens = bool(stages) and not recorded and self._all_exchange(stages[0])
        if planner.peers and not (self._one_call or opens):
            needs = "\n".join(f"a gradient{planner.moves[leaf].path}" for leaf in recorded)
            self._add("agree", partial(_agree, planner.peers, planner.title, needs), [])
        for leaf in recorded:
            self._into_one_framework(leaf, [sources[i] for i in planner.reads[leaf]])
        for batch in planner.batches:
            for stage in batch.stages:
                self._stage(stage)
            for leaf in batch.leaves:
                if self._slots[leaf] != self._results[leaf]:
                    deliver = partial(_deliver, self._final[leaf], bool(planner.moves[leaf].steps))
                    self._add("copy", deliver, [leaf], [self._final[leaf]], last=[True])

    def _add(
        self,
        action: str,
        function: Run,
        leaves: Sequence[int],
        devices: Sequence[list[Device]] = (),
        last: Sequence[bool] = (),
    ) -> None:
        """An instruction that takes the shards of these leaves, and leaves them on `devices`."""
        reads = [slot for leaf in leaves for slot in self._slots[leaf]]
        for leaf, its, is_last in zip(leaves, devices, last):
            done = is_last and its == self._final[leaf]
            self._devices[leaf] = its
            self._slots[leaf] = self._results[leaf] if done else self.instructions.slots(len(its))
        writes = [slot for leaf in leaves for slot in self._slots[leaf]]
        self.instructions.add(Step(action, "mesh", ""), function, reads, writes)

    def _ranks_of(self, step: Transition) -> Participants | None:
        return self._ranks and Participants(self._ranks.world, (step.before.grid, step.after.grid))

    def _all_join(self, stage: list[Task]) -> bool:
        """Whether a stage is one collective of all ranks, whose handshake replaces `agree`."""
        step, grid = stage[0].step, stage[0].step.before.grid
        if not (self._ranks and is_collective(step)):
            return False
        return {tuple(grid.ranks[i] for i in line) for line in grid.lines(step.axes)} == {
            self._ranks.ranks
        }

    def _all_exchange(self, stage: list[Task]) -> bool:
        """Whether a stage is an exchange among all ranks, whose handshake replaces `agree`."""
        ranks = self._ranks_of(stage[0].step)
        same = ranks and self._ranks and ranks.ranks == self._ranks.ranks
        return bool(same) and not is_collective(stage[0].step) and _moves_data(stage)

    def _into_one_framework(self, leaf: int, specs: Sequence[TensorSpec]) -> None:
        """A gradient would be lost on its way through another framework's position."""
        source, target, _, path = self._planner.moves[leaf]
        if {*source._layout.grid.ranks} != {*target._layout.grid.ranks}:
            self._add("refuse", partial(_refuse_gradient, path), [])
        home = next(spec.device for spec in specs if spec.needs_gradient)
        before, self._goals[leaf] = (
            [device if device.backend == home.backend else home for device in devices]
            for devices in (self._devices[leaf], self._final[leaf])
        )
        if before != self._devices[leaf]:
            self._add("copy", partial(_deliver, before, True), [leaf], [before], [False])

    def _stage(self, stage: list[Task]) -> None:
        step, ranks = stage[0].step, self._ranks_of(stage[0].step)
        if ranks and not ranks.takes_part:
            return
        leaves, last = [task.leaf for task in stage], [task.last for task in stage]
        devices = [self._devices[leaf] for leaf in leaves]
        function: Run
        if is_collective(step):
            function = LineCollectives(
                step, len(stage), ranks, self._planner.moves[0] if self._one_call else None
            ).run
        else:
            for k, task in enumerate(stage):
                if task.last or step.before.grid != step.after.grid:
                    devices[k] = self._goals[task.leaf]
            exchanges = [lower_step(task.step, task.dtype, self._here, task.turn) for task in stage]
            peers = ranks if ranks and ranks.has_peers and _moves_data(stage) else None
            exchange = RaggedExchange(exchanges, self._here, peers, step.operation not in LOCAL)
            function = partial(_exchange, exchange, tuple(chain(*devices)), self._planner.title)
        if step.operation not in LOCAL:
            positions = step.after.grid.held_by(self._here)
            received = sum(int(t.step.received[positions].sum()) * t.dtype.itemsize for t in stage)
            function = partial(_traced, function, step.operation, received)
        self._add(step.operation, function, leaves, devices, last)


def _moves_data(stage: list[Task]) -> bool:
    return any(task.step.received.any() for task in stage)


def _agree(ranks: Participants, title: str, needs: str, *_: object) -> list[Tensor]:
    ranks.agree(title, needs)
    return []


def _refuse_gradient(path: str, *_: object) -> list[Tensor]:
    raise GradientError(
        f"the tensor{path} needs a gradient, but some rank only sends or only receives it, and so "
        "has no backward pass to run. Detach it, or use no_grad."
    )


def _traced(
    function: Run,
    operation: str,
    received: int,
    shards: Sequence[Tensor],
    out: Out,
    call: Invocation,
) -> Sequence[Tensor]:
    """A trace gets one record for a step that communicates, with the bytes received here."""
    if not active_traces.get():
        return function(shards, out, call)
    start = perf_counter()
    with nested_calls() as calls:
        results = function(shards, out, call)
    record(explain_nested(operation, calls), received, received, perf_counter() - start)
    return results


def _exchange(
    exchange: RaggedExchange,
    devices: tuple[Device, ...],
    title: str,
    shards: Sequence[Tensor],
    out: Out,
    invocation: Invocation,
) -> list[Tensor]:
    return exchange.call(shards, devices, out, title, "")


def _deliver(
    devices: Sequence[Device], fresh: bool, shards: Sequence[Tensor], out: Out, _: Invocation
) -> list[Tensor]:
    """Each shard on its device, and in its `out`. Unless `fresh`, the shards are the caller's."""
    results = []
    with nested_calls():  # a copy within one position is no collective
        for shard, device, entry in zip(shards, devices, out or [None] * len(shards)):
            spec = registry.describe(shard)
            stays = entry is None and (spec.traced or (fresh and spec.device is device))
            its_out = None if entry is None else [entry]
            results.append(shard if stays else dispatch.broadcast(shard, [device], out=its_out)[0])
    return results
