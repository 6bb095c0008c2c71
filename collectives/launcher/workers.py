"""`Workers`: ranks that live on, keep state, and run one function after another."""

import os
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Concatenate, ParamSpec, Self, TypeVar
from weakref import finalize

from collectives.core.errors import ArgumentError, OutOfRangeError, UnsupportedError
from collectives.core.request import parse_int, parse_list
from collectives.core.specs import Tree
from collectives.groups.communicator import DEFAULT_TIMEOUT
from collectives.groups.group import Group
from collectives.launcher.rank_pool import RankPool

P = ParamSpec("P")
T = TypeVar("T")

_here = threading.local()  # a rank runs all its functions on one thread
# The pools that are running a function. Workers that are threads inherit it.
_running: ContextVar[tuple[RankPool, ...]] = ContextVar("running", default=())


class Worker:
    """One rank of `world`, which is cut into `groups` equal blocks of consecutive ranks.

    `Workers` passes one to each function. Under a launcher, every rank makes its own.
    """

    world: Group
    """All the workers."""
    block: Group
    """The workers of this block."""
    block_index: int
    """Which block this is, from 0."""
    state: dict[Any, Any]
    """For whatever should stay on this worker."""

    def __init__(self, world: Group, groups: int = 1) -> None:
        if not isinstance(world, Group):
            raise UnsupportedError(f"Worker: world must be a Group, but is {world!r}.")
        self.world, self.state = world, {}
        self.block_index = world.rank // (world.size // _parse_groups(groups, world.size))
        self.block = world.split(self.block_index) or world

    def __repr__(self) -> str:
        return f"<Worker {self.world.rank} of {self.world.size}, in block {self.block_index}>"

    def send_to_next(self, x: Tree, tag: int = 0, *, async_op: bool = False) -> Any:
        """Send `x` to the worker at this position in the next block."""
        peer = self.world.rank + self.block.size
        if peer >= self.world.size:
            raise OutOfRangeError(f"send_to_next: block {self.block_index} is the last.")
        return self.world.send(x, peer, tag, async_op=async_op)

    def recv_from_previous(
        self, tag: int = 0, device: object = None, *, out: Tree = None, async_op: bool = False
    ) -> Any:
        """What the worker at this position in the previous block has sent."""
        if self.block_index == 0:
            raise OutOfRangeError("recv_from_previous: block 0 is the first.")
        peer = self.world.rank - self.block.size
        return self.world.recv(peer, tag, device, out=out, async_op=async_op)


class Workers:
    """`size` workers on this machine, in `groups` equal blocks of consecutive ranks.

    `transport` and `timeout` are those of `launch`. `cpus` pins each worker to one CPU. An error on
    any worker is raised here, and ends them all.

    >>> with collectives.Workers(4, groups=2) as workers:
    ...     _ = workers.run(lambda worker: worker.state.update(x=10 * worker.world.rank))
    ...     workers.run(lambda worker: worker.block.all_reduce(worker.state["x"]))
    [10, 10, 50, 50]
    """

    size: int
    """The number of workers."""
    groups: int
    """The number of blocks."""

    def __init__(
        self,
        size: int,
        groups: int = 1,
        transport: str = "threads",
        timeout: float | None = DEFAULT_TIMEOUT,
        *,
        cpus: Sequence[int] | None = None,
    ) -> None:
        self.size = parse_int(size, "size")
        self.groups = _parse_groups(groups, self.size)
        pins = None if cpus is None else _parse_cpus(cpus, self.size)
        self._turn = threading.Lock()
        self._pool = RankPool(self.size, transport, timeout)
        self._close = finalize(self, self._pool.close)
        self._pool.run(partial(_start, self.groups, pins))

    def run(
        self, fn: Callable[Concatenate[Worker, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        """`fn(worker, *args, **kwargs)` of every worker, in rank order."""
        return self._run(None, fn, args, kwargs)

    def run_on(
        self,
        rank: int,
        fn: Callable[Concatenate[Worker, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """As `run`, on one worker only: to put a value there, or to fetch one."""
        rank = parse_int(rank, "rank")
        if not 0 <= rank < self.size:
            raise OutOfRangeError(f"rank is {rank}, but the workers are 0 to {self.size - 1}.")
        return self._run(rank, fn, args, kwargs)[rank]

    def _run(
        self,
        rank: int | None,
        fn: Callable[..., T],
        args: Sequence[object],
        kwargs: dict[str, object],
    ) -> list[T]:
        if not callable(fn):
            raise UnsupportedError(f"fn must be a function of the worker, but is {fn!r}.")
        if self._pool.inherited:
            raise ArgumentError(
                "these Workers belong to the parent of this forked process. Make new ones here."
            )
        if self._pool in _running.get():
            raise ArgumentError("a worker cannot give its own Workers a function: it would hang.")
        with self._turn:
            token = _running.set((*_running.get(), self._pool))
            try:
                return self._pool.run(partial(_call, rank, fn, args, kwargs))
            finally:
                _running.reset(token)

    def close(self) -> None:
        """End the workers. This also happens when the object is dropped, and at exit."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _parse_groups(value: int, size: int) -> int:
    groups = parse_int(value, "groups")
    if groups < 1 or size % groups:
        raise ArgumentError(f"groups is {groups}, but must divide the {size} workers evenly.")
    return groups


def _parse_cpus(cpus: Sequence[int], size: int) -> list[int]:
    if not hasattr(os, "sched_setaffinity"):
        raise UnsupportedError("Workers: this platform cannot pin a worker to a CPU.")
    chosen = [parse_int(cpu, "each of cpus") for cpu in parse_list(cpus, "cpus")]
    allowed = sorted(os.sched_getaffinity(0))
    if len(chosen) != size or not set(chosen) <= set(allowed):
        raise ArgumentError(f"Workers: cpus is {chosen}, but must be {size} out of {allowed}.")
    return chosen


def _start(groups: int, cpus: list[int] | None, world: Group) -> None:
    if cpus:
        os.sched_setaffinity(0, {cpus[world.rank]})
    _here.worker = Worker(world, groups)


def _call(
    rank: int | None,
    fn: Callable[..., object],
    args: Sequence[object],
    kwargs: dict[str, object],
    world: Group,
) -> Any:
    return fn(_here.worker, *args, **kwargs) if rank in (None, world.rank) else None
