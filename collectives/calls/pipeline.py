"""The path of a call: flatten, describe, find the plan, check, run, unflatten."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from collectives.calls.cache import BoundedCache
from collectives.calls.flags import agreed
from collectives.calls.outputs import Outputs
from collectives.calls.plan import Explanation, Plan
from collectives.calls.prepared import Prepared
from collectives.calls.results import Destination, assemble
from collectives.core.call import Call, row_of
from collectives.core.errors import CollectiveError, GradientError, add_context
from collectives.core.request import Request
from collectives.core.rules import build_call, must_agree
from collectives.core.specs import Tensor, TensorSpec
from collectives.core.weights import parse_weights
from collectives.plugins.catalog import Catalog
from collectives.plugins.registry import registry

if TYPE_CHECKING:
    from collectives.calls.trees import Forest

Planner: TypeAlias = Callable[[Catalog, Call, str], tuple[Plan, Explanation]]
Specs: TypeAlias = tuple[TensorSpec, ...]


class _Entry(NamedTuple):
    prepared: Prepared
    agreeing: list[int]  # the leaves whose members must all be equal
    all_receive: bool


class Pipeline:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._cache: tuple[Catalog, BoundedCache[_Entry]] = (registry.catalog, BoundedCache())

    def run(
        self, request: Request, members: Sequence[Any], out: Any, weights: Any, dry: bool = False
    ) -> Any:
        """The call's results or, if `dry`, its explanation. All checks precede the first write."""
        tensors, specs, forest = _describe(members)
        catalog, cache = self._cache
        key = (request, len(members), forest is None, specs)
        entry = cache.get(key) if catalog is registry.catalog else None
        if entry is None:
            entry = self._add(key, request, len(members), specs, forest)
        prepared, agreeing, all_receive = entry
        call = prepared.call

        for check, spec, leaf, member in prepared.result_checks:
            try:
                check(spec)
            except CollectiveError as error:
                add_context(error, _name(member, leaf, forest))
                raise
        if weights is not None:
            weights = parse_weights(weights, request.op, call.members)
        if agreeing and forest and not dry:
            tensors = agreed(prepared.backends, call, agreeing, tensors, weights, forest.path_text)

        if out is not None:
            destination = Destination(call, forest, out)
            entries = destination.entries
            if any(entry is not None for entry in entries) and prepared.recording:
                raise GradientError(
                    "a member needs a gradient, and out= does not support automatic "
                    "differentiation. Use the returned values, or call under no_grad."
                )
            outputs = Outputs(prepared.backends, call, tensors, entries, destination.name_of)
        if dry:
            return prepared.explanation
        if out is not None:
            return destination.returned(
                outputs.commit(prepared.run(tensors, outputs.direct, weights))
            )
        results = prepared.run(tensors, None, weights)
        return results if all_receive and forest is None else assemble(call, forest, results)

    def _add(
        self, key: object, request: Request, senders: int, specs: Specs, forest: "Forest | None"
    ) -> _Entry:
        leaves = [specs[start : start + senders] for start in range(0, len(specs), senders)]
        members = len(request.devices) or senders
        call = build_call(request, members, leaves, forest.path_text if forest else None)
        agreeing = [i for i, leaf in enumerate(call.leaves) if must_agree(request, leaf)]
        return self._plan(key, call, request.route, agreeing)

    def _plan(self, key: Any, call: Call, route: str, agreeing: list[int]) -> _Entry:
        catalog = registry.wake()
        plan, explanation = self._planner(catalog, call, route)
        # The backward pass may need what the forward pass did not, so it may always fall back.
        backward_route = "emulated" if route == "emulated" else "backward"

        def run_call(adjoint: Call, tensors: list[Tensor]) -> list[Tensor]:
            valid_for, cache = self._cache
            entry = cache.get((adjoint, backward_route)) if valid_for is registry.catalog else None
            entry = entry or self._plan((adjoint, backward_route), adjoint, backward_route, [])
            return entry.prepared.run(tensors, None, None)

        prepared = Prepared(catalog.backends, call, plan, explanation, run_call)
        all_receive = len(call.receivers) == call.members and not row_of(call).rooted
        entry = _Entry(prepared, agreeing, all_receive)
        valid_for, cache = self._cache
        if valid_for is not catalog:
            self._cache = valid_for, cache = catalog, BoundedCache()
        pieces = call.members**2 if row_of(call).splits else call.members
        cache.put(
            key, entry, weight=len(call.leaves) * call.members + len(set(call.leaves)) * pieces
        )
        return entry


def _describe(members: Sequence[Any]) -> tuple[Sequence[Tensor], Specs, "Forest | None"]:
    describers = registry.catalog.describers
    try:
        return members, tuple([describers[type(member)](member) for member in members]), None
    except (KeyError, CollectiveError):
        pass  # a tree, a type that is new, or a fault that is yet to be given its place

    forest, tensors = None, members
    if not all(type(member) in describers or registry.wake().owner(member) for member in members):
        from collectives.calls.trees import Forest  # optree is slow to import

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
