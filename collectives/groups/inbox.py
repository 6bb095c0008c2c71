"""Messages on a link: their wire format, and the matching of tags.

The text and the first small leaves travel in one piece, and the other leaves follow in batches.
"""

import struct
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from collectives.core.dtypes import Array, Kind, kind_of
from collectives.core.errors import PeerError
from collectives.core.interrupts import raise_if_interrupt
from collectives.core.specs import Specs, Tree
from collectives.groups.communicator import Communicator
from collectives.groups.handshake.frames import MOST_TEXT
from collectives.groups.handshake.headers import (
    Header,
    InlineScalars,
    Refusal,
    fits_specs,
    kind_part,
    read_header,
    read_scalars,
)
from collectives.groups.handshake.scalars import numbers_among
from collectives.runtime.buckets import BYTE, SMALL_ARRAY, FlatBuffer, batches
from collectives.runtime.cache import BoundedCache
from collectives.transports.wire import MAGIC, reading

T = TypeVar("T")

_PREFIX = struct.Struct(f"<{len(MAGIC)}sqIIQ")  # format, tag; bytes of header, scalars, leaves
TAG_AT, PACKED_AT = len(MAGIC), _PREFIX.size - 8
FIRST_BYTES = 2048  # a receiver must know the length of the first array, so that is fixed
_MOST_PACKED = 4 << 20


class Packing:
    """Which leaves of a message are `numbers` and which `tensors`, and how the latter are batched.

    The batches hold positions among `tensors`. The first travels with the text, and may be empty.
    With `on_devices`, the leaves of the first accelerator are `kept` there if the receiver wants
    them on one too; then only the batches before `kept_from` cross the host.
    """

    def __init__(self, specs: Specs, on_devices: bool = False) -> None:
        self.numbers = numbers_among(specs)
        self.number_specs = [specs[leaf] for leaf in self.numbers]
        self.tensors = sorted(set(range(len(specs))) - set(self.numbers))
        self.specs = [specs[leaf] for leaf in self.tensors]
        sizes = [spec.nbytes for spec in self.specs]
        plain = (i for i, spec in enumerate(self.specs) if kind_of(spec.dtype) is not Kind.RAW)
        devices = {i: self.specs[i].device for i in plain if on_devices and sizes[i]}
        self.device = next((device for device in devices.values() if not device.on_host), None)
        self.kept = [i for i, device in devices.items() if device is self.device]

        def batched(leaves: Iterable[int]) -> list[list[int]]:
            return batches(
                leaves, sizes.__getitem__, most_bytes=_MOST_PACKED, alone_from=SMALL_ARRAY
            )

        self.staged = sorted(set(range(len(sizes))) - set(self.kept))
        found = batched(self.staged)
        first = next((batch for batch in found if sizes[batch[0]] < SMALL_ARRAY), [])
        self.batches = [first, *(batch for batch in found if batch is not first)]
        self.kept_from = len(self.batches)
        self.batches += batched(self.kept)
        self.nbytes = [sum(sizes[i] for i in batch) for batch in self.batches]


def opening(header: bytes) -> bytes:
    """How messages of this header's kind start, but for their tag and their bytes of leaves."""
    return _PREFIX.pack(MAGIC, 0, len(header), 0, 0) + kind_part(header)


def post(
    communicator: Communicator,
    peer: int,
    tag: int,
    header: bytes,
    scalars: bytes,
    packing: Packing,
    arrays: dict[int, Array],
    send_kept: Callable[[], dict[int, Array]] | None = None,
) -> None:
    """Send one message. `arrays` are the tensors that are not kept on a device, by position.

    `send_kept` sends the others, or else gives them as arrays too.
    """
    (first, *others), nbytes = packing.batches[: packing.kept_from], packing.nbytes[0]
    text = _PREFIX.pack(MAGIC, tag, len(header), len(scalars), nbytes) + header + scalars
    body = np.zeros(max(FIRST_BYTES, len(text) + nbytes), BYTE)
    body.data[: len(text)] = text
    FlatBuffer([arrays[i] for i in first], body[len(text) :]).packed()

    def send(array: Array) -> None:
        communicator.link.exchange([(peer, array)], (), communicator.timeout, 1)

    def send_all() -> None:
        send(body[:FIRST_BYTES])
        if body.size > FIRST_BYTES:
            send(body[FIRST_BYTES:])
        for batch in others:
            send(FlatBuffer([arrays[i] for i in batch]).packed())
        if send_kept and (staged := send_kept()):
            for batch in packing.batches[packing.kept_from :]:
                send(FlatBuffer([staged[i] for i in batch]).packed())

    communicator.guarded(send_all, collective=False)


