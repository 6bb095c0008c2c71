"""The checks of shards and of `out`, all made before anything is sent or written."""

from collections.abc import Sequence
from typing import NamedTuple

from collectives.core.errors import (
    ArgumentError,
    CollectiveError,
    GradientError,
    MismatchError,
    UnsupportedError,
    add_context,
)
from collectives.core.numbers import PYTHON
from collectives.core.specs import Device, Tensor, TensorSpec
from collectives.groups.handshake.offers import refuse_traced
from collectives.plugins.registry import registry
from collectives.runtime.outputs import check_out
from collectives.runtime.overlap import Region, overlapping, region_of
from collectives.sharding.mesh import Mesh
from collectives.sharding.moves import Move
from collectives.sharding.spec import ShardSpec

Outs = Sequence[Sequence[Tensor | None]]


class Checked(NamedTuple):
    """By leaf, then by position held here."""

    shards: Sequence[Sequence[Tensor]]
    devices: Sequence[Sequence[Device]]
    outs: Outs | None
    overlapping: bool  # whether an `out` shares memory with a shard
    recorded: tuple[int, ...]  # the leaves that need a gradient


def describe(tensor: Tensor, name: str) -> TensorSpec:
    try:
        spec = registry.describe(tensor)
        if spec.device is PYTHON:
            raise UnsupportedError("it is a Python number. Make it a tensor, or use constant().")
    except CollectiveError as error:
        add_context(error, name)
        raise
    return spec


def describe_shards(shards: Sequence[Tensor], mesh: Mesh, path: str = "") -> list[TensorSpec]:
    """The specs of a shard for each position held here, each on its position's device."""
    if len(shards) != len(mesh.positions):
        raise ArgumentError(
            f"there are {len(shards)} shards{path}, but {len(mesh.positions)} positions of {mesh} "
            "are held here. Pass one for each, in the mesh's order."
        )
    specs = []
    for shard, position in zip(shards, mesh.positions):
        spec = describe(shard, f"the shard{path} of position {position}")
        if mesh._device(position) not in (None, spec.device) and not spec.traced:
            raise MismatchError(
                f"the shard{path} of position {position} is on {spec.device}, but that position "
                f"is on {mesh._device(position)}. Move it with to_device."
            )
        specs.append(spec)
    if mesh.group is not None:
        refuse_traced(tuple(specs))
    return specs


def check_shards(shards: Sequence[Tensor], whole: ShardSpec, path: str = "") -> list[TensorSpec]:
    specs, shapes = describe_shards(shards, whole.mesh, path), whole._layout.shapes
    for spec, position in zip(specs, whole.mesh.positions):
        if spec.shape != shapes[position] or spec.dtype != whole.dtype:
            raise MismatchError(
                f"the shard{path} of position {position} is {spec.dtype}{list(spec.shape)}, but "
                f"{whole._head} has {whole.dtype}{list(shapes[position])} there."
            )
    return specs


def check_call(
    moves: Sequence[Move],
    shards: Sequence[Sequence[Tensor]],
    outs: Outs | None = None,
    home: Device | None = None,
) -> Checked:
    """Results go where the mesh says, else to `out`, `home`, the sources or the default device."""
    sources = [check_shards(held, move.source, move.path) for move, held in zip(moves, shards)]
    recorded = tuple(
        leaf for leaf, specs in enumerate(sources) if any(spec.needs_gradient for spec in specs)
    )
    devices = [
        _devices(move, specs, outs[leaf] if outs else None, home)
        for leaf, (move, specs) in enumerate(zip(moves, sources))
    ]
    if not outs or all(out is None for its in outs for out in its):
        return Checked(shards, devices, None, False, recorded)
    if recorded:
        raise GradientError(
            f"the tensor{moves[recorded[0]].path} needs a gradient, and out= does not support "
            "automatic differentiation. Use the returned value, or call under no_grad."
        )
    backends = registry.catalog.backends
    read = [
        region_of(backends[spec.device.backend], shard, spec)
        for held, specs in zip(shards, sources)
        for shard, spec in zip(held, specs)
    ]
    return Checked(shards, devices, outs, _outs_overlap(moves, devices, outs, read), recorded)


def _devices(
    move: Move, sources: list[TensorSpec], outs: Sequence[Tensor] | None, home: Device | None
) -> list[Device]:
    mesh, devices = move.target.mesh, []
    for k, position in enumerate(mesh.positions):
        device = mesh._device(position)
        if device is None and outs and outs[k] is not None:
            device = describe(outs[k], f"out{move.path}").device
        device = device or home
        if device is None:
            assert mesh.group is not None
            device = sources[k % len(sources)].device if sources else mesh.group.device
        result = TensorSpec(move.target._layout.shapes[position], move.target.dtype, device)
        try:
            registry.catalog.backends[device.backend].check_result(result)
        except CollectiveError as error:
            add_context(error, f"the result{move.path} on {device}")
            raise
        devices.append(device)
    return devices


def _outs_overlap(
    moves: Sequence[Move], devices: list[list[Device]], outs: Outs, read: list[Region | None]
) -> bool:
    """Refuse entries that cannot be written, and say whether any shares memory with a source."""
    written: list[Region | None] = []
    names = []
    for (_, target, _, path), its_devices, its_outs in zip(moves, devices, outs):
        for position, device, out in zip(target.mesh.positions, its_devices, its_outs):
            if out is None:
                continue
            names.append(f"out{path} of position {position}")
            spec = TensorSpec(target._layout.shapes[position], target.dtype, device)
            try:
                written.append(check_out(registry.catalog.backends[device.backend], out, spec))
            except CollectiveError as error:
                add_context(error, names[-1])
                raise
    pairs = list(overlapping(written + read, len(written)))
    for i, j in pairs:
        if j < len(written):
            raise ArgumentError(
                f"{names[i]} and {names[j]} share memory. Give each result memory of its own, and "
                "list a tied parameter once."
            )
    return bool(pairs)
