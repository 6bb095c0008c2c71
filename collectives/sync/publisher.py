"""`Publisher`: the trainer's side of weight sync."""

import contextlib
import hashlib
import ipaddress
import json
import logging
import math
import os
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Self

from collectives.core.errors import ArgumentError, CollectiveError, PeerError, UnsupportedError
from collectives.core.request import parse_int
from collectives.core.specs import Tree
from collectives.groups.communicator import DEFAULT_TIMEOUT, parse_timeout
from collectives.groups.group import Group, communicator_of
from collectives.groups.handshake.compare import require_equal
from collectives.launcher.addresses import address_towards
from collectives.launcher.joining import parse_transport
from collectives.runtime.runner import entry_point
from collectives.sync.admission import (
    Address,
    Connection,
    Listener,
    parse_sync_address,
    parse_token,
)
from collectives.sync.manifest import Holdings
from collectives.sync.pair import GOODBYE, Pair
from collectives.sync.reads import check_reads
from collectives.sync.threads import close_at_exit, in_background
from collectives.sync.transfer import SUBSCRIBER, Transfer
from collectives.transports.wire import expect, reading

MOST_SUBSCRIBERS = 1024
_POLL_SECONDS = 0.1  # how often the ranks gather their status, so that none waits long in the group
_CLOSING_SECONDS, _ACK_SECONDS, _ROUND_SECONDS = 5.0, 1.0, 0.2
_WAITING, _SERVED, _FAILED = range(3)
_log = logging.getLogger("collectives")


class _Subscription:
    """One subscriber, as one rank knows it. `pair` is None until they have met."""

    def __init__(self, name: str, connection: Connection) -> None:
        self.name, self.connection, self.thread = name, connection, threading.current_thread()
        self.pair: Pair | None = None
        self.serving: Future[None] | None = None
        self.starting, self.ended = threading.Lock(), False

    def serve(self, offer: bytes, holdings: Holdings) -> Future[None]:
        with self.starting:
            serving = in_background(partial(self._serve, offer, holdings))
            self.serving = None if self.ended else serving
        return serving

    def finish(self) -> None:
        """For a subscriber that has left in good order, whose acknowledgement may be unread."""
        with self.starting:
            serving = self.serving
        if serving:
            wait([serving], _ACK_SECONDS)

    def _serve(self, offer: bytes, holdings: Holdings) -> None:
        """The publisher's messages of one update, which `pair.py` lists."""
        pair = self.pair
        assert pair
        changed, pair.manifest = pair.manifest != holdings.manifest, holdings.manifest
        pair.notify()
        pair.send(offer + b"\n" + holdings.manifest * changed)
        text = pair.receive()
        if text or changed or pair.transfer is None:
            try:
                with reading(SUBSCRIBER):
                    pair.transfer = Transfer(pair.group, check_reads(text, holdings.shards))
            except PeerError as error:
                with contextlib.suppress(PeerError):
                    pair.send(f"{error.__cause__!s:.500}".encode(errors="replace") or b"?")
                raise PeerError(f"its views were refused: {error.__cause__!s:.500}") from None
        pair.send(b"")
        pair.transfer.run(holdings.shards, self._check)
        self._check()
        pair.send(b"")
        pair.receive(0)

    def _check(self) -> None:
        if self.ended:  # so `push` may have returned, and the state have changed
            raise PeerError("it was dropped")


