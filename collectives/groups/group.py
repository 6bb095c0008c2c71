"""`Group`: one rank's handle on some ranks."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn, Self

from collectives.core.errors import ArgumentError, OutOfRangeError, PeerError, UnsupportedError
from collectives.core.request import Request, parse_int, parse_list
from collectives.core.specs import Device
from collectives.groups import gradients
from collectives.groups.algorithms.trades import ByPeer, Trade
from collectives.groups.connection import DEFAULT_TIMEOUT, Connection, parse_timeout
from collectives.groups.handshake.compare import require_equal
from collectives.groups.handshake.offers import CallOptions, DefaultDevice, survey
from collectives.groups.messages import Messages
from collectives.groups.operations import Operations, optional_device
from collectives.groups.session import Session
from collectives.groups.snapshots import with_containers_now
from collectives.groups.work_queue import WorkQueues
from collectives.plugins.devices import parse_device
from collectives.plugins.registry import registry
from collectives.plugins.transport import Link
from collectives.runtime.entry import entry_point

_BARRIER = CallOptions(Request("barrier"))


class Group(Operations):
    """Ranks that make the same calls in the same order.

    Get one from `launch`, `init`, `connect` or `wrap`. `rank`, `root`, `src` and `dst` are
    positions in this group. `ranks`, `in` and a `PeerError`'s `ranks` are world ranks.
    """

    def __init__(
        self,
        link: Link,
        transport: str,
        timeout: float | None = DEFAULT_TIMEOUT,
        _within: "tuple[Group, tuple[int, ...]] | None" = None,
    ) -> None:
        self._world: Group
        self._world, ranks = _within or (self, tuple(range(link.size)))
        self._default: DefaultDevice = self._world._default if _within else DefaultDevice()
        self._subgroups: list[Group] = []
        self._made: Counter[tuple[int, ...]] = Counter()
        self._kept: dict[tuple[int, ...], Group] = {}
        self._link = link
        self._connection = Connection(link, transport, parse_timeout(timeout), ranks)
        self._lanes = WorkQueues()
        self._session = Session(self._connection, self._default, self._lanes.collectives)
        self._messages = Messages(self._connection, self._default, self._lanes)

    @property
    def rank(self) -> int:
        """This rank's position in the group."""
        return self._link.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._link.size

    @property
    def ranks(self) -> tuple[int, ...]:
        """The world rank at each position."""
        return self._connection.ranks

    @property
    def local_rank(self) -> int:
        """This rank's position among those of the world on its machine."""
        return self._world._link.local_rank

    @property
    def is_main(self) -> bool:
        """Whether this is the group's rank 0."""
        return self._link.rank == 0

    @property
    def transport(self) -> str:
        """The name of what links the ranks."""
        return self._connection.transport

    @property
    def timeout(self) -> float | None:
        """The seconds that a call waits for a peer; None for as long as it lives. It can be set."""
        return self._connection.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._connection.timeout = parse_timeout(seconds)
        for kept in self._kept.values():  # which the caller never sees
            kept.timeout = seconds

    @property
    def device(self) -> Device:
        """Where received values land by default. Setting it sets it in all this rank's groups."""
        return self._default.device

    @device.setter
    def device(self, device: Any) -> None:
        self._default.device = parse_device(device)

    def __contains__(self, rank: object) -> bool:
        return rank in self.ranks

    def __repr__(self) -> str:
        state = ", closed" if self._connection.ended else ""
        return f"<Group of ranks {list(self.ranks)} on {self.transport}, rank {self.rank}{state}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        """Itself, so that the copy of a model that holds a group talks to the same ranks."""
        return self

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a Group belongs to its rank, and cannot be pickled.")

    @entry_point
    def barrier(self, *, async_op: bool = False) -> Any:
        """Wait until every rank has called this."""
        return self._call("barrier", lambda: _BARRIER, None, None, async_op)

    @entry_point
    def send(self, x: Any, dst: int, tag: int = 0, *, async_op: bool = False) -> Any:
        """Give `x` to the `recv` of `dst` that has this tag. It may block until then."""
        dst, tag = self._peer(dst, "dst"), _tag(tag)
        lane, send = self._lanes.to(dst), self._messages.send
        if async_op:
            return lane.submit("send", with_containers_now(lambda x, _: send(x, dst, tag), x, None))
        return lane.run(send, x, dst, tag)

    @entry_point
    def recv(
        self, src: int, tag: int = 0, device: Any = None, *, out: Any = None, async_op: bool = False
    ) -> Any:
        """The oldest value that `src` has sent with this tag, whatever its shape and keys."""
        src, tag = self._peer(src, "src"), _tag(tag)
        lane = self._lanes.coming_from(src, tag)
        recv = partial(self._messages.recv, src, tag, optional_device(device))
        if async_op:
            return lane.submit("recv", with_containers_now(lambda _, out: recv(out), None, out))
        return lane.run(recv, out)

    def _peer(self, value: Any, name: str) -> int:
        peer = parse_int(value, name)
        if not 0 <= peer < self.size:
            raise OutOfRangeError(f"{name} is {peer}, but the ranks are 0 to {self.size - 1}.")
        if peer == self.rank:
            raise ArgumentError(f"{name} is {peer}, which is this rank itself.")
        return peer

    @entry_point
    def replicate(self, x: Any) -> Any:
        """A copy of `x`, made with no communication, whose backward sums the ranks' gradients.

        It goes where a value that all ranks hold enters work that is split among them.
        """
        return gradients.replicate(self._session, x)

    @entry_point
    def synchronize(self, x: Any = None) -> None:
        """Wait for this rank's non-blocking calls in the group, then for work on its devices.

        Those are the default device, and the devices of the tensors in `x`. It raises the first
        error of those calls that no future has been asked for.
        """
        self._lanes.drain()
        _raise_first(self._lanes.take_errors())
        for device in {self.device, *(spec.device for spec in survey(x, "x")[1])}:
            if backend := registry.wake().backends.get(device.backend):
                backend.synchronize(device)

    @entry_point
    def new_group(self, ranks: Iterable[int]) -> "Group | None":
        """A group of these positions, in this order. All ranks call it; the others get None."""

        def positions() -> list[int]:
            chosen = [parse_int(rank, "each of ranks") for rank in parse_list(ranks, "ranks")]
            if outside := [rank for rank in chosen if not 0 <= rank < self.size]:
                raise OutOfRangeError(f"ranks has {outside[0]}, but they are 0 to {self.size - 1}.")
            if not chosen or len(set(chosen)) < len(chosen):
                raise ArgumentError(f"ranks is {chosen}. Name at least one, and none twice.")
            return chosen

        lists = [note.values for note in self._poll("new_group", positions)]
        require_equal(lists, lambda chosen: f"ranks={list(chosen)}")
        return self._subgroup(lists[0]) if self.rank in lists[0] else None

    @entry_point
    def split(self, color: int | None, key: int = 0) -> "Group | None":
        """The group of the ranks with this `color`, ordered by `key`, then by rank.

        All ranks call it. One whose `color` is None gets None.

        >>> collectives.launch(lambda world: world.split(world.rank % 2).ranks, 4)
        [(0, 2), (1, 3), (0, 2), (1, 3)]
        """

        def choice() -> list[int | None]:
            ours = int(color) if isinstance(color, bool) else color
            return [None if ours is None else parse_int(ours, "color"), parse_int(key, "key")]

        colors, keys = zip(*(note.values for note in self._poll("split", choice)))
        ours = [rank for rank in range(self.size) if colors[rank] == colors[self.rank]]
        return None if color is None else self._subgroup(tuple(sorted(ours, key=keys.__getitem__)))

    def _poll(self, name: str, values: Callable[[], Iterable[int | None]]) -> Any:
        """A call that carries some integers from each rank, and gives all ranks' notes."""
        return self._session.lane.run(self._session.poll, name, values)

    def _subgroup(self, positions: tuple[int, ...]) -> "Group":
        self._made[positions] += 1
        name = f"{'-'.join(map(str, positions))}.{self._made[positions]}"
        make = partial(self._link.subgroup, positions, name, self.timeout)
        link = self._session.lane.run(self._connection.in_step, make)
        world, ranks = self._world, tuple(self.ranks[position] for position in positions)
        group = Group(link, self.transport, self.timeout, (world, ranks))
        world._subgroups = [each for each in world._subgroups if not each._connection.ended]
        world._subgroups.append(group)
        return group

    def _among(self, positions: tuple[int, ...]) -> "Group":
        """For meshes: a subgroup that is kept, and that only its members ask for."""
        if positions == tuple(range(self.size)):
            return self
        if positions not in self._kept:
            self._kept[positions] = self._subgroup(positions)
        return self._kept[positions]

    def _refuse(self, error: Exception) -> NoReturn:
        """For meshes: raise `error` here, and on the ranks that are entering a collective."""

        def terms() -> NoReturn:
            raise error

        self._session.call(terms, None)
        raise error

    def _trade(self, sends: ByPeer, receives: ByPeer) -> None:
        """For meshes: host arrays of any strides, to and from other ranks. All ranks call it."""
        trade = Trade(self._link, sends, receives)

        def run() -> None:
            rounds = trade.rounds(self._session.poll("redistribute", trade.summary))
            self._connection.in_step(lambda: trade.run(rounds, self.timeout))

        self._session.lane.run(run)

    def close(self) -> None:
        """Finish this rank's non-blocking calls and leave. The world takes its subgroups along.

        It raises as `synchronize` does. A rank that still counts on this one gets a `PeerError`.
        """
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
            error = None
        unheard = self._leave(error)
        if error is None:
            _raise_first(unheard)

    def _leave(self, cause: BaseException | None) -> list[BaseException]:
        """Returns the errors of non-blocking calls that would be news to the caller."""
        groups, unheard = [*self._subgroups, self], []
        try:
            for group in groups if cause is None else ():
                group._lanes.drain()
        finally:
            for group in groups:
                group._connection.close(cause)
        echoes = PeerError if any(group._lanes.heard_of_failure for group in groups) else ()
        for group in groups:
            group._lanes.close()
            unheard += [each for each in group._lanes.take_errors() if not isinstance(each, echoes)]
        return unheard


def _raise_first(unheard: list[BaseException]) -> None:
    if unheard:
        others = f" {len(unheard) - 1} more failed after it." if unheard[1:] else ""
        unheard[0].add_note(f"It was a non-blocking call, and nobody asked its future.{others}")
        raise unheard[0]


def _tag(value: Any) -> int:
    tag = parse_int(value, "tag")
    if not -(2**63) <= tag < 2**63:
        raise ArgumentError(f"tag is {tag}, but must fit in 64 bits.")
    return tag
