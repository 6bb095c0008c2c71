"""A rank's mailbox, and its way into those of the other ranks.

The mailbox is a socket that only its rank holds. Its other end, which all hold, hangs up when that
process is gone, however it went; and it carries the segments of subgroups.
"""

import os
import select
import socket
import threading
import weakref
from collections.abc import Iterable

from collectives.core.errors import UnsupportedError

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
            while name not in self._arrived and _is_ready(self._inbox, select.POLLIN, _PATIENCE_MS):
                its_name, descriptors = receive(self._inbox, 1)
                self._arrived[its_name] = descriptors[0]
            return name in self._arrived

    def take(self, name: bytes) -> int:
        return self._arrived.pop(name)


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
