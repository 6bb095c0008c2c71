"""The sockets at which a publisher admits subscribers, and the proof that both know the token.

No name or weight travels here. Once a pair has met in a group, its socket only tells the subscriber
that a version is waiting, and either side that the other has gone.
"""

import contextlib
import hmac
import json
import os
import secrets
import selectors
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeAlias

from collectives.core.errors import ArgumentError, MismatchError, UnsupportedError
from collectives.launcher.addresses import parse_address
from collectives.transports.shm.sockets import UnixAddress

Address: TypeAlias = tuple[str, int | None]  # a host and a port, or a path and None

ADMISSION_SECONDS = 10.0
MOST_CALLERS = 256  # that have not yet proved the token. One more ends the oldest.
_GREETING = b"collectives.sync 1\n"
_NONCE_BYTES = _PROOF_BYTES = 32
_MOST_JSON_BYTES = 1 << 20
# So that the loss of a whole machine, which closes no socket, is noticed within a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4}
_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def parse_sync_address(address: object) -> Address:
    if not isinstance(address, str | os.PathLike):
        raise UnsupportedError(f"address must be 'host:port' or a file path, but is {address!r}.")
    host, port = parse_address(address)
    if port is None and sys.platform != "linux":
        raise UnsupportedError("a file path serves as an address only on Linux. Use 'host:port'.")
    return host, port


def parse_token(token: object) -> bytes:
    """The key for the proofs, which is empty if there is no token."""
    if token is None:
        return b""
    if not isinstance(token, str | bytes) or not token:
        raise UnsupportedError("token must be None, or a string or bytes that are not empty.")
    return hmac.digest(token.encode() if isinstance(token, str) else token, _GREETING, "sha256")


