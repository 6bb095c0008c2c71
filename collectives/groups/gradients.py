"""Gradients across ranks: the adjoint calls that a backward pass makes, and `replicate`."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

from collectives.core.call import Call, Leaf, row_of
from collectives.core.dtypes import Kind, accumulator, kind_of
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


class Adjoints(ABC):
    """One rank's part in the backward pass of these `leaves`, whose inputs have these `specs`.

    All ranks list the leaves in the order of their paths, whatever the order in their trees.
    """

    def __init__(
        self,
        call: Call,
        leaves: Sequence[Leaf],
        specs: Sequence[TensorSpec],
        rank: int,
        gives: bool,
        options: CallOptions,
        local: Local,
        partials: Callable[[ReduceOp, Sequence[Tensor]], list[Tensor]],
    ) -> None:
        self._call, self._leaves, self._specs = call, leaves, specs
        self._rank, self._gives, self._local, self._partials = rank, gives, local, partials
        self._route = "emulated" if options.request.route == "emulated" else "auto"
        self._replicated = options.grad == "replicated"

    @abstractmethod
    def _adjoint_call(
        self, options: CallOptions, xs: list[Tensor], indices: list[int]
    ) -> list[Tensor]:
        """The results, or Nones, for the leaves at these `indices`."""

    @abstractmethod
    def _gather(self, options: CallOptions, xs: list[Tensor]) -> list[Tensor]: ...

    @abstractmethod
    def _replicate(self, gradients: list[Tensor]) -> list[Tensor]:
        """`replicate`, for the second order."""

    def gradients(
        self, gradients: list[Tensor], saved: list[Tensor], weights: Weights | None, number: int
    ) -> list[Tensor | None]:
        """Those of the inputs, from those of the results. It is an `Adjoint`."""
        local, call = self._local, self._call
        if self._replicated:
            received = list(map(self._own_part, self._leaves, self._replicate(gradients)))
        else:
            received = self._adjoint(number, gradients)
        if not self._gives:
            return [local.zeros(spec) for spec in self._specs]
        partials = self.partials(saved, number)
        return [
            member_gradient(local, call, leaf, self._rank, spec, gradient, partial, weights)
            for leaf, spec, gradient, partial in zip(self._leaves, self._specs, received, partials)
        ]

    def partials(self, saved: list[Tensor], number: int) -> list[Tensor | None]:
        """For each nonlinear fold, its derivative by this rank's term, which is in `saved`."""
        local, ranks = self._local, range(self._call.members)
        dtypes = [leaf.dtype for leaf in self._leaves if leaf.op in NONLINEAR]
        gather = CallOptions(Request("all_gather", stack=True), backward_of=number)
        own = list(map(local.cast, saved, dtypes))
        members = iter(self._gather(gather, own) if own else ())

        def partial(op: ReduceOp, stacked: Tensor) -> Tensor:
            return self._partials(op, [local.slice(stacked, 0, i, i + 1) for i in ranks])[
                self._rank
            ]

        return [
            partial(leaf.op, local.cast(next(members), accumulator(leaf.dtype)))
            if leaf.op in NONLINEAR
            else None
            for leaf in self._leaves
        ]

    def _adjoint(self, number: int, gradients: list[Tensor]) -> list[Tensor]:
        """Leaves share a call if their adjoints take the same arguments on every rank."""
        batches: dict[Request, list[int]] = {}
        for index, leaf in enumerate(self._leaves):
            batches.setdefault(adjoint_request(self._call, leaf, ()), []).append(index)
        received: dict[int, Tensor] = {}
        for shared, indices in batches.items():
            request = shared._replace(root=self._call.root, route=self._route)
            if request.sizes and row_of(self._call).splits:
                request = request._replace(sizes=(request.sizes[self._rank],))
            options = CallOptions(request, backward_of=number)
            batch = [gradients[i] for i in indices if gradients]
            received |= zip(indices, self._adjoint_call(options, batch, indices))
        return [received[index] for index in range(len(self._leaves))]

    def _own_part(self, leaf: Leaf, gradient: Tensor) -> Tensor:
        """What the adjoint would give if the gradient, the same on all ranks, came from one."""
        local, dim = self._local, leaf.concat_dim
        if dim is not None:
            lengths = [piece_shape(leaf, sender, 0)[dim] for sender in range(self._rank + 1)]
            return local.slice(gradient, dim, sum(lengths[:-1]), sum(lengths))
        if leaf.op is ReduceOp.MEAN:
            return local.divide(local.cast(gradient, accumulator(leaf.dtype)), self._call.members)
        return gradient


class RankGradients(Adjoints):
    """Those of an eager call, on its framework's tape."""

    def __init__(
        self,
        communicator: Communicator,
        agreement: Agreement,
        results: Results,
        invocation: Invocation,
        gives: bool,
    ) -> None:
        self._communicator, call, rank = communicator, agreement.call, communicator.link.rank
        indices, specs = sorted(agreement.differentiable, key=agreement.where), invocation.specs
        leaves, places = [call.leaves[i] for i in indices], [results.places[i] for i in indices]
        # What a receiver passes has no effect on the result, but is how autograd.grad finds it.
        inputs = places if gives else [i for i, spec in enumerate(specs) if spec.needs_gradient]
        own = [specs[place] for place in inputs]
        self._targets = [results.layout.targets[place] for place in places]
        local, self._autograd = _tools(own + self._targets)
        options, partials = invocation.options, self._autograd.partials
        super().__init__(call, leaves, own, rank, gives, options, local, partials)
        saved = [place for leaf, place in zip(leaves, places) if leaf.op in NONLINEAR]
        self.backward = Backward(
            self._autograd, inputs, places, self.gradients, lambda xs: [xs[i] for i in saved]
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

    def _adjoint_call(
        self, options: CallOptions, xs: list[Tensor], indices: list[int]
    ) -> list[Tensor]:
        return _call_on(self._communicator, options, xs)

    def _gather(self, options: CallOptions, xs: list[Tensor]) -> list[Tensor]:
        return _call_on(self._communicator, options, xs)

    def _replicate(self, gradients: list[Tensor]) -> list[Tensor]:
        needed = any(registry.describe(each).needs_gradient for each in gradients)
        return replicate(self._communicator, gradients) if needed else gradients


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
    if spec.device is PYTHON or kind_of(spec.dtype) is Kind.RAW:
        return tensor
    backend = registry.catalog.backends[spec.device.backend]
    if backend.local:
        return backend.local.copy(tensor, spec.device)
    return backend.from_host(backend.to_host(tensor).copy(), spec.device)
