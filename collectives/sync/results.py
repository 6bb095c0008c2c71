"""A subscriber's results: its views, compiled to reads, and the memory that each update fills."""

import difflib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from collectives.core.errors import (
    ArgumentError,
    CollectiveError,
    MismatchError,
    UnsupportedError,
    add_context,
)
from collectives.core.numbers import PYTHON
from collectives.core.specs import Device, Tensor, TensorSpec, Tree
from collectives.engines.host.staging import allocator
from collectives.plugins.backend import Backend
from collectives.plugins.registry import registry
from collectives.runtime.outputs import check_out
from collectives.runtime.overlap import Region, overlapping
from collectives.runtime.trees import Path, flatten, match, path_text, paths_of, unflatten
from collectives.sync.manifest import Shard, Source, device_kind, read_manifests, shards_of
from collectives.sync.reads import Assignment
from collectives.sync.references import Reference, reference_to, terms_of

_NUMPY = Device("numpy")


class Views:
    """What a subscriber's `views` function returned, for the state of these manifests."""

    def __init__(self, views: Callable[[Tree], Tree] | None, manifests: Sequence[bytes]) -> None:
        sources: set[Source] = set()

        def leaf(source: Source) -> Reference:
            sources.add(source)
            return reference_to(source)

        state = read_manifests(manifests, leaf)
        try:
            wanted = state if views is None else views(state)
        except KeyError as error:
            raise MismatchError(_missing(error, state)) from error
        except AttributeError as error:
            if not isinstance(error.obj, dict):
                raise
            advice = f"write [{error.name!r}]"
            if error.name not in error.obj:
                keys = ", ".join(f"[{key!r}]" for key in list(error.obj)[:3])
                advice = f"first take one of this dict's entries, such as {keys}"
            raise UnsupportedError(
                f"views asked a dict for .{error.name}. It gets the state as plain dicts and "
                f"lists, whatever the trainer's classes: {advice}."
            ) from error
        self.references: list[Reference]
        self.references, self.structure = flatten(wanted, "what views returned")
        self.paths = list(paths_of(self.structure).leaves)
        for path, each in zip(self.paths, self.references):
            if not isinstance(each, Reference) or any(
                term.source not in sources for term in terms_of(each)
            ):
                raise UnsupportedError(
                    f"at {path_text(path)}, views returned {each!r:.80}. Each leaf must be a "
                    "reference that is made from the argument of that call."
                )


def _missing(error: KeyError, state: Tree) -> str:
    key, paths = error.args[0] if error.args else "", paths_of(flatten(state, "the state")[1])
    known: dict[str, Path] = {}  # each key, and where it first comes
    for path in paths.leaves:
        for depth, each in enumerate(path):
            known.setdefault(repr(each), path[: depth + 1])
    close = difflib.get_close_matches(repr(key), known) or list(known)[:3]
    return (
        f"views asked for the key {key!r}, and did not find it. Among the keys of the publisher's "
        f"state are {', '.join(path_text(known[each]) for each in close) or 'none'}."
    )


