"""Gradients. The backward pass of a call is another call, so it is differentiable in turn."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from collectives.core.call import Call, Leaf, row_of
from collectives.core.dtypes import Kind, accumulator, kind_of
from collectives.core.errors import GradientError
from collectives.core.operations import OPERATIONS
from collectives.core.reductions import ReduceOp
from collectives.core.request import Request
from collectives.core.rules import build_call, piece_shape
from collectives.core.specs import Device, Tensor, TensorSpec
from collectives.core.weights import Weights
from collectives.engines.host.staging import cast
from collectives.plugins.backend import Backend
from collectives.plugins.local import Local

RunCall: TypeAlias = Callable[[Call, list[Tensor]], list[Tensor]]

NONLINEAR = (ReduceOp.PROD, ReduceOp.MIN, ReduceOp.MAX)


def adjoint_request(call: Call, leaf: Leaf, devices: Sequence[Device]) -> Request:
    """The linear part of one leaf's backward pass. `devices` are those of its sources."""
    row = OPERATIONS[row_of(call).adjoint]
    sizes = None
    if leaf.concat_dim is not None:
        receivers = call.receivers if row.combine == "join" else call.receivers[:1]
        sizes = tuple(
            tuple(piece_shape(leaf, i, j)[leaf.concat_dim] for i in range(call.members))
            for j in receivers
        )
    # A mean, where there is one to take, does not overflow as a sum of halves would.
    op = ReduceOp.MEAN if leaf.op is ReduceOp.MEAN else ReduceOp.SUM
    return Request(
        row.name,
        op=op if row.combine == "fold" else None,
        split_dim=leaf.concat_dim or 0,
        concat_dim=leaf.split_dim or 0,
        sizes=sizes,
        devices=tuple(devices) if row.senders == "one" else (),
        offset=-call.offset,
        deterministic=call.deterministic,
    )


def share_of_mean(
    local: Local, call: Call, gradient: Tensor, member: int, weights: Weights | None
) -> Tensor:
    """One member's gradient under a mean, from what the adjoint call gave it."""
    averaged = OPERATIONS[row_of(call).adjoint].combine == "fold"
    if weights is None:
        return gradient if averaged else local.divide(gradient, call.members)
    factor = weights.factors[member] * (call.members if averaged else 1)
    return local.divide(gradient * factor, weights.total)


class Recording:
    """Runs a call so that one framework can differentiate it. Other frameworks are constants."""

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
        self._inputs = [
            index * len(leaf.sources) + member
            for index, leaf in self._leaves
            for member, source in enumerate(leaf.sources)
            if source.needs_gradient
        ]
        self._outputs = [
            index * len(leaf.targets) + position
            for index, leaf in self._leaves
            for position, target in enumerate(leaf.targets)
            if self._ours(target)
        ]
        self._adjoints: dict[tuple[TensorSpec, ...], Call] = {}

    def _ours(self, spec: TensorSpec) -> bool:
        return spec.device.backend == self._backend.name

    def _stand_in(self, spec: TensorSpec) -> TensorSpec:
        return TensorSpec(spec.shape, spec.dtype, spec.device if self._ours(spec) else self._home)

    def run(
        self,
        forward: Callable[[], list[Tensor]],
        tensors: Sequence[Tensor],
        weights: Weights | None,
    ) -> list[Tensor]:
        if not self._leaves:
            return forward()
        results: list[Tensor] = []

        def differentiable_results() -> list[Tensor]:
            results.extend(forward())
            return [results[i] for i in self._outputs]

        attached = self._autograd.attach(
            [tensors[i] for i in self._inputs],
            differentiable_results,
            lambda gradients, saved: self._backward(gradients, saved, weights),
            self._saved(tensors),
        )
        for i, tensor in zip(self._outputs, attached):
            results[i] = tensor
        return results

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
        self, gradients: list[Tensor], saved: list[Tensor], weights: Weights | None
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
                if not source.needs_gradient:
                    continue
                gradient = local.reshape(local.move(received[member], source.device), source.shape)
                if partials:
                    gradient = local.cast(gradient, wide) * local.move(
                        partials[member], source.device
                    )
                elif leaf.op is ReduceOp.MEAN:
                    gradient = local.cast(gradient, wide)
                    gradient = share_of_mean(local, self._call, gradient, member, weights)
                inputs.append(local.cast(gradient, source.dtype))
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

    def _adjoint(self, specs: tuple[TensorSpec, ...]) -> Call:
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
