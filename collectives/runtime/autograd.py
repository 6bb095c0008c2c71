"""Gradients. The backward pass of a call is another call, so it is differentiable in turn."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from collectives.core.call import Call, Leaf, row_of
from collectives.core.dtypes import accumulator
from collectives.core.operations import OPERATIONS
from collectives.core.reductions import ReduceOp
from collectives.core.request import Request
from collectives.core.rules import piece_shape
from collectives.core.specs import Device, Tensor, TensorSpec
from collectives.core.weights import Weights
from collectives.plugins.local import Autograd, Local
from collectives.plugins.registry import registry
from collectives.runtime.invocation import Invocation
from collectives.runtime.plan import Run

# (the outputs' gradients, the saved tensors, the call's weights, its number) -> the inputs'
Adjoint: TypeAlias = Callable[
    [list[Tensor], list[Tensor], Weights | None, int], list[Tensor | None]
]

NONLINEAR = (ReduceOp.PROD, ReduceOp.MIN, ReduceOp.MAX)


class Backward(NamedTuple):
    """The backward pass of a plan: which results depend on which tensors, and how."""

    autograd: Autograd
    inputs: Sequence[int]
    outputs: Sequence[int]
    adjoint: Adjoint
    save: Callable[[Sequence[Tensor]], list[Tensor]] = lambda tensors: []
    """Picks from the call's tensors what a nonlinear reduction needs for its gradient."""

    def attach(self, execute: Run, invocation: Invocation) -> list[Tensor]:
        """Run the instructions unrecorded, and put their results on the framework's tape."""
        results: list[Tensor] = []
        # The tape outlives the call, so it must not hold the invocation and all its tensors.
        adjoint, context = self.adjoint, (invocation.weights, invocation.sequence)

        def forward() -> list[Tensor]:
            results.extend(execute(invocation.sources, None, invocation))
            return [results[i] for i in self.outputs]

        attached = self.autograd.attach(
            [invocation.tensors[i] for i in self.inputs],
            forward,
            lambda gradients, saved: adjoint(gradients, saved, *context),
            self.save(invocation.tensors),
        )
        for i, tensor in zip(self.outputs, attached):
            results[i] = tensor
        return results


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


def member_gradient(
    local: Local,
    call: Call,
    leaf: Leaf,
    member: int,
    spec: TensorSpec,
    received: Tensor,
    partial: Tensor | None,
    weights: Weights | None,
) -> Tensor:
    """The gradient of one member, of this `spec`, from what the adjoint call gave it.

    Under a nonlinear reduction, `partial` is the member's entry of `Autograd.partials`.
    """
    gradient, wide = local.reshape(received, spec.shape), accumulator(leaf.dtype)
    if partial is not None:
        gradient = local.cast(gradient, wide) * local.reshape(partial, spec.shape)
    elif leaf.op is ReduceOp.MEAN:
        if weights and not weights.given[member]:
            # A product with zero would turn an infinity into NaN.
            return with_zero_gradient(local.zeros(spec), received)
        gradient = local.cast(gradient, wide)
        averaged = OPERATIONS[row_of(call).adjoint].combine == "fold"
        if weights:
            factor = weights.factors[member] * (call.members if averaged else 1)
            gradient = local.divide(gradient * factor, weights.total)
        elif not averaged:
            gradient = local.divide(gradient, call.members)
    return local.cast(gradient, spec.dtype)


def with_zero_gradient(value: Tensor, source: Tensor) -> Tensor:
    """`value`, tied to `source` so that backward passes of any order reach it, with zeros."""
    spec = registry.describe(source)
    backend = registry.catalog.backends[spec.device.backend]
    local, autograd = backend.local, backend.autograd
    assert local and autograd

    def backward(gradients: list[Tensor], saved: list[Tensor]) -> list[Tensor | None]:
        return [with_zero_gradient(local.zeros(spec), gradients[0])]

    return autograd.attach([source], lambda: [value], backward, [])[0]