class Results:
    """The tensors of one update. Making this checks `out`, and writes nothing.

    `layout` has all that the reads depend on besides the views: for each result None if it is tied
    to an earlier one, and otherwise a tuple of the kind of device on which it is written.
    """

    def __init__(self, views: Views, out: Tree, device: Device | None) -> None:
        self._views, self._out = views, out
        self._leaves, self._structure = flatten(out, "out")
        self._places = match(views.structure, self._structure, ("the result", "out"), True)
        self._entries = [None if at is None else self._leaves[at] for at in self._places]
        self._specs: list[TensorSpec] = []
        self._regions: list[Region | None] = []
        self._writable: list[bool] = []
        for index, (reference, entry) in enumerate(zip(views.references, self._entries)):
            try:
                self._check(reference, entry, device)
            except CollectiveError as error:
                add_context(error, self._name(index))
                raise
        self._same: dict[int, int] = {}  # tied entries with the same view, which travels once
        self._compared: dict[int, int] = {}  # those with other views, which may yet be equal
        for first, second in overlapping(self._regions, len(self._regions)):
            if any(each[first] != each[second] for each in (self._regions, self._specs)):
                raise ArgumentError(
                    f"{self._name(first)} and {self._name(second)} share memory. Give each result "
                    "memory of its own."
                )
            self._tie(first, second)
        # Entries that are replaced are tied if one dict or list comes twice in `out`.
        self._parents: dict[int, Any] = {}
        firsts: dict[tuple[int, object], int] = {}
        for index, (path, entry) in enumerate(zip(views.paths, self._entries)):
            if entry is not None and not self._writable[index]:
                self._parents[index] = parent = _parent(out, path)
                if parent and (first := firsts.setdefault((id(parent), path[-1]), index)) < index:
                    self._tie(first, index)
        self.layout = [
            None if index in self._same else (self._kind(index),)
            for index in range(len(self._specs))
        ]
        self._finishers: list[Callable[[], Tensor]] = []

    def _name(self, index: int) -> str:
        where = "the result" if self._entries[index] is None else "out"
        return f"{where} at {path_text(self._views.paths[index])}"

    def _check(self, reference: Reference, entry: Tensor | None, device: Device | None) -> None:
        if entry is not None:
            device = (given := _describe(entry)).device
        elif not reference.shape and all(term.source.is_number for term in terms_of(reference)):
            device = device if any(term.casts for term in terms_of(reference)) else PYTHON
        spec = TensorSpec(reference.shape, reference.dtype, device or _NUMPY)
        if entry is not None and given[:2] != spec[:2] and (device is not PYTHON or spec.shape):
            advice = f'End the view with .astype("{given.dtype}")'
            raise MismatchError(
                f"it is {given.dtype}{list(given.shape)}, but its view is {spec.dtype}"
                f"{list(spec.shape)}. {advice if given.shape == spec.shape else 'Change either'}."
            )
        backend = _backend_of(spec)
        writable = entry is not None and type(backend).check_writable is not Backend.check_writable
        writable = writable and not isinstance(entry, np.generic)
        self._regions.append(check_out(backend, entry, spec) if writable else None)
        backend.check_result(spec)
        self._specs.append(spec)
        self._writable.append(writable)

    def _tie(self, first: int, second: int) -> None:
        if second not in self._same and second not in self._compared:
            both = (terms_of(self._views.references[index]) for index in (first, second))
            ours, theirs = ([(term.source.memory, *term[1:]) for term in terms] for terms in both)
            (self._same if ours == theirs else self._compared)[second] = first

    def _kind(self, index: int) -> str | None:
        """The kind of the result's device, if it is off the host and can be written there."""
        spec = self._specs[index]
        if (kind := device_kind(spec)) is None or index in self._compared or not spec.size:
            return None
        local = _backend_of(spec).local
        if local is None or spec.device.spread:
            return None
        probe = self._entries[index] if self._writable[index] else None
        probe = local.zeros(spec._replace(shape=(1,) * len(spec.shape))) if probe is None else probe
        return None if local.view(probe, (0,) * len(spec.shape), ()) is None else kind

    def assign(self, direct: Sequence[bool], turn: int) -> Assignment:
        assignment = Assignment(direct, turn)
        for index, (reference, place) in enumerate(zip(self._views.references, self.layout)):
            for term in terms_of(reference) if place else ():
                assignment.add(index, term, place and place[0])
        return assignment

    @property
    def writes_out(self) -> bool:
        return any(self._writable)

    def open(self) -> list[Shard]:
        """The memory to fill for each result: that of `out`, wherever it can be written."""
        return [self._open(index, spec) for index, spec in enumerate(self._specs)]

    def _open(self, index: int, spec: TensorSpec) -> Shard:
        backend, place = _backend_of(spec), self.layout[index]
        tensor = self._entries[index] if self._writable[index] else None
        array, finish = None, None
        if place and place[0] and backend.local:
            tensor = backend.local.zeros(spec) if tensor is None else tensor
        elif place:
            if tensor is not None and index not in self._compared:
                array = backend.writable_view(tensor)
            if array is None:
                array, finish = allocator(backend, spec)()
        self._finishers.append(finish or (lambda: tensor))
        return Shard(tensor, spec, backend, array)

    def commit(self) -> Tree:
        """Once all has arrived: `out` if it has every result, or else a tree that has."""
        results = [finish() for finish in self._finishers]
        for second, first in self._compared.items():
            if not _backend_of(self._specs[first]).same_bits(results[first], results[second]):
                raise MismatchError(
                    f"{self._name(first)} and {self._name(second)} are one tensor, but the values "
                    "that arrived for them differ. Give both the same view, or untie them."
                )
        complete = self._out is not None and None not in self._places
        for index, (entry, result) in enumerate(zip(self._entries, results)):
            backend = _backend_of(self._specs[index])
            tied_to = self._same.get(index, self._compared.get(index))
            if self._writable[index]:
                if result is not entry and tied_to is None:
                    backend.write(entry, result)
                results[index] = entry
            elif tied_to is not None:
                results[index] = results[tied_to]
            elif entry is not None:  # in the state of the old one, so that jit compiles no more
                results[index] = backend.inherit(result, [entry], backend.is_weak(entry))
                if parent := self._parents[index]:
                    parent[self._views.paths[index][-1]] = results[index]
                else:
                    complete = False
        if complete:
            return self._out
        if self._out is None or None in self._places:
            return unflatten(self._views.structure, results)
        placed = dict(zip(self._places, results))
        return unflatten(self._structure, [placed[at] for at in range(len(placed))], self._out)


def _backend_of(spec: TensorSpec) -> Backend:
    return registry.catalog.backends[spec.device.backend]


def _describe(entry: Tensor) -> TensorSpec:
    try:
        return registry.describe(entry)
    except UnsupportedError:
        if shards_of(entry) is None:
            raise
    # The usual advice, to gather it, would have a copy filled and the model left as it was.
    raise UnsupportedError(
        "it is sharded. Pass the shards that this process holds, as a DTensor's .to_local() or a "
        "ShardedTensor's .shards, and have views slice the same parts."
    )


def _parent(tree: Any, path: Path) -> Any:
    """The dict or list that holds the leaf at `path`; None if another container does."""
    for key in path[:-1]:
        if isinstance(tree, tuple) and isinstance(key, str):
            tree = getattr(tree, key)
        else:  # what another kind of container hands out may be a copy
            tree = tree[key] if isinstance(tree, dict | list | tuple) else None
    return tree if path and isinstance(tree, dict | list) else None
