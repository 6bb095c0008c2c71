"""`Membership`: a subscriber's pairs with the ranks of one publisher, from joining to leaving."""

import contextlib
import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import partial
from typing import TypeVar

from collectives.core.errors import PeerError
from collectives.core.interrupts import raise_if_interrupt
from collectives.sync.admission import Address, Connection, dial, readable
from collectives.sync.pair import GOODBYE, Pair, read_address, transport_preferences
from collectives.sync.threads import in_background
from collectives.sync.transfer import PUBLISHER
from collectives.transports.wire import expect, reading

T = TypeVar("T")

_MOST_THREADS = 8  # that talk to the trainer's ranks at once
_LONGEST_PAUSE, _CLOSING_SECONDS = 0.2, 5.0


class Lost(Exception):
    """The pairs broke before anything was written."""


@contextlib.contextmanager
def unless_lost() -> Iterator[None]:
    try:
        yield
    except (OSError, PeerError) as error:
        raise_if_interrupt(error)
        raise Lost from error


class Membership:
    """It joins in the background, and tries again until it has a pair for every rank."""

    def __init__(
        self, address: Address, key: bytes, timeout: float | None, transport: str, on_gpu: bool
    ) -> None:
        self._key, self._timeout, self._transport, self._on_gpu = key, timeout, transport, on_gpu
        self.pairs: list[Pair] = []
        self.number = 0
        """Tells this subscriber from the others, alike on all ranks."""
        self.problem = ""
        """Why the last attempt to join failed."""
        self._ended, self._lock = threading.Event(), threading.Lock()
        self._held: list[Connection | Pair] = []
        self._joining = in_background(partial(self._join, address))

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    def is_notified(self, seconds: float) -> bool:
        """Whether a rank has a version, or has hung up. It raises what joining cannot get past."""
        if not wait([self._joining], seconds).done:
            return False
        if error := self._joining.exception():
            self.leave(error)
            raise error
        try:
            return bool(readable([pair.connection.socket for pair in self.pairs], seconds))
        except (OSError, ValueError) as error:  # another thread has closed them
            raise_if_interrupt(error)
            raise Lost from error

    def on_all(self, work: Callable[[T], object], items: Sequence[T]) -> None:
        """Do `work` for each rank's item. After one error, the others end before it is raised."""
        if len(items) == 1:
            work(items[0])
            return
        shares = [items[first::_MOST_THREADS] for first in range(min(len(items), _MOST_THREADS))]
        futures: list[Future[object]] = []
        try:
            for share in shares:
                futures.append(in_background(partial(list, map(work, share))))
            wait(futures, None, FIRST_EXCEPTION)
            if failed := [each for each in futures if each.done() and each.exception()]:
                failed.pop().result()
        except BaseException as error:
            self._disconnect(error)
            wait(futures)  # they may be writing
            futures, failed = [], []  # which would make a cycle with the error's frames
            raise

    def leave(self, cause: BaseException | None) -> None:
        """From any thread. The publisher logs the `cause`."""
        self._ended.set()
        self._disconnect(cause)

    def wait_until_gone(self) -> None:
        wait([self._joining], _CLOSING_SECONDS)

    def _join(self, address: Address) -> None:
        pause = 0.005
        while not self.ended:
            try:
                self.pairs = self._attempt(address)
                return
            except (OSError, PeerError) as error:
                self._disconnect(error)
                self.problem = str(error).rstrip(".") or type(error).__name__
            except BaseException as error:
                self._disconnect(error)
                raise
            self._ended.wait(pause := min(2 * pause, _LONGEST_PAUSE))

    def _attempt(self, address: Address) -> list[Pair]:
        self.number, pairs = secrets.randbits(62), dict[int, Pair]()
        name = f"{socket.gethostname()}, process {os.getpid()}"
        first, publisher, addresses = self._reach(address)

        def join(rank: int) -> None:
            connection, its, _ = self._reach(addresses[rank]) if rank else (first, publisher, [])
            if its != publisher:
                raise ConnectionRefusedError(f"another publisher is at the address of rank {rank}")
            preferences = transport_preferences(connection, self._transport, self._on_gpu)
            connection.send_json(number=self.number, name=name, preferences=preferences)
            pairs[rank] = pair = Pair.join(connection, self._timeout)
            self._hold(pair)

        self.on_all(join, range(max(1, len(addresses))))
        return [pairs[rank] for rank in range(len(pairs))]

    def _reach(self, address: Address) -> tuple[Connection, str, list[Address]]:
        """A proven connection, with the publisher's name and, from rank 0, its ranks' addresses."""
        self._hold(connection := dial(address))
        connection.authenticate(self._key)
        with reading(PUBLISHER):
            message = connection.receive_json()
            addresses = list(map(read_address, message["addresses"]))
            return connection, expect(str, message["publisher"]), addresses

    def _hold(self, item: Connection | Pair) -> None:
        with self._lock:
            self._held.append(item)
        if self.ended:
            self._disconnect(None)
            raise ConnectionAbortedError("the subscriber has left")

    def _disconnect(self, cause: BaseException | None) -> None:
        with self._lock:
            held, self._held = self._held, []
        words = f"{type(cause).__name__}: {cause!s:.500}" if cause else ""
        for pair in (each for each in held if isinstance(each, Pair)):
            with contextlib.suppress(OSError):
                pair.connection.socket.send(GOODBYE + words.encode(errors="replace"))
        for each in reversed(held):
            each.close()
