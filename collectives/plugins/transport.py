"""`Transport`, a way to link ranks, and `Link`, one rank's end of a group on it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

import numpy as np

from collectives.core.call import Call
from collectives.core.dtypes import Array
from collectives.core.errors import PeerError, UnsupportedError
from collectives.core.specs import Device, Tensor
from collectives.plugins.bruck import share_in_log_rounds
from collectives.plugins.engine import Declined

# Each is a peer's rank and a dense 1-d uint8 array that is not empty. No peer appears twice.
Parcels: TypeAlias = Sequence[tuple[int, Array]]
# (this rank's tensors, a tensor or None for each of its results, timeout) -> its results
LinkRunner: TypeAlias = Callable[
    [Sequence[Tensor], Sequence[Tensor | None], float | None], Sequence[Tensor]
]

_MOST_DIRECT = 8
LATE = (
    "{} did not come within {:g} s. Every rank must make the same calls; if it is only slow, raise "
    "the timeout."
)


def named(ranks: Sequence[object]) -> str:
    *most, last = map(str, ranks)
    return f"ranks {', '.join(most)} and {last}" if most else f"rank {last}"


class Meeting(NamedTuple):
    """Where ranks find each other, and how many seconds they wait (None: no limit).

    With a `port`, `address` is a host, and rank 0 listens there and nowhere else. Without one, it
    is a file path that all ranks share, and they are on one machine: listen on loopback only.
    """

    rank: int
    size: int
    timeout: float | None
    address: str
    port: int | None = None


class SideChannel(ABC):
    """Datagrams of up to 49 KiB among the ranks of a world, by which they ask where each is.

    It must go on working when its link is stuck, has failed or is closed.
    """

    @abstractmethod
    def send(self, peer: int, datagram: bytes) -> None:
        """Called from any thread. It neither waits nor raises, and may drop the datagram."""

    @abstractmethod
    def close(self) -> None:
        """Called once, after the links of the world and of all its subgroups are closed."""


class Link(ABC):
    """One rank's end of a group. It moves bytes; the library agrees, cuts and folds above it.

    Ranks are positions in this group. A `timeout` is the seconds that one method may wait, or None.
    When it passes, or a peer is gone, raise `PeerError` with the ranks at fault.
    """

    frame_bytes: int = 4096
    """The size of the frame that opens each call, with its header and any payload that fits."""
    round_bytes: int = 4 << 20
    """The most that a rank sends in an exchange on channel 0. An array sent twice counts once."""

    def __init__(self, rank: int, size: int, local_rank: int | None = None) -> None:
        self.rank, self.size = rank, size
        self.local_rank = rank if local_rank is None else local_rank

    @abstractmethod
    def exchange(
        self, sends: Parcels, receives: Parcels, timeout: float | None, channel: int = 0
    ) -> None:
        """Send and fill all these arrays at once, and return when they may be reused.

        Both ends know each length. Between two ranks on one channel, order is kept. An array to
        send may be read-only.

        Channel 0 carries collectives: every rank makes every exchange, if only with empty lists,
        from one thread at a time. Channel 1 carries messages: an exchange is one send or one
        receive of any length, and other threads may be in exchanges with another channel, peer or
        direction.
        """

    @abstractmethod
    def subgroup(self, ranks: Sequence[int], name: str, timeout: float | None) -> "Link":
        """A link among `ranks`, in this order, which may outlive this one. Only they call this.

        `name` is the same on all of them, and differs from that of any other subgroup of this link.
        """

    @abstractmethod
    def close(self, failure: PeerError | None = None) -> None:
        """Let go of everything, without waiting for peers, so that those who wait get an error.

        `failure` is what to tell them, if that can be done. Called once, from any thread; an
        exchange that is waiting in another thread should then raise.
        """

    def frame(self) -> Array:
        """The array of `frame_bytes` to fill for the next `share`."""
        return self._frames[self.rank]

    def share(self, nbytes: int, timeout: float | None) -> Sequence[Array]:
        """Every rank's frame, valid until channel 0 is next used. Ours has `nbytes` that matter.

        Among more than eight ranks, the frames are passed on in a logarithmic number of exchanges.
        """
        frames = self._frames
        if self.size > _MOST_DIRECT:
            share_in_log_rounds(self.exchange, self.rank, frames, nbytes, self.round_bytes, timeout)
            return frames
        receives = [(peer, frame) for peer, frame in enumerate(frames) if peer != self.rank]
        self.exchange([(peer, frames[self.rank]) for peer, _ in receives], receives, timeout)
        return frames

    def borrow(self, sends: Parcels, receives: Parcels, timeout: float | None) -> list[Array]:
        """As `exchange` on channel 0, but returns the received arrays.

        These may be the link's own memory in place of those given, valid until its next use. Those
        given are always the library's scratch, and never a caller's `out`.
        """
        self.exchange(sends, receives, timeout)
        return [array for _, array in receives]

    def prepare(self, call: Call) -> LinkRunner | Declined:
        """A collective of the transport's own for `call`, or the reason why there is none.

        `call` describes all ranks as members. It has no weights, casts or Python numbers, and
        needs no order of summation. The answer is cached, and is used only if no rank declines, so
        do not communicate here. Leaves on accelerators are offered one by one, or in buckets.

        The runner gets this rank's tensor for each leaf (none if it gives nothing), and for each
        of its results a tensor that it may write and return, or None. Such a tensor may be strided.
        It overlaps no input, or is that leaf's input in `all_reduce`, `reduce` or `broadcast`.
        """
        return Declined("it has no collectives of its own")

    def accelerator(self) -> Device | None:
        """This thread's current device, of the kind on which the link's own collectives run."""
        return None

    def overlap(
        self, tensors: Sequence[Tensor], devices: Collection[Device]
    ) -> AbstractContextManager[Callable[[], bool]] | None:
        """For a link whose collectives are queued on devices, and so must be queued in order.

        A non-blocking call that has these tensors and accelerators is made in the context, on the
        calling thread. It yields a function that has the current streams wait for that call and
        for all such calls before it, and says whether the streams that issued them now all do. With
        None, the call is made on another thread.
        """
        return None

    def device_channel(
        self, src: int, dst: int, device: Device | None, timeout: float | None
    ) -> Callable[[Tensor], None] | None:
        """On a transport that is `on_devices`: a way for a message's tensors that avoids the host.

        Both ends call this, in the order of their messages, with the device on which they have or
        want the tensors; None for the host. Both get None, or a function that sends (at `src`) or
        fills (at `dst`) one tensor, and returns when that is done.
        """
        return None

    def open_side_channel(
        self, deliver: Callable[[bytes], None], timeout: float | None
    ) -> SideChannel | None:
        """A channel for hang reports; without one, a timeout names only the ranks waited for.

        All ranks of a world call this, before any call. Give each datagram that arrives to
        `deliver`, on any thread, whatever the rank's own threads are doing.
        """
        return None

    @staticmethod
    def missing(ranks: Sequence[int], timeout: float | None) -> PeerError:
        """The error for a deadline that has passed."""
        error = PeerError(LATE.format(named(ranks), timeout), ranks)
        error._kind = "late"
        return error

    @staticmethod
    def departed(ranks: Sequence[int]) -> PeerError:
        """The error for waiting on ranks that have closed the group."""
        error = PeerError(f"{named(ranks)} left the group without making this call.", ranks)
        error._kind = "left"
        return error

    @staticmethod
    def write_goodbye(failure: PeerError | None, most: int) -> bytes:
        """What `close` tells the peers, in at most `most` bytes. That must be 1,024 or more."""
        ranks, words = (failure.ranks[:128], str(failure)) if failure else (None, "")
        return f"{json.dumps(ranks)}\n{words}".encode(errors="replace")[:most]

    @staticmethod
    def read_goodbye(goodbye: bytes) -> PeerError | None:
        """The failure that a peer gave `write_goodbye`. Zeros may follow its bytes."""
        first, _, words = goodbye.rstrip(b"\0").decode(errors="replace").partition("\n")
        ranks = json.loads(first)
        return None if ranks is None else PeerError(words, map(int, ranks))

    @cached_property
    def _frames(self) -> list[Array]:
        return [np.zeros(self.frame_bytes, np.uint8) for _ in range(self.size)]


class Transport:
    """Opens links. `launch` pickles it for its processes, so it holds no state.

    It is looked up by name while its plugin is dormant: import frameworks in its methods.
    """

    name: str
    priority: int = 0
    """`init` and `wrap` ask the highest first."""
    on_devices: bool = False
    """Whether its own collectives keep tensors on their accelerators."""
    launch_environment: Mapping[str, str] = MappingProxyType({})
    """Variables for the processes that `launch` starts, unless the caller has set them."""

    def open(self, meeting: Meeting) -> Link:
        """Join the other ranks at `meeting`, for `launch` and `connect`."""
        raise UnsupportedError(f"the transport '{self.name}' cannot meet at an address.")

    def from_environment(self, timeout: float | None) -> Link | None:
        """Join the ranks that a launcher started, or return None if it is not this one's."""
        return None

    def wrap(self, handle: object, timeout: float | None) -> Link | None:
        """A link among the ranks of an engine's own group object, or None if it is not one."""
        return None

    def meet_in_store(
        self, store: object, rank: int, size: int, timeout: float | None
    ) -> Link | None:
        """Join the other ranks through a framework's key-value store; None if it is not one."""
        return None

    def abort(self) -> None:
        """Called at exit after an error that ended the program, once its worlds are closed."""
