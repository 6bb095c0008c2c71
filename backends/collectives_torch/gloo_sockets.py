"""The sockets under a gloo link, and a UDP socket beside them for hang reports."""

import array
import contextlib
import hmac
import json
import os
import secrets
import socket
import stat
import threading
from collections.abc import Callable

from collectives import PeerError, SideChannel
from collectives_torch.rendezvous import Gather

_MOST_PORTS = 1 << 16
_BUFFER_BYTES = 1 << 20  # for the answers of all ranks at once


def _open_sockets() -> dict[int, int]:
    """The inode of each socket of this process, by its descriptor."""
    found = {}
    for descriptor in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ()):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found[descriptor] = status.st_ino
    return found


class Connections:
    """gloo's sockets, which it does not tell: those that appear at both ends while it connects."""

    host: str | None = None
    """This rank's address on them."""

    def __init__(self) -> None:
        self._before = set(_open_sockets().items())
        self._inodes: dict[int, int] = {}

    def find(self, gather: Gather) -> None:
        """Once the ranks are connected. All call this."""
        ends, new = {}, _open_sockets().items() - self._before
        for descriptor, inode in new:
            with contextlib.suppress(OSError):
                each = socket.socket(fileno=descriptor)
                try:
                    if each.family in (socket.AF_INET, socket.AF_INET6):
                        ends[descriptor, inode] = each.getsockname(), each.getpeername()
                finally:
                    each.detach()
        told = gather(array.array("H", {ours[1] for ours, _ in ends.values()}).tobytes())
        ports = {port for text in told for port in array.array("H", text[: len(text) // 2 * 2])}
        for (descriptor, inode), (ours, theirs) in ends.items():
            if theirs[1] in ports:
                self._inodes[descriptor], self.host = inode, ours[0]
        self._before.clear()

    def drop(self) -> None:
        """In a forked child, whose copies would keep the connections of a dead parent open."""
        for descriptor, inode in self._inodes.items():
            with contextlib.suppress(OSError), open(os.devnull) as nothing:
                if os.fstat(descriptor).st_ino == inode:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)


class UdpChannel(SideChannel):
    """A datagram counts only if it starts with the token that its receiver gave the ranks."""

    def __init__(self, host: str | None, gather: Gather, deliver: Callable[[bytes], None]) -> None:
        family = socket.AF_INET6 if ":" in (host or "") else socket.AF_INET
        self._socket, self._token = socket.socket(family, socket.SOCK_DGRAM), secrets.token_hex(16)
        self._open = True
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(self._socket)
            for option in socket.SO_RCVBUF, socket.SO_SNDBUF:
                self._socket.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)
            self._socket.bind((host or "127.0.0.1", 0))
            own = json.dumps([*self._socket.getsockname()[:2], self._token]).encode()
            self._peers = [_read_peer(text, rank) for rank, text in enumerate(gather(own))]
            on_failure.pop_all()
        name = "collectives-status"
        self._thread = threading.Thread(None, self._listen, name, [deliver], daemon=True)
        self._thread.start()

    def send(self, peer: int, datagram: bytes) -> None:
        address, token = self._peers[peer]
        with contextlib.suppress(OSError):
            self._socket.sendto(token + datagram, socket.MSG_DONTWAIT, address)

    def close(self) -> None:
        self._open = False
        with contextlib.suppress(OSError):  # Linux wakes the thread even so
            self._socket.shutdown(socket.SHUT_RD)
        with contextlib.suppress(OSError):
            self._socket.sendto(b"", socket.MSG_DONTWAIT, self._socket.getsockname())
        self._thread.join(1)

    def _listen(self, deliver: Callable[[bytes], None]) -> None:
        token = self._token.encode()
        with self._socket:
            while self._open:
                datagram = self._socket.recv(1 << 16)
                if hmac.compare_digest(datagram[: len(token)], token):
                    deliver(datagram[len(token) :])


def _read_peer(text: bytes, rank: int) -> tuple[tuple[str, int], bytes]:
    try:
        host, port, token = json.loads(text)
        socket.getaddrinfo(host, port, flags=socket.AI_NUMERICHOST)  # so no name is ever looked up
        return (str(host), range(_MOST_PORTS)[port]), token.encode()
    except (ValueError, TypeError, LookupError, AttributeError, OSError):
        raise PeerError(f"rank {rank} introduced itself in another format.", [rank]) from None
