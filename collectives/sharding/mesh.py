"""`Mesh`: positions in a grid, each a rank and a device."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from collectives.core.errors import (
    ArgumentError,
    CollectiveError,
    MismatchError,
    OutOfRangeError,
    UnsupportedError,
)
from collectives.core.request import parse_int, parse_list
from collectives.core.specs import Device, Shape
from collectives.groups.group import Group, kept_subgroup, untraced
from collectives.plugins.devices import parse_device
from collectives.runtime.cache import BoundedCache
from collectives.sharding.layout import Axes, Grid
from collectives.sharding.mesh_text import DEVICE_NAME, NAME, Runs, read_fields, written
from collectives.sharding.scanner import MOST_AXES, MOST_POSITIONS, Scanner, read_whole

_MOST_AXES_IN_USE = 64  # NumPy's limit


class Mesh:
    """A grid of positions, in row-major order, over which tensors are laid out.

    Pass `devices` for one process, or `group` for its `ranks` (all by default). A rank may be
    listed several times, and `devices` then says where each position lives. With neither, the
    mesh serves for planning alone. One size may be -1. Making a mesh involves no communication.

    >>> mesh = collectives.Mesh((2, -1), devices=["numpy", "torch:cpu"] * 2, names=("dp", "tp"))
    >>> mesh.shape, mesh.lines("dp")
    ((2, 2), [(0, 2), (1, 3)])
    """

    shape: Shape
    names: tuple[str, ...] | None
    group: Group | None

    def __init__(
        self,
        shape: int | Sequence[int],
        devices: Sequence[object] | None = None,
        *,
        names: str | Sequence[str] | None = None,
        group: Group | None = None,
        ranks: Sequence[int] | None = None,
    ) -> None:
        given = None if devices is None else parse_list(devices, "devices")
        self._set_grid(shape, names, group, ranks, given)
        self._check_axes()
        if given:
            self._devices = self._device_names(given)

    @classmethod
    def _unresolved(
        cls,
        shape: object,
        names: object,
        group: object,
        ranks: object,
        devices: list[str] | Runs[str] | None,
    ) -> "Mesh":
        """One whose devices are looked up only when used, so that its text opens anywhere."""
        mesh = cls.__new__(cls)
        mesh._set_grid(shape, names, group, ranks, devices)
        return mesh

    @classmethod
    def _around(cls, device: Device) -> "Mesh":
        """One position, on a device that may be spread or traced, as no other mesh's may."""
        mesh = cls._unresolved(1, None, None, None, [str(device)])
        mesh._resolved[0] = device
        return mesh

    def _set_grid(
        self, shape: object, names: object, group: object, ranks: object, devices: Any
    ) -> None:
        if not isinstance(group, Group | None):
            raise UnsupportedError(
                f"group must be a collectives.Group, but is {group!r}. Use collectives.wrap on a "
                "process group or a communicator."
            )
        self.group = group
        self._ranks, self._devices = _parse_ranks(ranks, group), devices
        lists = {"ranks": self._ranks, "devices": devices}
        self.shape = _parse_shape(shape, {k: len(v) for k, v in lists.items() if v is not None})
        self.names = _parse_names(names, len(self.shape))
        self._resolved: dict[int, Device] = {}

    def _check_axes(self) -> None:
        if len(self.shape) > _MOST_AXES_IN_USE:
            raise ArgumentError(
                f"the mesh has {len(self.shape)} axes, but the limit is {_MOST_AXES_IN_USE}. "
                "Leave out those of size 1."
            )

    def _device_names(self, devices: Sequence[object]) -> list[str]:
        held, names = set(self.positions), []
        for position, device in enumerate(devices):
            if isinstance(device, str) and position not in held:
                # Not looked up, so that a torch rank never imports JAX to name a peer.
                names.append(device.strip().lower())
            else:
                self._resolved[position] = parse_device(device)
                names.append(str(self._resolved[position]))
        for name in dict.fromkeys(names):
            if not re.fullmatch(DEVICE_NAME, name):
                raise ArgumentError(
                    f"device {names.index(name)} is {name!r}, which does not name one device."
                )
        return names

    @cached_property
    def ranks(self) -> tuple[int, ...] | None:
        """Each position's rank in the group."""
        return None if self._ranks is None else tuple(self._ranks)

    @cached_property
    def devices(self) -> tuple[str, ...] | None:
        """The name of each position's device. Only the rank that holds a position looks it up."""
        return tuple(self._devices) if self._devices else None

    @cached_property
    def positions(self) -> tuple[int, ...]:
        """The positions that are held here."""
        if self._ranks is None:
            return tuple(range(self.size)) if self._devices else ()
        if self.group is None:
            return ()
        here = self.group.rank
        return tuple(i for i, rank in enumerate(self._ranks) if rank == here)

    @staticmethod
    def parse(text: str, group: Group | None = None) -> "Mesh":
        """The mesh that `str` wrote. The text holds ranks but no group, so pass that to use it.

        A mesh that lists neither ranks nor devices takes all the ranks of `group`.
        """
        return read_whole(text, lambda scanner: read_mesh(scanner, group))

    @property
    def size(self) -> int:
        """The number of positions."""
        return math.prod(self.shape)

    def axis(self, axis: int | str) -> int:
        """The index of an axis that is given by name or by index."""
        if isinstance(axis, str):
            if axis not in (self.names or ()):
                raise ArgumentError(f"{self} has no axis named {axis!r}.")
            return (self.names or ()).index(axis)
        count = len(self.shape)
        if not -count <= parse_int(axis, "an axis") < count:
            raise OutOfRangeError(f"the axis is {axis}, but {self} has axes 0 to {count - 1}.")
        return int(axis) % count

    def coordinates(self, position: int | None = None) -> tuple[int, ...]:
        """A position's index along each axis. The default is the one position held here."""
        if position is None:
            if len(self.positions) != 1:
                raise ArgumentError(
                    f"{len(self.positions)} positions of {self} are held here. Say which, with "
                    "position=."
                )
            position = self.positions[0]
        if not 0 <= parse_int(position, "position") < self.size:
            raise OutOfRangeError(f"position is {position}, but must be 0 to {self.size - 1}.")
        self._check_axes()
        return tuple(map(int, np.unravel_index(position, self.shape)))

    def lines(self, *axes: int | str) -> list[tuple[int, ...]]:
        """The sets of positions that differ only along `axes` (all by default), last fastest."""
        return list(map(tuple, self._grid.lines(self._axes(axes)).tolist()))

    def subgroup(self, *axes: int | str) -> Group | None:
        """The group of the ranks on this rank's line along `axes`, or None if it is on none.

        Those ranks meet at their first call. All meshes then share the group, so leave it open.
        """
        if self.group is None:
            raise ArgumentError(f"{self} has no group. Use lines() for the positions on an axis.")
        lines = (line for line in self.lines(*axes) if not set(line).isdisjoint(self.positions))
        groups = {tuple(dict.fromkeys(self._grid.ranks[i] for i in line)) for line in lines}
        if len(groups) > 1:
            raise ArgumentError(
                f"this rank's positions lie on lines of different ranks, {sorted(groups)}, so it "
                "has no one subgroup there. Make the one that you mean with new_group."
            )
        return kept_subgroup(self.group, groups.pop()) if groups else None

    @contextmanager
    def shared_errors(self, operation: str) -> Iterator[None]:
        """A block that all ranks of the mesh enter. If it raises on one, it does on all.

        The others get a `MismatchError` with its text, after the name of the `operation`. The ranks
        wait for each other at its end. It is for local checks, so make no collective call in it.

        >>> def checked(world):
        ...     try:
        ...         with collectives.Mesh(2, group=world).shared_errors("load"):
        ...             assert world.rank == 0, "no such file"
        ...     except Exception as error:
        ...         return str(error)
        >>> collectives.launch(checked, 2)
        ['load: rank 1 refused: no such file', 'no such file']
        """
        ranks, prefix = tuple(sorted(set(self.ranks or ()))), f"{operation}: "
        group = self.group if self.positions and len(ranks) > 1 else None

        def first_of_all(text: str) -> str:
            if group is None:
                return ""
            ours = f"rank {group.rank} refused: {text.removeprefix(prefix)}\0" if text else ""
            gather = untraced(kept_subgroup(group, ranks)).all_gather
            told: bytes = gather(np.frombuffer(ours.encode(errors="replace"), np.uint8)).tobytes()
            return told.split(b"\0")[0].decode()

        try:
            yield
        except Exception as error:
            first_of_all(str(error) or type(error).__name__)
            if isinstance(error, CollectiveError):
                error.args = (prefix + str(error).removeprefix(prefix),)
            raise
        if text := first_of_all(""):
            raise MismatchError(prefix + text)

    def _axes(self, axes: Sequence[int | str]) -> Axes:
        indices = tuple(map(self.axis, axes)) or tuple(range(len(self.shape)))
        if len(set(indices)) < len(indices):
            raise ArgumentError(f"the axes {tuple(axes)} name one axis twice.")
        return indices

    def _device(self, position: int) -> Device | None:
        if self.devices is None:
            return None
        return self._resolved.get(position) or parse_device(self.devices[position])

    @cached_property
    def _grid(self) -> Grid:
        self._check_axes()  # not on parsing, since stored text may have more
        return Grid(self.shape, self.ranks or self.devices or (None,) * self.size)

    @cached_property
    def _firsts(self) -> "Mesh":
        """A mesh of one axis, with the first position of each rank."""
        if self.ranks is None:
            return Mesh(1, [self._device(0)])
        ranks = list(dict.fromkeys(self.ranks))
        return Mesh(len(ranks), group=self.group, ranks=ranks)

    @cached_property
    def _cache(self) -> BoundedCache[Any]:
        """Plans and specs of this very object, since equal meshes may be of different groups."""
        return BoundedCache()

    @cached_property
    def _text(self) -> str:
        return written(self.shape, self.names, self.ranks, self.devices)

    @cached_property
    def _title(self) -> str:
        """What all ranks must agree on. Only its own rank need know a position's device."""
        return written(self.shape, None, self.ranks, None)

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[object, ...]:
        return Mesh.parse, (self._text,)

    def __deepcopy__(self, memo: object) -> "Mesh":
        return self

    def __copy__(self) -> "Mesh":
        return self


