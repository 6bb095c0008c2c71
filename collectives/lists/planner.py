"""The planner of calls on lists: it finds or makes the plan of a call, and runs it."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from operator import attrgetter

from collectives.core.call import Call, Leaf, row_of
from collectives.core.errors import ArgumentError, UnsupportedError
from collectives.core.numbers import PYTHON
from collectives.core.request import Request
from collectives.core.rules import build_call, must_agree, numbers_beside_tensors, scatter_advice
from collectives.core.specs import Tensor, Tree
from collectives.core.statics import KEY, passed_over
from collectives.core.weights import parse_weights
from collectives.lists.choosing import Chooser, backends_of
from collectives.lists.flags import agreed_flags, check_keys
from collectives.lists.gradients import ListGradients
from collectives.lists.hierarchical import Hierarchical, Levels, find_levels
from collectives.lists.padding import gathered
from collectives.lists.replay import MOST_BYTES, list_kind
from collectives.lists.steps import StepWriter, Task, grouped
from collectives.plugins.registry import registry
from collectives.runtime import replay
from collectives.runtime.cache import BoundedCache
from collectives.runtime.invocation import CallOptions, Invocation, describe, parse_options
from collectives.runtime.outputs import OutputLayout, inherited, result_checks
from collectives.runtime.padding import GATHERS
from collectives.runtime.plan import Check, Explanation, Instructions, Plan, check_numbers
from collectives.runtime.replay import Miss
from collectives.runtime.runner import run

_member = "member {}".format
_NO_OUT = (
    "a member needs a gradient, and out= does not support automatic differentiation. Use the "
    "returned values, or call under no_grad."
)


class ListPlanner:
    """Plans calls for the named `engines`, or for all, and caches the plans by signature."""

    def __init__(self, engines: Sequence[str] | None) -> None:
        self._engines = engines
        self._plans: BoundedCache[Plan] = BoundedCache()
        self._replays = replay.native and replay.native.ListReplays()
        self.entry: Callable[..., Tree] = partial(self.call, None)
        """What the public methods call: the replay, which falls back to `call`; or that."""
        if self._replays:
            self.entry = self._replays.in_front_of(self.call)

    def call(
        self,
        miss: Miss | None,
        operation: str,
        members: Iterable[Tree],
        out: Tree,
        **arguments: object,
    ) -> Tree:
        """The results of a call that was not replayed. Every check comes before the first write."""
        options = parse_options(operation, arguments)
        listed = members if type(members) is list and members else listed_members(members)
        if operation in GATHERS and any(member is None for member in listed):
            listed = gathered(options, listed, _member)
        invocation = Invocation(options, describe(listed, _member), out)
        plain = invocation.forest is None
        key = (
            registry.catalog,
            options.request,
            len(listed),
            plain,
            invocation.specs,
            invocation.weak,
        )
        if (plan := self._plans.get(key)) is None:
            if operation in GATHERS and (fit := gathered(options, listed, _member)) is not listed:
                return self.call(None, operation, fit, out, **arguments)
            plan = self._add(key[1:], invocation, len(listed))
        plan.bind(invocation)
        if options.explain:
            return plan.explanation
        returned = run(plan, invocation)
        if plan.replayable and miss and miss is Miss.UNKNOWN and listed is members:
            with contextlib.suppress(replay.Unreplayable):
                call, layout = plan.replayable, plan.outputs
                self._replays.add(*list_kind(call, layout, arguments, listed, invocation, returned))
        return returned

    def _add(self, key: tuple[Hashable, ...], invocation: Invocation, senders: int) -> Plan:
        request, specs, forest = invocation.options.request, invocation.specs, invocation.forest
        if forest:
            invocation.specs = specs = passed_over(request.operation, specs)
        leaves = [specs[start : start + senders] for start in range(0, len(specs), senders)]
        members = len(request.devices) or senders
        with scatter_advice(request.operation, forest and forest.members[0]):
            call = build_call(request, members, leaves, forest.path_text if forest else None)
        catalog = registry.wake()
        plan = self._plan(call, invocation)
        self._plans.put((catalog, *key), plan, _weight(call))
        return plan

    def _run_adjoint(self, route: str, call: Call, tensors: list[Tensor]) -> list[Tensor]:
        """The leaves of an adjoint call may differ in their dims, so it comes as a `Call`."""
        options = CallOptions(Request(call.operation, route=route))
        invocation = Invocation(options, describe(tensors, _member, trees=False))
        if (plan := self._plans.get(key := (registry.catalog, call, route))) is None:
            plan = self._plan(call, invocation, flat=True)
            self._plans.put(key, plan, _weight(call))
        plan.bind(invocation)
        results: list[Tensor] = run(plan, invocation)
        return results

    def _plan(self, call: Call, invocation: Invocation, flat: bool = False) -> Plan:
        """With `flat`, the results are returned leaf by leaf, in no containers."""
        request, catalog = invocation.options.request, registry.catalog
        backends, receivers = catalog.backends, call.receivers
        outputs = _layout(call, invocation, flat)

        def name_of(index: int, invocation: Invocation) -> str:
            (leaf, position), forest = divmod(index, len(receivers)), invocation.forest
            return _member(receivers[position]) + (
                f" at {forest.path_text(leaf)}" if forest else ""
            )

        checks: list[Check] = [*result_checks(backends, outputs.targets, name_of)]
        for check in checks:  # planning may count on them
            check(invocation)
        if request.weighted:
            checks.append(partial(_parse_weights, call.members))
        if numbers := numbers_beside_tensors(request, call):
            width = len(call.leaves[0].sources)
            checks.append(partial(check_numbers, [(k * width + i, to) for k, i, to in numbers]))
        if keys := [index for index, leaf in enumerate(call.leaves) if leaf.sources[0] == KEY]:
            checks.append(partial(check_keys, keys, call.members))
        instructions = Instructions(backends, len(outputs.sources), outputs.targets)
        chooser = Chooser(catalog, self._engines)
        explanation = _route(chooser, call, request.route, instructions)
        backward = None
        if any(spec.needs_gradient for spec in outputs.sources):
            # The backward pass may need what the forward pass did not, so it may always fall back.
            route = "emulated" if request.route == "emulated" else "backward"
            backward = ListGradients(backends, call, partial(self._run_adjoint, route)).backward
            outputs.gradient_error = _NO_OUT
        flags = [i for i, leaf in enumerate(call.leaves) if must_agree(request, leaf)]
        read = partial(agreed_flags, backends, call, flags) if flags else None
        nbytes = sum(spec.nbytes for spec in outputs.sources)
        plan = Plan(instructions.joined(), outputs, explanation, backward, checks, read, nbytes)
        # An engine that was asked may want to be asked again at other shapes.
        for_any_shape = explanation.engine == "host" and not (chooser.asked or request.weighted)
        small = nbytes + sum(spec.nbytes for spec in outputs.targets) <= MOST_BYTES
        return replace(plan, replayable=call) if for_any_shape and small and not backward else plan


def listed_members(members: object) -> list[Tree]:
    lone = hasattr(members, "shape") or isinstance(members, str | bytes | Mapping | Set)
    if lone or not isinstance(members, Iterable):
        raise UnsupportedError(
            f"the members must come in a list, but this is one {type(members).__name__}. "
            "Pass [a, b, ...], with a tensor or a tree for each member."
        )
    if not (listed := list(members)):
        raise ArgumentError("the list of members is empty. Pass at least one.")
    return listed


def _parse_weights(members: int, invocation: Invocation) -> None:
    options = invocation.options
    invocation.weights = parse_weights(options.weights, options.request.op, members)


def _weight(call: Call) -> int:
    """Roughly how many objects the call's plan holds."""
    pieces = call.members**2 if row_of(call).splits else call.members
    return len(call.leaves) * call.members + len(set(call.leaves)) * pieces


