"""`Pair`: the group of one trainer rank and one subscriber, and the messages of an update.

    publisher                               subscriber
    notification, on the socket             ->
    offer: push number, version, manifest   ->
                                            <- reads, or nothing if they are as before
    a refusal of them, or nothing           ->
    the bytes of the reads                  ->
    commit: its push still waits            ->
                                            <- acknowledgement, once every rank has committed

Each pair has a communicator of its own, so that its failure ends no other.
"""

import contextlib
import hmac
import os
import secrets
import socket
import time
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, Self

import numpy as np

from collectives.core.dtypes import Array
from collectives.core.errors import CollectiveError, MismatchError, PeerError, UnsupportedError
from collectives.groups.group import Group, communicator_of
from collectives.launcher.joining import meet, parse_transport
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
_NOTIFICATION, GOODBYE = b"!", b"."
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
        preferences: object,
        address: Address,
        transport: str,
        timeout: float | None,
    ) -> Self:
        """The publisher's half of the meeting. `preferences` are the subscriber's."""
        with reading(SUBSCRIBER):
            wanted, machine, on_device = expect(list, preferences)
            expect(str, wanted)
        try:
            place, transport = _choose(connection, address, transport, wanted, machine, on_device)
            connection.send_json(place=place, transport=transport)
            return cls(connection, _meet(connection, place, PUBLISHER, transport), timeout)
        except (UnsupportedError, MismatchError) as error:  # which another try would not mend
            connection.send_json(error=f"{error!s:.2000}")
            raise

    @classmethod
    def join(cls, connection: Connection, timeout: float | None) -> Self:
        """The subscriber's half of the meeting, once it has sent its preferences."""
        message = _receive_reply(connection)
        with reading(PUBLISHER):
            place, transport = read_address(message["place"]), expect(str, message["transport"])
        try:
            return cls(connection, _meet(connection, place, SUBSCRIBER, transport), timeout)
        except ConnectionResetError:
            connection.deadline = time.monotonic() + 1
            _receive_reply(connection)  # the publisher may have said why
            raise

    @property
    def on_devices(self) -> bool:
        return find_transport(self.group.transport).on_devices

    def notify(self) -> None:
        self.connection.socket.sendall(_NOTIFICATION)

    def receive_notification(self) -> None:
        self.connection.socket.settimeout(self.group.timeout)
        if self.connection.socket.recv(1) != _NOTIFICATION:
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


def transport_preferences(connection: Connection, transport: str, on_device: bool) -> list[object]:
    """What a publisher must know of a subscriber to choose their transport."""
    return [transport, _machine(connection), on_device]


def read_address(told: object) -> Address:
    host, port = expect(list, told)
    return expect(str, host), None if port is None else range(1 << 16)[expect(int, port)]


def _receive_reply(connection: Connection) -> Any:
    with reading(PUBLISHER):
        error = (message := connection.receive_json()).get("error")
    if error:
        raise MismatchError(f"the publisher cannot link to this subscriber: {error}")
    return message


def _choose(
    connection: Connection, address: Address, ours: str, theirs: str, machine: object, gpu: object
) -> tuple[Address, str]:
    """Where a pair meets, and on which transport. `shm` needs no torch, if it meets by itself."""
    if AUTO not in (ours, theirs) and ours != theirs:
        raise MismatchError(
            f"it has transport={ours!r}, but the subscriber has {theirs!r:.40}. Pass the same to "
            "both, or leave it out on one."
        )
    transport, (host, port) = parse_transport(theirs) if ours == AUTO else ours, address
    name = f"collectives-{secrets.token_hex(12)}"
    near = machine == _machine(connection) and not shm.unavailable()
    may_be_nccl = gpu and "torch" in registry.wake().backends
    if near and (transport == _SHM or (transport == AUTO and not may_be_nccl)):
        return (f"\0{name}", None), _SHM
    if port is None and not near and transport in (AUTO, _SHM):  # as in two containers
        folder = host if os.path.isdir(host) else os.path.dirname(host)
        return (os.path.join(folder, name), None), transport
    with listen_at(host := "127.0.0.1" if port is None else host, 0) as free:
        return (host, free.getsockname()[1]), transport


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
        if connection.is_readable():  # before the proofs, that can only be its leaving
            meeting.add_done_callback(_close_unused)
            raise ConnectionResetError("the other end hung up")
    return meeting.result()


def _close_unused(meeting: Future[Group]) -> None:
    if not meeting.exception():
        meeting.result().close()
