"""The ranks that take part in a call on meshes, and what they tell each other."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from weakref import WeakKeyDictionary

from collectives.core.dtypes import Array
from collectives.core.errors import ArgumentError, GradientError, MismatchError, PeerError
from collectives.groups import Group
from collectives.groups.handshake.compare import who_has_what
from collectives.sharding.layout import Grid
from collectives.sharding.mesh import Mesh

# A piece that is not dense is packed this much at a time, which bounds memory and stays in cache.
BUCKET_BYTES = 1 << 20

_exchanges: WeakKeyDictionary[Group, Iterator[int]] = WeakKeyDictionary()


class Participants:
    """Some ranks of a group, numbered as in that. This rank, `here`, need not be among them."""

    def __init__(self, world: Group, grids: Iterable[Grid]) -> None:
        self.world, self.here = world, world.rank
        self.ranks = tuple(sorted({rank for grid in grids for rank in grid.ranks}))
        self.takes_part = self.here in self.ranks
        self.has_peers = self.takes_part and len(self.ranks) > 1

    @property
    def group(self) -> Group:
        # It may wait for peers, so no cached_property: Python 3.11 has one lock for all instances.
        return self.world._among(self.ranks)

    def agree(self, title: str, needs: str = "", text: str = "") -> dict[int, str]:
        """Each rank's `text`, if all give one title and need the same gradients.

        A title has a line for each tensor. `needs` names the gradients, if any.
        """
        if not self.has_peers:
            return {self.here: text}
        ours = _digest(title), _digest(needs)
        notes = self._poll((*ours, *text.encode()))
        if any(note[0] != ours[0] for note in notes):
            raise MismatchError(
                f"{self._who_has(self._first_difference(title), 'asked for')}. Every rank must "
                "make the same calls, in the same order, with the same meshes and placements."
            )
        if any(note[1] != ours[1] for note in notes):
            needs = self._first_difference(needs or "no gradient")
            raise GradientError(
                f"{self._who_has(needs, 'needed')}. Every rank must take part in backward, or "
                "none. Use detach() or torch.no_grad() if no gradient is wanted."
            )
        return {rank: bytes(note[2:]).decode() for rank, note in zip(self.ranks, notes)}

    def _first_difference(self, text: str) -> str:
        """This rank's line at the first place where the ranks' texts differ."""
        lines = [*text.split("\n"), "nothing more"]
        by_line = zip(*self._poll(list(map(_digest, lines))))
        return next((line for line, row in zip(lines, by_line) if len(set(row)) > 1), text)

    def _who_has(self, ours: str, verb: str) -> str:
        told = who_has_what([bytes(note).decode() for note in self._poll(ours.encode())], verb)
        whole = len(self.ranks) == self.world.size
        return told if whole else f"among the ranks {list(self.ranks)}, counted from 0, {told}"

    def _poll(self, values: Sequence[int]) -> list[Sequence[int]]:
        return [note.values for note in self.group._poll("redistribute", lambda: values)]

    def number_exchange(self) -> int:
        """A number that is the same on every rank, for the backward pass to compare."""
        return next(_exchanges.setdefault(self.group, itertools.count(1)))

    def trade(self, sends: Mapping[int, list[Array]], receives: Mapping[int, list[Array]]) -> None:
        """Send arrays to some ranks and fill arrays from some, where both ends know the shapes."""
        self.group._trade(self._bucketed(sends), self._bucketed(receives))

    def _bucketed(self, by_rank: Mapping[int, list[Array]]) -> dict[int, list[Array]]:
        return {
            self.ranks.index(rank): [part for array in arrays for part in _buckets(array)]
            for rank, arrays in by_rank.items()
        }


def _buckets(array: Array) -> list[Array]:
    if array.nbytes <= BUCKET_BYTES:
        return [array]
    rows = BUCKET_BYTES * len(array) // array.nbytes
    if rows == 0:
        return [part for row in array for part in _buckets(row)]
    return [array[start : start + rows] for start in range(0, len(array), rows)]


@lru_cache(maxsize=1024)
def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


def check_usable(mesh: Mesh) -> None:
    if mesh.group is None and not mesh.positions:
        needs = "devices= or group=" if mesh.ranks is None else "group="
        raise ArgumentError(f"{mesh} serves for planning alone. Give it {needs} to hold tensors.")


def team_of(meshes: Iterable[Mesh]) -> Participants | None:
    """The ranks of these meshes, or None if they are of one process."""
    distinct = list({id(mesh): mesh for mesh in meshes}.values())
    if not distinct:
        return None
    first = distinct[0]
    for mesh in distinct:
        check_usable(mesh)
        if mesh.group is not first.group:
            raise ArgumentError(
                f"{first} and {mesh} are not of the same group. Make both with one group, and "
                "choose their parts of it with ranks=."
            )
    return (
        None
        if first.group is None
        else Participants(first.group, (mesh._grid for mesh in distinct))
    )


@contextmanager
def refusals(team: Participants | None) -> Iterator[None]:
    """An error in the block is also raised on the team's other ranks, in their next collective."""
    try:
        yield
    except Exception as error:
        # What a collective in the block raised, the others have met already.
        if team and team.has_peers and not isinstance(error, PeerError):
            team.group._refuse(error)
        raise
