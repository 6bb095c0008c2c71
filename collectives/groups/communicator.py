"""`Communicator`: one rank's state in one group. `Group` is its public face."""

import contextlib
import hashlib
import logging
import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

from collectives.core.errors import ArgumentError, CollectiveError, PeerError
from collectives.core.request import Request
from collectives.core.specs import SENDER, Device, Tree
from collectives.core.weights import Weights
from collectives.groups import blame
from collectives.groups.algorithms.select import AlgorithmName, parse_algorithm
from collectives.groups.handshake.compare import Agreement
from collectives.groups.handshake.descriptions import Description, Descriptions
from collectives.groups.handshake.protocol import Handshake, Proposal, RankPlan, Refused
from collectives.groups.hangs.recorder import Entry, Recorder, site_of
from collectives.groups.hangs.sites import Site
from collectives.groups.hangs.status import WORLD
from collectives.groups.padding import fitted_value
from collectives.groups.replay import hooks, rank_kind
from collectives.groups.snapshots import Snapshot
from collectives.groups.work_queue import WorkQueues
from collectives.plugins.transport import Link
from collectives.runtime import replay
from collectives.runtime.invocation import CallOptions, Invocation, parse_options
from collectives.runtime.replay import Miss
from collectives.runtime.runner import run
from collectives.transports.lookup import stays_on_devices
from collectives.transports.scheduler import HasScheduler, Scheduler

Planner: TypeAlias = Callable[
    ["Communicator", Invocation, Description, Agreement, Sequence[range], bool], RankPlan
]
T = TypeVar("T")

DEFAULT_TIMEOUT = 300.0
_SHARED, _DECLINED = Miss.SHARED, Miss.DECLINED  # an enum's attributes are slow to look up
_WORTH_A_WARNING = 16 << 20
_ROOTED = ("broadcast", "scatter")
_ALGORITHM = "COLLECTIVES_ALGORITHM"


def parse_timeout(timeout: object) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not float(timeout) > 0:
        raise ArgumentError(f"timeout is {timeout!r}, but must be positive seconds, or None.")
    return None if math.isinf(timeout) else min(float(timeout), threading.TIMEOUT_MAX / 2)


def _default_algorithm() -> AlgorithmName:
    return parse_algorithm(os.environ.get(_ALGORITHM) or "auto", _ALGORITHM)


class Completed(NamedTuple):
    """What a traced call gets: its result, and what its backward pass must know."""

    result: Tree
    number: int
    weights: Weights | None
    agreement: Agreement


class _Later(partial[Tree]):
    """An `x` that is made within its call, so that all ranks hear of an error in making it."""


def _with_site(parse: Callable[[], CallOptions], entry: Entry) -> CallOptions:
    return parse()._replace(site=site_of(entry))


