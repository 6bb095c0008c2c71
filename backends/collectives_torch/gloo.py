"""A link on gloo's point-to-point messages."""

import contextlib
import ctypes
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed import PrefixStore, Store, Work  # type: ignore[attr-defined]

from collectives import Call, Declined, Link, LinkRunner, Parcels, PeerError, SideChannel
from collectives_torch import gloo_calls
from collectives_torch.gloo_sockets import Connections, UdpChannel
from collectives_torch.gloo_start import NotConnected, connected, seconds_to_connect
from collectives_torch.rendezvous import Gather
from collectives_torch.waiting import FOREVER, POLL_SECONDS, Collective, Helpers, Wait

# gloo's tags. 0 and 1 are the library's channels.
_INTRODUCTIONS, _GOODBYE, _NEVER_SENT = 2, 3, 4
DEVICE_TAGS = 5, 6  # on which the ends of a message name their GPUs; one for each direction
_GOODBYE_BYTES = 4096
_MOST_INTRODUCTION = 1 << 20
_SETTLE_SECONDS = 1.0  # for helpers to report what a peer delivered before it went
_links: "WeakSet[GlooLink]" = WeakSet()


class _Exit(NamedTuple):
    """How a peer went. It has no `failure` if it closed the group."""

    time: float
    failure: PeerError | None
    announced: bool


