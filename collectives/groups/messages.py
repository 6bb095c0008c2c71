"""`send` and `recv` on one rank. A message describes itself, so there is no handshake."""

import contextlib
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from collectives.core.errors import CollectiveError
from collectives.core.numbers import PYTHON
from collectives.core.request import Request
from collectives.core.specs import Device, Specs, Tree
from collectives.groups import inbox
from collectives.groups.any_source import AnySource
from collectives.groups.communicator import Communicator
from collectives.groups.handshake.descriptions import Descriptions
from collectives.groups.handshake.frames import check_length
from collectives.groups.handshake.headers import Header, write_refusal
from collectives.groups.inbox import Destination, Held, Inbox, Message, Packing, post
from collectives.groups.message_plans import RecvPlan, SendPlan
from collectives.groups.receives import Matcher, ReceiveQueue
from collectives.groups.work_queue import WorkQueue
from collectives.runtime import replay
from collectives.runtime.buckets import SMALL_ARRAY
from collectives.runtime.cache import BoundedCache
from collectives.runtime.invocation import CallOptions, Invocation
from collectives.runtime.plan import Explanation, Step
from collectives.runtime.replay import Miss, Pattern, key_of, pattern_of, require, result_guards
from collectives.runtime.tracing import active_traces, record
from collectives.transports.wire import HasMailboxes

_Replay = Callable[[Tree, object, object], Tree]  # gives the result, or a `Miss`
_STAGED = (
    "the two ends are not on devices that the transport links, or no recv had named the "
    "message's source and tag when it came"
)
_SEND, _RECV = CallOptions(Request("send")), CallOptions(Request("recv"))


class MessageKind(NamedTuple):
    """What native/messages.cpp needs. `value` is the pattern of `x`, or of `out`."""

    value: Pattern
    result: Pattern
    opening: bytes
    checks: tuple[Callable[[], bool], ...]
    tag_at: int = inbox.TAG_AT
    packed_at: int = inbox.PACKED_AT
    first_bytes: int = inbox.FIRST_BYTES
    alone_from: int = SMALL_ARRAY


