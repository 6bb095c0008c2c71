"""`Group`: one rank's handle on some ranks."""

from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from functools import partial
from typing import Any, NoReturn, Self

from collectives.calls.entry import entry_point
from collectives.core.errors import ArgumentError, OutOfRangeError, UnsupportedError
from collectives.core.numbers import PYTHON
from collectives.core.request import Request, parse_int, parse_list
from collectives.core.specs import Device
from collectives.groups import gradients
from collectives.groups.agreeing.agreement import require_equal
from collectives.groups.agreeing.offers import DefaultDevice, Terms, refuse_traced, survey
from collectives.groups.connection import DEFAULT_TIMEOUT, Connection, parse_timeout
from collectives.groups.lanes import Lane
from collectives.groups.messages import Messages
from collectives.groups.moving.trades import ByPeer, Trade
from collectives.groups.operations import Operations, landing, submit
from collectives.groups.session import Session
from collectives.lists.tensors import to_device
from collectives.plugins.devices import parse_device
from collectives.plugins.registry import registry
from collectives.plugins.transport import Link

_BARRIER, _SEND, _RECV = (Terms(Request(name)) for name in ("barrier", "send", "recv"))


class Group(Operations):
    """Ranks that make the same calls in the same order. Get one from `launch` or `connect`.

    `rank`, `root`, `src` and `dst` are positions in this group. `ranks`, `in` and a `PeerError`'s
    `ranks` are world ranks.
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
        self._session = Session(self._connection, self._default)
        self._messages = Messages(self._connection, self._default)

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

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a Group belongs to its rank, and cannot be pickled or copied.")

    @entry_point
    def barrier(self, *, async_op: bool = False) -> Any:
        """Wait until every rank has called this."""

        def meet() -> None:
            self._session.run(lambda: _BARRIER, None, None, True)

        return _in_lane(self._session.lane, "barrier", meet, async_op)

    @entry_point
    def send(self, x: Any, dst: int, tag: int = 0, *, async_op: bool = False) -> Any:
        """Give `x` to the `recv` of `dst` that has this tag. It may block until then."""
        dst, tag = self._peer(dst, "dst"), _tag(tag)

        def send() -> None:
            self._messages.send(lambda: _SEND, x, dst, tag)

        return _in_lane(self._messages.lane("send", dst), "send", send, async_op)

    @entry_point
    def recv(
        self, src: int, tag: int = 0, device: Any = None, *, out: Any = None, async_op: bool = False
    ) -> Any:
        """The oldest value that `src` has sent with this tag, whatever its shape and keys."""
        src, tag = self._peer(src, "src"), _tag(tag)
        terms = _RECV._replace(device=landing(device))

        def recv() -> Any:
            return self._messages.recv(lambda: terms, out, src, tag)

        return _in_lane(self._messages.lane("recv", src), "recv", recv, async_op)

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
        tensors, specs, structure = survey(x, "x")
        refuse_traced(specs)
        leaves = [
            tensor
            if spec.needs_gradient or spec.device is PYTHON
            else to_device(tensor, spec.device)
            for tensor, spec in zip(gradients.replicate(self._session, tensors), specs)
        ]
        if structure is None:
            return leaves[0] if leaves else None
        from collectives.calls.trees import unflatten  # optree is slow to import

        return unflatten(structure, leaves, like=x)

    def synchronize(self, x: Any = None) -> None:
        """Wait for this rank's non-blocking calls in the group, then for work on its devices.

        Those are the default device, and the devices of the tensors in `x`. No rank is waited for.
        """
        self._drain()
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
            return [None if color is None else parse_int(color, "color"), parse_int(key, "key")]

        colors, keys = zip(*(note.values for note in self._poll("split", choice)))
        ours = [rank for rank in range(self.size) if colors[rank] == colors[self.rank]]
        return None if color is None else self._subgroup(tuple(sorted(ours, key=keys.__getitem__)))

    def _poll(self, name: str, values: Callable[[], Iterable[int | None]]) -> Any:
        """A call that carries some integers from each rank, and gives all ranks' notes."""
        return self._session.call(lambda: Terms(Request(name), values=tuple(values())), None)

    def _subgroup(self, positions: tuple[int, ...]) -> "Group":
        self._made[positions] += 1
        name = f"{'-'.join(map(str, positions))}.{self._made[positions]}"
        make = partial(self._link.subgroup, positions, name, self.timeout)
        link = self._session.lane.run(partial(self._connection.in_step, make))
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
            rounds = trade.rounds(self._poll("redistribute", trade.summary))
            self._connection.in_step(lambda: trade.run(rounds, self.timeout))

        self._session.lane.run(run)

    def close(self) -> None:
        """Finish this rank's non-blocking calls and leave. The world takes its subgroups along.

        It waits for no other rank. One that still counts on this rank gets a `PeerError`.
        """
        self._leave(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave(error)

    def _lanes(self) -> list[Lane]:
        return [self._session.lane, *self._messages.lanes.values()]

    def _drain(self) -> None:
        pending = (lane.last for lane in self._lanes())
        wait([each for each in pending if each and each not in self._messages.refusals])

    def _leave(self, cause: BaseException | None) -> None:
        groups = [*self._subgroups, self]
        try:
            for group in groups if cause is None else ():
                group._drain()
        finally:
            for group in groups:
                group._connection.close(cause)
        for group in groups:
            for lane in group._lanes():
                lane.close()


def _in_lane(lane: Lane, name: str, work: Callable[[], Any], async_op: bool) -> Any:
    return submit(lane, name, work) if async_op else lane.run(work)


def _tag(value: Any) -> int:
    tag = parse_int(value, "tag")
    if not -(2**63) <= tag < 2**63:
        raise ArgumentError(f"tag is {tag}, but must fit in 64 bits.")
    return tag
