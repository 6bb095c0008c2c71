"""`ShardedTensor`: the shards that are held here, and the spec of the whole."""

from collections.abc import Callable, Sequence
from typing import NoReturn

from collectives.core.dtypes import DType, Kind, kind_of
from collectives.core.errors import ArgumentError, UnsupportedError
from collectives.core.numbers import Number
from collectives.core.reductions import ReduceOp
from collectives.core.specs import Shape, Tensor
from collectives.lists.dispatcher import dispatch
from collectives.lists.protocol import CollectiveOps
from collectives.plugins.registry import registry
from collectives.runtime.autograd import with_zero_gradient
from collectives.runtime.runner import entry_point
from collectives.sharding.arithmetic import Sharded, apply
from collectives.sharding.checks import check_same_mesh
from collectives.sharding.mesh import Mesh, check_mesh
from collectives.sharding.moves import plan_move
from collectives.sharding.participants import check_usable, errors_reach, fail_all, participants_of
from collectives.sharding.placements import Placements, PlacementsLike
from collectives.sharding.spec import ShardSpec, check_count
from collectives.sharding.steps import MeshPlanner


def _operator(
    name: str, reflected: bool = False
) -> Callable[["ShardedTensor", Tensor], "ShardedTensor"]:
    def method(self: "ShardedTensor", other: Tensor) -> "ShardedTensor":
        if isinstance(other, ShardedTensor):
            if other.mesh is not self.mesh:
                check_same_mesh(self.mesh, other.mesh, "the operands")
        elif not (isinstance(other, Number) or registry.wake().owner(other)):
            return NotImplemented  # type: ignore[no-any-return]
        return self._apply(name, (other, self) if reflected else (self, other))

    method.__name__ = name  # for errors
    return entry_point(method)


class ShardedTensor:
    """A tensor that is laid out over a mesh. `distribute` and `from_shards` make one.

    It takes `+ - * / @` with sharded tensors of its mesh, and with numbers and whole tensors, which
    must be equal on all ranks. Operands move only where their placements do not fit together. For
    other work, use `local_map`. All ranks of its mesh must call its methods together.

    >>> mesh = collectives.Mesh(2, devices=["numpy", "torch:cpu"])
    >>> x = collectives.distribute(np.arange(3), mesh, "S[0]")
    >>> x.shards, x.redistribute("R").shards
    ([array([0, 1]), tensor([2])], [array([0, 1, 2]), tensor([0, 1, 2])])
    >>> y = x @ x + 10
    >>> str(y.placements), y.shards, y.full()
    ('P', [array(11), tensor(4)], array(15))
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

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return len(self.spec.shape)

    def __repr__(self) -> str:
        return f"<ShardedTensor {self._spec or f'({self.placements}) on {self.mesh}'}>"

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError("a ShardedTensor is no array. Use its full(), or its shards.")

    __array_ufunc__ = None  # so that NumPy leaves `array + x` to `__radd__`
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)

    @entry_point
    def __neg__(self) -> "ShardedTensor":
        return self._apply("negative", [self])

    @property
    @entry_point
    def T(self) -> "ShardedTensor":
        """The tensor with its dims in reverse order. Nothing moves, and shards may be views."""
        return self._apply("T", [self])

    @entry_point
    def sum(self, dim: int | Sequence[int] | None = None) -> "ShardedTensor":
        """The sum over `dim`: one dim, several, or by default all. A split dim leaves a Partial.

        >>> mesh = collectives.Mesh(2, devices=["numpy"] * 2)
        >>> total = collectives.distribute(np.arange(4), mesh, "S[0]").sum(0)
        >>> total.shards, total.full()
        ([array(1), array(5)], array(6))
        """
        return self._apply("sum", [self], dim)

    @entry_point
    def mean(self, dim: int | Sequence[int] | None = None) -> "ShardedTensor":
        """The mean over `dim`, which is as in `sum`. That of integers is a float.

        >>> mesh = collectives.Mesh(2, devices=["numpy"] * 2)
        >>> collectives.distribute(np.array([1, 2, 9]), mesh, "S[0]").mean(0).full()
        array(4.)
        """
        return self._apply("mean", [self], dim)

    @entry_point
    def astype(self, dtype: object) -> "ShardedTensor":
        """The values cast to `dtype`, a name or any framework's dtype. A Partial is reduced first.

        >>> mesh = collectives.Mesh(2, devices=["numpy", "torch:cpu"])
        >>> collectives.distribute(np.arange(2), mesh, "S[0]").astype("float32").shards
        [array([0.], dtype=float32), tensor([1.])]
        """
        return self._apply("astype", [self], dtype)

    @entry_point
    def map(self, fn: Callable[[Tensor], Tensor]) -> "ShardedTensor":
        """`fn` applied to each shard. It must be elementwise. A Partial is reduced first.

        >>> mesh = collectives.Mesh(2, devices=["numpy", "torch:cpu"])
        >>> collectives.distribute(np.array([-1, -2]), mesh, "S[0]").map(abs).shards
        [array([1]), tensor([2])]
        """
        return self._apply("map", [self], fn)

    def _apply(self, name: str, given: Sequence[object], option: object = None) -> "ShardedTensor":
        operands = []
        for each in given:
            if isinstance(each, ShardedTensor):
                if each._spec is None:
                    return self._elsewhere(self.mesh, self.placements)
                each = Sharded(each._spec, each._shards)
            operands.append(each)
        result = apply(name, self.mesh, operands, option)
        return self._of(*result) if result else self._elsewhere(self.mesh, self.placements)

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
        if mesh.group and kind_of(self.dtype) in (Kind.FLOAT, Kind.COMPLEX):
            if registry.describe(self._shards[0]).traced:
                return self._traced_whole(ops)
        if len(set(mesh._grid.ranks)) < mesh.size:
            mesh = mesh._firsts
        (whole,) = self._moved("R" * len(mesh.shape), mesh, ops)._shards
        if mesh.positions == (0,) or not registry.describe(whole).needs_gradient:
            return whole
        # Rank by rank, the gradients of replicas add up. So only the first rank's goes back.
        return with_zero_gradient(whole, whole)

    def _traced_whole(self, ops: CollectiveOps) -> Tensor:
        """A sum of padded shards, since the gradient of an `all_reduce` can count a loss once."""
        mesh, axes, x = self.mesh, len(self.mesh.shape), self
        if self.spec._layout.op not in (None, ReduceOp.SUM):
            x = self._moved("R" * axes, mesh, ops)
        (term,) = x._moved("P" * axes, mesh, ops)._shards
        ranks = participants_of([mesh])
        assert ranks
        return ranks.group.all_reduce(term, grad="replicated")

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
