"""The flight recorder: what one rank is doing in all its groups, and what its peers are."""

import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from types import CodeType, MethodType
from typing import Protocol, TypeAlias

from collectives.core.errors import PeerError
from collectives.groups.hangs import report, switches
from collectives.groups.hangs.sites import Site, in_library, site_text
from collectives.groups.hangs.status import WORLD, CallStatus, Failure, Status
from collectives.groups.hangs.survey import Survey
from collectives.groups.hangs.waits import WaitGraph
from collectives.plugins.transport import Link
from collectives.runtime import replay

_MOST_CALLS, _MOST_GROUPS, _LONGEST_MESSAGE = 16, 512, 2400
_SETTLED_SECONDS = 0.1


class Recorded(Protocol):
    """What the recorder reads of a communicator."""

    key: str
    ranks: tuple[int, ...]

    @property
    def sequence(self) -> int: ...

    def in_flight(self) -> Iterable[tuple["Entry", bool]]:
        """The call at the head of each queue, and whether the program waits for it."""


# A call: its group, its operation, the positions that it needs if it is no collective, the code and
# offset of its site, and its start. It is a plain tuple, since the smallest calls make one too.
Entry: TypeAlias = tuple[Recorded, str, tuple[int, ...], CodeType, int, float]


def site_of(entry: Entry) -> str:
    return site_text(*entry[3:5])


class Recorder:
    """It answers its peers for as long as one of the rank's groups is open."""

    def __init__(self, link: Link, checks_sites: bool) -> None:
        self._rank, self._size = link.rank, link.size
        self.checks_sites, self._warn_after = checks_sites, switches.warn_after()
        self._groups: dict[Recorded, None] = {}
        self.last: Entry | None = None
        self._failed: tuple[Entry | None, Failure] | None = None  # with what was last by then
        self._suspects: dict[Recorded, tuple[int, ...]] = {}  # of collectives that timed out
        self._survey: Survey | None = None
        self._left = threading.Event()

    def add(self, group: Recorded) -> None:
        self._groups[group] = None

    def open(self, link: Link, timeout: float | None) -> None:
        """Start to answer. All ranks of the world call this."""
        self._survey = Survey(link, self._status, timeout)
        if self._warn_after:
            name, seconds = "collectives-watchdog", [self._warn_after]
            threading.Thread(None, self._watch, name, seconds, daemon=True).start()

    def remove(self, group: Recorded) -> None:
        self._groups.pop(group, None)
        self._suspects.pop(group, None)
        if not self._groups:
            self._left.set()
            if self._survey:
                self._survey.close()

    def begin_of(self, group: Recorded) -> Callable[..., Entry]:
        """`begin` for this group; in C++, if that is there."""
        if replay.native is None:
            return MethodType(self.begin, group)
        state = self, group, sys._getframe, in_library, monotonic
        native: Callable[..., Entry] = replay.native.begin_of(state)
        return native

    def begin(self, group: Recorded, operation: str, peers: tuple[int, ...] = ()) -> Entry:
        """Note a call. The two frames below this one must be the library's."""
        try:
            frame = sys._getframe(3)
        except ValueError:  # the program passed the library's method to a thread of C
            frame = sys._getframe(2)
        while in_library[frame.f_globals.get("__name__", "")] and frame.f_back:  # as `users_frame`
            frame = frame.f_back
        self.last = entry = group, operation, peers, frame.f_code, frame.f_lasti, monotonic()
        return entry

    def begin_at(
        self, site: Site, group: Recorded, operation: str, peers: tuple[int, ...] = ()
    ) -> Entry:
        """As `begin`, for a call that was traced earlier."""
        self.last = entry = group, operation, peers, *site, monotonic()
        return entry

    def note_failure(self, error: PeerError) -> None:
        """Until this rank's next call, whoever waits for it is told to blame `error.ranks`."""
        self._failed = self.last, Failure(error.ranks, str(error)[:_LONGEST_MESSAGE])

    def explain_timeout(
        self, collective_of: Recorded | None, suspects: tuple[int, ...], seconds: float | None
    ) -> PeerError | None:
        """The report for a wait for `suspects`; None if nobody can be asked."""
        if not (self._survey and self._survey.is_open):
            return None
        call = CallStatus("", "", "", (), 0, suspects, True, True, suspects)
        if group := collective_of:
            self._suspects[group] = suspects
            call = call._replace(group=group.key, members=group.ranks, number=group.sequence)
        graph = WaitGraph(self._survey.ask(range(self._size)), self._size)
        return report.diagnose(graph, self._rank, call, seconds)

    def explain_departure(self, error: PeerError) -> PeerError:
        """The ranks of `error` have left. If others' faults drove them all away, blame those."""
        statuses = self.ask(error.ranks)
        failures = [status and status.failure for status in map(statuses.get, error.ranks)]
        if not (failures and failures[0] and all(failures)):
            return error
        blamed = sorted({rank for each in failures if each for rank in each.ranks})
        return PeerError(f"{error} Its last call had failed: {failures[0].message}", blamed)

    def ask(self, ranks: Iterable[int]) -> dict[int, Status]:
        return self._survey.ask(ranks) if self._survey else {}

    def _in_flight(self) -> Iterator[tuple[Entry, bool]]:
        for group in list(self._groups):
            yield from group.in_flight()

    def _status(self) -> Status:
        # In this order, a call that fails meanwhile is seen as one of the two.
        alike = {(*entry[:3], blocks): (entry, blocks) for entry, blocks in self._in_flight()}
        calls = sorted(alike.values(), key=lambda call: not call[1])[:_MOST_CALLS]
        last, failed = self.last, self._failed
        return Status(
            tuple(self._describe(*call) for call in calls),
            last and self._describe(last, False),
            failed[1] if failed and failed[0] is last else None,
            tuple((group.key, group.sequence) for group in list(self._groups)[:_MOST_GROUPS]),
            self._left.is_set(),
        )

    def _describe(self, entry: Entry, blocks: bool) -> CallStatus:
        group, operation, peers, *_, started = entry
        return CallStatus(
            operation,
            site_of(entry),
            group.key,
            () if group.key == WORLD else group.ranks,
            0 if peers else group.sequence,
            tuple(group.ranks[peer] for peer in peers),
            blocks,
            monotonic() - started > _SETTLED_SECONDS,
            () if peers else self._suspects.get(group, ()),
        )

    def _watch(self, seconds: float) -> None:
        """Log a report for each call that has blocked the program for so long."""
        since: dict[int, tuple[Entry, float | None]] = {}  # by id; None once it is logged
        while not self._left.wait(min(seconds / 10, 0.5)):
            now = monotonic()
            blocking = (entry for entry, blocks in self._in_flight() if blocks)
            since = {id(entry): since.get(id(entry), (entry, now)) for entry in blocking}
            for entry, start in since.values():
                if start is not None and now - start >= seconds:
                    since[id(entry)] = entry, None
                    self._warn(entry, seconds)

    def _warn(self, entry: Entry, seconds: float) -> None:
        asks = self._survey and self._survey.is_open
        graph = WaitGraph(self.ask(range(self._size)), self._size)
        causes = graph.root_causes(graph.awaited(self._rank, self._describe(entry, True)))
        logging.getLogger("collectives").warning(
            "rank %d has waited for %g s in %s, and goes on waiting.\n%s",
            *(self._rank, seconds, entry[1]),
            report.table(graph, causes, () if asks else [self._rank]),
        )
