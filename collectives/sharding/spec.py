"""`ShardSpec`: all that is known about a sharded tensor, except its values."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from collectives.core.dtypes import DType, as_dtype
from collectives.core.errors import ArgumentError, OutOfRangeError, UnsupportedError
from collectives.core.reductions import fold_for
from collectives.core.request import Sizes, parse_sizes
from collectives.core.specs import Shape
from collectives.groups import Group
from collectives.runtime.tracing import table
from collectives.sharding.layout import Cut, Layout
from collectives.sharding.mesh import Mesh, check_mesh, read_mesh
from collectives.sharding.placements import (
    Partial,
    Placement,
    Placements,
    PlacementsLike,
    Shard,
    partial_op,
    read_placements,
)
from collectives.sharding.scanner import MOST_AXES, Scanner, read_whole

_BARE_NAME = r"[\w./-]+"
_QUOTED_NAME = r'"(?:(?>[^"\\\x00-\x1f]+|\\["\\/]|\\(?-i:[bfnrt]|u[0-9a-fA-F]{4})))*+"'
_MOST_BYTES = 1 << 62  # the planner counts in int64


@dataclass(frozen=True, init=False)
class ShardSpec:
    """The whole tensor's shape and dtype, its mesh, and its placement along each axis of that.

    Placements are kept in one form: dims are not negative, and default sizes are left out.

    >>> spec = collectives.ShardSpec((5, 4), "f32", collectives.Mesh((2, 2)), "S[0], R")
    >>> print(spec)
    float32[5, 4] (S[0], R) on Mesh(2, 2)
    >>> spec.shard_shape(3), spec.slices(3)
    ((2, 4), (slice(3, 5, None), slice(0, 4, None)))
    """

    shape: Shape
    dtype: DType
    mesh: Mesh
    placements: Placements

    def __init__(
        self, shape: object, dtype: object, mesh: Mesh, placements: PlacementsLike
    ) -> None:
        shape, dtype = parse_sizes(shape, "shape"), as_dtype(dtype)
        if len(shape) > MOST_AXES:
            raise ArgumentError(
                f"the shape has {len(shape):,} dims, but the limit is {MOST_AXES:,}."
            )
        placements = fitted(placements, mesh, len(shape))
        if math.prod(filter(None, shape)) * dtype.itemsize * mesh.size >= _MOST_BYTES:
            raise ArgumentError(
                f"the shape {shape} is too large: the limit is 2**62 bytes, counting the whole "
                "tensor once for each position."
            )
        if op := partial_op(placements):
            fold_for(op, dtype)
        if any(isinstance(each, Shard) and each.sizes is not None for each in placements):
            placements, _ = _cut(shape, mesh, placements)
        vars(self).update(shape=shape, dtype=dtype, mesh=mesh, placements=placements)

    @cached_property
    def _layout(self) -> Layout:
        """Made when it is first needed, since it grows with the mesh."""
        _, cuts = _cut(self.shape, self.mesh, self.placements)
        axes = enumerate(zip(self.placements, self.mesh.shape))
        partial = [axis for axis, (each, parts) in axes if isinstance(each, Partial) and parts > 1]
        return Layout(self.mesh._grid, cuts).with_partial(partial, partial_op(self.placements))

    @staticmethod
    def parse(text: str, group: Group | None = None) -> "ShardSpec":
        """The spec that `str` wrote. `group` is as in `Mesh.parse`."""
        return read_whole(text, lambda scanner: _read_spec(scanner, {}, group))

    def slices(self, position: int | None = None) -> tuple[slice, ...]:
        """A position's part of the whole tensor. The default is the one position held here."""
        self.mesh.coordinates(position)
        box = self._layout.boxes[self.mesh.positions[0] if position is None else position]
        return tuple(slice(start, stop) for start, stop in box)

    def shard_shape(self, position: int | None = None) -> Shape:
        """The shape of a position's shard. The default is the one position held here."""
        return tuple(part.stop - part.start for part in self.slices(position))

    def table(self) -> str:
        """Who holds which slice, with a row for each position."""
        mesh, op = self.mesh, self._layout.op
        columns = {"rank": mesh.ranks, "device": mesh.devices}
        shown = {title: column for title, column in columns.items() if column}
        rows = [[", ".join(mesh.names or ["position"]), *shown, "holds", "shape"]]
        for position, box in enumerate(self._layout.boxes):
            part = f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"
            rows.append(
                [
                    ", ".join(map(str, mesh.coordinates(position))),
                    *(str(column[position]) for column in shown.values()),
                    f"a term of the {op} of {part}" if op else part,
                    str(self._layout.shapes[position]),
                ]
            )
        return table(rows)

    @cached_property
    def _head(self) -> str:
        return f"{self.dtype}{list(self.shape)} ({self.placements})"

    def __str__(self) -> str:
        return f"{self._head} on {self.mesh}"

    def __repr__(self) -> str:
        return f"<ShardSpec {self}>"

    def __reduce__(self) -> tuple[object, ...]:
        return ShardSpec, (self.shape, self.dtype.name, self.mesh, str(self.placements))


def check_count(given: PlacementsLike, mesh: Mesh) -> Placements:
    placements = Placements(given)
    if len(placements) != len(check_mesh(mesh).shape):
        raise ArgumentError(
            f"'{placements}' has {len(placements)} placements, but {mesh} has {len(mesh.shape)} "
            "axes. Give one for each axis of the mesh, not for each dim of the tensor."
        )
    partial_op(placements)
    return placements


