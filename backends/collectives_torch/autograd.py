"""The one `autograd.Function` behind every operation."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from collectives import Autograd, ReduceOp

Backward = Callable[[list[Tensor], list[Tensor]], list[Tensor | None]]


def _plain(gradient: Tensor) -> Tensor:
    """A gradient may be sparse, or the result of one of torch's collectives that is under way."""
    return gradient.clone() if hasattr(gradient, "wait") else gradient.to_dense()


class Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        forward: Callable[[], list[Tensor]],
        backward: Backward,
        inputs: int,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.run_backward = backward
        ctx.save_for_backward(*tensors[inputs:])
        # Autograd forbids in-place changes to results that it takes for views.
        return tuple(result.detach() for result in forward())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved = list(ctx.saved_tensors)
        inputs = ctx.run_backward(list(map(_plain, gradients)), saved)
        return None, None, None, *inputs, *[None] * len(saved)


class TorchAutograd(Autograd):
    def attach(
        self,
        inputs: Sequence[Tensor],
        forward: Callable[[], list[Tensor]],
        backward: Backward,
        saved: Sequence[Tensor],
    ) -> list[Tensor]:
        if not inputs:  # a rank that only receives must still take part in the backward pass
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            return self.attach([anchor], forward, lambda *given: [*backward(*given), None], saved)
        apply: Any = Collective.apply
        return list(apply(forward, backward, len(inputs), *inputs, *saved))

    def partials(self, op: ReduceOp, tensors: Sequence[Tensor]) -> list[Tensor]:
        if op is ReduceOp.PROD:
            # The product of the others, with no division, so that it is right at zeros.
            one = torch.ones_like(tensors[0])
            before = accumulate(tensors[:-1], torch.mul, initial=one)
            after = [*accumulate(tensors[:0:-1], torch.mul, initial=one)][::-1]
            return [(a * b).conj() for a, b in zip(before, after)]
        with torch.autocast(tensors[0].device.type, enabled=False):  # it refuses other halves
            stacked = torch.stack([tensor.detach() for tensor in tensors])
        extreme = stacked.amin(0) if op is ReduceOp.MIN else stacked.amax(0)
        winners = ((stacked == extreme) | stacked.isnan()).to(stacked.dtype)
        return list(winners / winners.sum(0))
