"""The graph of who waits for whom, and the ranks at which it ends."""

from collections.abc import Iterable, Mapping
from functools import cache

from collectives.groups.hangs.status import CallStatus, Status

_COUNTERPARTS = {"send": "recv", "recv": "send"}


class WaitGraph:
    """`statuses` has those of the `size` ranks that answered.

    Only a call that blocks its program makes a rank wait: a rank that sleeps with a receive posted
    is the cause of a hang, and no link in a chain.
    """

    def __init__(self, statuses: Mapping[int, Status], size: int) -> None:
        self.statuses, self.size = statuses, size
        self._begun = {rank: dict(status.begun) for rank, status in statuses.items()}
        self._absent = cache(self._not_yet_in)

    def blocking(self, rank: int) -> list[CallStatus]:
        status = self.statuses.get(rank)
        return [call for call in status.calls if call.blocks] if status else []

    def awaited(self, rank: int, call: CallStatus) -> frozenset[int]:
        """The ranks that have not come to this call of `rank`, or that may not have."""
        if call.number:
            absent = self._absent(call.group, call.members, call.number)
        else:
            absent = frozenset(peer for peer in call.peers if not self._meets(peer, rank, call))
        # A rank that was too slow to answer is cleared if the link has seen it come.
        return absent.intersection(call.suspects) or absent

    def root_causes(self, first: Iterable[int]) -> list[int]:
        """Where the waits from these ranks lead: to ranks that wait for nobody, or into cycles."""
        reach: dict[int, int] = {}  # bit masks, which keep the closure quick among many ranks
        queue = set(first)
        while queue:
            rank = queue.pop()
            peers = self.successors(rank)
            reach[rank] = sum(1 << peer for peer in peers | {rank})
            queue |= peers - reach.keys()
        for middle in reach:
            for rank, mask in reach.items():
                if mask >> middle & 1:
                    reach[rank] = mask | reach[middle]
        # In a cycle with no way out, every rank reaches the same ones.
        alike: dict[int, list[int]] = {}
        for rank, mask in reach.items():
            alike.setdefault(mask, []).append(rank)
        closed = (ranks for mask, ranks in alike.items() if mask.bit_count() == len(ranks))
        return sorted(rank for ranks in closed for rank in ranks)

    def successors(self, rank: int) -> frozenset[int]:
        return frozenset().union(*(self.awaited(rank, call) for call in self.blocking(rank)))

    def _not_yet_in(self, group: str, members: tuple[int, ...], number: int) -> frozenset[int]:
        ranks = members or range(self.size)
        return frozenset(r for r in ranks if self._begun.get(r, {}).get(group, 0) < number)

    def _meets(self, peer: int, rank: int, call: CallStatus) -> bool:
        """Whether `peer` is in the other side of this call."""
        wanted = _COUNTERPARTS.get(call.operation, call.operation), call.group
        calls = self.statuses[peer].calls if peer in self.statuses else ()
        return any((its.operation, its.group) == wanted and rank in its.peers for its in calls)