def _layout(call: Call, invocation: Invocation, flat: bool) -> OutputLayout:
    row, receivers, backends = row_of(call), call.receivers, registry.catalog.backends
    sources, targets = (
        invocation.specs,
        tuple(spec for leaf in call.leaves for spec in leaf.targets),
    )
    if flat:
        return OutputLayout(backends, sources, targets, (), len(targets), range(len(targets)))
    reads, writes = 1 if row.senders == "one" else call.members, len(receivers)
    leaves = [
        (range(k * reads, (k + 1) * reads), range(k * writes, (k + 1) * writes))
        for k in range(len(call.leaves))
    ]
    weak = set(invocation.weak if invocation.options.request.dtype is None else ())

    def is_weak(leaf: int) -> bool:
        tensors = [i for i in leaves[leaf][0] if sources[i].device is not PYTHON] if weak else []
        return bool(tensors) and weak.issuperset(tensors)

    # A result on a device that the caller named is placed there, whatever its source is.
    placed = [(range(0), its) for _, its in leaves] if row.senders == "one" else leaves
    in_place = row.combine == "fold" and not row.splits
    return OutputLayout(
        backends,
        sources,
        targets,
        leaves,
        None if row.rooted else call.members,
        receivers,
        attrgetter("forest") if invocation.forest else None,
        overwrites=range(receivers[0], len(sources), reads if row.rooted else 1)
        if in_place
        else (),
        inherited=inherited(backends, sources, targets, placed, is_weak),
        has_all_sources=True,
    )


def _route(chooser: Chooser, call: Call, route: str, instructions: Instructions) -> Explanation:
    """Choose an engine for each leaf, add the instructions, and say what was chosen and why."""
    reads, writes = iter(instructions.sources), iter(instructions.results)
    tasks = [
        Task(leaf, [next(reads) for _ in leaf.sources], [next(writes) for _ in leaf.targets])
        for leaf in call.leaves
    ]
    choices = {leaf: chooser.choose(call, leaf, route) for leaf in dict.fromkeys(call.leaves)}

    def levels_of(leaf: Leaf) -> Levels | None:
        may_split = route != "emulated" and len(backends_of(leaf)) > 1
        return find_levels(chooser, call, leaf) if may_split else None

    writer = StepWriter(chooser, instructions)
    groups = grouped(tasks if call.receivers else (), levels_of)
    writer.write(call, groups.pop(None, []), choices)
    for levels, its_wires in groups.items():
        assert levels is not None
        Hierarchical(writer, call, levels).write(its_wires)

    # Python numbers beside tensors say nothing about how the tensors travel.
    telling = [leaf for leaf in choices if leaf.devices != (PYTHON,)] or list(choices)
    backends = {backend for leaf in telling for backend in backends_of(leaf)}
    emulated = [choices[leaf] for leaf in telling if choices[leaf].route == "emulated"]
    reasons = dict.fromkeys(each.reason for each in emulated or map(choices.__getitem__, telling))
    explanation = Explanation(
        operation=call.operation,
        route="emulated" if emulated else "native",
        backend=backends.pop() if len(backends) == 1 else None,
        engine="+".join(dict.fromkeys(choices[leaf].engine.name for leaf in telling)) or "host",
        reason="; ".join(reasons) or "the members hold no tensors",
        steps=instructions.steps,
    )
    if emulated and route != "emulated":
        import logging  # slow to import

        logging.getLogger("collectives").info(
            "%s falls back to host emulation: %s", call.operation, explanation.reason
        )
    return explanation
