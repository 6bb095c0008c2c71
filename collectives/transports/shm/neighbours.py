"""A rank's mailbox, and its way into those of the other ranks.

The mailbox is a socket that only its rank holds. Its other end, which all hold, hangs up when that
process is gone, however it went; and it carries the segments of subgroups, and the datagrams of the
side channel.
"""

import contextlib
import os
import select
import socket
import threading
import weakref
from collections.abc import Callable, Iterable

from collectives.core.errors import UnsupportedError
from collectives.plugins.transport import SideChannel

TOO_MANY_FILES = (
    "this process has too many open files. Close the groups that are done with, or raise the "
    "limit, as with ulimit -n."
)
_PATIENCE_MS = 20


def mailbox() -> tuple[socket.socket, socket.socket]:
    """The end to keep, and the end for everybody else."""
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


class Neighbours:
    """All the links of a rank share this. Ranks here are world ranks."""

    def __init__(self, inbox: socket.socket, descriptors: list[int]) -> None:
        self._inbox = inbox
        kind = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
        self._others = [socket.socket(socket.AF_UNIX, kind, 0, each) for each in descriptors]
        self._arrived: dict[bytes, int] = {}
        self._deliver: Callable[[bytes], None] | None = None
        self._out_of_files = False
        self._lock = threading.Lock()
        self.close = weakref.finalize(self, _close, [inbox, *self._others], self._arrived)
        self.close.atexit = False  # handlers that run at exit may still make calls

    def socket_of(self, rank: int) -> int:
        """The descriptor that hangs up when that rank is gone."""
        return self._others[rank].fileno()

    def gone(self, rank: int) -> bool:
        return has_hung_up(self._others[rank])

    def post(self, rank: int, name: bytes, descriptor: int) -> bool:
        """Whether the descriptor is now in that rank's mailbox."""
        try:
            if _is_ready(self._others[rank], select.POLLOUT, _PATIENCE_MS):
                return bool(socket.send_fds(self._others[rank], [name], [descriptor]))
        except (BlockingIOError, ConnectionError):
            pass
        return False

    def has(self, name: bytes) -> bool:
        """Whether a descriptor of that name has come, after a short wait."""
        with self._lock:
            if name not in self._arrived:
                self._read(_PATIENCE_MS)
            if self._out_of_files:
                self._out_of_files = False
                raise UnsupportedError(TOO_MANY_FILES)
            return name in self._arrived

    def take(self, name: bytes) -> int:
        return self._arrived.pop(name)

    def tell(self, rank: int, datagram: bytes) -> None:
        with contextlib.suppress(OSError):  # its mailbox is full, or it is gone
            self._others[rank].send(datagram, socket.MSG_NOSIGNAL)

    def listen(self, deliver: Callable[[bytes], None]) -> None:
        """Pass on the datagrams that come, until `hang_up`."""
        self._deliver = deliver
        while _is_ready(self._inbox, select.POLLIN, -1) and not has_hung_up(self._inbox):
            with self._lock:
                self._read(0)
        self._deliver = None

    def hang_up(self) -> None:
        self._inbox.shutdown(socket.SHUT_RDWR)

    def _read(self, milliseconds: int) -> None:
        if not _is_ready(self._inbox, select.POLLIN, milliseconds):
            return
        try:
            message, descriptors = receive(self._inbox, 1)
        except UnsupportedError:  # for the thread that waits for the descriptor
            self._out_of_files = True
            return
        if descriptors:
            self._arrived[message] = descriptors[0]
        elif self._deliver:
            self._deliver(message)


class MailboxChannel(SideChannel):
    def __init__(self, neighbours: Neighbours, deliver: Callable[[bytes], None]) -> None:
        self._neighbours, name = neighbours, "collectives-status"
        self._thread = threading.Thread(None, neighbours.listen, name, [deliver], daemon=True)
        self._thread.start()

    def send(self, peer: int, datagram: bytes) -> None:
        self._neighbours.tell(peer, datagram)

    def close(self) -> None:
        self._neighbours.hang_up()
        if self._thread is not threading.current_thread():
            self._thread.join()


def receive(source: socket.socket, most_descriptors: int) -> tuple[bytes, list[int]]:
    message, descriptors, flags, _ = socket.recv_fds(source, 1 << 16, most_descriptors)
    if flags & socket.MSG_CTRUNC and len(descriptors) < most_descriptors:
        for descriptor in descriptors:
            os.close(descriptor)
        raise UnsupportedError(TOO_MANY_FILES)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return message, descriptors


def has_hung_up(end: socket.socket) -> bool:
    return _is_ready(end, select.POLLHUP, 0)


def _is_ready(end: socket.socket, event: int, milliseconds: int) -> bool:
    poll = select.poll()
    poll.register(end, event)
    return bool(poll.poll(milliseconds))


def _close(ends: Iterable[socket.socket], arrived: dict[bytes, int]) -> None:
    for end in ends:
        end.close()
    while arrived:
        os.close(arrived.popitem()[1])
