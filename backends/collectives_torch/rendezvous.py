"""How ranks find each other through one of torch's stores.

A store's own waits name nobody, so these poll. Its requests hear no Ctrl-C, and wait for ever for a
server that has stopped, so a thread makes them.
"""

import contextlib
import math
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Self, TypeAlias

from torch.distributed import DistError, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from collectives import ArgumentError, Link, MismatchError, PeerError
from collectives_torch.waiting import LONGEST, supervised

# Takes this rank's text, and gives every rank's. All ranks call it.
Gather: TypeAlias = Callable[[bytes], list[bytes]]

_DIAL_TIMEOUT = timedelta(seconds=10)  # of one attempt, of which there are as many as time allows
_LONGEST_PAUSE, _GRACE_SECONDS = 0.1, 3.0
_TICKETS, _NOTICE = "collectives/tickets", "collectives/notice"


class RollCall:
    """A `Gather` through a store, which may hold the keys of earlier meetings and of restarts.

    So this meeting's keys go under a token that rank 0 draws. Each other rank takes a ticket, and
    believes only a notice of the token that rank 0 posted after that ticket was taken.
    """

    store: Store
    """This meeting's part of the store, until the `with` block ends."""

    def __init__(
        self, reach: Callable[[], Store], rank: int, size: int, timeout: float | None
    ) -> None:
        """`reach` gives the store. Off rank 0, it is tried until rank 0 serves one."""
        self.rank, self.size, self.timeout = rank, size, timeout
        self._reach = reach
        self._deadline = time.monotonic() + (timeout or math.inf)
        self._rounds, self._stopped = 0, False

    def __enter__(self) -> Self:
        if self.rank == 0:
            self._token, self._whole = secrets.token_hex(8), self._reach()
            self.store = PrefixStore(f"collectives/{self._token}", self._whole)
        else:
            supervised(self._take_seat, self._check_deadline, self._stop)
        return self

    def __exit__(self, *error: object) -> None:
        """Free rank 0's port, which a traceback would otherwise hold."""
        self._stop()
        vars(self).pop("_whole", None)
        del self.store

    def __call__(self, text: bytes) -> list[bytes]:
        return supervised(lambda: self._gather(text), self._check_deadline, self._stop)

    def _check_deadline(self) -> None:
        if time.monotonic() > self._deadline + _GRACE_SECONDS:
            raise PeerError(
                f"what listens at rank 0's address did not answer within {self.timeout:g} s. "
                "Either rank 0 has stopped, or another program has that port.",
                [0],
            )

    def _stop(self) -> None:
        self._stopped = True

    def _gather(self, text: bytes) -> list[bytes]:
        self._rounds += 1
        keys = [f"{self._rounds}/{rank}" for rank in range(self.size)]
        absent = [rank for rank in range(self.size) if rank != self.rank]
        try:
            self.store.set(keys[self.rank], text)  # type: ignore[arg-type]
            for _ in self._polls():
                absent = [rank for rank in absent if not self.store.check([keys[rank]])]
                if not absent:
                    return [self.store.get(key) for key in keys]
                self._hear_complaint()
                if self.rank == 0:
                    tickets = self._whole.add(_TICKETS, 0)
                    self._whole.set(_NOTICE, f"{self._token} {self.size} {tickets}")
        except DistError:
            others = [rank for rank in absent if rank]
            raise PeerError(
                "rank 0 gave up the meeting" + f" before ranks {others} came" * bool(others) + ".",
                others or [0],
            ) from None
        raise Link.missing(absent, self.timeout)

    def _take_seat(self) -> None:
        self.store, size, claims = self._await_notice()
        if size != self.size:
            complaint = f"rank {self.rank} passed size={self.size}, but rank 0 passed size={size}."
        elif claims > 1:
            complaint = f"two processes passed rank={self.rank}. Give each a rank of its own."
        else:
            return
        with contextlib.suppress(DistError):
            self.store.set("complaint", complaint)
        raise MismatchError(complaint)

    def _await_notice(self) -> tuple[Store, int, int]:
        """This meeting's part of the store, rank 0's size, and how many have claimed this rank."""
        store, problem = None, ""
        for _ in self._polls():
            try:
                if store is None:
                    store, problem = self._reach(), ""
                    ticket = store.add(_TICKETS, 1)
                if store.check([_NOTICE]):
                    token, size, tickets = store.get(_NOTICE).decode().split()
                    if int(tickets) >= ticket:
                        part = PrefixStore(f"collectives/{token}", store)
                        return part, int(size), part.add(f"seat/{self.rank}", 1)
            except (OSError, RuntimeError) as error:  # none is served yet, or one has just ended
                store, problem = None, f" The last attempt: {error}".splitlines()[0]
        raise PeerError(f"{Link.missing([0], self.timeout)}{problem}", [0])

    def _hear_complaint(self) -> None:
        if self.store.check(["complaint"]):
            if self.rank == 0:
                time.sleep(5 * _LONGEST_PAUSE)  # the store ends with it, and others have to read
            raise MismatchError(self.store.get("complaint").decode(errors="replace"))

    def _polls(self) -> Iterator[None]:
        pause = 0.001
        yield
        while time.monotonic() < self._deadline and not self._stopped:
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
            yield


def serve(host: str, port: int, timeout: float | None) -> Store:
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
        timeout=_store_timeout(timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def serve_as_torch_does(host: str, port: int, timeout: float | None) -> Store:
    """On every interface, so that `init_process_group` shares the server, before or after."""
    try:
        limit = _store_timeout(timeout)
        return TCPStore(host, port, None, True, limit, wait_for_workers=False, multi_tenant=True)
    except DistError as error:
        raise ArgumentError(
            f"rank 0 cannot serve at {host}:{port}: {str(error).splitlines()[0]}. Set MASTER_PORT "
            "to a free port, and MASTER_ADDR to an address of rank 0's machine."
        ) from None


def dial(host: str, port: int, timeout: float | None) -> Store:
    try:  # the store's own retries are slow, and fill the log
        with socket.create_connection((host, port), timeout=2) as probe:
            address = probe.getpeername()[0]
    except OSError as error:
        raise OSError(f"nobody answers at {host}:{port} ({error}).") from None
    store = TCPStore(address, port, timeout=_DIAL_TIMEOUT)
    store.set_timeout(_store_timeout(timeout))
    return store


def _store_timeout(timeout: float | None) -> timedelta:
    """No shorter than the user's: NCCL's ranks wait for each other in the store."""
    return max(_DIAL_TIMEOUT, min(timedelta(seconds=timeout) if timeout else LONGEST, LONGEST))


def address_towards(host: str, port: int) -> str:
    """This machine's address on the route to `host`. No packet is sent."""
    family, kind, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
