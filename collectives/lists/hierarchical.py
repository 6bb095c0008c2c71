"""Mixed lists on accelerators: each backend's tensors cross the host once, not once each.

Members of one backend are reduced on their devices; the partial results meet on the host; and the
result is uploaded once for each backend, then broadcast on its devices.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from collectives.core.call import Call, Leaf, needs_cast, row_of
from collectives.core.dtypes import Array, DType, Kind, accumulator, kind_of
from collectives.core.numbers import PYTHON
from collectives.core.reductions import ROUNDING, ReduceOp
from collectives.core.specs import Tensor, TensorSpec
from collectives.core.weights import Weights
from collectives.engines.host.engine import delivery, host_bytes, program_for
from collectives.engines.host.pool import array_maker
from collectives.engines.host.staging import Out, Reader, cast
from collectives.lists.choosing import Choice, Chooser
from collectives.lists.steps import StepWriter, Task, all_reads, all_writes, summary
from collectives.plugins.local import Local
from collectives.runtime.invocation import Invocation
from collectives.runtime.plan import Step

Clique = tuple[int, ...]  # the positions of members that share a backend and a kind of device


class Levels(NamedTuple):
    """Positions among a leaf's sources that reduce first, and among its targets that fan out."""

    reducing: tuple[Clique, ...]
    fanning: tuple[Clique, ...]
    uploads: tuple[int, ...]  # the targets that get their result from the host


def find_levels(chooser: Chooser, call: Call, leaf: Leaf) -> Levels | None:
    """How a mixed leaf can cross the host less, or None if it cannot."""
    if call.deterministic or any(device.spread for device in leaf.devices):
        return None
    row = row_of(call)

    def accepted(part: Call) -> bool:
        return isinstance(chooser.native(part, part.leaf), Choice)

    def can_reduce(clique: Clique) -> bool:
        sources = [leaf.sources[member] for member in clique]
        if sum(source.dtype.itemsize for source in sources) < _wide(leaf).itemsize:
            return False  # their partial result is larger than they are
        if _needs_preparing(call, leaf):
            local = chooser.backends[sources[0].device.backend].local
            dtypes = {leaf.dtype, _wide(leaf), *(source.dtype for source in sources)}
            if not (
                local and all(map(local.computes, dtypes)) and all(map(local.handles, sources))
            ):
                return False
        return accepted(_reduction(leaf, clique))

    # The exact sum under a mean of integers may not fit in any dtype that a device has.
    folds = leaf.op and not (leaf.op is ReduceOp.MEAN and kind_of(leaf.dtype) is Kind.INT)
    reducing = [clique for clique in _cliques(leaf.sources) if len(clique) > 1] if folds else []
    fanning = [
        clique
        for clique in (() if row.splits or row.senders == "neighbour" else _cliques(leaf.targets))
        if (len(clique) > 1 or _beside_source(call, leaf, clique))
        and accepted(_fan_out(call, leaf, clique))
    ]
    fanned = {
        position
        for clique in fanning
        for position in (clique if _beside_source(call, leaf, clique) else clique[1:])
    }
    uploads = tuple(position for position in range(len(leaf.targets)) if position not in fanned)
    levels = Levels(tuple(filter(can_reduce, reducing)), tuple(fanning), uploads)
    return levels if levels.reducing or levels.fanning else None


def _cliques(specs: Sequence[TensorSpec]) -> list[Clique]:
    cliques: dict[tuple[str, str | None], list[int]] = {}
    for position, spec in enumerate(specs):
        if not spec.device.on_host:
            cliques.setdefault((spec.device.backend, spec.device.kind), []).append(position)
    return list(map(tuple, cliques.values()))


def _wide(leaf: Leaf) -> DType:
    """What partial results are held in, so that narrow floats neither overflow nor round twice."""
    return accumulator(leaf.dtype) if leaf.op in ROUNDING else leaf.dtype