class Publisher:
    """Serves a trainer's state to the subscribers that come to `address`.

    Args:
        address: Where rank 0 listens: a file path on one machine, or "host:port".
        group: The trainer's ranks, which then all make each call. None for one process.
        timeout: The seconds that `wait_for` waits, and that a subscriber has to take a version.
        token: A secret that subscribers must prove to know. The bytes are not encrypted.
        transport: "auto" is `shm` on one machine, `nccl` between GPUs, and otherwise `gloo`.

    >>> import tempfile
    >>> from concurrent.futures import ThreadPoolExecutor
    >>> from collectives.sync import Publisher, Subscriber
    >>> with tempfile.TemporaryDirectory() as address, ThreadPoolExecutor() as threads:
    ...     with Publisher(address) as publisher, Subscriber(address) as subscriber:
    ...         update = threads.submit(subscriber.pull)
    ...         publisher.wait_for(1), publisher.push({"w": np.arange(3)}, version=7)
    (1, 1)
    >>> update.result()
    Update(version=7, tensors={'w': array([0, 1, 2])})
    """

    _address: Address
    _addresses: list[Address]  # of all ranks
    _name: str  # which tells its ranks from those of an earlier publisher at the address

    def __init__(
        self,
        address: str | os.PathLike[str],
        group: Group | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        token: str | bytes | None = None,
        *,
        transport: str = "auto",
    ) -> None:
        if not isinstance(group, Group | None):
            raise UnsupportedError(
                f"group must be a collectives.Group, but is {group!r}. Use collectives.wrap on a "
                "process group, or collectives.init()."
            )
        self._group, self._rank = group, group.rank if group else 0
        self._subscriptions: dict[int, _Subscription] = {}
        self._changed = threading.Condition()
        self._pushes, self._closed, self._process = 0, False, os.getpid()
        self._listener: Listener | None = None

        def listen() -> bytes:
            self._timeout, self._key = parse_timeout(timeout), parse_token(token)
            self._transport = parse_transport(transport)
            self._listener = Listener(_own_address(parse_sync_address(address), self._rank))
            return json.dumps([self._listener.address, secrets.token_hex(8)]).encode()

        try:
            told = [json.loads(bytes(each)) for each in self._gather("Publisher", listen)]
            assert self._listener
            host, port = self._address = self._listener.address
            self._addresses, self._name = [each for each, _ in told], told[0][1]
            if port and not (self._key or ipaddress.ip_address(host).is_loopback or self._rank):
                warnings.warn(
                    f"the publisher listens at {host}:{port} with no token, so anybody who "
                    "reaches that can take the weights. Pass token= on both sides.",
                    stacklevel=2,
                )
            refused = partial(_log.warning, "the publisher refused a subscriber: %s.")
            self._listener.start(self._key, self._handle, refused)
        except BaseException:
            self.close()
            raise
        close_at_exit(self)

    @entry_point
    def wait_for(self, count: int) -> int:
        """Wait until `count` live subscribers have joined, and return how many there are.

        It raises `PeerError` when the timeout passes, and may then be called again.
        """
        deadline = time.monotonic() + (self._timeout or math.inf)

        def status() -> list[int]:
            if (wanted := parse_int(count, "count")) > MOST_SUBSCRIBERS:
                raise ArgumentError(f"count is {wanted:,}, past the limit of {MOST_SUBSCRIBERS:,}.")
            with self._changed:
                if len(self._live()) < wanted:
                    self._changed.wait(_POLL_SECONDS)
                return [wanted, int(time.monotonic() > deadline), *self._live()]

        while True:
            statuses = self._gather("wait_for", status)
            require_equal([each[0] for each in statuses], lambda wanted: f"count={wanted}")
            if (live := len(_common(each[2:] for each in statuses))) >= count:
                return live
            if any(each[1] for each in statuses):
                raise PeerError(
                    f"{live} of {count} subscribers joined within {self._timeout:g} s. Give them "
                    "this address and token; if they are only slow, raise the timeout."
                )

    @entry_point
    def push(self, state: Tree, version: int | str | None = None) -> int:
        """Give `state` to every live subscriber, and return how many have it.

        `state` is a tree of tensors, `jax.Array`s, DTensors, sharded tensors and numbers. Leave it
        alone until this returns. `version` is what subscribers see; by default, the count of
        earlier pushes. A subscriber that dies or does not pull in time is dropped and logged.
        """
        holdings: list[Holdings] = []
        live: dict[int, _Subscription] = {}
        offer = b""

        def status() -> list[int]:
            nonlocal offer
            live.update(self._live())
            offer = json.dumps([self._pushes, _parse_version(version, self._pushes)]).encode()
            holdings.append(Holdings(state))
            return [int.from_bytes(hashlib.blake2b(offer, digest_size=7).digest()), *live]

        statuses = self._gather("push", status)
        if len({each[0] for each in statuses}) > 1:
            offers = self._gather("push", lambda: offer)
            require_equal(offers, lambda each: f"version={json.loads(bytes(each))[1]!r}")
        self._pushes += 1
        served = [live[number] for number in _common(each[1:] for each in statuses)]
        futures: list[Future[None]] = []
        try:
            futures += (each.serve(offer, holdings[0]) for each in served)
            return self._supervise(served, futures)
        except BaseException:
            for subscription in served:
                self._drop(subscription, "the push was interrupted")
            raise
        finally:
            wait(futures, _ROUND_SECONDS)  # one that was dropped may still be reading the state

    def _supervise(self, served: Sequence[_Subscription], futures: Sequence[Future[None]]) -> int:
        """Wait until all ranks have served each subscriber, or one rank has lost it."""
        deadline = time.monotonic() + (self._timeout or math.inf)

        def outcome(subscription: _Subscription, future: Future[None]) -> int:
            if future.done() and (error := future.exception()):
                self._drop(subscription, _drop_reason(error))
                return _FAILED
            if future.done():
                return _SERVED
            if time.monotonic() < deadline:
                return _WAITING
            self._drop(subscription, f"it did not take the version within {self._timeout:g} s")
            return _FAILED

        pending, count = list(zip(served, futures)), 0
        while pending:
            seconds = min(_POLL_SECONDS, max(0.0, deadline - time.monotonic()))
            wait([future for _, future in pending], seconds)
            ours = [outcome(*each) for each in pending]
            rows = list(zip(pending, zip(*self._gather("push", ours.copy))))
            for (subscription, _), outcomes in rows:
                count += set(outcomes) == {_SERVED}
                if _FAILED in outcomes:
                    self._drop(subscription, f"rank {outcomes.index(_FAILED)} lost it")
            pending = [each for each, told in rows if _WAITING in told and _FAILED not in told]
        return count

    def close(self) -> None:
        """Stop listening, and let the subscribers go. The group stays open."""
        with self._changed:
            if self._closed or self._process != os.getpid():
                return
            self._closed = True
            subscriptions = list(self._subscriptions.values())
        if self._listener:
            self._listener.close()  # first, so that those who are let go do not come back
        for each in subscriptions:
            self._drop(each, None)
        deadline = time.monotonic() + _CLOSING_SECONDS
        for each in subscriptions:
            each.thread.join(max(0.0, deadline - time.monotonic()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _gather(self, name: str, values: Callable[[], Iterable[int]]) -> list[tuple[int, ...]]:
        """Each rank's integers. What `values` raises on one rank is raised on all."""

        def checked() -> Iterable[int]:
            if self._closed or self._process != os.getpid():
                raise ArgumentError("the publisher is closed, or is a parent process's.")
            return values()

        if self._group is None:
            return [tuple(checked())]
        return communicator_of(self._group).all_gather_ints(name, checked)

    def _live(self) -> dict[int, _Subscription]:
        with self._changed:
            items = self._subscriptions.items()
            return {number: each for number, each in items if each.pair and not each.ended}

    def _handle(self, connection: Connection) -> None:
        """The thread of one subscriber: meet it, wait until it goes or is dropped, and clean up."""
        try:
            with reading(SUBSCRIBER):
                addresses = [] if self._rank else self._addresses
                connection.send_json(publisher=self._name, addresses=addresses)
                message = connection.receive_json()
                number = range(1 << 62)[expect(int, message["number"])]
                preferences = message["preferences"]
                name = ascii(expect(str, message["name"])[:100])[1:-1]
        except (OSError, CollectiveError):
            return
        with self._changed:
            known = self._subscriptions
            if self._closed or number in known or len(known) >= MOST_SUBSCRIBERS:
                return
            known[number] = subscription = _Subscription(name, connection)
        pair, reason = None, "it died, or the connection to it was lost"
        try:
            pair = Pair.host(connection, preferences, self._address, self._transport, self._timeout)
            connection.socket.settimeout(None)
            with self._changed:
                subscription.pair = pair
                self._changed.notify_all()
            _log.info("the subscriber %s joined, on %s.", name, pair.group.transport)
            if said := connection.socket.recv(1000):
                reason = said[len(GOODBYE) :].decode(errors="replace")
                reason = reason and f"it left with {reason!a}"
                if not reason:
                    subscription.finish()
        except (OSError, CollectiveError) as error:
            reason = reason if pair else f"they could not meet: {error}"
        finally:
            self._drop(subscription, reason)
            if pair:
                pair.close()
            with subscription.starting:  # its error holds the state, and this subscription
                subscription.serving = None
            with self._changed:
                del self._subscriptions[number]

    def _drop(self, subscription: _Subscription, reason: str | None) -> None:
        """Its own thread does the rest, which may take a while if the subscriber hangs."""
        with self._changed:
            if subscription.ended:
                return
            subscription.ended = True
        subscription.connection.hang_up()
        if reason:
            text = "rank %d of the publisher dropped the subscriber %s: %s."
            _log.warning(text, self._rank, subscription.name, reason.rstrip("."))
        else:
            _log.info("the subscriber %s left.", subscription.name)


def _drop_reason(error: BaseException) -> str:
    if isinstance(error, OSError) or (isinstance(error, PeerError) and error.ranks):
        return f"it died, left or stalled during the push ({error})"
    return str(error) if isinstance(error, PeerError) else f"{type(error).__name__}: {error}"


def _own_address(address: Address, rank: int) -> Address:
    """Rank 0 listens at the address, and tells subscribers where the others do."""
    host, port = address
    if not rank:
        return address
    if port is None:
        return os.path.join(host, str(rank)) if os.path.isdir(host) else f"{host}.{rank}", None
    return address_towards(host, port), 0


def _common(lists: Iterable[Sequence[int]]) -> list[int]:
    return sorted(set.intersection(*map(set, lists)))


def _parse_version(version: object, default: int) -> int | str:
    if isinstance(version, str) and len(version) > 1000:
        raise ArgumentError("version is longer than 1,000 characters.")
    if version is None:
        return default
    return version if isinstance(version, str) else parse_int(version, "version, if no string,")
