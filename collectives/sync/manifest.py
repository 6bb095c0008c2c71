"""The manifest: what one trainer rank holds, as it describes that and as a subscriber reads it."""

import json
import math
import re
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import optree

from collectives.core.dtypes import Array, DType, as_dtype
from collectives.core.errors import CollectiveError, MismatchError, UnsupportedError, add_context
from collectives.core.exchange import Box
from collectives.core.numbers import PYTHON
from collectives.core.specs import Shape, Tensor, TensorSpec, Tree
from collectives.plugins.backend import Backend
from collectives.plugins.registry import registry
from collectives.plugins.shards import HeldShards
from collectives.runtime.overlap import region_of
from collectives.runtime.trees import Path, Structure, flatten, path_text, paths_of
from collectives.sharding.placements import Partial
from collectives.sharding.tensor import ShardedTensor
from collectives.transports.wire import expect, reading

MOST_DIMS = 32
MOST_TEXT_BYTES = 32 << 20  # of a manifest, and of the reads that a subscriber asks for


class Shard(NamedTuple):
    """A plain tensor that this rank holds, with a view of its memory if that is the host's."""

    tensor: Tensor
    spec: TensorSpec
    backend: Backend
    array: Array | None


class Holdings:
    """One rank's shards of a state, and their manifest."""

    def __init__(self, state: Tree) -> None:
        self.shards: list[Shard] = []
        self._firsts: dict[Hashable, int] = {}
        self._backends = registry.wake().backends
        leaves, structure = flatten(state, "the state")
        entries = []
        for path, leaf in zip(paths_of(structure).leaves, leaves):
            try:
                entries.append(self._entry(leaf))
            except CollectiveError as error:
                add_context(error, f"the state at {path_text(path)}")
                raise
        remaining = iter(entries)
        self.manifest = json.dumps(_outline(structure, lambda: next(remaining))).encode()
        if len(self.manifest) > MOST_TEXT_BYTES:
            raise UnsupportedError(
                f"the state's keys and shapes take more than {MOST_TEXT_BYTES >> 20} MiB. Push "
                "fewer tensors, as by stacking them."
            )

    def _entry(self, leaf: Tensor) -> object:
        if (held := shards_of(leaf)) is None:
            if isinstance(leaf, ShardedTensor):  # on a mesh of other ranks
                return None
            shape, dtype, *_ = registry.describe(leaf)
            held = HeldShards(shape, dtype, [((0,) * len(shape), leaf)])
        if len(held.shape) > MOST_DIMS:
            raise UnsupportedError(f"it has more than {MOST_DIMS} dims. Reshape it.")
        parts = [part for start, tensor in held.parts if (part := self._part(start, tensor))]
        is_number = bool(parts) and self.shards[parts[0][0]].spec.device is PYTHON
        return "tensor", held.shape, as_dtype(held.dtype).name, is_number, parts

    def _part(
        self, start: Shape, tensor: Tensor
    ) -> tuple[int, int, Shape, Shape, str | None] | None:
        """Its number, that of the first shard in the same memory, its box and its device's kind."""
        spec, number = registry.describe(tensor), len(self.shards)
        if spec.traced:
            raise UnsupportedError("it is a tracer, which has no values. Push outside jit or grad.")
        if not spec.size:
            return None
        backend = self._backends[spec.device.backend]
        array = backend.to_host(tensor) if spec.device.on_host else None
        self.shards.append(Shard(tensor, spec, backend, array))
        memory = (
            region_of(backend, tensor, spec)
            if array is None
            else (array.ctypes.data, array.strides)
        )
        first = self._firsts.setdefault((memory, spec[:3]), number)
        return number, first, start, spec.shape, device_kind(spec)


def device_kind(spec: TensorSpec) -> str | None:
    """Such as `torch:cuda`; None on the host."""
    return None if spec.device.on_host else f"{spec.device.backend}:{spec.device.kind}"


def shards_of(x: Tensor) -> HeldShards | None:
    """What this rank holds of a sharded tensor of any framework; None for a plain one."""
    if not isinstance(x, ShardedTensor):
        owners = (each for each in registry.catalog.backends.values() if each.owns(x))
        return next(filter(None, (each.shards(x) for each in owners)), None)
    if any(isinstance(each, Partial) and n > 1 for each, n in zip(x.placements, x.mesh.shape)):
        raise UnsupportedError(
            "it is Partial, so no rank holds its values. Redistribute that axis to R first."
        )
    if not x.mesh.positions:
        return None
    starts = (tuple(each.start for each in x.spec.slices(at)) for at in x.mesh.positions)
    return HeldShards(x.shape, x.dtype, list(zip(starts, x.shards)))


