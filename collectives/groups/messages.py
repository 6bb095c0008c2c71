"""`send` and `recv`. A message is its header, note and small leaves, then each large leaf."""

import contextlib
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from collectives.calls.cache import BoundedCache
from collectives.calls.tracing import CallRecord, active_traces, record
from collectives.core.dtypes import Array
from collectives.core.errors import CollectiveError, GradientError, PeerError
from collectives.core.specs import TensorSpec
from collectives.engines.host.engine import host_bytes
from collectives.engines.host.staging import Allocation, Reader
from collectives.groups.agreeing.frames import MAGIC, MOST_TEXT, check_length
from collectives.groups.agreeing.headers import (
    Header,
    Note,
    Refusal,
    read_header,
    read_note,
    reading,
    write_refusal,
)
from collectives.groups.agreeing.offers import DefaultDevice, Given, Offers, Terms, numbers_among
from collectives.groups.connection import Connection
from collectives.groups.lanes import Lane
from collectives.groups.moving.landing import Landing, Outlet
from collectives.groups.moving.parcels import BYTE, SMALL_LEAF, Parcel, copy
from collectives.plugins.registry import registry

_PREFIX = struct.Struct(f"<{len(MAGIC)}sqIIQ")  # format, tag; lengths of header, note, small leaves
_FIRST_BYTES = 2048  # a receiver must know the length of the first array, so that is fixed
_MOST_PACKED = 4 << 20


@dataclass(eq=False)
class _Message:
    tag: int
    text: bytes
    header: Header | Refusal
    note: Note
    arrays: dict[int, Array]  # the leaves that have arrived
    pending: dict[int, TensorSpec]  # the large ones that are still to come


def _partition(specs: tuple[TensorSpec, ...]) -> tuple[list[int], list[int]]:
    """The leaves that are packed behind the header, and those that follow it one by one."""
    packed, alone, held, numbers = [], [], 0, set(numbers_among(specs))
    for index, spec in enumerate(specs):
        if index in numbers:
            continue
        if spec.nbytes == 0 or (spec.nbytes < SMALL_LEAF and held < _MOST_PACKED):
            packed.append(index)
            held += spec.nbytes
        else:
            alone.append(index)
    return packed, alone