def post_end(communicator: Communicator, peer: int) -> None:
    """Say that no more messages will follow, by one with no header."""
    body = np.zeros(FIRST_BYTES, BYTE)
    body.data[: len(MAGIC)] = MAGIC
    communicator.link.exchange([(peer, body)], (), communicator.timeout, 1)


@dataclass(eq=False, slots=True)
class Message:
    tag: int
    text: bytes  # of the header
    header: Header | Refusal
    scalars: InlineScalars
    packing: Packing
    arrived: list[Array]  # the bytes of the first batches

    @property
    def pending(self) -> bool:
        """Whether batches are still on the link, ahead of any later message."""
        return len(self.arrived) < len(self.packing.batches)


class Destination(NamedTuple):
    """An array to fill for each tensor, by position, and a function that then gives the result.

    `receive_kept` receives those that are kept on a device, or else gives arrays for them too.
    """

    arrays: Mapping[int, Array]
    finish: Callable[[], Tree]
    receive_kept: Callable[[], Mapping[int, Array]] | None = None


Bind = Callable[[Message, Header], Destination]
# The messages that have been read, but not yet received, by sender and tag.
Held = dict[tuple[int, int], deque[Message]]


class Inbox:
    """What one peer sends. There is at most one receive at a time for each tag.

    Whichever of them finds the link free reads the next message. If another waits for that one, it
    takes the large leaves straight into their places; if none does, they are set aside.
    """

    def __init__(self, communicator: Communicator, peer: int, held: Held) -> None:
        self._communicator, self._peer, self._held = communicator, peer, held
        self._contents: BoundedCache[tuple[Header | Refusal, Packing]] = BoundedCache(64)
        self.changed = communicator.queues.scheduler.condition()
        self.posted: Collection[int] = ()
        """The tags of the non-blocking receives that wait for a message."""
        self.reader: threading.Thread | None = None
        """The thread that is waiting on the link for the next message."""
        self._wanted: set[int] = set()  # the tags of the other receives
        self._link_free = True
        self._reader_is_patient = False  # so that those who wait behind it keep their own deadlines
        self._peer_is_done = False
        self._failures: list[Exception] = []  # met on behalf of a posted receive

    def holds(self, tag: int) -> bool:
        return (self._peer, tag) in self._held

    def is_decided(self, tag: int) -> bool:
        """Whether a receive would get its message or its error with no wait for the peer."""
        return self.holds(tag) or self._peer_is_done or self._communicator.ended

    def receive(self, tag: int, bind: Bind, posted: bool) -> Tree:
        """The oldest message with this tag. If `bind` raises, the message stays for another try."""
        if posted and self._failures:
            raise self._failures.pop()
        outcome = self._guarded(lambda: self._receive(tag, bind, posted))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome()

    def await_posted(self) -> int | None:
        """A tag of `posted` that is decided, or None after a message with another."""
        try:
            if not self._communicator.ended:
                self._guarded(lambda: self._advance(self._any_posted_is_decided))
        except Exception as error:
            self._failures.append(error)
        with self.changed:
            return next(filter(self.is_decided, self.posted), None)

    def listen(self, content: Callable[[], bool]) -> None:
        """Read the next message, however late it comes, unless the caller is `content` first."""
        self._guarded(lambda: self._advance(content, patient=True))

    def _any_posted_is_decided(self) -> bool:
        return not self.posted or any(map(self.is_decided, self.posted))

    def _guarded(self, work: Callable[[], T]) -> T:
        try:
            return self._communicator.guarded(work, collective=False)
        except BaseException:
            with self.changed:
                self.changed.notify_all()
            raise

    def _receive(self, tag: int, bind: Bind, posted: bool) -> Exception | Callable[[], Tree]:
        """An error that leaves the ranks in step is returned."""
        communicator = self._communicator
        self._wanted.add(tag)
        while not self.is_decided(tag):
            self._advance(lambda: self.is_decided(tag))
        self._wanted.discard(tag)
        if communicator.ended and not self.holds(tag):
            return communicator.refusal()
        if not self.holds(tag):
            if posted:  # the program may have no more use for it, so the group goes on
                return communicator.explain(communicator.link.departed([self._peer]), False)
            raise communicator.link.departed([self._peer])
        message = self._held[self._peer, tag][0]
        if isinstance(message.header, Refusal):
            self._remove(message)
            return message.header.error(self._peer)
        try:
            targets, finish, receive_kept = bind(message, message.header)
        except Exception as error:
            raise_if_interrupt(error)
            if message.pending:
                self._set_aside(message)
                self._free_link()
            return error
        batches, arrived = message.packing.batches, message.arrived
        for batch, memory in zip(batches, arrived):
            FlatBuffer([targets[i] for i in batch], memory).unpack()
        if message.pending:
            self._fill_all(targets, batches[len(arrived) : message.packing.kept_from])
            if receive_kept and (staged := receive_kept()):
                self._fill_all(staged, batches[message.packing.kept_from :])
            self._free_link()
        self._remove(message)
        return finish

    def _advance(self, decided: Callable[[], bool], patient: bool = False) -> None:
        """Read the next message, unless the caller's wait is `decided` first."""
        communicator = self._communicator
        timeout = None if patient else communicator.timeout
        with self.changed:
            while not self.changed.wait_for(lambda: self._link_free or decided(), timeout):
                # Any other reader has a deadline of its own, if time passes at all.
                if self._reader_is_patient or communicator.queues.scheduler.takes_turns:
                    raise communicator.link.missing([self._peer], timeout)
            if decided():
                return
            self._link_free, self.reader = False, threading.current_thread()
            self._reader_is_patient = patient
        if message := self._read(timeout):
            self._reader_is_patient = False
            expected = message.tag in self._wanted or message.tag in self.posted
            if not expected or self.holds(message.tag):
                self._set_aside(message)
        with self.changed:
            # `holds` takes no lock, so no queue in `_held` may be empty even for a moment.
            if message and self.holds(message.tag):
                self._held[self._peer, message.tag].append(message)
            elif message:
                self._held[self._peer, message.tag] = deque([message])
            self._peer_is_done = message is None
            self._link_free, self.reader = not (message and message.pending), None
            self.changed.notify_all()

    def _remove(self, message: Message) -> None:
        with self.changed:
            if len(self._held[self._peer, message.tag]) > 1:
                self._held[self._peer, message.tag].popleft()
            else:
                del self._held[self._peer, message.tag]

    def _free_link(self) -> None:
        with self.changed:
            self._link_free = True
            self.changed.notify_all()

    def _set_aside(self, message: Message) -> None:
        link, packing = self._communicator.link, message.packing
        for batch in range(len(message.arrived), len(packing.batches)):
            if batch == packing.kept_from:  # nobody has named a device for it yet
                link.device_channel(self._peer, link.rank, None, self._communicator.timeout)
            self._fill(memory := np.empty(packing.nbytes[batch], BYTE))
            message.arrived.append(memory)

    def _fill_all(self, targets: Mapping[int, Array], batches: list[list[int]]) -> None:
        for batch in batches:
            buffer = FlatBuffer([targets[i] for i in batch])
            self._fill(buffer.bytes)
            buffer.unpack()

    def _fill(self, array: Array) -> None:
        self._communicator.link.exchange((), [(self._peer, array)], self._communicator.timeout, 1)

    def _read(self, timeout: float | None) -> Message | None:
        """The start of the next message, or None if the peer will send no more."""
        body, peer = np.empty(FIRST_BYTES, BYTE), self._peer
        try:
            self._communicator.link.exchange((), [(peer, body)], timeout, 1)
        except PeerError as error:
            if error._kind == "left" and error.ranks == (peer,):
                return None
            raise
        magic, tag, header_bytes, scalar_bytes, nbytes = _PREFIX.unpack_from(body.data)
        if magic != MAGIC or header_bytes + scalar_bytes > MOST_TEXT or nbytes > _MOST_PACKED:
            raise PeerError(f"rank {peer} sent a message of another format or version.", [peer])
        if not header_bytes:
            return None
        scalars_at = _PREFIX.size + header_bytes
        start = scalars_at + scalar_bytes
        if start + nbytes > FIRST_BYTES:
            first, body = body, np.empty(start + nbytes, BYTE)
            body[:FIRST_BYTES] = first
            self._fill(body[FIRST_BYTES:])
        text = body[_PREFIX.size : scalars_at].tobytes()
        with reading(peer):
            header, packing = self._contents.get(text) or self._parse(text)
            scalars = read_scalars(body[scalars_at:start].tobytes())
            if not fits_specs(scalars.numbers, packing.number_specs) or nbytes != packing.nbytes[0]:
                raise ValueError("the message does not fit it")
        return Message(tag, text, header, scalars, packing, [body[start:]])

    def _parse(self, text: bytes) -> tuple[Header | Refusal, Packing]:
        header = read_header(text)
        packing = Packing(
            () if isinstance(header, Refusal) else header.specs, self._communicator.on_devices
        )
        self._contents.put(
            text, (header, packing), weight=1 + len(packing.tensors) + len(packing.numbers)
        )
        return header, packing
