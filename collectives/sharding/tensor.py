"""`ShardedTensor`: the shards that are held here, and the spec of the whole."""

from collections.abc import Sequence
from typing import NoReturn

from collectives.core.dtypes import DType
from collectives.core.errors import ArgumentError, UnsupportedError
from collectives.core.specs import Shape, Tensor
from collectives.lists.dispatcher import dispatch
from collectives.lists.protocol import CollectiveOps
from collectives.plugins.registry import registry
from collectives.runtime.autograd import with_zero_gradient
from collectives.runtime.runner import entry_point
from collectives.sharding.mesh import Mesh, check_mesh
from collectives.sharding.moves import plan_move
from collectives.sharding.participants import check_usable, errors_reach, fail_all, participants_of
from collectives.sharding.placements import Placements, PlacementsLike
from collectives.sharding.spec import ShardSpec, check_count
from collectives.sharding.steps import MeshPlanner


class ShardedTensor:
    """A tensor that is laid out over a mesh. `distribute` and `from_shards` make one.

    It has no arithmetic: work on its `shards`, or use `local_map`. All ranks of its mesh must call
    its methods together.

    >>> mesh = collectives.Mesh(2, devices=["numpy", "torch:cpu"])
    >>> x = collectives.distribute(np.arange(3), mesh, "S[0]")
    >>> x.shards, x.redistribute("R").shards
    ([array([0, 1]), tensor([2])], [array([0, 1, 2]), tensor([0, 1, 2])])
    """

    __slots__ = ("_shards", "_spec", "mesh", "placements")
    mesh: Mesh
    placements: Placements
    _shards: Sequence[Tensor]
    _spec: ShardSpec | None  # a rank outside the mesh may not have been told

    def __init__(self) -> None:
        raise UnsupportedError("a ShardedTensor is made by distribute, from_shards or constant.")

    @classmethod
    def _of(cls, spec: ShardSpec, shards: Sequence[Tensor]) -> "ShardedTensor":
        self = cls.__new__(cls)
        self.mesh, self.placements = spec.mesh, spec.placements
        self._spec, self._shards = spec, shards
        return self

    @classmethod
    def _elsewhere(cls, mesh: Mesh, placements: PlacementsLike) -> "ShardedTensor":
        self = cls.__new__(cls)
        self.mesh, self.placements = mesh, check_count(placements, mesh)
        self._spec, self._shards = None, ()
        return self

    @property
    def shards(self) -> list[Tensor]:
        """The shards of the positions that are held here, in the mesh's order. No copy is made."""
        return list(self._shards)

    @property
    def spec(self) -> ShardSpec:
        """Its shape, dtype, mesh and placements."""
        if self._spec is None:
            raise ArgumentError(
                f"this rank is outside {self.mesh}, and has not been told the tensor's shape and "
                "dtype. Pass shape= and dtype= to from_shards."
            )
        return self._spec

    @property
    def shape(self) -> Shape:
        """The shape of the whole tensor."""
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        """The dtype, as NumPy writes it."""
        return self.spec.dtype

    def __repr__(self) -> str:
        return f"<ShardedTensor {self._spec or f'({self.placements}) on {self.mesh}'}>"

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError("a ShardedTensor is no array. Use its full(), or its shards.")

    @entry_point
    def redistribute(
        self, placements: PlacementsLike, mesh: Mesh | None = None, *, ops: CollectiveOps = dispatch
    ) -> "ShardedTensor":
        """The same tensor in new memory, with these placements on `mesh`, by default its own.

        The ranks of both meshes call it. `ops` runs the collectives within one process.
        """
        return self._moved(placements, self.mesh if mesh is None else mesh, ops)

    @entry_point
    def full(self, *, ops: CollectiveOps = dispatch) -> Tensor:
        """The whole tensor, where this rank's first position lives; None outside the mesh.

        For gradients, a loss that every rank computes from it counts once.
        """
        check_usable(mesh := self.mesh)
        if not mesh.positions:
            return None
        if len(set(mesh._grid.ranks)) < mesh.size:
            mesh = mesh._firsts
        (whole,) = self._moved("R" * len(mesh.shape), mesh, ops)._shards
        if mesh.positions == (0,) or not registry.describe(whole).needs_gradient:
            return whole
        # Rank by rank, the gradients of replicas add up. So only the first rank's goes back.
        return with_zero_gradient(whole, whole)

    def _moved(self, placements: PlacementsLike, mesh: Mesh, ops: CollectiveOps) -> "ShardedTensor":
        source = self._spec if mesh is self.mesh else self._spec_for(mesh)
        if source is None:
            return self._elsewhere(mesh, placements)
        try:
            planner = self._planner(source, placements, mesh)
        except Exception as error:
            fail_all(participants_of((self.mesh, mesh)), error)
        return self._of(planner.moves[0].target, planner.call(self._shards, None, ops))

    def _planner(self, source: ShardSpec, placements: PlacementsLike, mesh: Mesh) -> MeshPlanner:
        wanted = placements if type(placements) is str else Placements(placements)
        key = (source._head, wanted, mesh._text)
        planner: MeshPlanner | None = self.mesh._cache.get(key)
        if planner is None:
            target = ShardSpec(source.shape, source.dtype, mesh, wanted)
            planner = MeshPlanner([plan_move(source, target)])
            self.mesh._cache.put(key, planner, weight=self.mesh.size + mesh.size)
        return planner

    def _spec_for(self, other: Mesh) -> ShardSpec | None:
        """Its spec, which the holders tell the ranks that only the other mesh has."""
        if not isinstance(other, Mesh):
            with errors_reach(participants_of([self.mesh])):
                check_mesh(other)
        participants = participants_of((self.mesh, other))
        if participants is None or not participants.takes_part:
            return self._spec
        if set(participants.ranks) == set(self.mesh._grid.ranks):
            return self._spec
        title = f"a move from {self.mesh._title} to {other._title}"
        told = participants.agree(title, text=self.spec._head if self.mesh.positions else "")
        if self.mesh.positions:
            return self._spec
        # Its own spec, if it has one, lacks any uneven sizes that the holders found.
        theirs = ShardSpec.parse(f"{told[self.mesh._grid.ranks[0]]} on {self.mesh}")
        if self._spec and (self.shape, self.dtype) != (theirs.shape, theirs.dtype):
            return self._spec  # which the holders will object to
        return ShardSpec(theirs.shape, theirs.dtype, self.mesh, theirs.placements)