def check_mesh(mesh: object) -> Mesh:
    if not isinstance(mesh, Mesh):
        raise UnsupportedError(f"mesh must be a collectives.Mesh, but is {mesh!r}.")
    return mesh


def _parse_ranks(ranks: object, group: Group | None) -> Sequence[int] | Runs[int] | None:
    if ranks is None:
        return None if group is None else range(group.size)
    parsed: Sequence[int] | Runs[int]
    if isinstance(ranks, Runs):
        parsed, runs = ranks, [run for run, _ in ranks.runs]
    else:
        if isinstance(ranks, range) and ranks[MOST_POSITIONS:]:  # before it is written out
            raise ArgumentError(f"ranks is {ranks}, but the limit is {MOST_POSITIONS:,} positions.")
        parsed = tuple(parse_int(rank, "each of ranks") for rank in parse_list(ranks, "ranks"))
        runs = [parsed]
    ends = ((run[0], run[-1]) if isinstance(run, range) else run for run in runs)
    for rank in chain.from_iterable(ends):
        if rank < 0 or (group is not None and rank >= group.size):
            known = "no rank is negative" if group is None else f"it has 0 to {group.size - 1}"
            raise OutOfRangeError(f"the mesh's rank {rank} lies outside the group: {known}.")
    return parsed


