"""`Communicator`: one rank's state in one group. `Group` is its public face."""

import contextlib
import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from types import MappingProxyType
from typing import NoReturn, TypeAlias, TypeVar

from collectives.core.errors import ArgumentError, CollectiveError, PeerError
from collectives.core.request import Request
from collectives.core.specs import Device, Tree
from collectives.groups.algorithms.select import AlgorithmName, parse_algorithm
from collectives.groups.handshake.compare import Agreement
from collectives.groups.handshake.descriptions import Description, Descriptions
from collectives.groups.handshake.protocol import Handshake, Proposal, RankPlan, Refused
from collectives.groups.replay import hooks, rank_kind
from collectives.groups.snapshots import Snapshot
from collectives.groups.work_queue import WorkQueues
from collectives.plugins.transport import Link
from collectives.runtime import replay
from collectives.runtime.invocation import CallOptions, Invocation, parse_options
from collectives.runtime.replay import Miss
from collectives.runtime.runner import run

Planner: TypeAlias = Callable[
    ["Communicator", Invocation, Description, Agreement, Sequence[range], bool], RankPlan
]
T = TypeVar("T")

DEFAULT_TIMEOUT = 300.0
_SHARED, _DECLINED = Miss.SHARED, Miss.DECLINED  # an enum's attributes are slow to look up
_ALGORITHM = "COLLECTIVES_ALGORITHM"


def parse_timeout(timeout: object) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not float(timeout) > 0:
        raise ArgumentError(f"timeout is {timeout!r}, but must be positive seconds, or None.")
    return None if math.isinf(timeout) else min(float(timeout), threading.TIMEOUT_MAX / 2)


def _default_algorithm() -> AlgorithmName:
    return parse_algorithm(os.environ.get(_ALGORITHM) or "auto", _ALGORITHM)


