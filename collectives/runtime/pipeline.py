"""The path of a call: flatten, describe, find the plan, check, run, unflatten."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from collectives.core.call import Call, row_of
from collectives.core.errors import CollectiveError, GradientError, add_context
from collectives.core.request import Request
from collectives.core.rules import build_call, must_agree
from collectives.core.specs import Tensor, TensorSpec
from collectives.core.weights import parse_weights
from collectives.plugins.backend import Backend
from collectives.plugins.catalog import Catalog
from collectives.plugins.registry import registry
from collectives.runtime.cache import BoundedCache
from collectives.runtime.flags import agreed
from collectives.runtime.outputs import Outputs
from collectives.runtime.plan import Explanation, Plan
from collectives.runtime.prepared import Prepared
from collectives.runtime.results import Destination, assemble

if TYPE_CHECKING:
    from collectives.runtime.trees import Forest

Planner: TypeAlias = Callable[[Catalog, Call, str], tuple[Plan, Explanation]]
Specs: TypeAlias = tuple[TensorSpec, ...]


class _Check(NamedTuple):
    """Run on every call, since what a framework can hold may change, as with jax_enable_x64."""

    check_result: Callable[[TensorSpec], None]
    spec: TensorSpec
    member: int
    leaf: int


class _Entry(NamedTuple):
    prepared: Prepared
    checks: Sequence[_Check] = ()
    agreeing: Sequence[int] = ()  # the leaves whose members must all be equal
    all_receive: bool = False


class Pipeline:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._cache: tuple[Catalog, BoundedCache[_Entry]] = (registry.catalog, BoundedCache())

    def run(
        self, request: Request, members: Sequence[Any], out: Any, weights: Any, dry: bool = False
    ) -> Any:
        """The call's results or, if `dry`, its explanation. All checks precede the first write."""
        tensors, specs, forest = _describe(members)
        key = (request, len(members), forest is None, specs)
        entry = self._plans().get(key) or self._add(key, request, len(members), specs, forest)
        prepared, checks, agreeing, all_receive = entry
        call = prepared.call

        if checks:
            _run_checks(checks, forest)
        if weights is not None:
            weights = parse_weights(weights, request.op, call.members)
        if agreeing and forest and not dry:
            tensors = agreed(prepared.backends, call, agreeing, tensors, weights, forest.path_text)
        if out is None:
            if dry:
                return prepared.explanation
            results = prepared.run(tensors, None, weights)
            return results if all_receive and forest is None else assemble(call, forest, results)

        destination = Destination(call, forest, out)
        if prepared.recording and any(entry is not None for entry in destination.entries):
            raise GradientError(
                "a member needs a gradient, and out= does not support automatic differentiation. "
                "Use the returned values, or call under no_grad."
            )
        outputs = Outputs(
            prepared.backends, call, tensors, destination.entries, destination.name_of
        )
        if dry:
            return prepared.explanation
        return destination.returned(outputs.commit(prepared.run(tensors, outputs.direct, weights)))

    def _plans(self) -> BoundedCache[_Entry]:
        """The plans that were made for the plugins now in force."""
        catalog, plans = self._cache
        if catalog is not registry.catalog:
            self._cache = catalog, plans = registry.catalog, BoundedCache()
        return plans

    def _add(
        self, key: Hashable, request: Request, senders: int, specs: Specs, forest: "Forest | None"
    ) -> _Entry:
        leaves = [specs[start : start + senders] for start in range(0, len(specs), senders)]
        members = len(request.devices) or senders
        call = build_call(request, members, leaves, forest.path_text if forest else None)
        registry.wake()
        plans, catalog = self._plans(), registry.catalog
        checks = _checks_of(catalog, call)
        _run_checks(checks, forest)  # planning may count on them
        entry = _Entry(
            self._prepare(catalog, call, request.route),
            checks,
            [i for i, leaf in enumerate(call.leaves) if must_agree(request, leaf)],
            len(call.receivers) == members and not row_of(call).rooted,
        )
        plans.put(key, entry, _weight(call))
        return entry

    def _prepare(self, catalog: Catalog, call: Call, route: str) -> Prepared:
        # The backward pass may need what the forward pass did not, so it may always fall back.
        run_adjoint = partial(self._run_call, "emulated" if route == "emulated" else "backward")
        return Prepared(catalog.backends, call, *self._planner(catalog, call, route), run_adjoint)

    def _run_call(self, route: str, call: Call, tensors: list[Tensor]) -> list[Tensor]:
        plans = self._plans()
        if (entry := plans.get((call, route))) is None:
            entry = _Entry(self._prepare(registry.catalog, call, route))
            plans.put((call, route), entry, _weight(call))
        return entry.prepared.run(tensors, None, None)


def _weight(call: Call) -> int:
    """Roughly how many objects the call's plan holds."""
    pieces = call.members**2 if row_of(call).splits else call.members
    return len(call.leaves) * call.members + len(set(call.leaves)) * pieces


def _checks_of(catalog: Catalog, call: Call) -> list[_Check]:
    firsts: dict[Hashable, _Check] = {}
    receivers = call.receivers
    for index, leaf in enumerate(call.leaves):
        for member, spec in zip(receivers, leaf.targets):
            backend = catalog.backends[spec.device.backend]
            kind = spec.device, spec.dtype, spec.shape if spec.device.spread else None
            if kind not in firsts and type(backend).check_result is not Backend.check_result:
                firsts[kind] = _Check(backend.check_result, spec, member, index)
    return list(firsts.values())


def _run_checks(checks: Sequence[_Check], forest: "Forest | None") -> None:
    for check_result, spec, member, leaf in checks:
        try:
            check_result(spec)
        except CollectiveError as error:
            add_context(error, _name(member, leaf, forest))
            raise


def _describe(members: Sequence[Any]) -> tuple[Sequence[Tensor], Specs, "Forest | None"]:
    describers = registry.catalog.describers
    try:
        return members, tuple([describers[type(member)](member) for member in members]), None
    except (KeyError, CollectiveError):
        pass  # a tree, a type that is new, or a fault that is yet to be given its place

    forest, tensors = None, members
    if not all(type(member) in describers or registry.wake().owner(member) for member in members):
        from collectives.runtime.trees import Forest  # optree is slow to import

        if not all(member is None for member in members):
            forest = Forest(members)
            tensors, forest = forest.tensors, None if forest.plain else forest
    specs = []
    try:
        for tensor in tensors:
            specs.append(describers.get(type(tensor), registry.describe)(tensor))
    except CollectiveError as error:
        leaf, member = divmod(len(specs), len(members))
        add_context(error, _name(member, leaf, forest))
        raise
    return tensors, tuple(specs), forest


def _name(member: int, leaf: int, forest: "Forest | None") -> str:
    return f"member {member}" + (f" at {forest.path_text(leaf)}" if forest else "")
