"""Between sharded tensors and `jax.Array`s with a `NamedSharding`, and groups on mapped axes."""

import copy
import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from collectives import (
    Mesh,
    MismatchError,
    Partial,
    Replicate,
    Shard,
    ShardedTensor,
    ShardSpec,
    UnsupportedError,
    device_of,
    from_shards,
    to_device,
)
from collectives_jax.axis import AxisGroup, axis_group
from collectives_jax.state import restated

__all__ = ["AxisGroup", "axis_group", "from_jax", "to_jax"]

_Parts = tuple[list[jax.Array], ShardSpec]  # the shards held here, and the spec of the whole


def from_jax(array: Any, mesh: Mesh | None = None) -> Any:
    """The sharded tensor, or tree of them, that shares its shards with a JAX array or tree.

    `mesh` has the shape of JAX's, and is needed where ranks are involved: its positions held here
    are those of this process's devices. By default it has JAX's devices and names, with its axes
    reordered if a dim lists them in another order than JAX's mesh does.

    In a tree, an array that is on no mesh, such as a counter, is copied to each position of the
    first that is. Numbers, strings and PRNG keys stay as they are.

    >>> from collectives_jax.interop import from_jax
    >>> devices = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    >>> from_jax(jax.device_put(jnp.ones((4, 3)), jax.NamedSharding(devices, jax.P("x"))))
    <ShardedTensor float32[4, 3] (S[0]) on Mesh(x=2; devices=jax:cpu:0, jax:cpu:1)>
    """
    if not isinstance(mesh, Mesh | None):
        raise UnsupportedError(f"from_jax: mesh must be a collectives.Mesh, but is {type(mesh)}.")
    with mesh.shared_errors("from_jax") if mesh else nullcontext():
        leaves = _leaves(array)
        bare = len(leaves) == 1 and leaves[0] is array
        arrays = {k: leaf for k, leaf in enumerate(leaves) if bare or _is_array(leaf)}
        parts = {k: _taken_apart(x, mesh) for k, x in arrays.items() if bare or _is_on_a_mesh(x)}
        first = next(iter(parts.values()), None)
        parts |= {k: _replicas(x, mesh, first) for k, x in arrays.items() if k not in parts}
    for k, (held, its) in sorted(parts.items()):
        leaves[k] = from_shards(held, its.mesh, its.placements, shape=its.shape)
    converted = iter(leaves)
    return _mapped(lambda _: next(converted), array)


def _leaves(tree: Any) -> list[Any]:
    found = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    _mapped(note, tree)
    return found


def _mapped(fn: Callable[[Any], Any], tree: Any) -> Any:
    """`jax.tree.map`, which also enters unregistered dataclasses, as `distribute` does."""

    def visit(leaf: Any) -> Any:
        if not dataclasses.is_dataclass(leaf) or isinstance(leaf, type):
            return fn(leaf)
        made = copy.copy(leaf)
        for field in dataclasses.fields(leaf):
            object.__setattr__(made, field.name, _mapped(fn, getattr(leaf, field.name)))
        return made

    return jax.tree.map(visit, tree)


def _is_array(leaf: object) -> bool:
    if isinstance(leaf, jax.Array):
        return not jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return isinstance(leaf, np.ndarray)


def _is_on_a_mesh(array: jax.Array) -> bool:
    """A tracer counts, so that it is refused."""
    if isinstance(array, jax.core.Tracer):
        return True
    return isinstance(getattr(array, "sharding", None), NamedSharding)


def _replicas(array: jax.Array, mesh: Mesh | None, like: _Parts | None) -> _Parts:
    """Copies on the devices of another array's shards, or else on those of `mesh`."""
    devices: list[object]
    if like:
        mesh, devices = like[1].mesh, [device_of(shard) for shard in like[0]]
    elif mesh:
        devices = [mesh.devices[k] if mesh.devices else device_of(array) for k in mesh.positions]
    else:
        raise UnsupportedError(
            "from_jax: no array of the tree has a NamedSharding. Pass a mesh to replicate them on."
        )
    spec = ShardSpec(array.shape, array.dtype, mesh, "R" * len(mesh.shape))
    return [to_device(array, device) for device in devices], spec


def _check_indices(
    operation: str, sharding: NamedSharding, shards: list[jax.Array], spec: ShardSpec
) -> None:
    """Refuse a shard that JAX puts in another part of the whole than `spec` does."""
    indices = sharding.devices_indices_map(spec.shape)
    for shard, position in zip(shards, spec.mesh.positions):
        theirs = [part.indices(n)[:2] for part, n in zip(indices[shard.device] or (), spec.shape)]
        ours = [(part.start, part.stop) for part in spec.slices(position)]
        if theirs != ours:
            raise MismatchError(
                f"{operation}: for JAX the shard on {shard.device} spans {theirs}, but position "
                f"{position} of {spec.mesh} spans {ours}. Both meshes must list the processes in "
                "the same order: where ranks are numbered as JAX's processes, that is "
                "ranks=[device.process_index for device in jax_mesh.devices.flat]."
            )


