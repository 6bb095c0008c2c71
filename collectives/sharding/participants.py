"""The ranks that take part in a call on meshes, and what they tell each other."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NoReturn

from collectives.core.dtypes import Array
from collectives.core.errors import ArgumentError, GradientError, MismatchError, PeerError
from collectives.groups.algorithms.all_to_all_v import AllToAllV
from collectives.groups.communicator import Communicator
from collectives.groups.group import Group, communicator_of, kept_subgroup
from collectives.groups.handshake.compare import who_has_what
from collectives.sharding.layout import Grid
from collectives.sharding.mesh import Mesh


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
        return kept_subgroup(self.world, self.ranks)

    @property
    def communicator(self) -> Communicator:
        return communicator_of(self.group)

    def agree(self, title: str, needs: str = "", text: str = "") -> dict[int, str]:
        """Each rank's `text`, if all give one title and need the same gradients.

        A title has a line for each tensor. `needs` names the gradients, if any.
        """
        if not self.has_peers:
            return {self.here: text}
        gathered = self._gather((_digest(title), _digest(needs), *text.encode()))
        self._compare(gathered, title, needs)
        return {rank: bytes(each[2:]).decode() for rank, each in zip(self.ranks, gathered)}

    def vote(self, votes: Sequence[bool], title: str, needs: str) -> tuple[bool, ...]:
        """For each question, whether all ranks say yes. It also compares them, as `agree` does."""
        gathered = self._gather((_digest(title), _digest(needs), *map(int, votes)))
        self._compare(gathered, title, needs)
        return tuple(map(all, zip(*gathered)))[2:]

    def exchange(self, part: AllToAllV, arrays: Sequence[Array], title: str, needs: str) -> None:
        """Send and receive this rank's part, after one handshake, which also counts the rounds."""
        communicator, ours = self.communicator, (_digest(title), _digest(needs), part.rounds)

        def in_turn() -> list[tuple[int, ...]]:
            gathered = communicator.all_gather_ints("redistribute", lambda: ours, in_turn=True)
            if all(each[:2] == ours[:2] for each in gathered):
                rounds = max(each[-1] for each in gathered)
                communicator.guarded(lambda: part.run(arrays, rounds, communicator.timeout))
            return gathered

        entry = communicator.begin("redistribute")
        self._compare(communicator.queues.collectives.run(entry, in_turn), title, needs)

    def _compare(self, gathered: list[tuple[int, ...]], title: str, needs: str) -> None:
        if len({each[0] for each in gathered}) > 1:
            raise MismatchError(
                f"{self._who_has(self._first_difference(title), 'asked for')}. Every rank must "
                "make the same calls, in the same order, with the same meshes and placements."
            )
        if len({each[1] for each in gathered}) > 1:
            needs = self._first_difference(needs or "no gradient")
            raise GradientError(
                f"{self._who_has(needs, 'needed')}. Every rank must take part in backward, or "
                "none. Use detach() or torch.no_grad() if no gradient is wanted. In JAX, use the "
                "same transformations on every rank."
            )

    def _first_difference(self, text: str) -> str:
        """This rank's line at the first place where the ranks' texts differ."""
        lines = [*text.split("\n"), "nothing more"]
        by_line = zip(*self._gather(list(map(_digest, lines))))
        return next((line for line, row in zip(lines, by_line) if len(set(row)) > 1), text)

    def _who_has(self, ours: str, verb: str) -> str:
        told = who_has_what([bytes(each).decode() for each in self._gather(ours.encode())], verb)
        whole = len(self.ranks) == self.world.size
        return told if whole else f"among the ranks {list(self.ranks)}, counted from 0, {told}"

    def _gather(self, values: Sequence[int]) -> list[tuple[int, ...]]:
        return self.communicator.all_gather_ints("redistribute", lambda: values)


@lru_cache(maxsize=1024)
def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


def check_usable(mesh: Mesh) -> None:
    if mesh.group is None and not mesh.positions:
        needs = "devices= or group=" if mesh.ranks is None else "group="
        raise ArgumentError(f"{mesh} serves for planning alone. Give it {needs} to hold tensors.")


def participants_of(meshes: Iterable[Mesh]) -> Participants | None:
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


def fail_all(ranks: Participants | None, error: Exception) -> NoReturn:
    """Raise `error` here, and on the other ranks in their next collective."""
    # What a collective has raised, the others have met already.
    if ranks and ranks.has_peers and not isinstance(error, PeerError):
        ranks.communicator.fail_call(error)
    raise error


@contextmanager
def errors_reach(ranks: Participants | None) -> Iterator[None]:
    """An error in the block is raised on all these ranks."""
    try:
        yield
    except Exception as error:
        fail_all(ranks, error)