def _outline(structure: Structure, next_entry: Callable[[], object]) -> object:
    """Any container becomes a list or a dict, so that a subscriber needs none of its classes."""
    if structure.is_leaf(strict=True):
        return next_entry()
    if structure.kind == optree.PyTreeKind.NONE:
        return None
    children = [_outline(child, next_entry) for child in structure.children()]
    if structure.type in (list, tuple, deque):
        return "list", children
    named = structure.kind == optree.PyTreeKind.NAMEDTUPLE
    keys = optree.namedtuple_fields(structure.type) if named else structure.entries()  # type: ignore[arg-type]
    items = dict(zip(keys, children))
    if structure.type is dict:  # whose keys optree has sorted
        items = structure.one_level().unflatten(children)  # type: ignore[union-attr, assignment]
    for key in items:
        if not _is_plain(key):
            raise UnsupportedError(
                f"the state has the key {key!r}. Use strings, integers or tuples of them."
            )
    return "dict", list(items.items())


def _is_plain(key: object) -> bool:
    return all(map(_is_plain, key)) if isinstance(key, tuple) else isinstance(key, str | int)


class Holder(NamedTuple):
    """Where a box of a tensor lies: in which shard of which rank, and on what kind of device."""

    rank: int
    shard: int
    kind: str | None


@dataclass(eq=False)
class Source:
    """A tensor of the state, as all the ranks' manifests tell it."""

    name: str
    shape: Shape
    dtype: DType
    is_number: bool
    holders: dict[Box, list[Holder]] = field(default_factory=dict)
    memory: list[tuple[int, int, Box]] = field(default_factory=list)
    """Equal for tensors that are tied on every rank."""


def read_manifests(texts: Sequence[bytes], leaf: Callable[[Source], object]) -> Tree:
    """The state's lists and dicts, with `leaf(source)` for each tensor, and all ranks' keys."""
    tree = None
    for rank, text in enumerate(texts):
        try:
            with reading(rank):
                tree = _merged(tree, json.loads(text), rank, ())
        except _Disagreement as error:
            raise MismatchError(str(error)) from None

    def build(node: Any) -> Tree:
        if isinstance(node, Source):
            return leaf(node)
        if isinstance(node, dict):
            return {key: build(child) for key, child in node.items()}
        return node and list(map(build, node))

    return build(tree)


class _Disagreement(Exception):
    """Not yet a `MismatchError`, which `reading` would take for a malformed text."""


def _merged(known: Any, told: Any, rank: int, path: Path) -> Any:
    if told is None:
        return known
    kind, *fields = expect(list, told)
    if kind == "dict" and isinstance(known, dict | None):
        known = known or {}
        for key, child in fields[0]:
            key = _as_key(key)
            known[key] = _merged(known.get(key), child, rank, (*path, key))
        return known
    if kind == "list" and isinstance(known, list | None):
        children = expect(list, fields[0])
        if known is None or len(known) == len(children):
            pairs = enumerate(zip(known or [None] * len(children), children))
            return [_merged(ours, theirs, rank, (*path, at)) for at, (ours, theirs) in pairs]
    if kind == "tensor" and isinstance(known, Source | None):
        shape, dtype, is_number, parts = fields
        shape, dtype = read_shape(shape), read_dtype(dtype)
        known = known or Source(path_text(path), shape, dtype, expect(bool, is_number))
        if (known.shape, known.dtype) == (shape, dtype):
            for part in parts:
                _add_part(known, rank, *part)
            return known
    raise _Disagreement(
        f"at {path_text(path)}, the state of the publisher's rank {rank} differs from that of the "
        "ranks before it in its shape, dtype or containers. A plain tensor counts as a replica: "
        "push shards as a DTensor, a jax.Array or a ShardedTensor."
    )


def _add_part(
    source: Source,
    rank: int,
    shard: object,
    first: object,
    start: object,
    shape: object,
    kind: object,
) -> None:
    spans = zip(read_shape(start), read_shape(shape), source.shape, strict=True)
    box = tuple((low, low + length) for low, length, _ in spans)
    if not all(low < high <= length for (low, high), length in zip(box, source.shape)):
        raise ValueError(f"a shard lies outside {source.name}")
    holder = Holder(rank, expect(int, shard), None if kind is None else expect(str, kind))
    source.holders.setdefault(box, []).append(holder)
    source.memory.append((rank, expect(int, first), box))


def read_shape(told: object) -> Shape:
    shape = tuple(expect(int, each) for each in expect(list, told))
    if len(shape) > MOST_DIMS or min(shape, default=0) < 0 or math.prod(shape) >> 62:
        raise ValueError(f"{told!r:.40} is no shape")
    return shape


def read_dtype(told: object) -> DType:
    if not re.fullmatch(r"bool|[a-z]{3,7}[0-9]{1,3}(_\w{4,12})?", name := expect(str, told)):
        raise ValueError(f"{name!r:.40} is no dtype")
    return as_dtype(name)


def _as_key(told: Any) -> Hashable:
    return tuple(map(_as_key, told)) if isinstance(told, list) else told
