"""`Mesh`: positions in a grid, each a rank and a device."""

import math
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby, starmap
from typing import Any

import numpy as np

from collectives.core.errors import ArgumentError, OutOfRangeError, UnsupportedError
from collectives.core.request import parse_int, parse_list
from collectives.core.specs import Device, Shape
from collectives.groups import Group
from collectives.plugins.devices import parse_device
from collectives.runtime.cache import BoundedCache
from collectives.sharding.layout import Axes, Grid
from collectives.sharding.scanner import Scanner, read_whole

_NAME = r"[^\W\d]\w*"
_DEVICE_NAME = r"[^\s,;*#()\[\]]+"
_MOST_POSITIONS = 1 << 20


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
    ranks: tuple[int, ...] | None
    """Each position's rank in the group."""
    devices: tuple[str, ...] | None
    """The name of each position's device. Only the rank that holds a position looks it up."""
    positions: tuple[int, ...]
    """The positions that are held here."""

    def __init__(
        self,
        shape: int | Sequence[int],
        devices: Sequence[Any] | None = None,
        *,
        names: str | Sequence[str] | None = None,
        group: Group | None = None,
        ranks: Sequence[int] | None = None,
    ) -> None:
        given = None if devices is None else parse_list(devices, "devices")
        self._set_grid(shape, names, group, ranks, given)
        self.devices = tuple(starmap(self._device_name, enumerate(given))) if given else None

    @classmethod
    def _unresolved(
        cls, shape: Any, names: Any, group: Any, ranks: Any, devices: list[str] | None
    ) -> "Mesh":
        """One whose devices are looked up only when used, so that its text opens anywhere."""
        mesh = cls.__new__(cls)
        mesh._set_grid(shape, names, group, ranks, devices)
        mesh.devices = tuple(devices) if devices else None
        return mesh

    @classmethod
    def _around(cls, device: Device) -> "Mesh":
        """One position, on a device that may be spread or traced, as no other mesh's may."""
        mesh = cls._unresolved(1, None, None, None, [str(device)])
        mesh._resolved[0] = device
        return mesh

    def _set_grid(self, shape: Any, names: Any, group: Any, ranks: Any, devices: Any) -> None:
        if not isinstance(group, Group | None):
            raise UnsupportedError(
                f"group must be a collectives.Group, but is {group!r}. Use collectives.wrap on a "
                "process group or a communicator."
            )
        self.group = group
        self.ranks = _parse_ranks(ranks, group)
        lists = {"ranks": self.ranks, "devices": devices}
        self.shape = _parse_shape(shape, {k: len(v) for k, v in lists.items() if v is not None})
        self.names = _parse_names(names, len(self.shape))
        self._resolved: dict[int, Device] = {}
        if self.ranks is None:
            self.positions = tuple(range(self.size)) if devices else ()
        else:
            here = None if group is None else group.rank
            self.positions = tuple(i for i, rank in enumerate(self.ranks) if rank == here)

    def _device_name(self, position: int, device: Any) -> str:
        if isinstance(device, str) and position not in self.positions:
            name = device.strip().lower()  # so that a torch rank never imports JAX to name a peer
        else:
            self._resolved[position] = parse_device(device)
            name = str(self._resolved[position])
        if not re.fullmatch(_DEVICE_NAME, name):
            raise ArgumentError(f"device {position} is {name!r}, which does not name one device.")
        return name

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
                    f"{len(self.positions)} positions of {self} are held here. Say which."
                )
            position = self.positions[0]
        if not 0 <= parse_int(position, "position") < self.size:
            raise OutOfRangeError(f"position is {position}, but must be 0 to {self.size - 1}.")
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
        return self.group._among(groups.pop()) if groups else None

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
        return _written(self.shape, self.names, self.ranks, self.devices)

    @cached_property
    def _title(self) -> str:
        """What all ranks must agree on. Only its own rank need know a position's device."""
        return _written(self.shape, None, self.ranks, None)

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mesh.parse, (self._text,)

    def __deepcopy__(self, memo: object) -> "Mesh":
        return self

    def __copy__(self) -> "Mesh":
        return self


def check_mesh(mesh: object) -> Mesh:
    if not isinstance(mesh, Mesh):
        raise UnsupportedError(f"mesh must be a collectives.Mesh, but is {mesh!r}.")
    return mesh