def _offer(
    replays: Any,
    header: bytes,
    value: Tree,
    specs: Specs,
    targets: Specs,
    checks: tuple[Callable[[], bool], ...],
) -> None:
    """Record a message of one tensor, if the replay can take such."""
    with contextlib.suppress(replay.Unreplayable):
        require(specs[0].device is not PYTHON and len(header) < inbox.FIRST_BYTES // 2)
        pattern, opening = pattern_of(value, None, specs), inbox.opening(header)
        result = pattern_of(targets or None, None, targets, result=True)
        key = opening, key_of(pattern), specs[0].device
        replays.add(key, MessageKind(pattern, result, opening, checks))


class Messages:
    """One rank's messages in one group. Call its methods in their turn on the fitting queue."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._describe = Descriptions(communicator.link.rank, communicator.link.size).describe
        self._send_plans: BoundedCache[SendPlan] = BoundedCache()
        self._recv_plans: BoundedCache[RecvPlan] = BoundedCache()
        self._matchers: dict[int, Matcher] = {}
        self._held: Held = {}
        self._any_source = AnySource(communicator, self._queue_from)
        self._sends = self._recvs = None
        self._ring_bytes = 0
        self.replay_send: _Replay = lambda x, peer, tag: Miss.DECLINED
        self.replay_recv: _Replay = lambda out, peer, tag: Miss.DECLINED
        if replay.native and isinstance(link := communicator.link, HasMailboxes):
            queues, make = communicator.queues, replay.native.MessageReplays
            busy = queues.inside, queues.unheard, queues.unawaited
            self._ring_bytes = link.box_bytes * link.box_count
            sent, come = link.outboxes, link.inboxes
            self._sends = make(sent.next_box, sent.advance, link.box_bytes, link.box_count, busy)
            reading = *busy, self._held, self._any_source.listeners
            self._recvs = make(come.next_box, come.advance, link.box_bytes, link.box_count, reading)
            self.replay_send, self.replay_recv = self._sends.send, self._recvs.recv

    def send(
        self, x: Tree, peer: int, tag: int, check: Callable[[], None] | None, new: bool = False
    ) -> None:
        """An error before the message leaves, from `check` too, is sent in its place.

        A message of a kind that is `new` to the replay is recorded for it.
        """
        communicator = self._communicator
        try:
            if check:
                check()
            invocation, description = self._describe(_SEND, x, None, communicator.world.device)
            scalars = description.scalars(invocation) if description.has_scalars else b""
            check_length(description.header, scalars)
            if (plan := self._send_plans.get(description)) is None:
                plan = SendPlan(communicator, invocation.specs)
                self._send_plans.put(description, plan, weight=1 + len(invocation.specs))
            arrays, send_kept = plan.bind(invocation, peer)
        except Exception as error:
            # In the background, so that this rank hears of its mistake at once.
            communicator.queues.to(peer).run_after_current(
                self._refusal(peer, tag, write_refusal(error))
            )
            raise
        post(communicator, peer, tag, description.header, scalars, plan.packing, arrays, send_kept)
        if invocation.staged or active_traces.get():
            self._record(invocation, invocation.specs)
        if (
            new
            and not (invocation.forest or invocation.weak)
            and invocation.specs[0].nbytes < self._ring_bytes
        ):
            _offer(self._sends, description.header, x, invocation.specs, (), ())

    def _refusal(self, peer: int, tag: int, text: bytes) -> Callable[[], None]:
        def tell() -> None:
            with contextlib.suppress(CollectiveError):
                post(self._communicator, peer, tag, text, b"", Packing(()), {})

        return tell

    def queue_from(self, peer: int | None, tag: int) -> WorkQueue:
        return self._any_source.queue(tag) if peer is None else self._queue_from(peer, tag)

    def _queue_from(self, peer: int, tag: int) -> ReceiveQueue:
        communicator = self._communicator

        def make() -> ReceiveQueue:
            if peer not in self._matchers:
                self._matchers[peer] = Matcher(communicator, Inbox(communicator, peer, self._held))
            return ReceiveQueue(communicator, self._matchers[peer], tag)

        return communicator.queues.named((peer, tag), make)

    def recv(
        self,
        peer: int | None,
        tag: int,
        device: Device | None,
        out: Tree,
        posted: bool,
        new: bool = False,
    ) -> tuple[Tree, int]:
        """The value and its sender. `new` is as in `send`."""
        if peer is None:
            from_peer = partial(self.recv, tag=tag, device=device, out=out, posted=posted)
            return self._any_source.receive(tag, from_peer, posted)
        options = _RECV._replace(device=device) if device else _RECV
        invocation, description = self._describe(
            options, None, out, self._communicator.home(device, self._communicator.world.device)
        )
        plan: RecvPlan | None = None

        def bind(message: Message, header: Header) -> Destination:
            nonlocal plan
            if (plan := self._recv_plans.get(key := (description, message.text))) is None:
                plan = RecvPlan(self._communicator, invocation, description, header, message)
                self._recv_plans.put(key, plan, weight=1 + len(header.specs))
            return plan.bind(invocation, message, peer)

        result = self._matchers[peer].inbox.receive(tag, bind, posted)
        if plan and posted and self._communicator.on_devices:  # any stream may take the result
            for its in {spec.device for spec in plan.layout.targets if not spec.device.on_host}:
                plan.layout.backends[its.backend].synchronize(its)
        if plan and (invocation.staged or active_traces.get()):
            self._record(invocation, plan.layout.targets)
        if new and plan and plan.plain and plan.layout.targets[0].nbytes < self._ring_bytes // 2:
            world, default = self._communicator.world, description.device
            checks = result_guards(plan.layout.targets, invocation.described_out[1])
            checks += (lambda: world.device is default,) * (out is None)
            _offer(self._recvs, plan.text, out, plan.layout.targets, plan.layout.targets, checks)
        return result, peer

    def _record(self, invocation: Invocation, specs: Specs) -> None:
        name, transport = invocation.options.request.operation, self._communicator.transport
        nbytes, staged = sum(spec.nbytes for spec in specs), invocation.staged
        reason = "messages go through the host"
        if self._communicator.on_devices and not all(spec.device.on_host for spec in specs):
            reason = _STAGED if staged else "the transport links the two devices"
            self._communicator.note_staging(name, staged, reason)
        step = Step(name, transport, reason, staged)
        how = Explanation(
            name, "emulated" if staged else "native", None, transport, step.detail, (step,)
        )
        passed, received = (nbytes, 0) if name == "send" else (0, nbytes)
        record(how, passed, received, perf_counter() - invocation.started)
