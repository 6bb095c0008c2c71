"""`Subscriber`: a server's side of weight sync."""

import contextlib
import json
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple, Self, cast, overload

from collectives.core.errors import ArgumentError, CollectiveError, PeerError, UnsupportedError
from collectives.core.interrupts import raise_if_interrupt
from collectives.core.specs import Tree
from collectives.groups.communicator import DEFAULT_TIMEOUT, parse_timeout
from collectives.launcher.joining import parse_transport
from collectives.plugins.devices import parse_device
from collectives.plugins.registry import registry
from collectives.runtime.runner import entry_point
from collectives.runtime.trees import flatten
from collectives.sync.admission import parse_sync_address, parse_token
from collectives.sync.manifest import Shard
from collectives.sync.membership import Lost, Membership, unless_lost
from collectives.sync.pair import Pair
from collectives.sync.reads import write_reads
from collectives.sync.results import Results, Views
from collectives.sync.threads import close_at_exit
from collectives.sync.transfer import Transfer
from collectives.transports.wire import reading

_POLL_SECONDS = 0.1
_MOST_REFUSAL_BYTES = 4096
_MIXED = "Now `out` is mixed: it holds parts of two versions. Do not use it until an update comes."


class Update(NamedTuple):
    """One whole version. `tensors` is `out` itself, wherever that has a place for every result."""

    version: int | str
    tensors: Tree