class Messages:
    """Each peer and direction has a lane, so a send that waits holds up no other call."""

    def __init__(self, connection: Connection, default: DefaultDevice) -> None:
        self._connection, self._link = connection, connection.link
        self._offers = Offers(self._link.rank, self._link.size, default)
        self._landings: BoundedCache[tuple[Landing, Allocation, list[int]]] = BoundedCache()
        self._waiting: dict[int, list[_Message]] = {}  # that came before their recv, by sender
        self._lock = threading.Lock()
        self.lanes: dict[tuple[str, int], Lane] = {}
        self.refusals: set[object] = set()
        """The futures of refusals on their way, which nobody need wait for."""

    def lane(self, direction: str, peer: int) -> Lane:
        with self._lock:
            return self.lanes.get((direction, peer)) or self.lanes.setdefault(
                (direction, peer), Lane()
            )

    def send(self, terms: Callable[[], Terms], x: Any, peer: int, tag: int) -> None:
        start = perf_counter()
        try:
            given = Given(self._offers, terms(), x, None, True)
            offer, (packed, alone) = given.offer, _partition(given.offer.specs)
            check_length(offer.header, given.note)
            if any(spec.needs_gradient for spec in offer.specs):
                raise GradientError(
                    "x needs a gradient, which cannot come back through a message. Use x.detach() "
                    "or torch.no_grad(), or shift, which is differentiable."
                )
            leaves = [(offer.specs[i], offer.specs[i].dtype) for i in packed + alone]
            read = Reader(registry.catalog.backends, leaves).read
            arrays = read([given.tensors[i] for i in packed + alone])
        except Exception as error:
            self._send_refusal(peer, tag, write_refusal(error))
            raise
        self._write(peer, tag, offer.header, given.note, arrays, len(packed))
        self._record("send", offer.specs, start)

    def _send_refusal(self, peer: int, tag: int, text: bytes) -> None:
        """In the background, so that a sender who waits hears of its mistake at once."""
        lane, write = self.lane("send", peer), partial(self._write, peer, tag, text, b"", [], 0)
        if lane.is_own_thread():  # it must not fall behind the messages that were sent after it
            with contextlib.suppress(CollectiveError):
                write()
            return
        future = lane.submit(write)
        self.refusals.add(future)
        future.add_done_callback(self.refusals.discard)

    def _write(
        self, peer: int, tag: int, header: bytes, note: bytes, arrays: list[Array], packed: int
    ) -> None:
        nbytes = sum(array.nbytes for array in arrays[:packed])
        text = _PREFIX.pack(MAGIC, tag, len(header), len(note), nbytes) + header + note
        body = np.zeros(max(_FIRST_BYTES, len(text) + nbytes), BYTE)
        body.data[: len(text)] = text
        Parcel(arrays[:packed], body[len(text) :]).packed()

        def write() -> None:
            self._move(body[:_FIRST_BYTES], to=peer)
            self._move(body[_FIRST_BYTES:], to=peer)
            for array in arrays[packed:]:
                self._move(Parcel([array]).packed(), to=peer)

        self._connection.in_step(write)

    def recv(self, terms: Callable[[], Terms], out: Any, peer: int, tag: int) -> Any:
        start = perf_counter()
        given = Given(self._offers, terms(), None, out, True)
        waiting = self._waiting.setdefault(peer, [])
        message = next((each for each in waiting if each.tag == tag), None)
        while message is None or message.tag != tag:
            if message:
                self._hold(message, peer)
            message = self._connection.in_step(lambda: self._read(peer))
            waiting.append(message)
        header = message.header
        if isinstance(header, Refusal):
            waiting.remove(message)
            raise header.error(peer)
        try:
            landing, allocation, leaves = self._landing(given, message.text, header)
            view = landing.dense_view(out) if leaves else None
            outlet = landing.check(given) if view is None else Outlet((out,), view)
            places = [landing.places[k] for k in leaves]
            slots = allocation.slots(outlet and [outlet.direct[place] for place in places])
        except Exception:
            self._hold(message, peer)  # so that a recv with the right arguments still finds it
            raise
        waiting.remove(message)

        positions = header.outline.positions if header.outline else [0]
        targets = {positions[k]: array for k, (array, _) in zip(leaves, slots)}
        for index, array in message.arrays.items():
            copy(targets[index], array)
        self._connection.in_step(
            lambda: self._fill([targets[index] for index in message.pending], peer)
        )
        results = {place: finish() for place, (_, finish) in zip(places, slots)}
        numbers = dict(zip(numbers_among(header.specs), message.note.numbers))
        for position, place in zip(positions, landing.places):
            if position in numbers:
                results[place] = landing.number(numbers[position], place)
        self._record("recv", landing.specs, start)
        return landing.deliver(given, outlet, [results[place] for place in sorted(results)])

    def _landing(
        self, given: Given, text: bytes, header: Header
    ) -> tuple[Landing, Allocation, list[int]]:
        found = self._landings.get((given.offer, text))
        if found is None:
            positions = header.outline.positions if header.outline else [0]
            arriving, backends = [header.specs[i] for i in positions], registry.wake().backends
            landing = Landing(backends, given, header.outline, arriving, in_place=False)
            leaves = sorted(set(range(len(arriving))) - set(numbers_among(arriving)))
            specs = [landing.specs[landing.places[k]] for k in leaves]
            found = landing, Allocation(backends, specs), leaves
            self._landings.put((given.offer, text), found, weight=1 + len(arriving))
        return found

    def _read(self, peer: int) -> _Message:
        first = np.empty(_FIRST_BYTES, BYTE)
        self._move(first, source=peer)
        magic, tag, header_bytes, note_bytes, nbytes = _PREFIX.unpack_from(first.data)
        if magic != MAGIC or header_bytes + note_bytes > MOST_TEXT or nbytes > 2 * _MOST_PACKED:
            raise PeerError(f"rank {peer} sent a message of another format or version.", [peer])
        offset = _PREFIX.size + header_bytes + note_bytes
        body = np.empty(max(_FIRST_BYTES, offset + nbytes), BYTE)
        body[:_FIRST_BYTES] = first
        self._move(body[_FIRST_BYTES:], source=peer)
        text = body[_PREFIX.size : offset].tobytes()
        with reading(peer):
            header, note = read_header(text[:header_bytes]), read_note(text[header_bytes:])
            specs = () if isinstance(header, Refusal) else header.specs
            if len(note.numbers) != len(numbers_among(specs)):
                raise ValueError("its note does not fit it")
            (packed, alone), arrays = _partition(specs), {}
            for index in packed:
                arrays[index] = np.ndarray(specs[index].shape, specs[index].dtype, body, offset)
                offset += specs[index].nbytes
        pending = {index: specs[index] for index in alone}
        return _Message(tag, text[:header_bytes], header, note, arrays, pending)

    def _hold(self, message: _Message, peer: int) -> None:
        """Take in the rest of a message that has no place yet, to get at what is behind it."""

        def take_in() -> None:
            arrays = {i: np.empty(spec.shape, spec.dtype) for i, spec in message.pending.items()}
            self._fill(list(arrays.values()), peer)
            message.arrays, message.pending = message.arrays | arrays, {}

        self._connection.in_step(take_in)

    def _fill(self, arrays: list[Array], peer: int) -> None:
        for array in arrays:
            parcel = Parcel([array])
            self._move(parcel.bytes, source=peer)
            parcel.unpack()

    def _move(self, array: Array, to: int | None = None, source: int | None = None) -> None:
        if array.size:
            sends, receives = ([] if peer is None else [(peer, array)] for peer in (to, source))
            self._link.exchange(sends, receives, self._connection.timeout, 1)

    def _record(self, operation: str, specs: Any, start: float) -> None:
        if active_traces.get():
            nbytes, staged = sum(spec.nbytes for spec in specs), host_bytes(specs)
            passed, received = (nbytes, 0) if operation == "send" else (0, nbytes)
            route = "emulated" if staged else "native"
            how = operation, route, self._connection.transport, "messages go through the host"
            record(CallRecord(*how, passed, staged, perf_counter() - start, received))
