"""The ways to make a sharded tensor: from a whole one, from its shards, or from a constant."""

import json
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from collectives.core.dtypes import Array, DType, Kind, as_dtype, kind_of
from collectives.core.errors import (
    ArgumentError,
    GradientError,
    MismatchError,
    OutOfRangeError,
    UnsupportedError,
)
from collectives.core.request import parse_int, parse_sizes
from collectives.core.specs import Device, Shape, Tensor, TensorSpec
from collectives.engines.host.staging import cast
from collectives.plugins.registry import registry
from collectives.runtime.runner import entry_point
from collectives.sharding.checks import describe_shards, describe_tensor, spec_of_shards
from collectives.sharding.copies import from_copies, parts_of
from collectives.sharding.mesh import Mesh, check_mesh
from collectives.sharding.participants import Participants, errors_reach, participants_of
from collectives.sharding.placements import Placements, PlacementsLike
from collectives.sharding.spec import ShardSpec, check_count
from collectives.sharding.tensor import ShardedTensor

_Held = tuple[tuple[Shape, DType], ...]


@entry_point
def distribute(
    tensor: Tensor, mesh: Mesh, placements: PlacementsLike, *, root: int | None = None
) -> ShardedTensor:
    """Copy a whole tensor's parts to the positions of `mesh`.

    On ranks, each passes the same tensor and keeps its own parts. With `root`, that rank of the
    group sends them instead, and the others may pass None. Where every rank passes a tensor that
    needs a gradient, each gets the whole gradient.
    """
    participants = participants_of([check_mesh(mesh)])
    if root is not None and participants is not None:
        return _scatter(tensor, mesh, placements, participants, root)
    with errors_reach(participants):
        if root not in (None, 0):
            raise OutOfRangeError(f"root is {root!r}, but {mesh} has no group. Leave it out.")
        if tensor is None and not mesh.positions:
            return ShardedTensor._elsewhere(mesh, placements)
        if tensor is None:
            raise ArgumentError("the tensor is None. Pass it on every rank, or name its root=.")
        whole = describe_tensor(tensor, "the tensor")
        target = ShardSpec(whole.shape, whole.dtype, mesh, placements)
    return ShardedTensor._of(target, parts_of([tensor], (whole,), [target], [""], participants)[0])


def _scatter(
    tensor: Tensor, mesh: Mesh, placements: PlacementsLike, participants: Participants, root: int
) -> ShardedTensor:
    with errors_reach(participants):
        root = parse_int(root, "root")
        if not 0 <= root < participants.world.size:
            raise OutOfRangeError(
                f"root is {root}, but the ranks are 0 to {participants.world.size - 1}."
            )
    origin = Mesh(1, group=mesh.group, ranks=[root])
    participants = Participants(participants.world, (mesh._grid, origin._grid))
    if not participants.takes_part:
        return ShardedTensor._elsewhere(mesh, placements)
    with errors_reach(participants):
        given = (
            describe_tensor(tensor, "the tensor")
            if origin.positions or tensor is not None
            else None
        )
        if given and given.needs_gradient:
            raise GradientError(
                "the tensor needs a gradient, which cannot flow back to one root. Pass the same "
                "tensor on every rank and no root, or detach it, or use no_grad."
            )
        placements = check_count(placements, mesh)
    title = f"({placements}) on {mesh._title} from root {root}"
    ((shape, dtype),) = _shared(participants, title, [given] if given else [])[root]
    target = ShardSpec(shape, dtype, mesh, placements)
    return _from_copies(tensor, origin, target, given and given.device)


def _from_copies(
    tensor: Tensor, origin: Mesh, target: ShardSpec, home: Device | None = None
) -> ShardedTensor:
    return ShardedTensor._of(target, from_copies([tensor], [origin], [target], home=home)[0])


