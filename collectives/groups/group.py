"""`Group`: one rank's handle on some ranks."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, NoReturn, Self, overload

from collectives.core.annotations import T
from collectives.core.errors import ArgumentError, OutOfRangeError, UnsupportedError
from collectives.core.operations import OPERATIONS
from collectives.core.request import parse_int, parse_list
from collectives.core.specs import Device, Tree
from collectives.groups import gradients
from collectives.groups.algorithms.select import AlgorithmName, parse_algorithm
from collectives.groups.communicator import DEFAULT_TIMEOUT, Communicator, parse_timeout
from collectives.groups.handshake.compare import require_equal
from collectives.groups.hangs.recorder import Recorder
from collectives.groups.hangs.switches import check_call_sites
from collectives.groups.leaving import leave
from collectives.groups.messages import Messages
from collectives.groups.objects import ObjectOperations
from collectives.groups.operations import Explaining, Operations, Untraced
from collectives.groups.planner import plan_call
from collectives.groups.point_to_point import PointToPoint
from collectives.plugins.backend import Backend
from collectives.plugins.devices import parse_device
from collectives.plugins.registry import registry
from collectives.plugins.transport import Link
from collectives.runtime.invocation import describe_one
from collectives.runtime.plan import Explanation
from collectives.runtime.runner import entry_point, traceable


class Group(Operations, PointToPoint, ObjectOperations):
    """Ranks that make the same calls in the same order.

    Get one from `launch`, `init`, `connect` or `wrap`. `rank`, `root`, `src` and `dst` are
    positions in this group. `ranks`, `in` and a `PeerError`'s `ranks` are world ranks.

    An operation takes this rank's tensor, Python number, or tree of them. These arguments recur:

    - `op` is a `ReduceOp`, its name, or torch's `ReduceOp`.
    - `out` receives the result and is returned. It may be the input.
    - `dtype` casts the input first.
    - `route` is `"auto"`, `"native"` (raise rather than emulate) or `"emulated"`.
    - `async_op=True` returns a `concurrent.futures.Future` at once. Leave the tensors alone until
      it is done. A collective on `nccl`'s GPUs first waits for all ranks to enter it.
    - `weight` is this rank's, and goes with `op="mean"`. A rank of weight 0 is ignored.
    - `deterministic` gives the bits of a left fold in rank order, on any device.
    - `grad` is `"sum"` if the ranks' losses add up, or `"replicated"` if all compute the same one.
    """

    def __init__(self, link: Link, transport: str, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        timeout, recorder = parse_timeout(timeout), Recorder(link, check_call_sites())
        communicator = Communicator(link, transport, timeout, plan_call, recorder)
        communicator.guarded(lambda: recorder.open(link, timeout))
        self._adopt(communicator)

    def _adopt(self, communicator: Communicator) -> Self:
        self._communicator, self._messages = communicator, Messages(communicator)
        self._call, self._begin = communicator.entry(), communicator.begin
        self._untraced = Untraced(communicator, self._call)
        self._kept: dict[tuple[int, ...], Group] = {}
        return self

    @property
    def rank(self) -> int:
        """This rank's position in the group."""
        return self._communicator.link.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._communicator.link.size

    @property
    def ranks(self) -> tuple[int, ...]:
        """The world rank at each position."""
        return self._communicator.ranks

    @property
    def local_rank(self) -> int:
        """This rank's position among those of the world on its machine."""
        return self._communicator.world.link.local_rank

    @property
    def is_main(self) -> bool:
        """Whether this is the group's rank 0."""
        return self._communicator.link.rank == 0

    @property
    def transport(self) -> str:
        """The name of what links the ranks."""
        return self._communicator.transport

    @property
    def timeout(self) -> float | None:
        """The seconds that a call waits for a peer; None for as long as it lives. It can be set."""
        return self._communicator.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._communicator.timeout = parse_timeout(seconds)
        for kept in self._kept.values():  # which the caller never sees
            kept.timeout = seconds

    @property
    def algorithm(self) -> AlgorithmName:
        """The algorithm that collectives are made to use, where it can serve; by default "auto".

        It is for tests and benchmarks, and starts as `COLLECTIVES_ALGORITHM` says. Set it alike on
        all ranks. New subgroups inherit it.
        """
        return self._communicator.algorithm

    @algorithm.setter
    def algorithm(self, name: AlgorithmName) -> None:
        self._communicator.force(parse_algorithm(name, "algorithm"))
        for kept in self._kept.values():
            kept.algorithm = name

    @property
    def device(self) -> Device:
        """Where received values land by default. Setting it sets it in all this rank's groups."""
        return self._communicator.world.device

    @device.setter
    def device(self, device: object) -> None:
        self._communicator.world.device = parse_device(device)

    def __contains__(self, rank: object) -> bool:
        return rank in self.ranks

    def __repr__(self) -> str:
        state = ", closed" if self._communicator.ended else ""
        return f"<Group of ranks {list(self.ranks)} on {self.transport}, rank {self.rank}{state}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        """Itself, so that the copy of a model that holds a group talks to the same ranks."""
        return self

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a Group belongs to its rank, and cannot be pickled.")

    def explain(self, operation: str, /, *args: object, **kwargs: object) -> Explanation:
        """How a collective with these arguments would run, and why. All ranks call it.

        The arguments are checked and compared as in the call itself, but no payload moves.

        >>> print(collectives.launch(lambda w: w.explain("all_reduce", np.ones(10**6)), 3)[0])
        all_reduce: native, by two_shot on threads: the ranks' tensors are in host memory
          1. all_reduce (threads): two_shot, sum float64[1000000]
        """
        if not isinstance(operation, str) or operation not in OPERATIONS:
            error = ArgumentError(f"explain: {operation!r} is none of {', '.join(OPERATIONS)}.")
            self._communicator.fail_call(error)
        explanation: Explanation = getattr(Explaining(self._communicator), operation)(
            *args, **kwargs
        )
        return explanation

    @overload
    def barrier(self, *, async_op: Literal[False] = ...) -> None: ...
    @overload
    def barrier(self, *, async_op: Literal[True]) -> Future[None]: ...
    @overload
    def barrier(self, *, async_op: bool) -> Any: ...
    @traceable
    def barrier(self, *, async_op: bool = False) -> object:
        """Wait until every rank has called this. See `Group` for `async_op`.

        >>> collectives.launch(lambda world: world.barrier(), 2)
        [None, None]
        """
        return self._call("barrier", None, None, async_op)

    def _trace(
        self,
        backend: Backend,
        method: Callable[..., T],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> T:
        from collectives.groups.traced.group import RunsNow, TracedGroup  # optree is slow to import

        traced, name = TracedGroup(self._communicator, self._messages, backend), method.__name__
        others: dict[str, Callable[..., T]] = {
            "send": partial(self._traced_send, traced),
            "recv": partial(self._traced_recv, traced),
            "replicate": traced.replicate,
        }
        with contextlib.suppress(RunsNow):
            if name in vars(ObjectOperations):
                traced.run_once(
                    f"{name} cannot be traced. Call it outside, and pass its result in."
                )
            return others.get(name, partial(method, traced))(*args, **kwargs)
        return method(self, *args, **kwargs)

    @traceable
    def replicate(self, x: T) -> T:
        """Copy `x`, with no communication. The backward pass sums the ranks' gradients.

        All ranks pass one shape. Use it where a value that they all hold enters work that is split.

        >>> def gradient(world):
        ...     x = torch.ones(1, requires_grad=True)
        ...     return torch.autograd.grad(world.replicate(x) * (world.rank + 1), x)[0]
        >>> collectives.launch(gradient, 2)
        [tensor([3.]), tensor([3.])]
        """
        copy: T = gradients.replicate(self._communicator, x)
        return copy

    @entry_point
    def synchronize(self, x: Tree = None) -> None:
        """Wait for this rank's non-blocking calls in the group, then for work on its devices.

        Those are the default device, and the devices of the tensors in `x`. It raises the first
        error of those calls that no future has been asked for. It is no barrier.

        >>> def step(world):
        ...     future = world.all_reduce(1, async_op=True)
        ...     world.synchronize()
        ...     return future.done()
        >>> collectives.launch(step, 2)
        [True, True]
        """
        self._communicator.queues.drain()
        _raise_first(self._communicator.queues.take_errors())
        for device in {self.device, *(spec.device for spec in describe_one(x, "x")[1])}:
            if backend := registry.wake().backends.get(device.backend):
                backend.synchronize(device)

    @entry_point
    def new_group(self, ranks: Iterable[int], *, members_only: bool = False) -> "Group | None":
        """Make a group of the positions `ranks`, in that order.

        All ranks call it, with the same list. Those that are left out get None. With
        `members_only`, those need not call it, and the members' lists are not compared.

        >>> collectives.launch(lambda w: (group := w.new_group([2, 0])) and group.rank, 3)
        [1, None, 0]
        """

        def positions() -> list[int]:
            chosen = [parse_int(rank, "each of ranks") for rank in parse_list(ranks, "ranks")]
            if outside := [rank for rank in chosen if not 0 <= rank < self.size]:
                raise OutOfRangeError(f"ranks has {outside[0]}, but they are 0 to {self.size - 1}.")
            if not chosen or len(set(chosen)) < len(chosen):
                raise ArgumentError(f"ranks is {chosen}. Name at least one, and none twice.")
            return chosen

        if members_only:
            return self._subgroup(chosen) if self.rank in (chosen := tuple(positions())) else None
        lists = self._communicator.all_gather_ints("new_group", positions)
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

        colors, keys = zip(*self._communicator.all_gather_ints("split", choice))
        ours = [rank for rank in range(self.size) if colors[rank] == colors[self.rank]]
        return None if color is None else self._subgroup(tuple(sorted(ours, key=keys.__getitem__)))

    def _subgroup(self, positions: tuple[int, ...]) -> "Group":
        return Group.__new__(Group)._adopt(self._communicator.subgroup(positions))

    def close(self) -> None:
        """Finish this rank's non-blocking calls and leave. The world takes its subgroups along.

        A posted receive that nothing matches is given up: at once if its peer is leaving too, and
        else after three seconds. Otherwise it raises as `synchronize` does. A rank that still
        counts on this one gets a `PeerError`.
        """
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
            error = None
        unheard = leave(self._communicator, error)
        if error is None:
            _raise_first(unheard)


def provisional(link: Link, transport: str, timeout: float | None) -> Group:
    """A world for the votes of ranks that are meeting, after which another may take its link.

    It opens no side channel, and compares no call sites, since the ranks may be other programs.
    """
    recorder = Recorder(link, checks_sites=False)
    return Group.__new__(Group)._adopt(Communicator(link, transport, timeout, plan_call, recorder))


def communicator_of(group: Group) -> Communicator:
    """For the packages that build on groups."""
    return group._communicator


def untraced(group: Group) -> Operations:
    """For the packages that build on groups, and need values at once."""
    return group._untraced


def kept_subgroup(group: Group, positions: tuple[int, ...]) -> Group:
    """The subgroup of these positions that all meshes share. Only its members call this."""
    if positions not in group._kept:
        if positions == tuple(range(group.size)):
            return group
        group._kept[positions] = group._subgroup(positions)
    return group._kept[positions]


def _raise_first(unheard: list[BaseException]) -> None:
    if unheard:
        others = f" {len(unheard) - 1} more failed after it." if unheard[1:] else ""
        unheard[0].add_note(f"It was a non-blocking call, and nobody asked its future.{others}")
        raise unheard[0]
