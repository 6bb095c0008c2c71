"""Whether shards fit a spec, and the spec that some shards make up."""

from collections.abc import Sequence

from collectives.core.dtypes import DType
from collectives.core.errors import (
    ArgumentError,
    MismatchError,
    UnsupportedError,
)
from collectives.core.numbers import PYTHON
from collectives.core.specs import Device, Shape, Specs, Tensor, TensorSpec
from collectives.plugins.registry import registry
from collectives.runtime.invocation import describe
from collectives.sharding.layout import Axes
from collectives.sharding.mesh import Mesh
from collectives.sharding.moves import Move
from collectives.sharding.placements import Placements, Shard
from collectives.sharding.spec import ShardSpec, fitted


def is_tensor(value: object) -> bool:
    return (
        registry.wake().owner(value) is not None and registry.describe(value).device is not PYTHON
    )


def check_same_mesh(first: Mesh, second: Mesh, what: str) -> None:
    if first != second or first.group is not second.group:
        groups = ", of different groups" * (first == second)
        raise MismatchError(
            f"{what} are on different meshes, {first} and {second}{groups}. Redistribute them to "
            "one."
        )


def describe_tensor(tensor: Tensor, name: str) -> TensorSpec:
    _, (spec,), _, _ = describe((tensor,), lambda _: name, trees=False)
    _refuse_number(spec, name)
    return spec


def _refuse_number(spec: TensorSpec, name: str) -> None:
    if spec.device is PYTHON:
        raise UnsupportedError(
            f"{name}: it is a Python number. Make it a tensor, or use constant()."
        )


def describe_shards(shards: Sequence[Tensor], mesh: Mesh) -> Specs:
    """The specs of a shard for each position held here, each on its position's device."""
    if len(shards) != len(mesh.positions):
        raise ArgumentError(
            f"there are {len(shards)} shards, but {len(mesh.positions)} positions of {mesh} "
            "are held here. Pass one for each, in the mesh's order."
        )
    specs = describe(shards, lambda k: f"the shard of position {mesh.positions[k]}", trees=False)[1]
    _check_devices(specs, mesh, "")
    return specs


def _check_devices(specs: Specs, mesh: Mesh, path: str) -> None:
    for spec, position in zip(specs, mesh.positions):
        _refuse_number(spec, f"the shard{path} of position {position}")
        if mesh._device(position) not in (None, spec.device) and not spec.traced:
            raise MismatchError(
                f"the shard{path} of position {position} is on {spec.device}, but that position "
                f"is on {mesh._device(position)}. Move it with to_device."
            )


def check_shards(specs: Specs, whole: ShardSpec, path: str) -> None:
    """Refuse shards that are not those of `whole` for the positions held here."""
    _check_devices(specs, whole.mesh, path)
    shapes = whole._layout.shapes
    for spec, position in zip(specs, whole.mesh.positions):
        if spec.shape != shapes[position] or spec.dtype != whole.dtype:
            raise MismatchError(
                f"the shard{path} of position {position} is {spec.dtype}{list(spec.shape)}, but "
                f"{whole._head} has {whole.dtype}{list(shapes[position])} there."
            )


def device_of_out(out: Tensor | None, place: tuple[Move, int]) -> Device | None:
    """The device of an entry of `out`, where the mesh leaves the result's device open."""
    move, _ = place
    if out is None or move.target.mesh.devices:
        return None
    return describe_tensor(out, f"out{move.path}").device


def result_specs(
    target: ShardSpec, sources: Specs, outs: Sequence[Device | None] | None, home: Device | None
) -> list[TensorSpec]:
    """Results go where the mesh says, else to `outs`, `home`, the sources or the default device."""
    mesh, specs = target.mesh, []
    for k, position in enumerate(mesh.positions):
        device = mesh._device(position) or (outs and outs[k]) or home
        if not device:
            assert mesh.group is not None
            device = sources[k % len(sources)].device if sources else mesh.group.device
        specs.append(TensorSpec(target._layout.shapes[position], target.dtype, device))
    return specs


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
