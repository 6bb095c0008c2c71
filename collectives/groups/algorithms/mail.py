"""Messages on a link: the text and the small leaves in one piece, then each large leaf alone."""

import struct
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from collectives.core.dtypes import Array
from collectives.core.errors import PeerError
from collectives.core.specs import TensorSpec
from collectives.groups.algorithms.parcels import BYTE, SMALL_LEAF, Parcel, copy
from collectives.groups.connection import Connection
from collectives.groups.handshake.frames import MOST_TEXT
from collectives.groups.handshake.headers import (
    Header,
    Note,
    Refusal,
    read_header,
    read_note,
)
from collectives.groups.handshake.offers import numbers_among
from collectives.runtime.cache import BoundedCache
from collectives.transports.wire import MAGIC, reading

_PREFIX = struct.Struct(f"<{len(MAGIC)}sqIIQ")  # format, tag; lengths of header, note, small leaves
_FIRST_BYTES = 2048  # a receiver must know the length of the first array, so that is fixed
_MOST_PACKED = 4 << 20


class Packing:
    """Which leaves of a message travel in its note, which are packed, and which follow alone."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self.specs, self.numbers = specs, numbers_among(specs)
        self.packed: dict[int, int] = {}  # with the offset of each
        self.alone: list[int] = []
        self.packed_bytes = 0
        self.tensors = sorted(set(range(len(specs))) - set(self.numbers))
        for leaf in self.tensors:
            nbytes = specs[leaf].nbytes
            if nbytes == 0 or (nbytes < SMALL_LEAF and self.packed_bytes < _MOST_PACKED):
                self.packed[leaf] = self.packed_bytes
                self.packed_bytes += nbytes
            else:
                self.alone.append(leaf)

    def views(self, body: Array, start: int) -> dict[int, Array]:
        """The packed leaves, which begin at `start`."""
        return {
            leaf: np.ndarray(self.specs[leaf].shape, self.specs[leaf].dtype, body, start + offset)
            for leaf, offset in self.packed.items()
        }


def post(
    connection: Connection,
    peer: int,
    tag: int,
    header: bytes,
    note: bytes,
    packing: Packing,
    arrays: Mapping[int, Array],
) -> None:
    text = _PREFIX.pack(MAGIC, tag, len(header), len(note), packing.packed_bytes) + header + note
    body = np.zeros(max(_FIRST_BYTES, len(text) + packing.packed_bytes), BYTE)
    body.data[: len(text)] = text
    for leaf, view in packing.views(body, len(text)).items():
        view[...] = arrays[leaf]

    def send(array: Array) -> None:
        connection.link.exchange([(peer, array)], (), connection.timeout, 1)

    def send_all() -> None:
        send(body[:_FIRST_BYTES])
        if body.size > _FIRST_BYTES:
            send(body[_FIRST_BYTES:])
        for leaf in packing.alone:
            send(Parcel([arrays[leaf]]).packed())

    connection.in_step(send_all)


@dataclass(eq=False, slots=True)
class Message:
    tag: int
    text: bytes  # of the header
    header: Header | Refusal
    note: Note
    packing: Packing
    arrays: dict[int, Array]  # the leaves that have arrived
    pending: Sequence[int]  # those that are still on the link, ahead of any later message


Place = Callable[[Message, Header], Mapping[int, Array]]


class Inbox:
    """What one peer sends. There is at most one receive at a time for each tag.

    Whichever of them finds the link free reads the next message. If another waits for that one, it
    takes the large leaves straight into their places; if none does, they are set aside.
    """

    def __init__(self, connection: Connection, peer: int) -> None:
        self._connection, self._peer = connection, peer
        self._contents: BoundedCache[tuple[Header | Refusal, Packing]] = BoundedCache(64)
        self._changed = threading.Condition()
        self._held: dict[int, deque[Message]] = {}
        self._wanted: set[int] = set()
        self._link_free = True

    def receive(self, tag: int, place: Place) -> None:
        """Put the tensors of the oldest message with this tag in the arrays that `place` gives.

        If `place` raises, the message stays for a receive with better arguments.
        """
        try:
            error = self._connection.in_step(lambda: self._receive(tag, place))
        except BaseException:
            with self._changed:
                self._changed.notify_all()
            raise
        if error is not None:
            raise error

    def _receive(self, tag: int, place: Place) -> Exception | None:
        """An error that leaves the ranks in step is returned."""
        message = self._await(tag)
        if message is None:
            return self._connection.refusal()
        if isinstance(message.header, Refusal):
            self._remove(message)
            return message.header.error(self._peer)
        try:
            targets = place(message, message.header)
        except Exception as error:
            self._take_claimed(message, self._room_for(message))
            return error
        for leaf, array in message.arrays.items():
            copy(targets[leaf], array)
        self._take_claimed(message, targets)
        self._remove(message)
        return None

    def _await(self, tag: int) -> Message | None:
        while True:
            with self._changed:
                while tag not in self._held:
                    if self._connection.ended:
                        return None
                    self._wanted.add(tag)
                    if self._link_free:
                        break
                    self._changed.wait()  # whoever has the link has a deadline
                else:
                    return self._held[tag][0]
                self._link_free = False
            message = self._read()
            if message.tag not in self._wanted:
                self._take_in(message, self._room_for(message))
            with self._changed:
                self._wanted.discard(message.tag)
                self._held.setdefault(message.tag, deque()).append(message)
                self._link_free = not message.pending
                self._changed.notify_all()

    def _remove(self, message: Message) -> None:
        with self._changed:
            self._held[message.tag].popleft()
            if not self._held[message.tag]:
                del self._held[message.tag]

    def _take_claimed(self, message: Message, targets: Mapping[int, Array]) -> None:
        if message.pending:
            self._take_in(message, targets)
            with self._changed:
                self._link_free = True
                self._changed.notify_all()

    @staticmethod
    def _room_for(message: Message) -> dict[int, Array]:
        specs = message.packing.specs
        return {leaf: np.empty(specs[leaf].shape, specs[leaf].dtype) for leaf in message.pending}

    def _take_in(self, message: Message, targets: Mapping[int, Array]) -> None:
        for leaf in message.pending:
            parcel = Parcel([targets[leaf]])
            self._fill(parcel.bytes)
            parcel.unpack()
            message.arrays[leaf] = targets[leaf]
        message.pending = ()

    def _fill(self, array: Array) -> None:
        self._connection.link.exchange((), [(self._peer, array)], self._connection.timeout, 1)

    def _read(self) -> Message:
        body, peer = np.empty(_FIRST_BYTES, BYTE), self._peer
        self._fill(body)
        magic, tag, header_bytes, note_bytes, nbytes = _PREFIX.unpack_from(body.data)
        if magic != MAGIC or header_bytes + note_bytes > MOST_TEXT or nbytes > 2 * _MOST_PACKED:
            raise PeerError(f"rank {peer} sent a message of another format or version.", [peer])
        note_at = _PREFIX.size + header_bytes
        start = note_at + note_bytes
        if start + nbytes > _FIRST_BYTES:
            first, body = body, np.empty(start + nbytes, BYTE)
            body[:_FIRST_BYTES] = first
            self._fill(body[_FIRST_BYTES:])
        text = body[_PREFIX.size : note_at].tobytes()
        with reading(peer):
            header, packing = self._contents.get(text) or self._parse(text)
            note = read_note(body[note_at:start].tobytes())
            if len(note.numbers) != len(packing.numbers) or nbytes != packing.packed_bytes:
                raise ValueError("the message does not fit it")
        return Message(tag, text, header, note, packing, packing.views(body, start), packing.alone)

    def _parse(self, text: bytes) -> tuple[Header | Refusal, Packing]:
        header = read_header(text)
        packing = Packing(() if isinstance(header, Refusal) else header.specs)
        self._contents.put(text, (header, packing), weight=1 + len(packing.specs))
        return header, packing
