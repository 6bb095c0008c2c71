"""How a tensor lies along one axis of a mesh: `Replicate`, `Shard` or `Partial`."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from collectives.core.errors import ArgumentError, UnsupportedError
from collectives.core.reductions import ReduceOp, parse_op
from collectives.core.request import Sizes, parse_int, parse_sizes
from collectives.sharding.scanner import DIGITS, MOST_AXES, MOST_POSITIONS, Scanner, read_whole


@dataclass(frozen=True)
class Replicate:
    """Every position along the axis holds the same values. Written `R`."""

    def __str__(self) -> str:
        return "R"


@dataclass(frozen=True, init=False)
class Shard:
    """The positions along the axis split `dim`. Written `S[0]`, or `S[0, sizes=(3, 0, 1)]`.

    Without `sizes`, the split is that of `numpy.array_split`. Where outer axes have already cut
    `dim` into blocks, `sizes` splits each block alike, or lists the shares of all blocks in turn.
    """

    dim: int
    sizes: Sizes | None

    def __init__(self, dim: int, sizes: object = None) -> None:
        object.__setattr__(self, "dim", parse_int(dim, "a Shard's dim"))
        object.__setattr__(self, "sizes", None if sizes is None else parse_sizes(sizes))

    def __str__(self) -> str:
        return f"S[{self.dim}]" if self.sizes is None else f"S[{self.dim}, sizes={self.sizes}]"

    def __repr__(self) -> str:
        return f"Shard{str(self)[1:].replace('[', '(').replace(']', ')')}"


@dataclass(frozen=True, init=False)
class Partial:
    """The tensor is the reduction of what the axis's positions hold. Written `P`, or `P[max]`."""

    op: ReduceOp

    def __init__(self, op: ReduceOp | str = "sum") -> None:
        object.__setattr__(self, "op", parse_op(op))

    def __str__(self) -> str:
        return "P" if self.op is ReduceOp.SUM else f"P[{self.op}]"

    def __repr__(self) -> str:
        return f"Partial('{self.op}')"


Placement: TypeAlias = Replicate | Shard | Partial
PlacementsLike: TypeAlias = str | Placement | Iterable[str | Placement]


class Placements(tuple[Placement, ...]):
    """A tuple with a placement for each axis of a mesh, made from placements or from their text.

    >>> placements = collectives.Placements("s(0) r")
    >>> placements, str(placements)
    ((Shard(0), Replicate()), 'S[0], R')
    """

    __slots__ = ()

    def __new__(cls, placements: PlacementsLike) -> "Placements":
        if isinstance(placements, Placements):
            return placements
        if isinstance(placements, str):
            return _parsed(placements)
        return super().__new__(cls, _entries(placements))

    def __str__(self) -> str:
        return ", ".join(map(str, self))


def _entries(value: object) -> list[Placement]:
    if isinstance(value, Placement):
        return [value]
    if isinstance(value, Iterable) and not isinstance(value, Mapping | Set):
        entries = list(value)
        if all(isinstance(entry, str | Placement) for entry in entries):
            parts = (_parsed(entry) if isinstance(entry, str) else [entry] for entry in entries)
            return [placement for part in parts for placement in part]
    raise UnsupportedError(
        f"placements must be text such as 'S[0], R', or a list of this library's Shard, Replicate "
        f"and Partial, but are {value!r}."
    )


@lru_cache(maxsize=1024)
def _parsed(text: str) -> Placements:
    return read_whole(text, read_placements)


def read_placements(scanner: Scanner) -> Placements:
    if not scanner.sees(r"[\[(]"):
        return _read_bare(scanner)
    with scanner.brackets():
        return _read_bare(scanner)


def _read_bare(scanner: Scanner) -> Placements:
    placements: list[Placement] = []
    while not (scanner.done or scanner.sees(r"[\])]")):
        scanner.check_limit(len(placements) + 1, MOST_AXES, "placements")
        placements.append(_read_one(scanner))
        scanner.take(",")
    return Placements(placements)


def _read_one(scanner: Scanner) -> Placement:
    start = scanner.index
    letter = scanner.expect(r"replicated?|shard|partial|[rsp]", "R, S[dim] or P")[0].upper()
    if letter == "R":
        scanner.take(r"\(\s*\)")
        return Replicate()
    if letter == "P":
        op = _read_op(scanner)
        with scanner.blaming(start):
            return Partial(op)
    dim, sizes = _read_split(scanner)
    with scanner.blaming(start):
        return Shard(dim, sizes)


def _read_op(scanner: Scanner) -> str:
    if not scanner.sees(r"[\[(]"):
        return "sum"
    with scanner.brackets():
        scanner.take(r"(reduce_)?op\s*=")
        if op := scanner.take(r"""(['"]?)\w+\1"""):
            scanner.take(",")
        return (op or "sum").strip("'\"")


def _read_split(scanner: Scanner) -> tuple[int, list[int] | None]:
    if not scanner.sees(r"[\[(]"):
        return scanner.integer("the dim that is split, as in S[0]"), None
    with scanner.brackets():
        scanner.take(r"dim\s*=")
        dim = scanner.integer("the dim that is split")
        if not scanner.take(",") or scanner.sees(r"[\])]"):
            return dim, None
        scanner.take(r"sizes\s*=")
        sizes = None if scanner.take("none") else _read_sizes(scanner)
        scanner.take(",")
        return dim, sizes


def _read_sizes(scanner: Scanner) -> list[int]:
    sizes: list[int] = []
    with scanner.brackets():
        for _ in scanner.entries():
            sizes += list(map(int, scanner.take_many(DIGITS))) or [scanner.integer("a size")]
            scanner.check_limit(len(sizes), MOST_POSITIONS, "sizes")
    return sizes


def partial_op(placements: Placements) -> ReduceOp | None:
    """The one reduction that is pending, if any."""
    ops = list(dict.fromkeys(each.op for each in placements if isinstance(each, Partial)))
    if len(ops) > 1:
        raise ArgumentError(
            f"the placements '{placements}' mix Partials of {ops[0]} and {ops[1]}, whose result "
            "would depend on their order. Reduce one kind first."
        )
    return ops[0] if ops else None
