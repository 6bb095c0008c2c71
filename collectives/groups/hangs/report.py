"""The text of a hang report, and the ranks that it blames."""

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import NamedTuple

from collectives.core.errors import PeerError
from collectives.groups.hangs.status import CallStatus, Status
from collectives.groups.hangs.waits import WaitGraph
from collectives.plugins.transport import LATE, named

_MOST_LINES, _MOST_RUNS = 16, 6
_MOST_DETAILED = 8  # places; with more, ranks on one line of the program merge whatever their group


def diagnose(graph: WaitGraph, rank: int, call: CallStatus, seconds: float | None) -> PeerError:
    """The error for this call of `rank`, which has waited so long. None is for a certain wait."""
    causes = graph.root_causes(graph.awaited(rank, call))
    cycle = [cause for cause in causes if graph.successors(cause)]
    if not all(its.settled or seconds is None for each in cycle for its in graph.blocking(each)):
        causes, cycle = [], []  # the ranks are still moving, and answered at different moments
    blamed = sorted({each for cause in causes for each in _behind(graph, cause)} or call.suspects)
    for cause in causes:
        status = graph.statuses.get(cause)
        if status and status.failure and sorted(status.failure.ranks) == blamed:
            return PeerError(f"rank {cause} gave up earlier: {status.failure.message}", blamed)
    after = "" if seconds is None else f" after {seconds:g} s"
    if cycle:
        headline = f"deadlock{after}: {_ranks(cycle)} wait for each other."
    elif seconds is None:
        headline = f"deadlock: no rank can go on without {_ranks(blamed)}."
    else:
        headline = LATE.format(_ranks(blamed), seconds)
    return PeerError(f"{headline}\n{table(graph, blamed)}", blamed)


def _behind(graph: WaitGraph, cause: int) -> Sequence[int]:
    """A rank that waits for nobody is at fault, unless it has itself met another's fault."""
    status = graph.statuses.get(cause)
    if status is None or graph.successors(cause):
        return [cause]
    if blocking := graph.blocking(cause):
        return blocking[0].suspects or [cause]
    return (status.failure and status.failure.ranks) or [cause]


class _Place(NamedTuple):
    """Ranks that have all this in common share a line."""

    innocent: bool
    state: str
    site: str = ""
    operation: str = ""
    detail: object = None


def table(graph: WaitGraph, blamed: Collection[int], ranks: Sequence[int] = ()) -> str:
    """A line for each place that `ranks`, by default all, are at. The `blamed` come first."""
    places = _places(graph, blamed, ranks or range(graph.size), detailed=True)
    if len(places) > _MOST_DETAILED:
        places = _places(graph, blamed, ranks or range(graph.size), detailed=False)
    ordered = sorted(places, key=lambda place: (place.innocent, place.state == "in flight"))
    rows = [_row(graph, place, places[place]) for place in ordered[:_MOST_LINES]]
    width = max(len(who) for who, _ in rows)
    lines = [f"  {who:{width}}  {what}" for who, what in rows]
    if rest := ordered[_MOST_LINES:]:
        others = {rank for place in rest for rank, _ in places[place]}
        lines.append(f"  {_ranks(others)}: at {len(rest)} more places")
    return "\n".join(lines)


def _places(
    graph: WaitGraph, blamed: Collection[int], ranks: Sequence[int], detailed: bool
) -> dict[_Place, list[tuple[int, CallStatus | None]]]:
    places: dict[_Place, list[tuple[int, CallStatus | None]]] = {}
    for rank in ranks:
        for state, call in _states(graph.statuses.get(rank)):
            place = _Place(rank not in blamed, state)
            if call:
                detail = (call.group, call.number, call.peers) if detailed else None
                place = _Place(*place[:2], call.site, call.operation, detail)
            places.setdefault(place, []).append((rank, call))
    return places


def _states(status: Status | None) -> list[tuple[str, CallStatus | None]]:
    if status is None:
        return [("did not answer: suspended, cut off, gone, or holding the GIL", None)]
    calls = () if status.left else status.calls
    states = [("blocked" if call.blocks else "in flight", call) for call in calls]
    if any(call.blocks for call in calls):
        return [*states]
    return [("has left" if status.left else "in no call", status.last), *states]


def _row(
    graph: WaitGraph, place: _Place, there: Sequence[tuple[int, CallStatus | None]]
) -> tuple[str, str]:
    ranks, calls = {rank for rank, _ in there}, [call for _, call in there if call]
    if not calls:
        made_none = ", and has made none" * (place.state == "in no call")
        return _ranks(ranks), place.state + made_none
    name = _name(calls)
    if place.state not in ("blocked", "in flight"):
        return _ranks(ranks), f"{place.state}; last call: {name} at {place.site}"
    awaited = {peer for rank, call in there if call for peer in graph.awaited(rank, call)}
    waits = f"{'wait' if len(ranks) > 1 else 'waits'} for {_ranks(awaited)}" if awaited else ""
    kind = "non-blocking " * (place.state == "in flight")
    return _ranks(ranks), f"{place.site}  {kind}{name}, {waits or 'under way'}"


def _name(calls: Sequence[CallStatus]) -> str:
    """As "all_reduce #18 of group (2, 3)"."""
    first, groups = calls[0], len({call.group for call in calls})
    least, most = min(call.number for call in calls), max(call.number for call in calls)
    number = "" if not most else f" #{least}" if least == most else f" #{least} to #{most}"
    group = f"group ({', '.join(_runs(first.members))})" if first.members else "the world"
    return f"{first.operation}{number} of {f'{groups} groups' if groups > 1 else group}"


def _ranks(ranks: Collection[int]) -> str:
    runs = _runs(sorted(ranks))
    return f"ranks {runs[0]}" if len(runs) == 1 < len(ranks) else named(runs)


def _runs(ranks: Sequence[int]) -> list[str]:
    """Consecutive ranks as "4 to 63", and no more of those than fit a line."""
    runs: list[list[int]] = []
    for _, pairs in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        runs += [run] if len(run) > 3 else [[rank] for rank in run]
    texts = [f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs[:_MOST_RUNS]]
    more = sum(map(len, runs[_MOST_RUNS:]))
    return [*texts, f"{more} more"] if more else texts