def _parse_ranks(ranks: Any, group: Group | None) -> tuple[int, ...] | None:
    if ranks is None:
        return None if group is None else tuple(range(group.size))
    parsed = tuple(parse_int(rank, "each of ranks") for rank in parse_list(ranks, "ranks"))
    for rank in parsed:
        if rank < 0 or (group is not None and rank >= group.size):
            known = "no rank is negative" if group is None else f"it has 0 to {group.size - 1}"
            raise OutOfRangeError(f"the mesh's rank {rank} lies outside the group: {known}.")
    return parsed


def _parse_shape(shape: Any, counts: dict[str, int]) -> Shape:
    given = [shape] if isinstance(shape, int | np.integer) else parse_list(shape, "a mesh's shape")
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
    if math.prod(filled) > _MOST_POSITIONS:
        raise ArgumentError(f"a mesh of shape {sizes} has more than {_MOST_POSITIONS:,} positions.")
    return filled


def _parse_names(names: Any, axes: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    parsed = (names,) if isinstance(names, str) else tuple(parse_list(names, "names"))
    if not all(isinstance(name, str) and re.fullmatch(_NAME, name) for name in parsed):
        raise UnsupportedError(f"names are {parsed}, but each must be an identifier, like 'tp'.")
    if not len(set(parsed)) == len(parsed) == axes:
        raise ArgumentError(f"names are {parsed}, but the mesh needs {axes} distinct ones.")
    return parsed


def _written(
    shape: Shape,
    names: Sequence[str] | None,
    ranks: tuple[int, ...] | None,
    devices: Sequence[str] | None,
) -> str:
    labels = [f"{name}=" for name in names] if names else [""] * len(shape)
    parts = [", ".join(f"{label}{size}" for label, size in zip(labels, shape))]
    if ranks is not None:
        steady = len(ranks) > 2 and ranks == tuple(range(ranks[0], ranks[0] + len(ranks)))
        parts.append(f"ranks={ranks[0]}..{ranks[-1]}" if steady else f"ranks={_runs(ranks)}")
    if devices is not None:
        parts.append(f"devices={_runs(devices)}")
    return f"Mesh({'; '.join(parts)})"


def _runs(values: Sequence[object]) -> str:
    counted = ((value, len(list(run))) for value, run in groupby(values))
    return ", ".join(f"{value}*{count}" if count > 1 else str(value) for value, count in counted)


def read_mesh(scanner: Scanner, group: Group | None) -> Mesh:
    start = scanner.index
    scanner.expect("mesh", "a mesh, such as Mesh(dp=2, tp=4)")
    fields: dict[str, list[Any]] = {}
    with scanner.brackets():
        axes = scanner.listed(lambda: _read_axis(scanner))
        for field, read in (("ranks", _read_ranks), ("devices", _read_devices)):
            if scanner.take(rf";\s*{field}\s*="):
                fields[field] = _read_runs(scanner, read)
    ranks, devices = fields.get("ranks"), fields.get("devices")
    names = [name for name, _ in axes if name] or None
    with scanner.blaming(start):
        shape = [size for _, size in axes]
        of_one_process = ranks is None and devices is not None
        return Mesh._unresolved(shape, names, None if of_one_process else group, ranks, devices)


def _read_axis(scanner: Scanner) -> tuple[str | None, int]:
    name = scanner.take(_NAME)
    if name:
        scanner.expect("=", "'=' and the axis's size")
    return name, scanner.integer("an axis's size")


def _read_ranks(scanner: Scanner) -> Sequence[int]:
    first = scanner.integer("a rank")
    return range(first, (scanner.integer("the last rank") if scanner.take(r"\.\.") else first) + 1)


def _read_devices(scanner: Scanner) -> Sequence[str]:
    return [scanner.expect(_DEVICE_NAME, "a device's name").lower()]


def _read_runs(scanner: Scanner, read: Any) -> list[Any]:
    values: list[Any] = []

    def read_run() -> None:
        start, run = scanner.index, read(scanner)
        times = scanner.integer("a count") if scanner.take(r"\*") else 1
        if not 0 < len(run) * times <= _MOST_POSITIONS - len(values):
            scanner.fail(f"expected from 1 to {_MOST_POSITIONS:,} positions", start)
        values.extend([*run] * times)

    scanner.listed(read_run)
    return values
