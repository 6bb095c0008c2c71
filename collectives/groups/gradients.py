"""Gradients across ranks: the adjoint calls that a backward pass makes, and `replicate`."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

from collectives.core.call import Leaf, row_of
from collectives.core.dtypes import accumulator
from collectives.core.errors import GradientError
from collectives.core.numbers import PYTHON
from collectives.core.reductions import ReduceOp
from collectives.core.request import Request
from collectives.core.rules import piece_shape
from collectives.core.specs import Tensor, TensorSpec, Tree
from collectives.core.weights import Weights
from collectives.groups.communicator import Communicator
from collectives.groups.handshake.compare import Agreement
from collectives.groups.results import Results
from collectives.plugins.local import Autograd, Local
from collectives.plugins.registry import registry
from collectives.runtime.autograd import NONLINEAR, Backward, adjoint_request, member_gradient
from collectives.runtime.invocation import CallOptions, Invocation, describe_one, refuse_traced

_BACKWARD = "backward"
_WAY_OUT = "Use x.detach() or torch.no_grad() on every rank if no gradient is wanted."


def _tools(specs: Sequence[TensorSpec]) -> tuple[Local, Autograd]:
    names, backends = sorted({spec.device.backend for spec in specs}), registry.catalog.backends
    local, autograd = backends[names[0]].local, backends[names[0]].autograd
    if len(names) > 1 or not local or not autograd:
        way = f"between {' and '.join(names)}" if names[1:] else f"through {names[0]}"
        raise GradientError(f"a gradient is needed, but cannot flow {way}. {_WAY_OUT}")
    return local, autograd


class RankGradients:
    """One rank's part in the backward pass of a collective."""

    def __init__(
        self,
        communicator: Communicator,
        agreement: Agreement,
        results: Results,
        invocation: Invocation,
        gives: bool,
    ) -> None:
        self._communicator, self._rank, self._gives = communicator, communicator.link.rank, gives
        self._call, self._route = agreement.call, agreement.request.route
        self._replicated, specs = invocation.options.grad == "replicated", invocation.specs
        self._leaves = [agreement.call.leaves[index] for index in agreement.differentiable]
        places = [results.places[index] for index in agreement.differentiable]
        # What a receiver passes has no effect on the result, but is how autograd.grad finds it.
        inputs = places if gives else [i for i, spec in enumerate(specs) if spec.needs_gradient]
        self._specs = [specs[place] for place in inputs]
        self._targets = [results.layout.targets[place] for place in places]
        self._local, self._autograd = _tools(self._specs + self._targets)
        saved = [place for leaf, place in zip(self._leaves, places) if leaf.op in NONLINEAR]
        self.backward = Backward(
            self._autograd, inputs, places, self._backward, lambda xs: [xs[i] for i in saved]
        )

    def check(self, invocation: Invocation) -> None:
        if invocation.out is not None:
            raise GradientError(f"x needs a gradient, which out= does not support. {_WAY_OUT}")
        if not invocation.blocking:
            raise GradientError(f"x needs a gradient, which async_op does not support. {_WAY_OUT}")
        if not self._specs:
            nothing = self._targets[0]._replace(shape=())
            (probe,) = self._autograd.attach(
                [], lambda: [self._local.zeros(nothing)], lambda gradients, saved: [], []
            )
            if not registry.describe(probe).needs_gradient:
                raise GradientError(
                    f"the root's x needs a gradient, but this rank records none. {_WAY_OUT}"
                )

    def _backward(
        self, gradients: list[Tensor], saved: list[Tensor], weights: Weights | None, number: int
    ) -> list[Tensor | None]:
        local, call, rank = self._local, self._call, self._rank
        if self._replicated:
            if any(registry.describe(each).needs_gradient for each in gradients):
                gradients = replicate(self._communicator, gradients)  # for the second order
            received = list(map(self._own_part, self._leaves, gradients))
        else:
            received = self._adjoint(number, gradients)
        if not self._gives:
            return [local.zeros(spec) for spec in self._specs]
        dtypes = [leaf.dtype for leaf in self._leaves if leaf.op in NONLINEAR]
        gather = CallOptions(Request("all_gather", stack=True), backward_of=number)
        own = list(map(local.cast, saved, dtypes))
        members = iter(self._communicator.call(_BACKWARD, lambda: gather, own) if own else ())
        inputs: list[Tensor | None] = []
        for leaf, spec, gradient in zip(self._leaves, self._specs, received):
            partial = None
            if leaf.op in NONLINEAR:
                stacked = local.cast(next(members), accumulator(leaf.dtype))
                rows = [local.slice(stacked, 0, i, i + 1) for i in range(call.members)]
                partial = self._autograd.partials(leaf.op, rows)[rank]
            inputs.append(
                member_gradient(local, call, leaf, rank, spec, gradient, partial, weights)
            )
        return inputs

    def _adjoint(self, number: int, gradients: list[Tensor]) -> list[Tensor]:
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
            options, batch = (
                CallOptions(request, backward_of=number),
                [gradients[i] for i in indices],
            )
            received |= zip(indices, _call_on(self._communicator, options, batch))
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


def _call_on(communicator: Communicator, options: CallOptions, xs: list[Tensor]) -> list[Tensor]:
    if len(xs) == 1:  # a plain tensor is quicker than a tree
        return [communicator.call(_BACKWARD, lambda: options, xs[0])]
    return communicator.call(_BACKWARD, lambda: options, xs) or [None] * len(xs)


def replicate(communicator: Communicator, x: Tree) -> Tree:
    """A copy of `x`, tied to a backward that sums over the ranks."""
    tensors, specs, forest, _ = describe_one(x, "x")
    refuse_traced(specs)
    if forest is None:
        return _replicate(communicator, tensors, specs, [None])[0] if tensors else None
    return forest.build(0, _replicate(communicator, tensors, specs, forest.paths))


def _replicate(
    communicator: Communicator,
    tensors: Sequence[Tensor],
    specs: Sequence[TensorSpec],
    paths: Sequence[Hashable],
) -> list[Tensor]:
    """Another rank may hold the leaves in another order, so their gradients go by `paths`."""
    results = [None if spec.needs_gradient else _copy(x, spec) for x, spec in zip(tensors, specs)]
    places = [place for place, spec in enumerate(specs) if spec.needs_gradient]
    if not places:
        return results
    _, autograd = _tools([specs[place] for place in places])
    request, number = Request("all_reduce", op=ReduceOp.SUM), -communicator.count("replicate")
    options = CallOptions(request, grad="replicated", backward_of=number)
    keys = [paths[place] for place in places]

    def backward(gradients: list[Tensor], saved: list[Tensor]) -> list[Tensor | None]:
        if keys == [None]:
            return _call_on(communicator, options, gradients)
        return list(
            communicator.call(
                _BACKWARD, lambda: options, OrderedDict(zip(keys, gradients))
            ).values()
        )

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