class GlooLink(Link):
    """Each rank keeps a receive posted for every peer's goodbye, which fails if that peer dies."""

    frame_bytes = 32 << 10  # only the part that is used travels
    round_bytes = 8 << 20  # a round costs several wake-ups of a thread
    gpus: list[list[bytes]]
    """For each rank, the GPUs that it offers to NCCL."""
    store: Store | None = None
    """Where NCCL's ranks will meet. Rank 0 may serve it for them, even if it has no GPU."""
    _inherited = False

    def __init__(
        self,
        rank: int,
        size: int,
        gather: Gather,
        device: Callable[[], Any],
        timeout: float | None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """The arguments are those of `connected`."""
        super().__init__(rank, size)
        own = "\n".join([socket.gethostname(), *self._own_gpus()]).encode()
        introductions = [text.split(b"\n") for text in gather(own)]
        hosts, self.gpus = [i[0] for i in introductions], [i[1:] for i in introductions]
        self.local_rank = hosts[:rank].count(hosts[rank])
        self._device = device
        self._peers = [peer for peer in range(size) if peer != rank]
        self._helpers = Helpers()
        self._exits: dict[int, _Exit] = {}
        self._unwatched: dict[int, tuple[Work, NDArray[np.uint8]]] = {}
        self._lock, self._hung_up = threading.Lock(), threading.Event()
        self._frame_tensors = [torch.from_numpy(frame) for frame in self._frames]
        self._connections = Connections()
        self._group: Any = connected(rank, size, gather, device, timeout, check)
        _links.add(self)
        with self.starting():
            for peer in self._peers:
                text = np.zeros(_GOODBYE_BYTES, np.uint8)
                work = self._post("recv", torch.from_numpy(text), peer, _GOODBYE)
                self._unwatched[peer] = work, text
            # The end that dials is connected at once, even if the other end never gets that far.
            seconds = seconds_to_connect(timeout)
            self.share(1, seconds)
            self._connections.find(partial(self._gather, range(size), seconds))

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """For work on a link that no group holds yet, and that none would close if it failed."""
        try:
            yield
        except PeerError as error:
            self.close(error)
            raise NotConnected(str(error), error.ranks) from None
        except BaseException:
            self.close()
            raise

    def _own_gpus(self) -> list[str]:
        return []

    def exchange(
        self, sends: Parcels, receives: Parcels, timeout: float | None, channel: int = 0
    ) -> None:
        works: dict[int, list[Work]] = {}
        for verb, parcels in ("recv", receives), ("send", sends):
            for peer, array in parcels:
                works.setdefault(peer, []).append(self._post(verb, _tensor(array), peer, channel))
        if works:
            self._wait(Wait(works), timeout)

    def share(self, nbytes: int, timeout: float | None) -> Sequence[NDArray[np.uint8]]:
        post, tensors = self._post, self._frame_tensors
        used = torch.from_numpy(self._frames[self.rank][:nbytes])
        works = {
            peer: (post("recv", tensors[peer], peer, 0), post("send", used, peer, 0))
            for peer in self._peers
        }
        if works:
            self._wait(Wait(works), timeout)
        return self._frames

    def prepare(self, call: Call) -> LinkRunner | Declined:
        if reason := gloo_calls.why_not(call):
            return Declined(reason)
        return partial(gloo_calls.run, self._perform, call, self.rank)

    def _perform(self, verb: str, tensor: torch.Tensor, how: Any, timeout: float | None) -> None:
        group = self._usable()
        limit = timedelta(seconds=timeout + 2 * _SETTLE_SECONDS) if timeout else FOREVER
        work = getattr(group, verb)(tensor, how, min(limit, FOREVER))
        self._wait(Collective(work, group, self._peers), timeout)

    def _gather(self, ranks: Sequence[int], timeout: float | None, text: bytes) -> list[bytes]:
        """A short text from each of `ranks`, which all call this."""

        def swap(own: NDArray[Any], lengths: Sequence[int]) -> list[bytes]:
            theirs = {p: np.empty(n, np.uint8) for p, n in zip(ranks, lengths) if p != self.rank}
            sends = [(peer, own.view(np.uint8)) for peer in theirs]
            self.exchange(sends, list(theirs.items()), timeout, _INTRODUCTIONS)
            return [theirs.get(peer, own).tobytes() for peer in ranks]

        padded = np.frombuffer(text + b"\0", np.uint8)  # an exchange takes no empty array
        counts = swap(np.array([padded.size], "<u4"), [4] * len(ranks))
        lengths = [int.from_bytes(count, "little") for count in counts]
        if odd := [p for p, n in zip(ranks, lengths) if not 0 < n <= _MOST_INTRODUCTION]:
            raise PeerError(f"rank {odd[0]} introduced itself in another format.", odd)
        return [each[:-1] for each in swap(padded, lengths)]

    def subgroup(self, ranks: Sequence[int], name: str, timeout: float | None) -> Link:
        def check() -> None:
            self._watch()
            exits = self._exits.copy()
            if failed := {peer for peer in ranks if peer in exits and exits[peer].failure}:
                raise self._explain(failed)

        rank, gather = ranks.index(self.rank), partial(self._gather, ranks, timeout)
        try:
            link = type(self)(rank, len(ranks), gather, self._device, timeout, check)
        except NotConnected as error:
            blamed = [ranks[position] for position in error.ranks]
            raise PeerError(f"in the new group of ranks {list(ranks)}, {error}", blamed) from None
        link.store = self.store and PrefixStore(name, self.store)
        return link

    def open_side_channel(
        self, deliver: Callable[[bytes], None], timeout: float | None
    ) -> SideChannel:
        gather = partial(self._gather, range(self.size), seconds_to_connect(timeout))
        return UdpChannel(self._connections.host, gather, deliver)

    def close(self, failure: PeerError | None = None) -> None:
        group, self._group = self._group, None
        if group is None:
            return
        goodbye = torch.frombuffer(
            bytearray(self.write_goodbye(failure, _GOODBYE_BYTES)), dtype=torch.uint8
        )
        works = []
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                works.append(group.send([goodbye], peer, _GOODBYE))
        for work in works:
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(seconds=_SETTLE_SECONDS))
        for peer in self._peers:  # gloo's one way to hang up is a wait that times out
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))
        self._helpers.stop(_SETTLE_SECONDS)
        self._unwatched, self.store = {}, None
        self._hung_up.set()

    def disown(self) -> None:
        """In a forked child. To use or even free torch's objects would cut the parent's links."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(vars(self).copy()))
        self._group, self._inherited = None, True
        self._connections.drop()

    def _usable(self) -> Any:
        if (group := self._group) is None:
            if self._inherited:
                raise PeerError("the group belongs to the parent of this forked process.")
            # Until another thread's `close` has hung up, gloo may still write the caller's arrays.
            self._hung_up.wait((self.size + 1) * _SETTLE_SECONDS)
            raise self.departed([self.rank])
        return group

    def _post(self, verb: str, tensor: torch.Tensor, peer: int, tag: int) -> Work:
        group = self._usable()
        try:
            work: Work = getattr(group, verb)([tensor], peer, tag)
        except RuntimeError:
            raise self._explain({peer}) from None
        return work

    def _wait(self, wait: Wait, timeout: float | None) -> None:
        self._helpers.start(wait.serve)
        if wait.done_within(POLL_SECONDS):
            return
        deadline = time.monotonic() + (timeout or math.inf) - POLL_SECONDS
        for _ in range(wait.unclaimed):
            self._helpers.start(wait.serve)
        self._watch()
        while not wait.done_within(POLL_SECONDS):
            self._usable()
            now, awaited = time.monotonic(), wait.pending.copy()
            gone = {
                peer
                for peer, how in self._exits.copy().items()
                if now > how.time + _SETTLE_SECONDS and (how.failure or wait.knows_who)
            }
            if wait.broken or awaited & gone or self._announced_failure():
                raise self._explain(wait.broken | (awaited & gone), wait.knows_who)
            if awaited and now > deadline:
                raise self.missing(sorted(awaited), timeout)

    def _watch(self) -> None:
        """Start to listen for goodbyes. That takes a thread a peer, so it is left until needed."""
        with self._lock:
            unwatched, self._unwatched = self._unwatched, {}
        for peer, (work, text) in unwatched.items():
            self._helpers.start(partial(self._await_goodbye, peer, work, text))

    def _await_goodbye(self, peer: int, work: Work, text: NDArray[np.uint8]) -> None:
        try:
            work.wait(FOREVER)
            failure, announced = self.read_goodbye(text.tobytes()), True
        except (RuntimeError, ValueError, TypeError):
            failure, announced = _lost(peer), False
        self._exits[peer] = _Exit(time.monotonic(), failure, announced)

    def _announced_failure(self) -> PeerError | None:
        exits = self._exits.copy().values()
        return next((how.failure for how in exits if how.announced and how.failure), None)

    def _explain(self, peers: set[int], certain: bool = True) -> PeerError:
        """Why these peers, or unless `certain` some of them, cannot be reached."""
        self._watch()
        deadline = time.monotonic() + _SETTLE_SECONDS
        enough = all if certain else any
        while not enough(peer in self._exits for peer in peers) and time.monotonic() < deadline:
            time.sleep(0.001)
        self._usable()
        exits = {peer: how for peer, how in self._exits.copy().items() if peer in peers}
        failures = (exits[peer].failure for peer in sorted(exits))
        # A peer that left because of another's fault has passed that on.
        if failure := self._announced_failure() or next(filter(None, failures), None):
            return PeerError(str(failure), failure.ranks)
        if exits:
            return self.departed(sorted(exits))
        return PeerError(
            f"gloo lost its connection to one of ranks {sorted(peers)}.", sorted(peers)
        )


def _disown() -> None:
    for link in list(_links):
        link.disown()


os.register_at_fork(after_in_child=_disown)


def _tensor(array: NDArray[np.uint8]) -> torch.Tensor:
    if not array.flags.writeable:  # torch would warn, although a send only reads
        memory: Any = (ctypes.c_uint8 * array.size).from_address(array.ctypes.data)
        memory.owner = array
        array = np.frombuffer(memory, np.uint8)
    return torch.from_numpy(array)


def _lost(peer: int) -> PeerError:
    return PeerError(f"rank {peer} died, or the connection to it was lost.", [peer])