@entry_point
def from_shards(
    shards: Sequence[Tensor],
    mesh: Mesh,
    placements: PlacementsLike,
    *,
    shape: Sequence[int] | None = None,
    dtype: object = None,
) -> ShardedTensor:
    """A sharded tensor made of the shards held here, in the mesh's order. Nothing is copied.

    The mesh's ranks compare the shapes of their shards, and so find the whole shape and any uneven
    sizes. The values of replicas are trusted to be equal. `shape` and `dtype` are checked if given;
    they tell a rank outside the mesh, which passes no shards and waits for nobody.
    """
    participants = participants_of([check_mesh(mesh)])
    with errors_reach(participants):
        specs = describe_shards(_listed(shards), mesh)
        placements = check_count(placements, mesh)
        shape = None if shape is None else parse_sizes(shape, "shape")
        dtype = None if dtype is None else as_dtype(dtype)
    if mesh.positions:
        spec = _found(participants, mesh, placements, specs)
    elif shape is None or dtype is None:
        return ShardedTensor._elsewhere(mesh, placements)
    else:
        spec = ShardSpec(shape, dtype, mesh, placements)
    for name, given in (("shape", shape), ("dtype", dtype)):
        if given is not None and given != getattr(spec, name):
            raise MismatchError(f"{name} is {given}, but the shards make up {spec._head}.")
    return ShardedTensor._of(spec, tuple(shards or ()))


def _listed(shards: object) -> Sequence[Tensor]:
    if shards is not None and not isinstance(shards, list | tuple):
        raise UnsupportedError(
            f"the shards must come in a list, but this is one {type(shards).__name__}. Pass "
            "[shard], with an entry for each position that is held here."
        )
    return shards or ()


def _found(
    participants: Participants | None,
    mesh: Mesh,
    placements: Placements,
    specs: Sequence[TensorSpec],
) -> ShardSpec:
    """The spec that the shards of all positions make up."""
    held = tuple(spec[:2] for spec in specs)
    if participants is not None and participants.has_peers:
        title = f"shards ({placements}) on {mesh._title}"
        told = {rank: iter(its) for rank, its in _shared(participants, title, specs).items()}
        held = tuple(next(told[rank]) for rank in mesh._grid.ranks)
    spec: ShardSpec | None = mesh._cache.get((placements, held))
    if spec is None:
        shapes, dtypes = zip(*held)
        spec = spec_of_shards(shapes, dtypes, mesh, placements)
        mesh._cache.put((placements, held), spec, weight=mesh.size)
    return spec


def _shared(
    participants: Participants, title: str, specs: Sequence[TensorSpec]
) -> dict[int, _Held]:
    """The shapes and dtypes that each rank has."""
    ours = json.dumps([[spec.shape, spec.dtype.name] for spec in specs])
    return {rank: _read_held(text) for rank, text in participants.agree(title, text=ours).items()}


@lru_cache(maxsize=1024)
def _read_held(text: str) -> _Held:
    return tuple((parse_sizes(shape), as_dtype(dtype)) for shape, dtype in json.loads(text))


@entry_point
def constant(value: object, spec: ShardSpec) -> ShardedTensor:
    """A sharded tensor of `spec` that equals `value`, cast to its dtype and broadcast to its shape.

    Each position makes only its own part. On ranks, all pass the same value.

    >>> mesh = collectives.Mesh(2, devices=["numpy"] * 2)
    >>> collectives.constant(7, collectives.ShardSpec([3], "float64", mesh, "S[0]")).shards
    [array([7., 7.]), array([7.])]
    """
    if not isinstance(spec, ShardSpec):
        raise UnsupportedError(f"spec must be a ShardSpec, but is {spec!r}.")
    mesh, participants = spec.mesh, participants_of([spec.mesh])
    with errors_reach(participants):
        array = _as_array(value, spec.dtype)
        try:
            whole = np.broadcast_to(array, spec.shape)
        except ValueError:
            raise MismatchError(
                f"the value has shape {array.shape}, which does not broadcast to {spec.shape}."
            ) from None
    if participants is None:
        return _from_copies(whole, Mesh._around(registry.describe(whole).device), spec)
    participants.agree(f"a constant {spec._head} on {mesh._title}")
    return _from_copies(whole, mesh._firsts, spec, participants.world.device)


def _as_array(value: object, dtype: DType) -> Array:
    if hasattr(value, "shape"):
        spec = describe_tensor(value, "the value")
        if spec.needs_gradient or spec.traced:
            raise GradientError("the value is being differentiated or traced. Use distribute.")
        array = registry.catalog.backends[spec.device.backend].to_host(value)
        if kind_of(spec.dtype) is not Kind.COMPLEX or kind_of(dtype) is Kind.COMPLEX:
            return cast(array, dtype)
        value = array.tolist()  # which is refused below
    try:
        given = np.asarray(value)
        if given.dtype.kind in "SU" or (given.dtype == object and None in given):
            raise TypeError("it is not a number")
        return np.array(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"the value cannot be cast to {dtype}: {error}.") from error
