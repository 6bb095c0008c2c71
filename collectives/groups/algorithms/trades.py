"""An exchange of host arrays whose sizes both ends know already, which is what resharding needs."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import TypeAlias

from collectives.core.dtypes import Array
from collectives.core.errors import MismatchError
from collectives.groups.algorithms.parcels import SMALL_LEAF, Parcel
from collectives.groups.handshake.headers import Note
from collectives.plugins.transport import Link

ByPeer: TypeAlias = Mapping[int, Sequence[Array]]


class Trade:
    """Each array is packed just before its turn, so at most one for each peer is held twice."""

    def __init__(self, link: Link, sends: ByPeer, receives: ByPeer) -> None:
        self._link = link
        self._step = max(16, link.round_bytes // max(1, link.size - 1))
        self._sends = {peer: _bundles(arrays) for peer, arrays in sends.items()}
        self._receives = {peer: _bundles(arrays) for peer, arrays in receives.items()}

    def summary(self) -> tuple[int, ...]:
        """The rounds that it needs, then digests of what goes to and comes from each rank."""
        sides = [
            tuple(sum(array.nbytes for array in bundle) for bundle in side.get(peer, ()))
            for side in (self._sends, self._receives)
            for peer in range(self._link.size)
        ]
        rounds = max(sum(-(-nbytes // self._step) for nbytes in side) for side in sides)
        return rounds, *map(hash, sides)

    def rounds(self, notes: Sequence[Note]) -> int:
        """From all ranks' summaries, which must fit together."""
        size, summaries = self._link.size, [note.values for note in notes]
        for sender, summary in enumerate(summaries):
            for receiver, other in enumerate(summaries):
                if summary[1 + receiver] != other[1 + size + sender]:
                    raise MismatchError(
                        f"what rank {sender} sends is not of the sizes that rank {receiver} "
                        "expects. Every rank must run the same plan."
                    )
        return max(summary[0] or 0 for summary in summaries)

    def run(self, rounds: int, timeout: float | None) -> None:
        sends = {peer: self._parts(bundles, True) for peer, bundles in self._sends.items()}
        receives = {peer: self._parts(bundles, False) for peer, bundles in self._receives.items()}
        for _ in range(rounds):
            self._link.exchange(_next_of(sends), _next_of(receives), timeout)
        _next_of(receives)  # which unpacks the last ones

    def _parts(self, bundles: list[list[Array]], sending: bool) -> Iterator[Array]:
        for bundle in bundles:
            parcel = Parcel(bundle)
            flat = parcel.packed() if sending else parcel.bytes
            for start in range(0, flat.size, self._step):
                yield flat[start : start + self._step]
            if not sending:
                parcel.unpack()


def _bundles(arrays: Sequence[Array]) -> list[list[Array]]:
    """Large arrays alone, and runs of small ones together."""
    bundles: list[list[Array]] = []
    for small, run in groupby((a for a in arrays if a.size), lambda a: a.nbytes < SMALL_LEAF):
        alike = list(run)
        bundles += [alike] if small else [[array] for array in alike]
    return bundles


def _next_of(streams: Mapping[int, Iterator[Array]]) -> list[tuple[int, Array]]:
    parts = ((peer, next(stream, None)) for peer, stream in streams.items())
    return [(peer, part) for peer, part in parts if part is not None]