def _needs_preparing(call: Call, leaf: Leaf) -> bool:
    return _wide(leaf) != leaf.dtype or call.weighted or needs_cast(leaf)


def _reduction(leaf: Leaf, clique: Clique) -> Call:
    sources = tuple(leaf.sources[member]._replace(dtype=_wide(leaf)) for member in clique)
    op = ReduceOp.SUM if leaf.op is ReduceOp.MEAN else leaf.op
    return Call("reduce", (Leaf(sources, sources[:1], _wide(leaf), op),), len(clique))


def _beside_source(call: Call, leaf: Leaf, clique: Clique) -> bool:
    """Whether these targets of a broadcast can copy from its source, with no upload at all."""
    source = leaf.sources[0].device
    same = source.backend == leaf.targets[clique[0]].device.backend and not source.on_host
    return same and row_of(call).senders == "one" and not needs_cast(leaf)


def _fan_out(call: Call, leaf: Leaf, clique: Clique) -> Call:
    specs = [leaf.targets[position] for position in clique]
    source, *targets = [leaf.sources[0], *specs] if _beside_source(call, leaf, clique) else specs
    return Call("broadcast", (Leaf((source,), tuple(targets), leaf.dtype),), len(targets))


class Hierarchical:
    """Writes the steps for leaves that share their levels."""

    def __init__(self, writer: StepWriter, call: Call, levels: Levels) -> None:
        self._writer, self._call, self._levels = writer, call, levels
        self._plan, self._backends = writer.plan, writer.chooser.backends

    def write(self, tasks: Sequence[Task]) -> None:
        members = range(len(tasks[0].leaf.sources))
        # Each group of members becomes one array on the host.
        reduced = {member for clique in self._levels.reducing for member in clique}
        alone = [(member,) for member in members if member not in reduced]
        groups = sorted([*self._levels.reducing, *alone])
        partials = [self._reduce(tasks, group) for group in groups]
        wholes = self._collect(tasks, groups, list(zip(*partials)))
        self._deliver(tasks, wholes, self._levels.uploads)
        for clique in self._levels.fanning:
            self._spread(tasks, clique)

    def _spread(self, tasks: Sequence[Task], clique: Clique) -> None:
        parts = []
        for leaf, reads, writes in tasks:
            slots = [writes[position] for position in clique]
            source, *targets = slots if clique[0] in self._levels.uploads else [reads[0], *slots]
            parts.append((_fan_out(self._call, leaf, clique), [source], targets))
        self._natively(parts)

    def _natively(self, parts: Sequence[tuple[Call, Sequence[int], Sequence[int]]]) -> None:
        call = parts[0][0]
        tasks = [Task(part.leaf, reads, writes) for part, reads, writes in parts]
        chooser = self._writer.chooser
        choices = {
            leaf: chooser.choose(call, leaf, "native") for leaf in {task.leaf for task in tasks}
        }
        self._writer.write(call, tasks, choices)

    def _reduce(self, tasks: Sequence[Task], group: Clique) -> list[tuple[TensorSpec, int]]:
        """For each leaf, the spec and the slot of this group's partial result."""
        if len(group) == 1:
            return [(task.leaf.sources[group[0]], task.reads[group[0]]) for task in tasks]
        parts = []
        for leaf, reads, _ in tasks:
            slots: Sequence[int] = [reads[member] for member in group]
            local = self._backends[leaf.sources[group[0]].device.backend].local
            if local and _needs_preparing(self._call, leaf):
                slots = self._prepare(local, leaf, group, slots)
            parts.append((_reduction(leaf, group), slots, self._plan.slots(1)))
        self._natively(parts)
        return [(part.leaf.targets[0], writes[0]) for part, _, writes in parts]

    def _prepare(self, local: Local, leaf: Leaf, group: Clique, reads: Sequence[int]) -> range:
        wide, times = _wide(leaf), local.compile(operator.mul)

        def prepare(tensors: Sequence[Tensor], out: Out, invocation: Invocation) -> list[Tensor]:
            weights = invocation.weights if leaf.op is ReduceOp.MEAN else None
            terms = [local.cast(local.cast(tensor, leaf.dtype), wide) for tensor in tensors]
            if weights is None:
                return terms
            return [
                times(term, weights.factors[member])
                if weights.given[member]
                else local.zeros(leaf.sources[member]._replace(dtype=wide))
                for member, term in zip(group, terms)
            ]

        writes = self._plan.slots(len(group))
        step = Step("cast", "device", f"to {wide}" + ", and weigh" * self._call.weighted)
        self._plan.add(step, prepare, reads, writes)
        return writes

    def _collect(
        self,
        tasks: Sequence[Task],
        groups: Sequence[Clique],
        partials: Sequence[Sequence[tuple[TensorSpec, int]]],
    ) -> list[tuple[TensorSpec, int]]:
        """One step that leaves each leaf's whole result, not yet cut, in a host array."""
        call, merged = self._call, bool(self._levels.reducing)
        leaves, sources = [], []
        for (leaf, _, _), parts in zip(tasks, partials):
            specs = tuple(spec for spec, _ in parts)
            shape = specs[0].shape if leaf.op else leaf.targets[0].shape
            whole = TensorSpec(shape, _wide(leaf) if merged else leaf.dtype, PYTHON)
            leaves.append(
                leaf._replace(sources=specs, targets=(whole,), dtype=whole.dtype, split_dim=None)
            )
            sources += [(s, s.dtype if len(g) > 1 else leaf.dtype) for s, g in zip(specs, groups)]
        action = {"fold": "reduce", "join": "gather", None: "broadcast"}[row_of(call).combine]
        program = program_for(
            Call(action, tuple(leaves), len(groups), weighted=merged or call.weighted)
        )
        reader = Reader(self._backends, sources)
        makers = [array_maker(leaf.targets[0]) for leaf in leaves]
        wide = [leaf.dtype for leaf in leaves for _ in groups]
        narrow = [task.leaf.dtype for task in tasks]

        def collect(tensors: Sequence[Tensor], out: Out, invocation: Invocation) -> list[Array]:
            weights = invocation.weights
            if merged:
                weights = (weights or Weights([1] * call.members)).merged(groups)
            wholes = [make() for make in makers]
            program.run(list(map(cast, reader.read(tensors), wide)), wholes, weights)
            return list(map(cast, wholes, narrow))

        reads = [slot for parts in partials for _, slot in parts]
        writes = self._plan.slots(len(tasks))
        detail = summary([Task(leaf, (), ()) for leaf in leaves]).replace(str(PYTHON), "the host")
        step = Step(action, "host", detail, host_bytes(spec for spec, _ in sources))
        self._plan.add(step, collect, reads, writes)
        specs = tuple(leaf.targets[0]._replace(dtype=dtype) for leaf, dtype in zip(leaves, narrow))
        return list(zip(specs, writes))

    def _deliver(
        self, tasks: Sequence[Task], wholes: Sequence[tuple[TensorSpec, int]], to: Sequence[int]
    ) -> None:
        parts = []
        for (leaf, _, writes), (whole, slot) in zip(tasks, wholes):
            targets = tuple(leaf.targets[position] for position in to)
            part = Leaf((whole,), targets, leaf.dtype, None, leaf.split_dim, leaf.sizes[:1])
            parts.append(Task(part, [slot], [writes[position] for position in to]))
        action = "scatter" if row_of(self._call).splits else "broadcast"
        call = Call(action, tuple(part.leaf for part in parts), len(to))
        crossing = host_bytes(spec for leaf in call.leaves for spec in leaf.targets)
        step = Step(action, "host", summary(parts).replace(str(PYTHON), "the host", 1), crossing)
        runner = delivery(self._backends, call)
        self._plan.add(
            step, lambda arrays, out, _: runner(arrays, out), all_reads(parts), all_writes(parts)
        )