class Subscriber:
    """Takes its own views of each version that the publisher at `address` pushes.

    It joins in the background, so either side may start first.

    Args:
        address: The publisher's: a file path on one machine, or "host:port".
        views: A function from the state, with a `Reference` for each tensor, to a tree of
            references. It runs again only if the state's layout changes. None takes all.
        out: A tree with the keys of the views, whose tensors are written in place. A number or a
            JAX array is replaced in its dict or list by a new one, and None asks for a new tensor.
        timeout: The seconds that `pull` waits for a version, and then for each part of it.
        token: The publisher's secret, if it has one.
        device: Where new tensors go. By default they are NumPy arrays.
        transport: As for `Publisher`, which has an example.
    """

    def __init__(
        self,
        address: str | os.PathLike[str],
        views: Callable[[Tree], Tree] | None = None,
        out: Tree = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        token: str | bytes | None = None,
        *,
        device: object = None,
        transport: str = "auto",
    ) -> None:
        if not (views is None or callable(views)):
            raise UnsupportedError(
                f"views must be a function of the state, or None, but is a {type(views).__name__}."
            )
        self._address, self._key = parse_sync_address(address), parse_token(token)
        self._timeout, self._transport = parse_timeout(timeout), parse_transport(transport)
        self._function, self._out = views, out
        self._device = None if device is None else parse_device(device)
        self._on_gpu = self._has_cuda_results()
        self._views: Views | None = None
        self._layout: object = None
        self._pulling, self._process = threading.Lock(), os.getpid()
        self._closed = False
        self._membership: Membership | None = None
        self._join()
        close_at_exit(self)

    def _has_cuda_results(self) -> bool:
        devices = [self._device] if self._device else []
        for leaf in flatten(self._out, "out")[0]:
            with contextlib.suppress(CollectiveError):  # `pull` says why, and where
                devices.append(registry.describe(leaf).device)
        return any((each.backend, each.kind) == ("torch", "cuda") for each in devices)

    @overload
    def pull(self, wait: Literal[True] = ...) -> Update: ...
    @overload
    def pull(self, wait: bool) -> Update | None: ...
    @entry_point
    def pull(self, wait: bool = True) -> Update | None:
        """Receive the next version. With `wait=False`, return None unless one is being pushed.

        It returns only with one whole version in `out`. It raises `PeerError` if none comes in
        time, if the publisher has gone, or if it goes midway: the error then says that `out` is
        mixed. After any error it may be called again.
        """
        if not self._pulling.acquire(blocking=False):
            raise ArgumentError("another thread is pulling. Pull from one at a time.")
        try:
            return self._pull(wait)
        finally:
            self._pulling.release()

    def _pull(self, wait: bool) -> Update | None:
        deadline = time.monotonic() + ((self._timeout or math.inf) if wait else 0)
        rejoining = False
        while True:
            membership = self._join()
            seconds = min(_POLL_SECONDS, max(0.0, deadline - time.monotonic()))
            try:
                if membership.is_notified(seconds):
                    return self._receive(membership)
            except Lost:
                membership.leave(None)
                rejoining = True  # if this subscriber was only dropped, the publisher is there
                continue
            if not wait:
                return None
            if rejoining and membership.problem and not membership.pairs:
                raise PeerError(
                    "the publisher has closed or died, and this pull wrote nothing. Pull again to "
                    "wait for another."
                )
            if time.monotonic() < deadline:
                continue
            if membership.pairs:
                raise PeerError(
                    f"no version came within {self._timeout:g} s. Pull again to wait on."
                )
            raise PeerError(
                f"no publisher was joined within {self._timeout:g} s ({membership.problem}). Give "
                "both one address; if it is only slow, raise the timeout."
            )

    def _join(self) -> Membership:
        """The present membership, or a new one if that has ended."""
        if not self._closed and (self._membership is None or self._membership.ended):
            options = self._transport, self._on_gpu
            self._membership = Membership(self._address, self._key, self._timeout, *options)
            self._layout = None
        if self._closed or self._membership is None or self._process != os.getpid():
            self.close()  # again, if another thread did it just now
            raise ArgumentError("the subscriber is closed, or is a parent process's.")
        return self._membership

    def _receive(self, membership: Membership) -> Update:
        """The subscriber's messages of one update, which `pair.py` lists."""
        pairs = membership.pairs
        try:
            version = self._receive_offers(pairs)
            results = self._ask(pairs, membership.number)
            shards = results.open()
            try:
                membership.on_all(partial(_take, shards=shards), pairs)
                update = Update(version, results.commit())
            except BaseException as error:
                outcome = _MIXED if results.writes_out else "It gave nothing; pull again."
                if not isinstance(error, PeerError):
                    error.add_note(f"It came in the middle of version {version!r}. {outcome}")
                    raise
                raise_if_interrupt(error)
                raise PeerError(
                    f"the publisher died, stalled or dropped this subscriber in the middle of "
                    f"version {version!r}. {outcome}"
                ) from error
            for pair in pairs:
                with contextlib.suppress(PeerError):  # the version is whole all the same
                    pair.send(b"")
        except BaseException as error:
            membership.leave(None if isinstance(error, Lost) else error)
            raise
        return update

    def _receive_offers(self, pairs: Sequence[Pair]) -> int | str:
        heads = set()
        for rank, pair in enumerate(pairs):
            with unless_lost():
                pair.receive_notification()
                head, _, manifest = pair.receive().partition(b"\n")
            if manifest:
                pair.manifest, self._views = manifest, None
            with reading(rank):
                _, version = json.loads(head)
                heads.add(head)
                if len(heads) > 1 or type(version) not in (int, str):
                    raise ValueError(f"it offers another version, {version!r:.40}")
        return cast(int | str, version)

    def _ask(self, pairs: Sequence[Pair], turn: int) -> Results:
        """Make every check, and tell each rank its reads if they have changed."""
        if self._views is None:
            self._views = Views(self._function, [pair.manifest for pair in pairs])
            self._layout = None
        results = Results(self._views, self._out, self._device)
        requests = [b""] * len(pairs)
        if results.layout != self._layout:
            assignment = results.assign([pair.on_devices for pair in pairs], turn)
            requests, self._layout = list(map(write_reads, assignment.sent)), results.layout
            for pair, reads in zip(pairs, assignment.received):
                pair.transfer = Transfer(pair.group, reads)
        with unless_lost():
            for pair, request in zip(pairs, requests):
                pair.send(request)
            refusals = [pair.receive(_MOST_REFUSAL_BYTES) for pair in pairs]
        for refusal in filter(None, refusals):
            text = refusal.decode(errors="replace")
            raise UnsupportedError(f"the publisher refused the views: {text}.")
        return results

    def close(self) -> None:
        """Leave. The publisher goes on without this subscriber."""
        self._closed = True
        if self._membership and self._process == os.getpid():
            self._membership.leave(None)
            self._membership.wait_until_gone()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _take(pair: Pair, shards: Sequence[Shard]) -> None:
    assert pair.transfer
    pair.transfer.run(shards)
    pair.receive(0)  # the commit
