"""`UnixAddress`: a Unix socket at a file path, for the processes of one user on Linux."""

import contextlib
import errno
import os
import socket
import stat
import struct
from collections.abc import Iterator
from contextlib import ExitStack

from collectives.core.errors import ArgumentError

_LONGEST_ADDRESS = 107


class UnixAddress:
    """The socket lies beside `path`, or in it if that is a folder. It is valid until `stack` ends.

    A path that starts with a null is abstract, and makes no file.
    """

    def __init__(self, path: str, stack: ExitStack, kind: socket.SocketKind) -> None:
        self._given = self._address = self._path = path
        self._kind = kind
        if not path.startswith("\0"):
            self._path = os.path.join(path, ".sock") if os.path.isdir(path) else f"{path}.sock"
            self._address = self._shortened(self._path, stack)

    @contextlib.contextmanager
    def listening(self, backlog: int) -> Iterator[socket.socket]:
        named = not self._path.startswith("\0")
        with socket.socket(socket.AF_UNIX, self._kind) as listener:
            with self._blaming_the_address():
                if named and self._is_stale():
                    os.unlink(self._path)
                os.fchmod(listener.fileno(), 0o600)
                listener.bind(self._address)
            try:
                listener.listen(backlog)
                yield listener
            finally:
                if named:
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(self._path)

    def reach(self, timeout: float | None) -> socket.socket | None:
        """A connection, or None if nobody listens yet."""
        with self._blaming_the_address(), ExitStack() as attempt:
            host = attempt.enter_context(socket.socket(socket.AF_UNIX, self._kind))
            host.settimeout(timeout)
            with contextlib.suppress(FileNotFoundError, ConnectionError, BlockingIOError):
                host.connect(self._address)
                if not is_ours(host):
                    raise PermissionError("another user is listening there")
                attempt.pop_all()
                return host
        return None

    def _shortened(self, path: str, stack: ExitStack) -> str:
        if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
            return path
        with self._blaming_the_address():
            folder = os.open(os.path.dirname(path), os.O_PATH)
        stack.callback(os.close, folder)
        return f"/proc/self/fd/{folder}/{os.path.basename(path)}"

    @contextlib.contextmanager
    def _blaming_the_address(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ArgumentError(
                f"ranks cannot meet at {self._given!r}: {error}. Pass a path in a folder "
                "that exists, that all can write, and that no other group is meeting at."
            ) from error

    def _is_stale(self) -> bool:
        """Whether a process that was killed while it listened has left its socket here."""
        with socket.socket(socket.AF_UNIX, self._kind) as probe:
            refused = probe.connect_ex(self._address) == errno.ECONNREFUSED
        return refused and stat.S_ISSOCK(os.lstat(self._path).st_mode)


def is_ours(peer: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())
