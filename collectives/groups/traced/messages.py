"""`send`, `recv` and `barrier` as traced operations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from collectives.core.dtypes import Array
from collectives.core.errors import GradientError
from collectives.core.request import Request
from collectives.core.specs import Specs, Tensor
from collectives.groups.messages import Messages
from collectives.groups.traced.values import Context, Leaves, named_errors, number_spec
from collectives.plugins.transforms import TracedCall
from collectives.runtime.invocation import CallOptions


@dataclass(frozen=True, eq=False)
class _Message(TracedCall):
    """`value` is what is sent, or a template of what is received."""

    context: Context
    messages: Messages
    value: Leaves
    peers: tuple[int, ...]
    tag: int

    @property
    def in_thread(self) -> bool:  # type: ignore[override]
        return self.context.communicator.in_thread

    def batched(self, size: int, mapped: Sequence[bool]) -> tuple[TracedCall, int]:
        return replace(self, value=self.value.batched(size)), len(mapped)


class TracedSend(_Message):
    results = ()

    def run(self, operands: Sequence[Array], results: Sequence[Array]) -> None:
        communicator, (peer,) = self.context.communicator, self.peers
        entry = communicator.recorder.begin_at(self.context.site, communicator, "send", self.peers)
        x = self.value.with_operands(operands)
        with named_errors("send"):
            communicator.queues.to(peer).run(entry, self.messages.send, x, peer, self.tag, None)

    def jvp(
        self, operands: Sequence[Tensor], tangents: Sequence[Tensor | None]
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        raise GradientError(
            "x needs a gradient, which cannot come back through a message. Use "
            "jax.lax.stop_gradient(x), or shift, which is differentiable."
        )


class TracedRecv(_Message):
    """Its operands are not read. Its last result is the sender."""

    @property
    def results(self) -> Specs:  # type: ignore[override]
        return *self.value.specs, number_spec(int)

    def run(self, operands: Sequence[Array], results: Sequence[Array]) -> None:
        communicator, value, tag = self.context.communicator, self.value, self.tag
        entry = communicator.recorder.begin_at(self.context.site, communicator, "recv", self.peers)
        peer = None if self.peers[1:] else self.peers[0]
        recv = partial(self.messages.recv, peer, tag, None, value.as_out(results), False)
        with named_errors("recv"):
            received, results[-1][...] = self.messages.queue_from(peer, tag).run(entry, recv)
        value.store_numbers(received, results)

    def jvp(
        self, operands: Sequence[Tensor], tangents: Sequence[Tensor | None]
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        return self.context.transforms.bind(self, operands), [None] * len(self.results)


class TracedBarrier(TracedCall):
    results = ()

    def __init__(self, context: Context) -> None:
        self._context, self.in_thread = context, context.communicator.in_thread

    def run(self, operands: Sequence[Array], results: Sequence[Array]) -> None:
        communicator, *_, site = self._context
        with named_errors("barrier"):
            communicator.call("barrier", lambda: CallOptions(Request("barrier")), site=site)
