"""The path of `send` and `recv` on one rank. A message describes itself, so nothing is agreed."""

import contextlib
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from collectives.core.dtypes import Array
from collectives.core.errors import CollectiveError, GradientError
from collectives.core.request import Request
from collectives.core.specs import Device, Tensor, TensorSpec
from collectives.engines.host.engine import host_bytes
from collectives.engines.host.staging import Allocation, Reader
from collectives.groups.algorithms.landing import Landing, Outlet
from collectives.groups.algorithms.mail import Inbox, Message, Packing, post
from collectives.groups.connection import Connection
from collectives.groups.handshake.frames import check_length
from collectives.groups.handshake.headers import Header, write_refusal
from collectives.groups.handshake.offers import CallOptions, DefaultDevice, Given, Offers
from collectives.groups.work_queue import WorkQueues
from collectives.plugins.registry import registry
from collectives.runtime.cache import BoundedCache
from collectives.runtime.tracing import CallRecord, active_traces, record

_SEND, _RECV = CallOptions(Request("send")), CallOptions(Request("recv"))


class _Departure:
    """How the values of one signature are read and packed."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        if any(spec.needs_gradient for spec in specs):
            raise GradientError(
                "x needs a gradient, which cannot come back through a message. Use x.detach() "
                "or torch.no_grad(), or shift, which is differentiable."
            )
        self.packing = Packing(specs)
        sources = [(specs[leaf], specs[leaf].dtype) for leaf in self.packing.tensors]
        self._read = Reader(registry.catalog.backends, sources).read

    def read(self, tensors: Sequence[Tensor]) -> dict[int, Array]:
        leaves = self.packing.tensors
        return dict(zip(leaves, self._read([tensors[leaf] for leaf in leaves])))


class _Arrival:
    """Where the messages of one header go, for the receives of one signature."""

    def __init__(self, given: Given, header: Header, packing: Packing) -> None:
        positions = header.outline.positions if header.outline else [0]
        arriving, backends = [header.specs[leaf] for leaf in positions], registry.wake().backends
        self.landing = landing = Landing(backends, given, header.outline, arriving, in_place=False)
        place_of = dict(zip(positions, landing.places))
        self.tensor_places = [place_of[leaf] for leaf in packing.tensors]
        self.number_places = [place_of[leaf] for leaf in packing.numbers]
        self.slots = Allocation(backends, [landing.specs[at] for at in self.tensor_places]).slots


class _Receipt:
    """One call of `recv`."""

    def __init__(self, given: Given, arrivals: BoundedCache[_Arrival]) -> None:
        self._given, self._arrivals = given, arrivals

    def place(self, message: Message, header: Header) -> dict[int, Array]:
        """Make every check, and give an array to fill for each tensor."""
        given, packing = self._given, message.packing
        arrival = self._arrivals.get(key := (given.offer, message.text))
        if arrival is None:
            arrival = _Arrival(given, header, packing)
            self._arrivals.put(key, arrival, weight=1 + len(header.specs))
        self.landing = landing = arrival.landing
        self._places = arrival.tensor_places
        view = landing.dense_view(given.out) if self._places else None
        self._outlet = outlet = landing.check(given) if view is None else Outlet((), view)
        self._results: list[Any] = [None] * len(landing.specs)
        for place, number in zip(arrival.number_places, message.note.numbers):
            self._results[place] = landing.number(number, place)
        if view is not None:
            self._slots = []
            return {0: view}
        self._slots = arrival.slots(outlet and [outlet.direct[place] for place in self._places])
        return {leaf: array for leaf, (array, _) in zip(packing.tensors, self._slots)}

    def deliver(self) -> Any:
        for place, (_, finish) in zip(self._places, self._slots):
            self._results[place] = finish()
        return self.landing.deliver(self._given, self._outlet, self._results)


class Messages:
    """Its methods are for whoever has the turn of the fitting lane."""

    def __init__(self, connection: Connection, default: DefaultDevice, lanes: WorkQueues) -> None:
        self._connection, self._lanes = connection, lanes
        self._offers = Offers(connection.link.rank, connection.link.size, default)
        self._arrivals: BoundedCache[_Arrival] = BoundedCache()
        self._inboxes: dict[int, Inbox] = {}

    def send(self, x: Any, peer: int, tag: int) -> None:
        start = perf_counter()
        try:
            given = Given(self._offers, _SEND, x, None, True)
            offer = given.offer
            check_length(offer.header, given.note)
            offer.plan = departure = offer.plan or _Departure(offer.specs)
            arrays = departure.read(given.tensors)
        except Exception as error:
            # In the background, so that this rank hears of its mistake at once.
            self._lanes.to(peer).slip_in(self._refusal(peer, tag, write_refusal(error)))
            raise
        post(self._connection, peer, tag, offer.header, given.note, departure.packing, arrays)
        self._record("send", offer.specs, start)

    def _refusal(self, peer: int, tag: int, text: bytes) -> Callable[[], None]:
        def tell() -> None:
            with contextlib.suppress(CollectiveError):
                post(self._connection, peer, tag, text, b"", Packing(()), {})

        return tell

    def recv(self, peer: int, tag: int, device: Device | None, out: Any) -> Any:
        start, terms = perf_counter(), _RECV._replace(device=device) if device else _RECV
        receipt = _Receipt(Given(self._offers, terms, None, out, True), self._arrivals)
        inbox = self._inboxes.get(peer)
        inbox = inbox or self._inboxes.setdefault(peer, Inbox(self._connection, peer))
        inbox.receive(tag, receipt.place)
        result = receipt.deliver()
        self._record("recv", receipt.landing.specs, start)
        return result

    def _record(self, operation: str, specs: Any, start: float) -> None:
        if active_traces.get():
            nbytes, staged = sum(spec.nbytes for spec in specs), host_bytes(specs)
            passed, received = (nbytes, 0) if operation == "send" else (0, nbytes)
            route = "emulated" if staged else "native"
            how = operation, route, self._connection.transport, "messages go through the host"
            record(CallRecord(*how, passed, staged, perf_counter() - start, received))
