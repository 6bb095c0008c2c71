"""The backward pass of a call on a list: the adjoint call, on the gradients of all results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from collectives.core.call import Call, Leaf, row_of
from collectives.core.dtypes import Kind, accumulator, kind_of
from collectives.core.errors import GradientError
from collectives.core.rules import build_call
from collectives.core.specs import Specs, Tensor, TensorSpec
from collectives.core.weights import Weights
from collectives.engines.host.staging import cast
from collectives.plugins.backend import Backend
from collectives.runtime.autograd import NONLINEAR, Backward, adjoint_request, member_gradient

RunCall: TypeAlias = Callable[[Call, list[Tensor]], list[Tensor]]


class ListGradients:
    """One framework differentiates the call. The members of other frameworks are constants."""

    def __init__(self, backends: Mapping[str, Backend], call: Call, run_call: RunCall) -> None:
        self._backends, self._call, self._run_call = backends, call, run_call
        needing = [spec for leaf in call.leaves for spec in leaf.sources if spec.needs_gradient]
        self._home = needing[0].device  # where the other frameworks' tensors are stood in for
        self._backend = backends[self._home.backend]
        local, autograd = self._backend.local, self._backend.autograd
        if not (local and autograd and all(map(self._ours, needing))):
            names = " and ".join(sorted({spec.device.backend for spec in needing}))
            raise GradientError(f"the gradients of {names} cannot flow through this call. Detach.")
        self._local, self._autograd = local, autograd

        self._leaves = [
            (index, leaf)
            for index, leaf in enumerate(call.leaves)
            if any(source.needs_gradient for source in leaf.sources)
            and any(map(self._ours, leaf.targets))
            and kind_of(leaf.dtype) in (Kind.FLOAT, Kind.COMPLEX)
        ]
        inputs = [
            index * len(leaf.sources) + member
            for index, leaf in self._leaves
            for member, source in enumerate(leaf.sources)
            if source.needs_gradient
        ]
        outputs = [
            index * len(leaf.targets) + position
            for index, leaf in self._leaves
            for position, target in enumerate(leaf.targets)
            if self._ours(target)
        ]
        self._adjoints: dict[Specs, Call] = {}
        self.backward = None
        if self._leaves:
            self.backward = Backward(autograd, inputs, outputs, self._backward, self._saved)

    def _ours(self, spec: TensorSpec) -> bool:
        return spec.device.backend == self._backend.name

    def _stand_in(self, spec: TensorSpec) -> TensorSpec:
        return TensorSpec(spec.shape, spec.dtype, spec.device if self._ours(spec) else self._home)

    def _saved(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The members of the leaves whose gradient depends on their values."""
        saved = []
        for index, leaf in self._leaves:
            for member, source in enumerate(leaf.sources if leaf.op in NONLINEAR else ()):
                tensor = tensors[index * len(leaf.sources) + member]
                if not self._ours(source):
                    array = self._backends[source.device.backend].to_host(tensor)
                    tensor = self._backend.from_host(cast(array, leaf.dtype).copy(), self._home)
                saved.append(tensor)
        return saved

    def _backward(
        self, gradients: list[Tensor], saved: list[Tensor], weights: Weights | None, _: int
    ) -> list[Tensor | None]:
        given, values = iter(gradients), iter(saved)
        sources = [g for _, leaf in self._leaves for g in self._adjoint_sources(leaf, given)]
        adjoint = self._adjoint(tuple(map(self._backend.describe, sources)))
        results = iter(self._run_call(adjoint, sources))

        local, inputs = self._local, []
        for _, leaf in self._leaves:
            received = [next(results) for _ in leaf.sources]
            wide, partials = accumulator(leaf.dtype), None
            if leaf.op in NONLINEAR:
                members = [local.cast(next(values), leaf.dtype) for _ in leaf.sources]
                members = [local.cast(local.move(x, self._home), wide) for x in members]
                partials = self._autograd.partials(leaf.op, members)
            for member, source in enumerate(leaf.sources):
                if source.needs_gradient:
                    gradient = local.move(received[member], source.device)
                    partial = local.move(partials[member], source.device) if partials else None
                    terms = member, source, gradient, partial, weights
                    inputs.append(member_gradient(local, self._call, leaf, *terms))
        return inputs

    def _adjoint_sources(self, leaf: Leaf, given: Iterator[Tensor]) -> list[Tensor]:
        """The gradient of each result: zeros for another framework's, or where there was none."""
        gradients = {
            member: next(given) if self._ours(target) else self._local.zeros(self._stand_in(target))
            for member, target in zip(self._call.receivers, leaf.targets)
        }
        if row_of(self._call).senders == "neighbour":  # whose adjoint always wraps
            for member in set(range(self._call.members)) - set(gradients):
                spec = self._stand_in(leaf.sources[member])._replace(dtype=leaf.dtype)
                gradients[member] = self._local.zeros(spec)
        return [gradients[member] for member in sorted(gradients)]

    def _adjoint(self, specs: Specs) -> Call:
        adjoint = self._adjoints.get(specs)
        if adjoint is None:
            width, calls = len(specs) // len(self._leaves), []
            for k, (_, leaf) in enumerate(self._leaves):
                devices = [self._stand_in(source).device for source in leaf.sources]
                request = adjoint_request(self._call, leaf, devices)
                sources = specs[k * width : (k + 1) * width]
                calls.append(build_call(request, self._call.members, [sources]))
            adjoint = replace(calls[0], leaves=tuple(call.leaf for call in calls))
            self._adjoints = {specs: adjoint}
        return adjoint
