"""Works out a tensor's spec from the shapes of its shards, or says why they do not fit together."""

from collections.abc import Sequence

from collectives.core.dtypes import DType
from collectives.core.errors import MismatchError
from collectives.core.specs import Shape
from collectives.sharding.layout import Axes
from collectives.sharding.mesh import Mesh
from collectives.sharding.placements import Placements, Shard
from collectives.sharding.spec import ShardSpec, fitted


def spec_of_shards(
    shapes: Sequence[Shape], dtypes: Sequence[DType], mesh: Mesh, placements: Placements
) -> ShardSpec:
    """`shapes` and `dtypes` have an entry for every position."""

    def differ(a: int, b: int, rule: str) -> MismatchError:
        first, second = (
            f"position {i}{f' (rank {mesh.ranks[i]})' if mesh.ranks else ''} holds "
            f"{dtypes[i]}{list(shapes[i])}"
            for i in (a, b)
        )
        return MismatchError(f"the shards do not fit together: {first}, but {second}. {rule}")

    for position, (shape, dtype) in enumerate(zip(shapes, dtypes)):
        if (len(shape), dtype) != (len(shapes[0]), dtypes[0]):
            raise differ(position, 0, "Shards must share a dtype and a number of dims.")
    found = list(fitted(placements, mesh, len(shapes[0])))
    whole = []
    for dim in range(len(shapes[0])):
        axes = tuple(a for a, p in enumerate(found) if isinstance(p, Shard) and p.dim == dim)
        first, *others = mesh._grid.lines(axes).tolist()
        for a, b in (pair for line in others for pair in zip(line, first)):
            if shapes[a][dim] != shapes[b][dim]:
                raise differ(a, b, f"Under ({placements}), they must be equal along dim {dim}.")
        lengths = [shapes[position][dim] for position in first]
        whole.append(sum(lengths))
        for axis, sizes in _sizes_by_axis(mesh, axes, lengths).items():
            found[axis] = Shard(dim, sizes)
    spec = ShardSpec(whole, dtypes[0], mesh, found)
    _check_declared(spec, placements)
    return spec


def _sizes_by_axis(mesh: Mesh, axes: Axes, lengths: list[int]) -> dict[int, list[int]]:
    """The blocks after each axis has cut, given those after the last."""
    sizes = {}
    for axis in reversed(axes):
        sizes[axis], parts = lengths, mesh.shape[axis]
        lengths = [sum(lengths[k : k + parts]) for k in range(0, len(lengths), parts)]
    return sizes


def _check_declared(spec: ShardSpec, declared: Placements) -> None:
    for axis, given in enumerate(declared):
        if isinstance(given, Shard) and given.sizes is not None:
            mixed = [*spec.placements[:axis], given, *spec.placements[axis + 1 :]]
            if ShardSpec(spec.shape, spec.dtype, spec.mesh, mixed) != spec:
                raise MismatchError(
                    f"the placement is {given}, but the shards make up {spec._head}."
                )
