"""How ranks find each other through one of torch's stores.

A store's own waits hear no Ctrl-C and name nobody, so these poll.
"""

import contextlib
import math
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeAlias

from torch.distributed import DistError, Store, TCPStore

from collectives import ArgumentError, Link, MismatchError, PeerError

# Takes this rank's text, and gives every rank's. All ranks call it.
Gather: TypeAlias = Callable[[bytes], list[bytes]]

_REQUEST_TIMEOUT = timedelta(seconds=10)


class RollCall:
    """A `Gather` through a store, which may hold the keys of earlier meetings and of restarts.

    So rank 0 draws a token, and hands it to each rank in answer to a number that the rank drew.
    """

    def __init__(
        self, reach: Callable[[], Store | None], rank: int, size: int, timeout: float | None
    ) -> None:
        """`reach` gives the store, or None while nobody serves it."""
        self._reach, self._rank, self._size, self._timeout = reach, rank, size, timeout
        self._deadline = time.monotonic() + (timeout or math.inf)
        self._rounds = 0
        self.store: Store
        self.token = secrets.token_hex(8)
        if rank == 0:
            self.store = reach()  # type: ignore[assignment]
        else:
            self._ask_for_token()

    def __call__(self, text: bytes) -> list[bytes]:
        self._rounds += 1
        store = self.store
        keys = [f"collectives/{self.token}/{self._rounds}/{rank}" for rank in range(self._size)]
        absent = [rank for rank in range(self._size) if rank != self._rank]
        try:
            store.set(keys[self._rank], text)  # type: ignore[arg-type]
            for _ in self._polls():
                absent = [rank for rank in absent if not store.check([keys[rank]])]
                if not absent:
                    return [store.get(key) for key in keys]
                if self._rank == 0:
                    self._answer(absent)
        except DistError:
            others = [rank for rank in absent if rank]
            raise PeerError(
                "rank 0 gave up the meeting" + f" before ranks {others} came" * bool(others) + ".",
                others or [0],
            ) from None
        raise Link.missing(absent, self._timeout)

    def _answer(self, ranks: list[int]) -> None:
        for question in (f"collectives/question/{rank}" for rank in ranks):
            if self.store.check([question]):
                key = f"collectives/answer/{self.store.get(question).hex()}"
                if not self.store.check([key]):
                    self.store.set(key, f"{self.token} {self._size}")

    def _ask_for_token(self) -> None:
        number = secrets.token_hex(8)
        key, store = f"collectives/answer/{number.encode().hex()}", None
        for _ in self._polls():
            try:
                if store is None and (store := self._reach()) is not None:
                    store.set(f"collectives/question/{self._rank}", number)
                if store is not None and store.check([key]):
                    self.store, (self.token, size) = store, store.get(key).decode().split()
                    return self._check_seat(int(size))
            except DistError:  # it was an earlier meeting's, which has ended
                store = None
        raise Link.missing([0], self._timeout)

    def _check_seat(self, size: int) -> None:
        if size != self._size:
            raise MismatchError(
                f"rank {self._rank} passed size={self._size}, but rank 0 passed size={size}."
            )
        if self.store.add(f"collectives/{self.token}/seat/{self._rank}", 1) > 1:
            raise MismatchError(f"two processes passed rank={self._rank}. Give each its own.")

    def _polls(self) -> Iterator[None]:
        pause = 0.001
        yield
        while time.monotonic() < self._deadline:
            time.sleep(pause)
            pause = min(1.5 * pause, 0.1)
            yield


class GatheringStore(Store):
    """What gloo needs of a store, where each rank sets its address and then reads the others'.

    With it, a subgroup meets over its parent's connections, and no server need outlive a meeting.
    """

    def __init__(self, gather: Gather) -> None:
        super().__init__()
        self._gather: Gather | None = gather
        self._values: dict[str, bytes] = {}

    def release(self) -> None:
        self._gather = None

    def set(self, key: str, value: Any) -> None:
        assert self._gather
        for entry in self._gather(key.encode() + b"\0" + value):
            name, _, content = entry.partition(b"\0")
            self._values[name.decode()] = content

    def get(self, key: str) -> bytes:
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """Every rank's keys came with this rank's `set`."""


def serve(host: str, port: int) -> Store:
    """A store that listens at this address alone. Left to itself, it would listen on all."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise ArgumentError(
            f"rank 0 cannot listen at {host}:{port}: {error}. Name a free port, on an address of "
            "rank 0's machine."
        ) from None
    return TCPStore(
        str(address[0]),
        port,
        is_master=True,
        timeout=_REQUEST_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def dial(host: str, port: int) -> Store | None:
    with contextlib.suppress(OSError):  # the store's own retries are slow, and fill the log
        with socket.create_connection((host, port), timeout=2) as probe:
            address = probe.getpeername()[0]
        return TCPStore(address, port, timeout=_REQUEST_TIMEOUT)
    return None


def address_towards(host: str, port: int) -> str:
    """This machine's address on the route to `host`. No packet is sent."""
    family, kind, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
