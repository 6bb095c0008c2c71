"""`Pair`: the group of one trainer rank and one subscriber, and the messages of an update.

    publisher                               subscriber
    rings, on the socket
    offer: push number, version, manifest   ->
                                            <- reads, or nothing if they are as before
    an objection to them, or nothing        ->
    the bytes of the reads                  ->
    the seal: its push still waits          ->
                                            <- the receipt, once every rank's seal has come

Each pair has a communicator of its own, so that its failure ends no other.
"""

import contextlib
import hmac
import os
import secrets
import socket
from concurrent.futures import wait
from pathlib import Path
from typing import Self

import numpy as np

from collectives.core.dtypes import Array
from collectives.core.errors import CollectiveError, MismatchError, PeerError
from collectives.groups.group import Group, communicator_of
from collectives.launcher.joining import meet
from collectives.launcher.select_transport import AUTO
from collectives.plugins.registry import registry
from collectives.plugins.transport import Meeting
from collectives.sync.admission import Address, Connection, listen_at
from collectives.sync.manifest import MOST_TEXT_BYTES
from collectives.sync.threads import in_background
from collectives.sync.transfer import PUBLISHER, SUBSCRIBER, Transfer
from collectives.transports import shm
from collectives.transports.lookup import find_transport
from collectives.transports.wire import expect, reading

MEETING_SECONDS = 20.0  # a subscriber that misses its meeting asks for another
_POLL_SECONDS = 0.05
_RING, GOODBYE = b"!", b"."
_SHM = shm.SharedMemory.name


class Pair:
    def __init__(self, connection: Connection, group: Group, timeout: float | None) -> None:
        self.connection, self.group = connection, group
        self._communicator = communicator_of(group)
        self.manifest = b""
        """The last one that the publisher sent."""
        self.transfer: Transfer | None = None
        try:  # anybody may have come to the meeting
            for rank in SUBSCRIBER, PUBLISHER:
                proof = connection.proof(f"rank {rank} of the pair")
                if rank == group.rank:
                    self.send(proof)
                elif not hmac.compare_digest(self.receive(len(proof)), proof):
                    raise PeerError("a stranger came to the meeting.", [rank])
        except BaseException:
            self.close()
            raise
        group.timeout = timeout

    @classmethod
    def host(
        cls,
        connection: Connection,
        wish: object,
        address: Address,
        transport: str,
        timeout: float | None,
    ) -> Self:
        """The publisher's half of the meeting. `wish` is what the subscriber's `wish` gave."""
        with reading(SUBSCRIBER):
            wanted, machine, on_device = expect(list, wish)
            expect(str, wanted)
        if AUTO not in (transport, wanted) and transport != wanted:
            text = f"the publisher has transport={transport!r}, but a subscriber {wanted!r:.40}."
            connection.tell(error=f"{text} Pass the same to both, or leave it out on one.")
            raise MismatchError(text)
        transport, (host, port) = wanted if transport == AUTO else transport, address
        name = f"collectives-{secrets.token_hex(12)}"
        near = machine == _machine(connection) and not shm.unavailable()
        on_device = on_device and "torch" in registry.wake().backends
        place: Address
        if near and (transport == _SHM or (transport == AUTO and not on_device)):
            place, transport = (f"\0{name}", None), _SHM
        elif port is None and transport in (AUTO, _SHM) and not near:  # as in two containers
            place = os.path.join(os.path.dirname(host), name), None
        else:
            with listen_at(host := "127.0.0.1" if port is None else host, 0) as free:
                place = host, free.getsockname()[1]
        connection.tell(place=place, transport=transport)
        return cls(connection, _meet(connection, place, PUBLISHER, transport), timeout)

    @classmethod
    def join(cls, connection: Connection, timeout: float | None) -> Self:
        """The subscriber's half of the meeting, once it has told its `wish`."""
        with reading(PUBLISHER):
            note = connection.hear()
            if not (error := note.get("error")):
                place, transport = read_address(note["place"]), expect(str, note["transport"])
        if error:
            raise MismatchError(str(error))
        return cls(connection, _meet(connection, place, SUBSCRIBER, transport), timeout)

    @property
    def on_devices(self) -> bool:
        return find_transport(self.group.transport).on_devices

    def ring(self) -> None:
        self.connection.socket.sendall(_RING)

    def hear_ring(self) -> None:
        self.connection.socket.settimeout(self.group.timeout)
        if self.connection.socket.recv(1) != _RING:
            raise ConnectionResetError("the publisher hung up")

    def send(self, text: bytes) -> None:
        self._pass(np.array([len(text)], "<u8").view(np.uint8), sending=True)
        self._pass(np.frombuffer(text, np.uint8), sending=True)

    def receive(self, most: int = MOST_TEXT_BYTES) -> bytes:
        """Unlike `Group.recv`, it refuses a length before it makes room for it."""
        length = np.zeros(1, "<u8")
        self._pass(length.view(np.uint8), sending=False)
        if length[0] > most:
            text = f"a message of {length[0]:,} bytes is past the limit of {most:,}."
            raise PeerError(text, [1 - self.group.rank])
        self._pass(data := np.empty(int(length[0]), np.uint8), sending=False)
        return data.tobytes()

    def _pass(self, data: Array, sending: bool) -> None:
        link = self._communicator.link
        for start in range(0, data.size, link.round_bytes):
            parcels = [(1 - link.rank, data[start : start + link.round_bytes])]
            sends, receives = (parcels, []) if sending else ([], parcels)
            link.exchange(sends, receives, self.group.timeout)

    def close(self) -> None:
        """From any thread. A wait on the group then raises, at both ends."""
        self.connection.hang_up()
        self._communicator.close()
        with contextlib.suppress(CollectiveError):
            self.group.close()


def wish(connection: Connection, transport: str, on_device: bool) -> list[object]:
    """What a publisher must know of a subscriber to choose their transport."""
    return [transport, _machine(connection), on_device]


def read_address(told: object) -> Address:
    host, port = expect(list, told)
    return expect(str, host), None if port is None else range(1 << 16)[expect(int, port)]


def _machine(connection: Connection) -> str:
    """Equal at both ends only if they are of one user, kernel and network namespace."""
    stream = connection.socket
    with contextlib.suppress(OSError):
        if stream.family == socket.AF_UNIX or stream.getsockname()[0] == stream.getpeername()[0]:
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            place = f"{boot} {os.stat('/proc/self/ns/net').st_ino} {os.geteuid()}"
            return connection.proof(f"{place} {shm.unavailable()}").hex()
    return secrets.token_hex(8)


def _meet(connection: Connection, place: Address, rank: int, transport: str) -> Group:
    """A meeting cannot be cut short, so it is left to itself if the other end hangs up."""
    meeting = in_background(lambda: meet(Meeting(rank, 2, MEETING_SECONDS, *place), transport))
    while not wait([meeting], _POLL_SECONDS).done:
        if connection.has_spoken():  # which is never before the proofs, unless to leave
            meeting.add_done_callback(lambda done: done.exception() or done.result().close())
            raise ConnectionResetError("the other end hung up")
    return meeting.result()