class Connection:
    """A stream between a trainer rank and a subscriber. Its methods raise `OSError`.

    `secret` is known only to its two ends, once they have proved the token.
    """

    def __init__(self, stream: socket.socket) -> None:
        self.socket, self.secret = stream, b""
        self.deadline = time.monotonic() + ADMISSION_SECONDS
        _sockets.add(stream)
        stream.settimeout(ADMISSION_SECONDS)
        if stream.family != socket.AF_UNIX:
            with contextlib.suppress(OSError):  # it may have been reset already
                stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name, value in _KEEPALIVE.items() if sys.platform == "linux" else ():
                    stream.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def admit(self, key: bytes) -> None:
        """The publisher's half. The caller proves first, so a stranger gets nothing to guess at."""
        if self._read(len(_GREETING)) != _GREETING:
            raise ConnectionRefusedError("it is no subscriber of this version of collectives")
        theirs, ours = self._read(_NONCE_BYTES), secrets.token_bytes(_NONCE_BYTES)
        self.socket.sendall(_GREETING + ours)
        self.secret = hmac.digest(key, theirs + ours, "sha256")
        if not hmac.compare_digest(self._read(_PROOF_BYTES), self.proof("subscriber")):
            self.socket.sendall(bytes(_PROOF_BYTES))
            raise PermissionError("its token differs")
        self.socket.sendall(self.proof("publisher"))

    def authenticate(self, key: bytes) -> None:
        """The subscriber's half."""
        ours = secrets.token_bytes(_NONCE_BYTES)
        self.socket.sendall(_GREETING + ours)
        if self._read(len(_GREETING)) != _GREETING:
            raise MismatchError(
                "what listens there is no Publisher of this version of collectives."
            )
        self.secret = hmac.digest(key, ours + self._read(_NONCE_BYTES), "sha256")
        self.socket.sendall(self.proof("subscriber"))
        if not hmac.compare_digest(self._read(_PROOF_BYTES), self.proof("publisher")):
            raise MismatchError("the publisher has another token. Pass the same token= to both.")

    def proof(self, purpose: str) -> bytes:
        return hmac.digest(self.secret, purpose.encode(), "sha256")

    def send_json(self, **message: object) -> None:
        text = json.dumps(message).encode()
        self.socket.sendall(len(text).to_bytes(4, "little") + text)

    def receive_json(self) -> Any:
        """What the other end sent, for use in a `reading` block."""
        if (length := int.from_bytes(self._read(4), "little")) > _MOST_JSON_BYTES:
            raise ValueError(f"a message of {length:,} bytes is too long")
        return json.loads(self._read(length))

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            if (left := self.deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            self.socket.settimeout(left)
            if not (more := self.socket.recv(count - len(data))):
                raise ConnectionResetError("the other end hung up")
            data += more
        return bytes(data)

    def is_readable(self) -> bool:
        """Whether the other end has sent something or hung up, or this one has been closed."""
        try:
            return bool(readable([self.socket], 0))
        except (OSError, ValueError):
            return True

    def hang_up(self) -> None:
        """From any thread. It wakes those that wait, at both ends."""
        _shut_down(self.socket)

    def close(self) -> None:
        self.hang_up()
        self.socket.close()


def dial(address: Address) -> Connection:
    host, port = address
    if port is not None:
        return Connection(socket.create_connection((host, port), ADMISSION_SECONDS))
    with ExitStack() as stack:
        if stream := UnixAddress(host, stack, socket.SOCK_STREAM).reach(ADMISSION_SECONDS):
            return Connection(stream)
    raise ConnectionRefusedError("nobody listens there")


class Listener:
    """Listens at `address`, where a port of 0 is any that is free."""

    def __init__(self, address: Address) -> None:
        host, port = address
        with ExitStack() as stack:
            if port is None:
                listening = UnixAddress(host, stack, socket.SOCK_STREAM).listening(MOST_CALLERS)
                self._socket = stack.enter_context(listening)
            else:
                self._socket = stack.enter_context(listen_at(host, port))
                address = self._socket.getsockname()[:2]
            self._woken, self._waker = map(stack.enter_context, socket.socketpair())
            self._stack = stack.pop_all()
        _sockets.update((self._socket, self._woken, self._waker))
        self.address = address
        self._callers: dict[Connection, None] = {}
        self._thread: threading.Thread | None = None

    def start(
        self, key: bytes, serve: Callable[[Connection], None], refused: Callable[[str], None]
    ) -> None:
        """Have `serve` called with each caller that proves `key`, on a thread of its own."""

        def admit(caller: Connection) -> None:
            with caller.socket:
                try:
                    caller.admit(key)
                except PermissionError as error:
                    return refused(str(error))
                except OSError:
                    return None
                finally:
                    self._callers.pop(caller, None)
                return serve(caller)

        def accept() -> None:
            while self._woken not in readable([self._socket, self._woken], None):
                try:
                    caller = Connection(self._socket.accept()[0])
                except OSError:  # it has gone, or this process has too many files for now
                    time.sleep(0.01)
                    continue
                self._callers[caller] = None
                for oldest in list(self._callers)[:-MOST_CALLERS]:
                    oldest.hang_up()
                threading.Thread(None, admit, "collectives-sync", [caller], daemon=True).start()

        self._socket.setblocking(False)
        self._thread = threading.Thread(None, accept, "collectives-sync", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if self._thread:
            self._waker.send(b"!")
            self._thread.join()
        _shut_down(self._socket)  # a child that was just forked may still share it
        self._stack.close()
        for caller in list(self._callers):
            caller.hang_up()


def listen_at(host: str, port: int) -> socket.socket:
    try:
        family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(place, family=family, backlog=MOST_CALLERS)
    except OSError as error:
        raise ArgumentError(
            f"the publisher cannot listen at {host}:{port}: {error}. Name a free port, on an "
            "address of its rank 0's machine."
        ) from None


def readable(streams: list[socket.socket], seconds: float | None) -> list[socket.socket]:
    with selectors.DefaultSelector() as selector:
        for stream in streams:
            selector.register(stream, selectors.EVENT_READ, stream)
        return [key.data for key, _ in selector.select(seconds)]


def _shut_down(stream: socket.socket) -> None:
    with contextlib.suppress(OSError):
        stream.shutdown(socket.SHUT_RDWR)


def _disown() -> None:
    """A forked child must not keep its parent's port taken, nor its parent looking alive."""
    for stream in list(_sockets):
        stream.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