class Communicator:
    """A link, with its timeout, its queues of calls and its failure state.

    Once it has `ended`, by a failure or by `close`, the link is closed and every call raises.
    `ranks` are the world ranks of its positions, and `key` names it alike on all of them.
    """

    def __init__(
        self,
        link: Link,
        transport: str,
        timeout: float | None,
        planner: Planner,
        recorder: Recorder,
        parent: "tuple[Communicator, tuple[int, ...], str] | None" = None,
    ) -> None:
        self.link, self.transport, self.timeout = link, transport, timeout
        self.world: Communicator = parent[0].world if parent else self
        self.ranks = parent[1] if parent else tuple(range(link.size))
        self.key = parent[2] if parent else WORLD
        self.algorithm: AlgorithmName = parent[0].algorithm if parent else _default_algorithm()
        self.device = Device("numpy")
        """Where received values land by default. Only the world's counts."""
        self.on_devices = stays_on_devices(transport)
        self.recorder = recorder
        self.begin = recorder.begin_of(self)
        """Notes a call in the recorder, by its operation and any peers."""
        self.in_thread = isinstance(link, HasScheduler) and link.size > 1
        """Whether the other ranks are threads of this process."""
        scheduler = link.scheduler if isinstance(link, HasScheduler) else Scheduler()
        self.queues = WorkQueues(scheduler, self.recorder)
        self.in_flight = self.queues.in_flight
        self.counts: Counter[object] = Counter()
        """Of other things that all ranks number alike, such as their subgroups."""
        self.ended = False
        self._planner, self._handshake = planner, Handshake(link, partial(planner, self))
        self._describe = Descriptions(link.rank, link.size).describe
        native = None if self.recorder.checks_sites else replay.native  # a replay tells no site
        self._replays: Any = native and native.RankReplays(link.size, link.frame_bytes)
        self._calls = 0  # that Python began
        self._subgroups: list[Communicator] = []
        self._failure: PeerError | None = None
        self._lock = threading.Lock()
        self.recorder.add(self)

    @property
    def sequence(self) -> int:
        """The number of collectives that this rank has begun."""
        return self._calls + (self._replays.count if self._replays else 0)

    def call(
        self,
        name: str,
        parse: Callable[[], CallOptions],
        x: Tree = None,
        out: Tree = None,
        blocking: bool = True,
        site: Site | None = None,
    ) -> Tree:
        """Make a collective call, after those that are queued. A traced one has its own `site`."""
        entry = self.recorder.begin_at(site, self, name) if site else self.begin(name)
        if self.recorder.checks_sites:
            parse = partial(_with_site, parse, entry)
        return self.queues.collectives.run(entry, self.call_in_turn, parse, x, out, blocking)

    def entry(self) -> Callable[..., Tree]:
        """What the public methods call: the replay, which falls back to `operate`; or that."""
        if not self._replays:
            return partial(self.operate, None)
        python = self.operate, self._replay_failed, self, self.begin
        entry: Callable[..., Tree] = self._replays.in_front_of(
            hooks(self._replays, *python, self.queues, self.link)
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
        queue, entry = self.queues.collectives, self.begin(operation)
        parse = partial(parse_options, operation, arguments)
        if self.recorder.checks_sites:
            parse = partial(_with_site, parse, entry)
        if miss is not _SHARED and not async_op:
            return queue.run(entry, self.call_in_turn, parse, x, out, True, miss, arguments)
        if not async_op:  # the replay holds the turn
            return self.call_in_turn(parse, x, out, True, miss, arguments)
        try:
            held = Snapshot(x, out)
            later = held.parsed(parse, check=miss is not Miss.SHARED)
            issued = held.x, held.out, False, miss, arguments, (self.world.device, self.algorithm)
            call = partial(self.call_in_turn, later, *issued)
            only_receives = operation in _ROOTED or (x is None and operation != "barrier")
            default = self.home(held.asked, self.world.device) if only_receives else None
            devices = miss is not _SHARED and held.accelerators(default)
            if devices and (overlap := self.link.overlap(held.tensors, devices)):
                return queue.launch(entry, lambda: held.finish(call()), overlap)
            return queue.submit(entry, lambda: held.finish(call()))
        except BaseException as error:  # an interrupt, which may have come after a frame was shared
            self.abort(error)
            raise

    def _replay_failed(self, error: BaseException) -> None:
        self.abort(error)
        self.queues.hear(error)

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
        self._calls += miss is not _SHARED
        invocation, shared = None, ()
        try:
            if miss is _SHARED:
                shared = replays.take_frames() or self.link.finish_share(self.timeout)  # type: ignore[attr-defined]
            try:
                options = parse()
                value = x() if type(x) is _Later else x
                home = self.home(SENDER, device) if options.device is SENDER else device
                invocation, description = self._describe(options, value, out, home, algorithm)
                scalars = description.scalars(invocation) if description.has_scalars else b""
            except Exception as error:
                if shared:
                    raise
                self._handshake.refuse(error, self.timeout)
            invocation.blocking = blocking
            invocation.timeout, invocation.frames = self.timeout, shared
            proposal = self._handshake.open(invocation, description, scalars)
            plan, _, _, _, sizes = proposal.planned
            if plan is None or options.explain:
                result = plan.explanation if plan else invocation.numbers or None
            else:
                if plan.backward:
                    invocation.sequence = self.sequence
                result = run(plan, invocation)
                result = (result, sizes(invocation)) if options.return_sizes and sizes else result
                if options.recorded is not None:
                    result = Completed(
                        result, self.sequence, invocation.weights, proposal.agreement
                    )
        except Refused as refusal:
            if refusal.failure:
                self.abort(refusal.failure)
            refused = refusal.error
        except BaseException as error:
            if not (invocation and invocation.finished):
                self.abort(error)
            raise
        else:
            if proposal.agreement.fitted:
                fit = _Later(fitted_value, proposal.agreement, invocation, self.link.rank, device)
                return self.call_in_turn(parse, fit, out, blocking, settings=(device, algorithm))
            if miss is not None and miss is not _DECLINED and not self.ended:
                self._record(miss, proposal, arguments, x, invocation, result, device)
                if algorithm != self.algorithm:  # it was set meanwhile
                    replays.forget()
            return result
        raise refused

    def home(self, asked: Device | None, default: Device) -> Device:
        """The default device of a call. For the sender's, it is the one that the link prefers."""
        return (asked is SENDER and default.on_host and self.link.accelerator()) or default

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

    def note_staging(self, operation: str, nbytes: int, reason: str) -> None:
        """Warn once if much crosses the host, where the transport is meant to prevent that."""
        if nbytes >= _WORTH_A_WARNING and self.on_devices and self.world.count(reason) == 1:
            logging.getLogger("collectives").warning(
                "%s copies %d MiB between a device and the host on rank %d, since %s.",
                *(operation, nbytes >> 20, self.world.link.rank, reason),
            )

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

        if in_turn:
            return list(self.call_in_turn(parse, None, None, True))
        return list(self.call(name, parse))

    def fail_call(self, error: Exception) -> NoReturn:
        """Raise `error` here, and on the ranks that are entering a collective."""

        def parse() -> NoReturn:
            raise error

        self.call("a refused call", parse)
        raise error

    def count(self, what: object) -> int:
        self.counts[what] += 1
        return self.counts[what]

    def subgroup(self, positions: tuple[int, ...]) -> "Communicator":
        """A new communicator among these positions. They all call this, and no other rank does."""
        name = f"{'-'.join(map(str, positions))}.{self.count(positions)}"
        make = partial(self.link.subgroup, positions, name, self.timeout)
        entry = self.begin("new_group", tuple(each for each in positions if each != self.link.rank))
        link = self.queues.collectives.run(entry, self.guarded, make, False)
        key = hashlib.blake2b(f"{self.key}/{name}".encode(), digest_size=8).hexdigest()
        ranks, world = tuple(self.ranks[position] for position in positions), self.world
        parent = self, ranks, key
        made = Communicator(
            link, self.transport, self.timeout, self._planner, self.recorder, parent
        )
        world._subgroups = [*(each for each in world._subgroups if not each.ended), made]
        return made

    def with_subgroups(self) -> "list[Communicator]":
        """Those that close with it, and then itself."""
        return [*self._subgroups, self]

    def refusal(self) -> CollectiveError:
        """Why no call can be made any more."""
        if self._failure is None:
            return ArgumentError("the group is closed.")
        return PeerError(f"the group failed earlier: {self._failure}", self._failure.ranks)

    def guarded(self, work: Callable[[], T], collective: bool = True) -> T:
        """Do work on the link. Any error aborts the communicator, since the work cannot resume."""
        if self.ended:
            raise self.refusal()
        try:
            return work()
        except BaseException as error:
            self.abort(error, collective)
            raise

    def abort(self, error: BaseException, collective: bool = True) -> None:
        """End the communicator, since `error` left the ranks out of step.

        A link's `PeerError` is rewritten to what the program should hear.
        """
        if not isinstance(error, PeerError):
            return self.close(error)
        failure = blame.in_world_ranks(error, self.ranks)
        try:
            if not self.ended:
                failure = self.explain(error, collective)
        finally:
            self._end(failure)
        # If a call on another thread failed first, this one has met only the closed link.
        first = self._failure or failure
        error.args, error.ranks, error._kind = first.args, first.ranks, ""
        return None

    def explain(self, error: PeerError, collective: bool) -> PeerError:
        """A link's error in world ranks, followed to its root cause as far as peers can tell."""
        plain = blame.in_world_ranks(error, self.ranks)
        if error._kind == "late":
            seconds = None if self.queues.scheduler.takes_turns else self.timeout
            group = self if collective else None
            return self.recorder.explain_timeout(group, plain.ranks, seconds) or plain
        plain._kind = error._kind
        return self.recorder.explain_departure(plain) if error._kind == "left" else plain

    def close(self, cause: BaseException | None = None) -> None:
        """`cause` is what made this rank leave. Any ranks that it names are world ranks."""
        if cause is None:
            return self._end(None)
        rank = self.ranks[self.link.rank]
        blamed = (each.ranks for each in (cause, cause.__cause__) if isinstance(each, PeerError))
        text = f"rank {rank} failed with {type(cause).__name__}: {cause}".removesuffix(": ")
        size = len(self.world.ranks)  # the error may be another world's
        return self._end(PeerError(text, [r for r in next(blamed, ()) if r < size] or [rank]))

    def _end(self, failure: PeerError | None) -> None:
        with self._lock:
            if self.ended:
                return
            self._failure, self.ended = failure, True
        if self._replays:
            self._replays.forget()
        try:
            if failure:
                self.recorder.note_failure(failure)
            self.link.close(failure and blame.for_peers(failure, self.ranks, self.link.rank))
        finally:
            self.recorder.remove(self)
