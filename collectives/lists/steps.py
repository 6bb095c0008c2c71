"""Turns leaves whose engines are chosen into the steps of a plan."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeVar

from collectives.core.call import Call, Leaf, after_cast, needs_cast, row_of
from collectives.core.errors import PluginError
from collectives.core.numbers import PYTHON, number_result, stays_in_python
from collectives.core.specs import Tensor
from collectives.core.statics import KEY, OPAQUE, Absent
from collectives.engines.device import DeviceEngine, bytes_to_and_from_host
from collectives.engines.host.engine import host_bytes
from collectives.engines.host.staging import Out
from collectives.lists.choosing import Choice, Chooser, narrowed
from collectives.plugins.engine import Declined, Engine, Runner
from collectives.plugins.local import Local
from collectives.runtime.buckets import Bucket, in_buckets
from collectives.runtime.invocation import Invocation
from collectives.runtime.plan import Instructions, Run, Step

Key = TypeVar("Key", bound=Hashable)


class Task(NamedTuple):
    """A leaf, with the slots that hold its sources and those that are to hold its targets."""

    leaf: Leaf
    reads: Sequence[int]
    writes: Sequence[int]


def all_reads(tasks: Sequence[Task]) -> list[int]:
    return [slot for task in tasks for slot in task.reads]


def all_writes(tasks: Sequence[Task]) -> list[int]:
    return [slot for task in tasks for slot in task.writes]


def grouped(tasks: Iterable[Task], key: Callable[[Leaf], Key]) -> dict[Key, list[Task]]:
    """The tasks by `key`, which is worked out once for each distinct leaf."""
    groups: dict[Key, list[Task]] = {}
    group_of: dict[Leaf, list[Task]] = {}
    for task in tasks:
        if (group := group_of.get(task.leaf)) is None:
            group = group_of[task.leaf] = groups.setdefault(key(task.leaf), [])
        group.append(task)
    return groups


def summary(tasks: Sequence[Task]) -> str:
    leaf = tasks[0].leaf
    sources = dict.fromkeys(str(spec.device) for spec in leaf.sources)
    targets = dict.fromkeys(str(spec.device) for spec in leaf.targets)
    if len(tasks) > 1:
        return f"{len(tasks)} leaves"
    what = f"{leaf.op or ''} {leaf.dtype}{list(leaf.sources[0].shape)}".strip()
    if sources == targets:
        return f"{what} on {', '.join(sources)}"
    return f"{what} from {', '.join(sources)} to {', '.join(targets)}"


class StepWriter:
    """Adds the instructions that run leaves on their engines, with any casts and buckets."""

    def __init__(self, chooser: Chooser, plan: Instructions) -> None:
        self.chooser, self.plan = chooser, plan

    def write(self, call: Call, tasks: Sequence[Task], choices: Mapping[Leaf, Choice]) -> None:
        def way(leaf: Leaf) -> tuple[Engine | None, str | None]:
            engine = choices[leaf].engine
            if engine is self.chooser.host:
                return None if leaf.devices == (PYTHON,) and stays_in_python(leaf) else engine, None
            return engine, leaf.sources[0].device.backend

        groups = grouped(tasks, way)
        if numbers := groups.pop((None, None), None):  # first, since they may yet fail
            self._numbers(call, numbers)
        for (engine, backend), group in groups.items():
            assert engine is not None
            if backend is None:
                host = self.chooser.host.prepare(narrowed(call, [task.leaf for task in group]))
                self._engine(engine, host, call, group)
            else:
                self._native(engine, self.chooser.backends[backend].local, call, group, choices)

    def _native(
        self,
        engine: Engine,
        local: Local | None,
        call: Call,
        tasks: Sequence[Task],
        choices: Mapping[Leaf, Choice],
    ) -> None:
        runners = {task.leaf: choices[task.leaf].runner for task in tasks}
        if local and "cast" not in engine.options:
            runners |= {after_cast(leaf): runner for leaf, runner in runners.items()}
            tasks = [self._cast(local, task) if needs_cast(task.leaf) else task for task in tasks]

        alone: list[Task] = []
        if "trees" in engine.options and len(tasks) > 1:
            runner = engine.prepare(narrowed(call, [task.leaf for task in tasks]))
            if not isinstance(runner, Declined):
                return self._engine(engine, runner, call, tasks)
        for bucket in in_buckets(tasks, attrgetter("leaf"), local):
            if not (local and self._bucket(engine, local, call, bucket)):
                alone += bucket
        for task in alone:
            self._engine(engine, runners[task.leaf], call, [task])  # type: ignore[arg-type]
        return None

    def _engine(self, engine: Engine, runner: Runner, call: Call, tasks: Sequence[Task]) -> None:
        crossing = 0
        if engine is self.chooser.host:
            crossing = sum(host_bytes(task.leaf.sources + task.leaf.targets) for task in tasks)
        elif isinstance(engine, DeviceEngine):
            crossing = sum(bytes_to_and_from_host(call, task.leaf) for task in tasks)
        writes, weighted = all_writes(tasks), narrowed(call, [task.leaf for task in tasks]).weighted
        step = Step(call.operation, engine.name, summary(tasks), crossing)
        self.plan.add(
            step, _on_engine(engine, runner, weighted, len(writes)), all_reads(tasks), writes
        )

    def _cast(self, local: Local, task: Task) -> Task:
        dtype, slots = task.leaf.dtype, self.plan.slots(len(task.reads))
        step = Step("cast", "device", f"to {dtype}")
        self.plan.add(
            step, lambda tensors, *_: [local.cast(x, dtype) for x in tensors], task.reads, slots
        )
        return Task(after_cast(task.leaf), slots, task.writes)

    def _bucket(self, engine: Engine, local: Local, call: Call, tasks: Sequence[Task]) -> bool:
        if len(tasks) < 2:
            return False
        bucket = Bucket(local, call, [task.leaf for task in tasks])
        leaf = bucket.call.leaf
        runner = self.chooser.offer(engine, call, leaf)
        if isinstance(runner, Declined):
            return False
        packed = Task(leaf, self.plan.slots(len(leaf.sources)), self.plan.slots(len(leaf.targets)))
        detail = summary(tasks)
        self.plan.add(
            Step("pack", "device", detail),
            lambda tensors, *_: bucket.pack(tensors),
            all_reads(tasks),
            packed.reads,
        )
        self._engine(engine, runner, call, [packed])
        self.plan.add(
            Step("unpack", "device", detail),
            lambda tensors, *_: bucket.unpack(tensors),
            packed.writes,
            all_writes(tasks),
        )
        return True

    def _numbers(self, call: Call, tasks: Sequence[Task]) -> None:
        leaves, width = [task.leaf for task in tasks], len(tasks[0].reads)
        senders = [call.senders_to(receiver)[0] for receiver in call.receivers]

        def run(values: Sequence[Tensor], out: Out, invocation: Invocation) -> list[Tensor]:
            results, weights = [], invocation.weights
            for k, leaf in enumerate(leaves):
                members = values[k * width : (k + 1) * width]
                if leaf.sources[0] in (OPAQUE, KEY) and row_of(call).combine:
                    own = [members[receiver] for receiver in call.receivers]
                    results += [None if type(each) is Absent else each for each in own]
                    continue
                distinct = senders[:1] if leaf.op else senders
                its = [number_result(leaf, members, sender, weights) for sender in distinct]
                results += its * (len(senders) // len(distinct))
            return results

        step = Step(call.operation, "host", summary(tasks))
        self.plan.add(step, run, all_reads(tasks), all_writes(tasks))


def _on_engine(engine: Engine, runner: Runner, weighted: bool, count: int) -> Run:
    """An engine's runner as an instruction. It is passed only the options that it has declared."""
    if engine.name == "host":
        return lambda tensors, out, call: runner(tensors, out, call.weights if weighted else None)

    def run(tensors: Sequence[Tensor], out: Out, invocation: Invocation) -> list[Tensor]:
        options: dict[str, object] = {"weights": invocation.weights} if weighted else {}
        if out and "out" in engine.options:
            options["out"] = out
        results = list(runner(list(tensors), **options))
        if len(results) != count:
            raise PluginError(f"the {engine.name} engine gave {len(results)} results for {count}.")
        return results

    return run