class Communicator:
    """A link, with its timeout, its queues of calls and its failure state.

    Once it has `ended`, by a failure or by `close`, the link is closed and every call raises.
    `ranks` are the world ranks of its positions.
    """

    def __init__(
        self,
        link: Link,
        transport: str,
        timeout: float | None,
        planner: Planner,
        parent: "tuple[Communicator, tuple[int, ...]] | None" = None,
    ) -> None:
        self.link, self.transport, self.timeout = link, transport, timeout
        self.world: Communicator = parent[0].world if parent else self
        self.ranks = parent[1] if parent else tuple(range(link.size))
        self.algorithm: AlgorithmName = parent[0].algorithm if parent else _default_algorithm()
        self.device = Device("numpy")
        """Where received values land by default. Only the world's counts."""
        self.queues = WorkQueues()
        self.counts: Counter[object] = Counter()
        """Of other things that all ranks number alike, such as their subgroups."""
        self.ended = False
        self._planner, self._handshake = planner, Handshake(link, partial(planner, self))
        self._describe = Descriptions(link.rank, link.size).describe
        self._replays = replay.native and replay.native.RankReplays(link.size, link.frame_bytes)
        self._calls = 0  # that were not replayed
        self._subgroups: list[Communicator] = []
        self._failure: PeerError | None = None
        self._lock = threading.Lock()

    def call(self, parse: Callable[[], CallOptions], x: Tree = None, out: Tree = None) -> Tree:
        """Make a collective call, after those that are queued."""
        return self.queues.collectives.run(self.call_in_turn, parse, x, out, True)

    def entry(self) -> Callable[..., Tree]:
        """What the public methods call: the replay, which falls back to `operate`; or that."""
        if not self._replays:
            return partial(self.operate, None)
        entry: Callable[..., Tree] = self._replays.in_front_of(
            hooks(self._replays, self.operate, self._replay_failed, self, self.queues, self.link)
        )
        return entry

    def operate(
        self,
        miss: Miss | None,
        operation: str,
        x: Tree,
        out: Tree,
        async_op: bool,
        **arguments: object,
    ) -> Tree:
        """Make or start a public collective that was not replayed."""
        queue, parse = self.queues.collectives, partial(parse_options, operation, arguments)
        if miss is not _SHARED and not async_op:
            return queue.run(self.call_in_turn, parse, x, out, True, miss, arguments)
        if not async_op:  # the replay holds the turn
            return self.call_in_turn(parse, x, out, True, miss, arguments)
        try:
            held = Snapshot(x, out)
            later = held.parsed(parse, check=miss is not Miss.SHARED)
            issued = held.x, held.out, False, miss, arguments, (self.world.device, self.algorithm)
            call = partial(self.call_in_turn, later, *issued)
            return queue.submit(operation, lambda: held.finish(call()))
        except BaseException as error:  # an interrupt, which may have come after a frame was shared
            self.abort(error)
            raise

    def _replay_failed(self, error: BaseException) -> None:
        self.queues.heard_of_failure |= isinstance(error, PeerError)
        self.abort(error)

    def call_in_turn(
        self,
        parse: Callable[[], CallOptions],
        x: Tree,
        out: Tree,
        blocking: bool,
        miss: Miss | None = None,
        arguments: Mapping[str, object] = MappingProxyType({}),
        settings: tuple[Device, AlgorithmName] | None = None,
    ) -> Tree:
        """Describe, agree, and run. `parse` is called here, so that its errors reach all ranks.

        The caller holds the turn: the lock that orders this group's collectives. `miss` is why the
        replay did not run this call, if it was asked with these `arguments`. `settings` are the
        default device and the algorithm when a non-blocking call was issued.
        """
        if self.ended:
            raise self.refusal()
        replays = self._replays
        device, algorithm = settings or (self.world.device, self.algorithm)
        self._calls += 1
        invocation, shared = None, ()
        try:
            if miss is _SHARED:
                shared = replays.take_frames() or self.link.finish_share(self.timeout)  # type: ignore[attr-defined]
            try:
                options = parse()
                invocation, description = self._describe(options, x, out, device, algorithm)
                scalars = description.scalars(invocation) if description.has_scalars else b""
            except Exception as error:
                if shared:
                    raise
                self._handshake.refuse(error, self.timeout)
            invocation.blocking, invocation.sequence = (
                blocking,
                self._calls + (replays.count if replays else 0),
            )
            invocation.timeout, invocation.frames = self.timeout, shared
            proposal = self._handshake.open(invocation, description, scalars)
            plan, _, _, _, sizes = proposal.planned
            if plan is None or options.explain:
                result = plan.explanation if plan else invocation.numbers or None
            else:
                result = run(plan, invocation)
                result = (result, sizes(invocation)) if options.return_sizes and sizes else result
        except Refused as refusal:
            if refusal.failure:
                self.abort(refusal.failure)
            refused = refusal.error
        except BaseException as error:
            if not (invocation and invocation.finished):
                self.abort(error)
            raise
        else:
            if miss is not None and miss is not _DECLINED and not self.ended:
                self._record(miss, proposal, arguments, x, invocation, result, device)
                if algorithm != self.algorithm:  # it was set meanwhile
                    replays.forget()
            return result
        raise refused

    def _record(
        self,
        miss: Miss,
        proposal: Proposal,
        arguments: Mapping[str, object],
        x: Tree,
        invocation: Invocation,
        result: Tree,
        device: Device,
    ) -> None:
        """Let the replay take the next such call, or keep it away from one that is too large."""
        replays = self._replays
        if proposal.lengths is None:
            if miss is Miss.SHARED:
                replays.avoid()
        elif miss is Miss.UNKNOWN or not replays.missed_with(proposal.digest):
            world = self.world
            with contextlib.suppress(replay.Unreplayable):
                key, kind = rank_kind(
                    self.link,
                    proposal,
                    arguments,
                    x,
                    invocation,
                    result,
                    lambda: world.device is device,
                )
                replays.add(key, kind)

    def force(self, algorithm: AlgorithmName) -> None:
        self.algorithm = algorithm
        if self._replays:
            self._replays.forget()

    def all_gather_ints(
        self, name: str, values: Callable[[], Iterable[int | None]], in_turn: bool = False
    ) -> list[tuple[int, ...]]:
        """Each rank's integers, from a call that only has a handshake and goes by `name`."""

        def parse() -> CallOptions:
            return CallOptions(Request(name), integers=tuple(values()))

        return list(self.call_in_turn(parse, None, None, True) if in_turn else self.call(parse))

    def fail_call(self, error: Exception) -> NoReturn:
        """Raise `error` here, and on the ranks that are entering a collective."""

        def parse() -> NoReturn:
            raise error

        self.call(parse)
        raise error

    def count(self, what: object) -> int:
        self.counts[what] += 1
        return self.counts[what]

    def subgroup(self, positions: tuple[int, ...]) -> "Communicator":
        """A new communicator among these positions. They all call this, and no other rank does."""
        name = f"{'-'.join(map(str, positions))}.{self.count(positions)}"
        make = partial(self.link.subgroup, positions, name, self.timeout)
        link = self.queues.collectives.run(self.guarded, make)
        ranks, world = tuple(self.ranks[position] for position in positions), self.world
        made = Communicator(link, self.transport, self.timeout, self._planner, (self, ranks))
        world._subgroups = [*(each for each in world._subgroups if not each.ended), made]
        return made

    @property
    def all_ended(self) -> bool:
        """Whether its subgroups have ended too."""
        return all(each.ended for each in [self, *self._subgroups])

    def leave(self, cause: BaseException | None) -> list[BaseException]:
        """Close it and its subgroups; without a `cause`, after their non-blocking calls.

        Returns the errors of those calls that would be news to the caller.
        """
        leaving, unheard = [*self._subgroups, self], []
        try:
            for each in leaving if cause is None else ():
                each.queues.drain()
        finally:
            for each in leaving:
                each.close(cause)
        echoes = PeerError if any(each.queues.heard_of_failure for each in leaving) else ()
        for each in leaving:
            each.queues.close()
            unheard += [
                error for error in each.queues.take_errors() if not isinstance(error, echoes)
            ]
        return unheard

    def refusal(self) -> CollectiveError:
        """Why no call can be made any more."""
        if self._failure is None:
            return ArgumentError("the group is closed.")
        return PeerError(f"the group failed earlier: {self._failure}", self._failure.ranks)

    def guarded(self, work: Callable[[], T]) -> T:
        """Do work on the link. Any error aborts the communicator, since the work cannot resume."""
        if self.ended:
            raise self.refusal()
        try:
            return work()
        except BaseException as error:
            self.abort(error)
            raise

    def abort(self, error: BaseException) -> None:
        """End the communicator, since `error` left the ranks out of step."""
        if isinstance(error, PeerError):
            self._end(PeerError(str(error), error.ranks))
            # If a call on another thread failed first, this one has met only the closed link.
            first = self._failure or self._in_world(error)
            error.args, error.ranks = first.args, first.ranks
        else:
            self.close(error)

    def close(self, cause: BaseException | None = None) -> None:
        """`cause` is what made this rank leave. Any ranks that it names are world ranks."""
        if cause is None:
            return self._end(None)
        rank = self.link.rank
        blamed = cause.ranks if isinstance(cause, PeerError) else ()
        culprits = [self.ranks.index(each) for each in blamed if each in self.ranks]
        text = f"rank {rank} failed with {type(cause).__name__}: {cause}".removesuffix(": ")
        return self._end(PeerError(text, culprits or [rank]))

    def _in_world(self, error: PeerError) -> PeerError:
        """A link's error names positions in the group, and its caller's world ranks."""
        if self.ranks == tuple(range(len(self.ranks))):
            return error
        ranks = [self.ranks[rank] for rank in error.ranks if 0 <= rank < len(self.ranks)]
        return PeerError(f"{error} This group holds world ranks {list(self.ranks)}.", ranks)

    def _end(self, failure: PeerError | None) -> None:
        with self._lock:
            if self.ended:
                return
            self._failure = failure and self._in_world(failure)
            self.ended = True
        if self._replays:
            self._replays.forget()
        self.link.close(failure)
