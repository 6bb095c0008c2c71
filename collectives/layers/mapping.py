"""`ParallelMapping`: a transformer's three meshes over one set of ranks."""

import math
from collections.abc import Callable, Mapping, Sequence

from collectives.core.errors import ArgumentError, CollectiveError, UnsupportedError, add_context
from collectives.core.request import parse_int, parse_list
from collectives.core.specs import Tensor
from collectives.groups import Group
from collectives.layers.places import Place
from collectives.layers.stages import Stage
from collectives.sharding import Mesh

_AXES = {"attention": ("tp", "cp", "dp"), "dense": ("tp", "dp"), "moe": ("tp", "ep", "dp")}

_Sizes = Mapping[str, int | None]


class ParallelMapping:
    """Lays the ranks out for attention (tp, cp, dp), dense MLPs (tp, dp) and MoE (tp, ep, dp).

    Neighbouring ranks differ in the first axis listed. In that order, the first size that is left
    out takes the ranks that remain, and later ones are 1. `world` is a group or, for planning, a
    number of ranks. Making a mapping involves no communication.

    >>> from collectives.layers import ParallelMapping
    >>> mapping = ParallelMapping(8, attention={"tp": 2, "cp": 1}, dense={"tp": 4})
    >>> mapping.attention, mapping.ranks("dense", "dp", rank=5)
    (Mesh(dp=4, cp=1, tp=2), (1, 5))
    """

    attention: Mesh
    """Its axes are dp, cp and tp: the last varies fastest."""
    dense: Mesh
    """Its axes are dp and tp."""
    moe: Mesh
    """Its axes are dp, ep and tp."""

    def __init__(
        self,
        world: Group | int,
        *,
        attention: _Sizes | None = None,
        dense: _Sizes | None = None,
        moe: _Sizes | None = None,
    ) -> None:
        group = world if isinstance(world, Group) else None
        size = group.size if group else parse_int(world, "world, unless it is a Group,")
        if size < 1:
            raise ArgumentError(f"world is {size}, but there must be at least one rank.")
        for (layer, axes), given in zip(_AXES.items(), (attention, dense, moe)):
            try:
                sizes = _infer({} if given is None else given, axes, size)
            except CollectiveError as error:
                add_context(error, layer)
                raise
            setattr(self, layer, Mesh(sizes[::-1], names=axes[::-1], group=group))

    def coordinates(self, layer: str, rank: int | None = None) -> dict[str, int]:
        """A rank's index along each axis of a layer's mesh. The default is this rank."""
        indices = self._mesh(layer).coordinates(self._rank(rank))
        return dict(zip(_AXES[layer], reversed(indices)))

    def ranks(self, layer: str, *axes: str, rank: int | None = None) -> tuple[int, ...]:
        """The ranks, in order, that differ from a rank only along `axes` (all by default)."""
        mesh, rank = self._mesh(layer), self._rank(rank)
        mesh.coordinates(rank)  # refuses what is no rank
        return next(line for line in mesh.lines(*_in_order(mesh, axes)) if rank in line)

    def group(self, layer: str, *axes: str) -> Group:
        """The group of this rank's `ranks`. The first call waits for the other members'."""
        mesh = self._mesh(layer)
        group = mesh.subgroup(*_in_order(mesh, axes))
        assert group
        return group

    def place(
        self, layer: str, over: str | Sequence[str] = "tp", *, partial: bool = False
    ) -> Place:
        """Tokens replicated, or a `partial` sum, `over` some axes, and split by the rest."""
        mesh = self._mesh(layer)
        shared = _in_order(mesh, [over] if isinstance(over, str) else parse_list(over, "over"))
        whole = "P" if partial else "R"
        return Place(mesh, [whole if axis in shared else "S[0]" for axis in range(len(mesh.shape))])

    def stage(
        self,
        layer: str,
        fn: Callable[..., Tensor],
        over: str | Sequence[str] = "tp",
        name: str | None = None,
    ) -> Stage:
        """A stage whose ranks along `over` take the same tokens, and give terms of a sum."""
        return Stage(
            fn, self.place(layer, over), self.place(layer, over, partial=True), name or layer
        )

    def _mesh(self, layer: str) -> Mesh:
        if not isinstance(layer, str) or layer not in _AXES:
            raise ArgumentError(f"the layer is {layer!r}, but must be one of {', '.join(_AXES)}.")
        mesh: Mesh = getattr(self, layer)
        return mesh

    def _rank(self, rank: int | None) -> int:
        if rank is not None:
            return parse_int(rank, "rank")
        if self.dense.group is None:
            raise ArgumentError("this mapping was made without a group, so say which rank=.")
        return self.dense.group.rank

    def __repr__(self) -> str:
        sizes = {x: dict(zip(axes, reversed(self._mesh(x).shape))) for x, axes in _AXES.items()}
        return f"ParallelMapping({self.dense.size}, {', '.join(f'{x}={sizes[x]}' for x in sizes)})"


def _in_order(mesh: Mesh, axes: Sequence[str]) -> list[int]:
    for axis in axes:
        if not isinstance(axis, str):  # an index would count the mesh's axes, which are reversed
            raise UnsupportedError(f"an axis must be a name such as 'tp', but is {axis!r}.")
    return sorted(map(mesh.axis, axes))


def _infer(given: _Sizes, axes: tuple[str, ...], world: int) -> tuple[int, ...]:
    if not isinstance(given, Mapping):
        raise UnsupportedError(f"the sizes must be a dict such as {{'tp': 2}}, but are {given!r}.")
    if unknown := [axis for axis in given if axis not in axes]:
        raise ArgumentError(f"there is no axis {unknown[0]!r}. The axes are {', '.join(axes)}.")
    sizes = {axis: parse_int(given[axis], axis) for axis in axes if given.get(axis) is not None}
    text = " × ".join(f"{axis} {size}" for axis, size in sizes.items())
    if any(size < 1 for size in sizes.values()):
        raise ArgumentError(f"the sizes are {text}, but each must be at least 1, or left out.")
    taken, omitted = math.prod(sizes.values()), [axis for axis in axes if axis not in sizes]
    if world % taken or (taken != world and not omitted):
        raise ArgumentError(
            f"{text} takes {taken} ranks, but the world has {world}. The sizes must multiply to "
            f"{world}, or to a divisor of it if one is left out."
        )
    sizes |= dict.fromkeys(omitted[:1], world // taken)
    return tuple(sizes.get(axis, 1) for axis in axes)