def fitted(given: PlacementsLike, mesh: Mesh, ndim: int) -> Placements:
    """The placements, checked against the mesh and the tensor's dims, none of them negative."""
    placements = check_count(given, mesh)
    for each in placements:
        if isinstance(each, Shard) and not -ndim <= each.dim < ndim:
            raise OutOfRangeError(
                f"{each} splits dim {each.dim}, but the tensor has {ndim} dims. Use "
                + (f"a dim from {-ndim} to {ndim - 1}." if ndim else "R or P.")
            )
    return Placements(
        Shard(each.dim % ndim, each.sizes) if isinstance(each, Shard) else each
        for each in placements
    )


def _cut(shape: Shape, mesh: Mesh, placements: Placements) -> tuple[Placements, tuple[Cut, ...]]:
    """The placements with their sizes checked and shortened, and how they cut each dim."""
    cuts = [Cut((), (0, length)) for length in shape]
    plain: list[Placement] = []
    for axis, (placement, parts) in enumerate(zip(placements, mesh.shape)):
        if isinstance(placement, Shard):
            cut = cuts[placement.dim]
            sizes = _all_sizes(placement, cut, parts)
            cuts[placement.dim] = cut.split((axis,) if parts > 1 else (), sizes)
            placement = Shard(placement.dim, placement.sizes and _shortest(sizes, cut, parts))
        plain.append(placement)
    return Placements(plain), tuple(cuts)


def _all_sizes(shard: Shard, cut: Cut, parts: int) -> Sizes:
    """The shares into which `shard` splits each block of `cut`, one block after another."""
    blocks = cut.sizes
    if shard.sizes is None:
        return cut.default_sizes(parts)
    if len(shard.sizes) not in (parts, parts * len(blocks)):
        raise ArgumentError(
            f"{shard} has {len(shard.sizes)} sizes, but its mesh axis has {parts} positions."
        )
    sizes = shard.sizes * (parts * len(blocks) // len(shard.sizes))
    for index, length in enumerate(blocks):
        if (total := sum(sizes[index * parts : (index + 1) * parts])) != length:
            what = f"block {index} of dim {shard.dim}" if cut.axes else f"dim {shard.dim}"
            raise ArgumentError(
                f"the sizes of {shard} add up to {total}, but {what} has length {length}."
            )
    return sizes


def _shortest(sizes: Sizes, cut: Cut, parts: int) -> Sizes | None:
    if sizes == cut.default_sizes(parts):
        return None
    return sizes[:parts] if sizes == sizes[:parts] * len(cut.sizes) else sizes


def format_specs(named: Mapping[str, Mesh | ShardSpec]) -> str:
    """Text with a line for each mesh and spec. A spec refers by name to a mesh listed before it.

    >>> mesh = collectives.Mesh(2, names="tp", ranks=[1, 2])
    >>> bias = collectives.ShardSpec([6], "bf16", mesh, "S[0]")
    >>> print(collectives.format_specs({"servers": mesh, "mlp.bias": bias}))
    servers = Mesh(tp=2; ranks=1, 2)
    mlp.bias: bfloat16[6] (S[0]) on servers
    """
    if not isinstance(named, Mapping):
        raise UnsupportedError(f"format_specs takes a dict by name, but got {named!r}.")
    lines, meshes = [], dict[Mesh, str]()
    for name, value in named.items():
        if not (isinstance(name, str) and isinstance(value, Mesh | ShardSpec)):
            raise UnsupportedError(f"{name!r}: {value!r} is no name with a Mesh or a ShardSpec.")
        label = name if re.fullmatch(_BARE_NAME, name) else json.dumps(name)
        if isinstance(value, Mesh):
            meshes.setdefault(value, label)
            lines.append(f"{label} = {value}")
        else:
            lines.append(f"{label}: {value._head} on {meshes.get(value.mesh, value.mesh)}")
    return "\n".join(lines)


def parse_specs(text: str, group: Group | None = None) -> dict[str, Any]:
    """The meshes and specs that `format_specs` wrote, by name. `group` is as in `Mesh.parse`."""
    scanner, named = Scanner(text), dict[str, Any]()
    while not scanner.done:
        start, name = scanner.index, _read_name(scanner)
        if name in named:
            scanner.fail(f"{name!r} is defined twice", start)
        if scanner.expect("[=:]", "'=' and a mesh, or ':' and a spec") == "=":
            named[name] = read_mesh(scanner, group)
        else:
            named[name] = _read_spec(scanner, named, group)
    return named


def _read_name(scanner: Scanner) -> str:
    quoted = scanner.take(_QUOTED_NAME)
    return str(json.loads(quoted)) if quoted else scanner.expect(_BARE_NAME, "a name")


def _read_spec(scanner: Scanner, named: Mapping[str, object], group: Group | None) -> ShardSpec:
    start, name = scanner.index, scanner.expect(r"\w+", "a dtype, such as float32")
    with scanner.blaming(start):
        dtype = as_dtype(name)
    with scanner.brackets():
        shape = scanner.listed(lambda: scanner.integer("a length"), "dims")
    if not scanner.sees(r"[\[(]"):
        scanner.fail("expected placements in brackets, such as (S[0], R)")
    placements = read_placements(scanner)
    scanner.expect(r"on\b", "'on' and a mesh")
    if scanner.sees(r"mesh\s*[\[(]"):
        mesh = read_mesh(scanner, group)
    else:
        at = scanner.index
        if not isinstance(found := named.get(_read_name(scanner)), Mesh):
            scanner.fail("expected a mesh, or the name of one that is defined above", at)
        mesh = found
    with scanner.blaming(start):
        return ShardSpec(shape, dtype, mesh, placements)