def _parse_shape(shape: object, counts: dict[str, int]) -> Shape:
    given = [shape] if isinstance(shape, int | np.integer) else parse_list(shape, "a mesh's shape")
    if len(given) > MOST_AXES:
        raise ArgumentError(
            f"the mesh has {len(given):,} axes, but the limit is {_MOST_AXES_IN_USE}."
        )
    sizes = tuple(parse_int(size, "each size of a mesh") for size in given)
    if not sizes or any(size < 1 and size != -1 for size in sizes) or sizes.count(-1) > 1:
        raise ArgumentError(
            f"a mesh's shape is {sizes}, but must have one or more positive sizes, of which one "
            "may be -1."
        )
    if -1 in sizes and not counts:
        raise ArgumentError(f"the -1 in {sizes} needs devices or ranks to be worked out from.")
    free = max(1, next(iter(counts.values()), 1) // abs(math.prod(sizes)))
    filled = tuple(free if size == -1 else size for size in sizes)
    for what, count in counts.items():
        if count != math.prod(filled):
            raise ArgumentError(
                f"a mesh of shape {sizes} does not fit {count} {what}. List one for each "
                f"position, as {what}=[...]."
            )
    if math.prod(filled) > MOST_POSITIONS:
        raise ArgumentError(
            f"a mesh of shape {sizes} has more than {MOST_POSITIONS:,} positions, the limit."
        )
    return filled


def _parse_names(names: object, axes: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    parsed = (names,) if isinstance(names, str) else tuple(parse_list(names, "names"))
    if not all(isinstance(name, str) and re.fullmatch(NAME, name) for name in parsed):
        raise UnsupportedError(f"names are {parsed}, but each must be an identifier, like 'tp'.")
    if not len(set(parsed)) == len(parsed) == axes:
        raise ArgumentError(f"names are {parsed}, but the mesh needs {axes} distinct ones.")
    return parsed


def read_mesh(scanner: Scanner, group: Group | None) -> Mesh:
    start = scanner.index
    axes, ranks, devices = read_fields(scanner)
    names = [name for name, _ in axes if name] or None
    with scanner.blaming(start):
        shape = [size for _, size in axes]
        of_one_process = ranks is None and devices is not None
        return Mesh._unresolved(shape, names, None if of_one_process else group, ranks, devices)