def _taken_apart(array: jax.Array, mesh: Mesh | None) -> _Parts:
    sharding = _named_sharding(array)
    cuts = [entry if isinstance(entry, tuple) else (entry,) for entry in tuple(sharding.spec)]
    cuts = [tuple(filter(None, cut)) for cut in cuts]
    ours = list(sharding.mesh.axis_names)
    names = list(ours)
    for cut in cuts:  # here, the axes that share a dim always split it in the mesh's order
        for slot, name in zip(sorted(map(ours.index, cut)), cut):
            names[slot] = name
    devices = sharding.mesh.devices.transpose([ours.index(name) for name in names])
    if mesh is None:
        mesh = _mesh_for(array, devices, names)
    elif names != ours or mesh.shape != devices.shape:
        raise MismatchError(
            f"from_jax: {mesh} cannot stand for {sharding}. The shapes must be equal, and the axes "
            "that split one dim must be listed in the mesh's order."
        )
    placements: dict[Any, Any] = {name: Shard(dim) for dim, cut in enumerate(cuts) for name in cut}
    held = {shard.device: shard.data for shard in array.addressable_shards}
    shards = [held[device] for device in devices.flat if device in held]
    declared = [placements.get(name, Replicate()) for name in names]
    spec = ShardSpec(array.shape, array.dtype, mesh, declared)
    if len(shards) == len(mesh.positions):  # if not, from_shards says so
        _check_indices("from_jax", sharding, shards, spec)
    return shards, spec


def _named_sharding(array: jax.Array) -> NamedSharding:
    concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    sharding = array.sharding if concrete else None
    if not isinstance(sharding, NamedSharding):
        raise UnsupportedError(
            "from_jax: it takes a jax.Array with a NamedSharding, but got "
            f"{sharding or type(array)}. Use jax.device_put to give it one, or distribute."
        )
    if sharding.spec.unreduced:
        raise UnsupportedError(f"from_jax: {sharding} is unreduced. Reshard it in JAX first.")
    if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise UnsupportedError("from_jax: it is a PRNG key. Pass jax.random.key_data(key).")
    return sharding


def _mesh_for(array: jax.Array, devices: np.ndarray, names: list[str]) -> Mesh:
    if not array.is_fully_addressable:
        raise UnsupportedError(
            "from_jax: the array has shards in other processes. Pass a mesh over their ranks."
        )
    named = all(isinstance(name, str) and name.isidentifier() for name in names)
    return Mesh(devices.shape, list(devices.flat), names=names if named else None)


def to_jax(x: Any, mesh: jax.sharding.Mesh | None = None) -> Any:
    """The `jax.Array` that shares its shards with `x`, whose splits must be even.

    `mesh` has the axes of that of `x`: in any order if both have the same names. Pass it if other
    ranks hold some positions, or if the result is to meet other arrays on that mesh. All ranks of
    the mesh of `x` call this. In a tree, leaves that are not sharded tensors stay as they are.
    """

    def convert(leaf: object) -> object:
        if isinstance(leaf, ShardedTensor):
            return _joined(leaf, mesh)
        if leaf is x:
            raise UnsupportedError(f"to_jax: it takes a ShardedTensor, but got {type(x).__name__}.")
        return leaf

    return _mapped(convert, x)


def _joined(x: ShardedTensor, mesh: jax.sharding.Mesh | None) -> jax.Array:
    with x.mesh.shared_errors("to_jax"):
        sharding = _sharding_of(x, mesh)
        _check_indices("to_jax", sharding, x.shards, x.spec)
    shards = x.shards
    weak = bool(shards) and all(shard.weak_type for shard in shards)
    if len({shard.format.layout for shard in shards}) > 1:  # JAX would misread them, unchecked
        shards = [jax.numpy.copy(shard) for shard in shards]
    return restated(jax.make_array_from_single_device_arrays(x.shape, sharding, shards), weak)


def _sharding_of(x: ShardedTensor, mesh: jax.sharding.Mesh | None) -> NamedSharding:
    shapes = {x.spec.shard_shape(position) for position in range(x.mesh.size)}
    if len(shapes) > 1 or any(isinstance(each, Partial) for each in x.placements):
        raise UnsupportedError(
            f"to_jax: JAX takes only replicas and even splits, but this is {x.spec}. Redistribute "
            "each axis that is Partial or uneven to R first."
        )
    for shard in x.shards:
        if isinstance(shard, jax.core.Tracer):
            raise UnsupportedError("to_jax: a shard is being traced. Use x.full() there.")
        if not isinstance(shard, jax.Array):
            raise UnsupportedError(
                f"to_jax: a shard is on {device_of(shard)}. Redistribute to a mesh of JAX devices."
            )
    mesh = _jax_mesh_for(x) if mesh is None else mesh
    if not isinstance(mesh, jax.sharding.Mesh):
        raise UnsupportedError(f"to_jax: mesh must be a jax.sharding.Mesh, but is {mesh!r}.")
    ours = x.mesh.names or ()
    names = ours if set(ours) == set(mesh.axis_names) else mesh.axis_names
    devices = mesh.devices.transpose(list(map(mesh.axis_names.index, names)))
    local = [device for device in devices.flat if device.process_index == jax.process_index()]
    if devices.shape != x.mesh.shape or local != [shard.device for shard in x.shards]:
        raise MismatchError(f"to_jax: {mesh} differs from {x.mesh} in its shape or its devices.")
    axes = list(zip(names, x.placements))
    cuts = (tuple(name for name, its in axes if its == Shard(dim)) for dim in range(len(x.shape)))
    return NamedSharding(mesh, PartitionSpec(*(cut or None for cut in cuts)))


def _jax_mesh_for(x: ShardedTensor) -> jax.sharding.Mesh:
    devices = [shard.device for shard in x.shards]
    if len(set(devices)) < x.mesh.size:
        raise UnsupportedError(
            f"to_jax: the positions of {x.mesh} are not on distinct devices of this process. If "
            "JAX runs on several processes, pass its mesh."
        )
    names = x.mesh.names or tuple(f"axis{i}" for i in range(len(x.mesh.shape)))
    return jax.sharding.Mesh(np.array(devices).reshape(x.mesh.shape), names)
