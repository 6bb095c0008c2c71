"""Gradients across ranks. Backward makes calls of its own, so it is differentiable in turn."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from collectives.core.call import Leaf, row_of
from collectives.core.dtypes import accumulator
from collectives.core.errors import GradientError
from collectives.core.numbers import PYTHON
from collectives.core.reductions import ReduceOp
from collectives.core.request import Request
from collectives.core.rules import piece_shape
from collectives.core.specs import Tensor, TensorSpec
from collectives.core.weights import Weights
from collectives.groups.algorithms.landing import Landing
from collectives.groups.handshake.compare import Agreement
from collectives.groups.handshake.offers import CallOptions, Given, refuse_traced, survey
from collectives.plugins.backend import Backend
from collectives.plugins.local import Autograd, Local
from collectives.plugins.registry import registry
from collectives.runtime.gradients import NONLINEAR, adjoint_request, share_of_mean

_WAY_OUT = "Use x.detach() or torch.no_grad() on every rank if no gradient is wanted."


class Caller(Protocol):
    def call(self, terms: Callable[[], CallOptions], x: Any, out: Any = None) -> Any: ...

    def count_replicate(self) -> int: ...


def _tools(backends: Mapping[str, Backend], specs: Sequence[TensorSpec]) -> tuple[Local, Autograd]:
    names = sorted({spec.device.backend for spec in specs})
    local, autograd = backends[names[0]].local, backends[names[0]].autograd
    if len(names) > 1 or not local or not autograd:
        way = f"between {' and '.join(names)}" if names[1:] else f"through {names[0]}"
        raise GradientError(f"a gradient is needed, but cannot flow {way}. {_WAY_OUT}")
    return local, autograd


class Recording:
    """Ties the results of a call to the tape, on one rank."""

    def __init__(
        self,
        backends: Mapping[str, Backend],
        agreement: Agreement,
        rank: int,
        landing: Landing,
        given: Given,
    ) -> None:
        self._call, self._rank = agreement.call, rank
        self._route, self._replicated = agreement.request.route, given.terms.grad == "replicated"
        self._leaves = [agreement.call.leaves[index] for index in agreement.differentiable]
        self._places = [landing.places[index] for index in agreement.differentiable]
        self._gives, specs = given.offer.gives, given.offer.specs
        # What a receiver passes has no effect on the result, but is how autograd.grad finds it.
        standing_in = [place for place, spec in enumerate(specs) if spec.needs_gradient]
        self._inputs = self._places if self._gives else standing_in
        self._specs = [specs[place] for place in self._inputs]
        self._targets = [landing.specs[place] for place in self._places]
        self._local, self._autograd = _tools(backends, self._specs + self._targets)

    def check(self, given: Given) -> None:
        if given.out is not None:
            raise GradientError(f"x needs a gradient, which out= does not support. {_WAY_OUT}")
        if not given.blocking:
            raise GradientError(f"x needs a gradient, which async_op does not support. {_WAY_OUT}")
        if not self._inputs:
            nothing = self._targets[0]._replace(shape=())
            (probe,) = self._autograd.attach([], lambda: [self._local.zeros(nothing)], _unused, [])
            if not registry.describe(probe).needs_gradient:
                raise GradientError(
                    f"the root's x needs a gradient, but this rank records none. {_WAY_OUT}"
                )

    def attach(
        self,
        caller: Caller,
        number: int,
        tensors: Sequence[Tensor],
        results: list[Tensor],
        weights: Weights | None,
    ) -> None:
        """Replace those of `results` that a gradient flows through."""
        pairs = zip(self._leaves, self._places)
        saved = [tensors[place] for leaf, place in pairs if leaf.op in NONLINEAR]
        attached = self._autograd.attach(
            [tensors[place] for place in self._inputs],
            lambda: [results[place] for place in self._places],
            lambda gradients, kept: self._backward(caller, number, gradients, kept, weights),
            saved,
        )
        for place, tensor in zip(self._places, attached):
            results[place] = tensor

    def _backward(
        self,
        caller: Caller,
        number: int,
        gradients: list[Tensor],
        saved: list[Tensor],
        weights: Weights | None,
    ) -> list[Tensor | None]:
        local = self._local
        if self._replicated:
            if any(registry.describe(each).needs_gradient for each in gradients):
                gradients = replicate(caller, gradients)  # for a gradient of the gradient
            received = list(map(self._own_part, self._leaves, gradients))
        else:
            received = self._adjoint(caller, number, gradients)
        if not self._gives:
            return [local.zeros(spec) for spec in self._specs]
        gather = CallOptions(Request("all_gather", stack=True), follows=number)
        members = iter(caller.call(lambda: gather, self._cast(saved)) if saved else ())
        inputs: list[Tensor | None] = []
        for leaf, spec, gradient in zip(self._leaves, self._specs, received):
            gradient, wide = local.reshape(gradient, spec.shape), accumulator(leaf.dtype)
            if leaf.op in NONLINEAR:
                stacked = local.cast(next(members), wide)
                rows = [local.slice(stacked, 0, i, i + 1) for i in range(self._call.members)]
                partial = self._autograd.partials(leaf.op, rows)[self._rank]
                gradient = local.cast(gradient, wide) * local.reshape(partial, spec.shape)
            elif leaf.op is ReduceOp.MEAN and weights and not weights.given[self._rank]:
                gradient = local.zeros(spec)
            elif leaf.op is ReduceOp.MEAN:
                gradient = local.cast(gradient, wide)
                gradient = share_of_mean(local, self._call, gradient, self._rank, weights)
            inputs.append(local.cast(gradient, spec.dtype))
        return inputs

    def _cast(self, saved: list[Tensor]) -> list[Tensor]:
        dtypes = [leaf.dtype for leaf in self._leaves if leaf.op in NONLINEAR]
        return list(map(self._local.cast, saved, dtypes))

    def _adjoint(self, caller: Caller, number: int, gradients: list[Tensor]) -> list[Tensor]:
        """Leaves share a call if their adjoints take the same arguments on every rank."""
        batches: dict[Request, list[int]] = {}
        for index, leaf in enumerate(self._leaves):
            batches.setdefault(adjoint_request(self._call, leaf, ()), []).append(index)
        route = "emulated" if self._route == "emulated" else "auto"
        received: dict[int, Tensor] = {}
        for shared, indices in batches.items():
            request = shared._replace(root=self._call.root, route=route)
            if request.sizes and row_of(self._call).splits:
                request = request._replace(sizes=(request.sizes[self._rank],))
            batch = [gradients[index] for index in indices]
            results = _call_on(caller, CallOptions(request, follows=number), batch)
            received |= zip(indices, results)
        return [received[index] for index in range(len(gradients))]

    def _own_part(self, leaf: Leaf, gradient: Tensor) -> Tensor:
        """What the adjoint would give if the gradient, the same on all ranks, came from one."""
        local, dim = self._local, leaf.concat_dim
        if dim is not None:
            lengths = [piece_shape(leaf, sender, 0)[dim] for sender in range(self._rank + 1)]
            return local.slice(gradient, dim, sum(lengths[:-1]), sum(lengths))
        if leaf.op is ReduceOp.MEAN:
            return local.divide(local.cast(gradient, accumulator(leaf.dtype)), self._call.members)
        return gradient


def _call_on(caller: Caller, terms: CallOptions, tensors: list[Tensor]) -> list[Tensor]:
    if len(tensors) == 1:  # a plain tensor is quicker than a tree
        return [caller.call(lambda: terms, tensors[0])]
    return caller.call(lambda: terms, tensors) or [None] * len(tensors)


def _unused(gradients: list[Tensor], saved: list[Tensor]) -> list[Tensor | None]:
    return []


def replicate(caller: Caller, x: Any) -> Any:
    """A copy of `x`, tied to a backward that sums over the ranks."""
    tensors, specs, structure = survey(x, "x")
    refuse_traced(specs)
    if structure is None:
        return _replicate(caller, tensors, specs, [None])[0] if tensors else None
    from collectives.runtime import trees  # optree is slow to import

    paths = list(trees.paths_of(structure).leaves)
    return trees.unflatten(structure, _replicate(caller, tensors, specs, paths), like=x)


def _replicate(
    caller: Caller, tensors: list[Tensor], specs: Sequence[TensorSpec], paths: Sequence[Any]
) -> list[Tensor]:
    """Another rank may hold the leaves in another order, so their gradients go by `paths`."""
    results = [None if spec.needs_gradient else _copy(x, spec) for x, spec in zip(tensors, specs)]
    places = [place for place, spec in enumerate(specs) if spec.needs_gradient]
    if not places:
        return results
    _, autograd = _tools(registry.catalog.backends, [specs[place] for place in places])
    request = Request("all_reduce", op=ReduceOp.SUM)
    terms = CallOptions(request, grad="replicated", follows=-caller.count_replicate())
    keys = [paths[place] for place in places]

    def backward(gradients: list[Tensor], saved: list[Tensor]) -> list[Tensor | None]:
        if keys == [None]:  # a plain tensor is quicker than a tree
            return [caller.call(lambda: terms, gradients[0])]
        return list(caller.call(lambda: terms, OrderedDict(zip(keys, gradients))).values())

    attached = autograd.attach(
        [tensors[place] for place in places],
        lambda: [_copy(tensors[place], specs[place]) for place in places],
        backward,
        [],
    )
    for place, tensor in zip(places, attached):
        results[place] = tensor
    return results


def _copy(tensor: Tensor, spec: TensorSpec) -> Tensor:
    if spec.device is PYTHON:
        return tensor
    backend = registry.catalog.backends[spec.device.backend]
    if backend.local:
        return backend.local.copy(tensor, spec.device)
    return backend.from_host(backend.to_host(tensor).copy(), spec.device)
