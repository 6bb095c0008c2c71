"""The ways to make a sharded tensor: from a whole one, from its shards, or from a constant."""

import json
from collections.abc import Sequence
from functools import lru_cache
from itertools import starmap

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
from collectives.core.specs import Device, Shape, Specs, Tensor, TensorSpec, Tree
from collectives.core.statics import OPAQUE, static_spec
from collectives.engines.host.staging import cast
from collectives.groups.group import untraced
from collectives.plugins.registry import registry
from collectives.runtime.runner import entry_point
from collectives.sharding.checks import describe_shards, describe_tensor, spec_of_shards
from collectives.sharding.copies import from_copies, parts_of
from collectives.sharding.leaves import Leaves, is_one_entry, located, spec_at
from collectives.sharding.mesh import Mesh, check_mesh
from collectives.sharding.participants import Participants, errors_reach, participants_of
from collectives.sharding.placements import Placements, PlacementsLike
from collectives.sharding.spec import ShardSpec, check_count
from collectives.sharding.tensor import ShardedTensor

_Held = tuple[tuple[Shape, DType], ...]


@entry_point
def distribute(tensor: Tree, mesh: Mesh, placements: Tree, *, root: int | None = None) -> Tree:
    """Copy the parts of a whole `tensor`, or of each in a tree, to the positions of `mesh`.

    `placements` is for all the tensors, or is a tree with an entry for each tensor or subtree. A
    tree's 0-d tensors are replicated, and its numbers, strings and PRNG keys stay as they are.

    On ranks, each passes the same tensor and keeps its own parts. With `root`, that rank of the
    group sends them instead, and the others may pass None. Where every rank passes a tensor that
    needs a gradient, each gets the whole gradient.

    >>> mesh = collectives.Mesh(2, devices=["numpy"] * 2)
    >>> state = collectives.distribute({"w": np.arange(3), "step": 7}, mesh, {"w": "S[0]"})
    >>> state["w"].shards, state["step"]
    ([array([0, 1]), array([2])], 7)
    """
    participants = participants_of([check_mesh(mesh)])
    if root is not None and participants is not None:
        return _scatter(tensor, mesh, placements, participants, root)
    with errors_reach(participants):
        if root not in (None, 0):
            raise OutOfRangeError(f"root is {root!r}, but {mesh} has no group. Leave it out.")
        if tensor is None and not mesh.positions:
            return _outside(mesh, placements)
        leaves, wholes = _described(tensor)
        targets = _targets(leaves, [whole[:2] for whole in wholes], mesh, placements)
    tensors, names = [leaves.values[at] for at in leaves.tensors], map(located, leaves.tensors)
    return _rebuilt(
        leaves, targets, parts_of(tensors, wholes, mesh, targets, [*names], participants)
    )


def _outside(mesh: Mesh, placements: Tree) -> ShardedTensor | None:
    """What a rank gets that holds no position, and has not been told what the tree is like."""
    return ShardedTensor._elsewhere(mesh, placements) if is_one_entry(placements, mesh) else None


def _described(tree: Tree) -> tuple[Leaves, Specs]:
    if tree is None:
        raise ArgumentError("the tensor is None. Pass it on every rank, or name its root=.")
    leaves = Leaves(tree)
    named = ((leaves.values[path], f"the tensor{located(path)}") for path in leaves.tensors)
    return leaves, tuple(starmap(describe_tensor, named))


def _targets(
    leaves: Leaves, wholes: Sequence[tuple[Shape, DType]], mesh: Mesh, placements: Tree
) -> list[ShardSpec]:
    return [spec_at(placements, path, *its, mesh) for path, its in zip(leaves.tensors, wholes)]


def _rebuilt(leaves: Leaves, targets: list[ShardSpec], shards: list[list[Tensor]]) -> Tree:
    return leaves.rebuilt(dict(zip(leaves.tensors, map(ShardedTensor._of, targets, shards))))


def _scatter(
    tree: Tree, mesh: Mesh, placements: Tree, participants: Participants, root: int
) -> Tree:
    with errors_reach(participants):
        root = parse_int(root, "root")
        if not 0 <= root < participants.world.size:
            raise OutOfRangeError(
                f"root is {root}, but the ranks are 0 to {participants.world.size - 1}."
            )
    origin = Mesh(1, group=mesh.group, ranks=[root])
    participants = Participants(participants.world, (mesh._grid, origin._grid))
    if not participants.takes_part:
        return _outside(mesh, placements)
    with errors_reach(participants):
        leaves, given = _described(tree) if origin.positions or tree is not None else (None, ())
        if any(spec.needs_gradient for spec in given):
            raise GradientError(
                "the tensor needs a gradient, which cannot flow back to one root. Pass the same "
                "tensor on every rank and no root, or detach it, or use no_grad."
            )
    paths = list(map(located, leaves.tensors)) if leaves else []
    text = json.dumps([paths, _written(given)]) if origin.positions else ""
    title = f"a tensor or tree on {mesh._title} from root {root}"
    names, held = json.loads(participants.agree(title, text=text)[root])
    if names != [""]:
        leaves = _tree_of_root(leaves, names, participants, root)
    elif not origin.positions:
        leaves = Leaves(0)
    assert leaves is not None
    with errors_reach(participants):
        targets = _targets(leaves, _read_held(held), mesh, placements)
    tensors, home = [leaves.values[at] for at in leaves.tensors], given[0].device if given else None
    shards = from_copies(tensors, [origin] * len(names), targets, names, home)
    return _rebuilt(leaves, targets, shards)


def _tree_of_root(own: Leaves | None, names: list[str], ranks: Participants, root: int) -> Leaves:
    """The root's plain leaves and the paths of its tensors, in this rank's containers if any."""
    skeleton = None
    # A function cannot be sent, but a rank that passes one keeps it.
    if own and (ranks.here == root or OPAQUE in map(static_spec, own.values.values())):
        skeleton = own.rebuilt(dict.fromkeys(own.tensors, 0))
    skeleton = untraced(ranks.group).broadcast(skeleton, ranks.ranks.index(root), device="sender")
    if own and ranks.here == root:
        return own
    with errors_reach(ranks):
        theirs = Leaves(skeleton, names)
        if own and own.values.keys() != theirs.values.keys():
            raise MismatchError("the tree has other keys than the root's. Pass None for it.")
    # NumPy's scalars arrive as 0-d arrays, which would count as tensors from here on.
    values = {at: x[()] if type(x) is np.ndarray else x for at, x in theirs.values.items()}
    return Leaves((own or theirs).rebuilt(values), names)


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
    told = participants.agree(title, text=_written(specs))
    return {rank: _read_held(text) for rank, text in told.items()}


def _written(specs: Sequence[TensorSpec]) -> str:
    return json.dumps([[spec.shape, spec.dtype.name] for spec in specs])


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
