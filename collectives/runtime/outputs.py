"""A call's results: the containers that they go in, and the tensors passed as `out`.

`out` is checked before anything runs, and written safely whatever it overlaps.
"""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, is_dataclass
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from collectives.core.dtypes import Array, Kind, dtype_text, kind_of
from collectives.core.errors import (
    ArgumentError,
    CollectiveError,
    GradientError,
    MismatchError,
    UnsupportedError,
    add_context,
)
from collectives.core.interrupts import raise_if_interrupt
from collectives.core.numbers import PYTHON
from collectives.core.specs import Specs, Tensor, TensorSpec, Tree
from collectives.core.statics import KEY, OPAQUE, is_python
from collectives.plugins.backend import Backend
from collectives.plugins.registry import registry
from collectives.runtime.invocation import Invocation
from collectives.runtime.overlap import Region, overlapping, region_of

if TYPE_CHECKING:
    from collectives.runtime.trees import Forest


def result_checks(
    backends: Mapping[str, Backend],
    targets: Specs,
    name_of: Callable[[int, Invocation], str] | None = None,
) -> list[Callable[[Invocation], None]]:
    """Checks that the backends can hold these results. That may change, as with jax_enable_x64."""
    firsts: dict[Hashable, int] = {}
    for index, (shape, dtype, device, *_) in enumerate(targets):
        raw = kind_of(dtype) is Kind.RAW and device is not PYTHON
        if raw and not backends[device.backend].raw_dtypes:
            raise UnsupportedError(f"{device} has no {dtype_text(dtype)}. Receive it on 'numpy'.")
        if type(backends[device.backend]).check_result is not Backend.check_result:
            firsts.setdefault((device, dtype, shape if device.spread else None), index)
    checks = [(i, backends[targets[i].device.backend].check_result) for i in firsts.values()]

    def check(invocation: Invocation) -> None:
        for index, check_result in checks:
            try:
                check_result(targets[index])
            except CollectiveError as error:
                if name_of:
                    add_context(error, name_of(index, invocation))
                raise

    return [check] if checks else []


class Inherited(NamedTuple):
    """The arguments of `Backend.inherit` for one result. `like` are positions among the tensors."""

    result: int
    backend: Backend
    like: Sequence[int]
    weak: bool


def inherited(
    backends: Mapping[str, Backend],
    sources: Specs,
    targets: Specs,
    leaves: Iterable[tuple[range, range]],
    is_weak: Callable[[int], bool],
) -> list[Inherited]:
    """The results that take on the state of their sources. `is_weak` is asked about each leaf."""
    names = {name for name, each in backends.items() if type(each).inherit is not Backend.inherit}
    found = []
    for leaf, (reads, writes) in enumerate(leaves if names else ()):
        for index in writes:
            if (device := targets[index].device).backend in names:
                like, weak = [i for i in reads if sources[i].device is device], is_weak(leaf)
                if like or weak:
                    found.append(Inherited(index, backends[device.backend], like, weak))
    return found


def check_out(backend: Backend, out: Tensor, target: TensorSpec) -> Region | None:
    """Refuse an `out` that cannot take this result, or give its region."""
    spec = registry.describe(out)
    if spec.needs_gradient:
        raise GradientError(
            "it needs a gradient, and out= does not support automatic differentiation. Use the "
            "returned value, or call under no_grad."
        )
    if spec[:3] != target[:3]:
        field = next(name for name in spec._fields if getattr(spec, name) != getattr(target, name))
        raise MismatchError(
            f"its {field} is {getattr(spec, field)}, but the result's is {getattr(target, field)}. "
            "Pass one that matches, or None to get a new one."
        )
    backend.check_writable(out)
    region = region_of(backend, out, spec)
    if region and region.overlaps_itself():
        raise ArgumentError("its elements overlap, as an expanded tensor's do. Pass a dense one.")
    return region


@dataclass(eq=False)
class OutputLayout:
    """What a plan's results are, and the containers that they go in.

    Sources and results are listed leaf by leaf. The caller gets a list with an entry for each of
    `members`, filled in for the `receivers`; or with no `members`, the one receiver's value.
    """

    backends: Mapping[str, Backend]
    sources: Specs
    targets: Specs
    leaves: Sequence[tuple[range, range]]
    """For each leaf, where its sources and its results are."""
    members: int | None = None
    receivers: Sequence[int] = (0,)
    forest_of: "Callable[[Invocation], Forest | None] | None" = None
    """Gives the trees that the results go in. None for plain tensors."""
    name_of: Callable[[int], str] | None = None
    """Names an entry of `out`, where its place in the list and the trees does not."""
    overwrites: Sequence[int] = ()
    """For each result, the source that it may be written over, since it is read first."""
    inherited: Sequence[Inherited] = ()
    has_all_sources: bool = False
    """Whether results come from these sources alone, so that tied sources give equal results."""
    batched: bool = False
    """Whether the results are too large to be held beside `out` until ties have been compared."""
    gradient_error: str = ""
    """Why no `out` may be passed, if the call is recorded for a backward pass."""
    takes_out: bool = True

    def __post_init__(self) -> None:
        self.in_python = [i for i, spec in enumerate(self.targets) if spec.device is PYTHON]
        self.plain = self.forest_of is None and len(self.receivers) == (
            1 if self.members is None else self.members
        )

    def assemble(self, results: Sequence[Tensor], forest: "Forest | None") -> Tree:
        """The results in new containers."""
        if forest:
            step = len(self.receivers)
            results = [forest.build(to, results[i::step]) for i, to in enumerate(self.receivers)]
        if self.members is None:
            return results[0] if self.receivers else None
        return list(map(dict(zip(self.receivers, results)).get, range(self.members)))

    def inherit(self, results: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        results = list(results)
        for index, backend, like, weak in self.inherited:
            results[index] = backend.inherit(results[index], [tensors[i] for i in like], weak)
        return results

    def dense_view(self, out: Tensor) -> Array | None:
        """The memory of `out`, if it is one dense host tensor, which is quick to check.

        The caller has compared its spec with the result's, and sees to any overlap with sources.
        """
        backend = self.backends[self.targets[0].device.backend]
        try:
            backend.check_writable(out)
        except CollectiveError as error:  # `OutputBuffers` says why, and where
            raise_if_interrupt(error)
            return None
        view = backend.writable_view(out)
        return view if view is not None and view.flags.c_contiguous else None


class OutputBuffers:
    """The `out` of one call, checked, as a tensor or None for each result.

    `direct` has the entries that may be written while the call runs. The other results are made
    in new memory, and `commit` copies them once every source has been read.
    """

    def __init__(self, layout: OutputLayout, invocation: Invocation) -> None:
        self._layout, self._out = layout, invocation.out
        self._forest = layout.forest_of(invocation) if layout.forest_of else None
        self._numbers: list[tuple[int, Tree, Hashable]] = []
        self._ties: list[tuple[int, int]] = []
        self._entries = entries = self._flatten()
        if layout.gradient_error and any(entry is not None for entry in entries):
            raise GradientError(layout.gradient_error)
        self.direct = list(entries)

        backends = layout.backends
        self._owners = [backends[spec.device.backend] for spec in layout.targets]
        written: list[Region | None] = []
        try:
            for backend, entry, target in zip(self._owners, entries, layout.targets):
                written.append(None if entry is None else check_out(backend, entry, target))
        except CollectiveError as error:
            add_context(error, self._name_of(len(written)))
            raise
        known = dict(zip(map(id, entries), written))
        read = [
            known.get(id(tensor)) or region_of(backends[spec.device.backend], tensor, spec)
            for tensor, spec in zip(invocation.tensors, layout.sources)
        ]
        self._stage_overlaps(written, read)

    def _flatten(self) -> list[Tensor | None]:
        layout, out, step = self._layout, self._out, len(self._layout.receivers)
        if layout.members is not None:
            _check_list(out, layout.members)
        self._given = given = [out[i] for i in layout.receivers] if layout.members else [out]
        entries = list(given)
        if self._forest:
            columns = (self._forest.entries(x, self._member(i)) for i, x in enumerate(given))
            entries = list(chain.from_iterable(zip(*columns)))
        self._complete = [
            all(entry is not None for entry in [each, *entries[position::step]])
            for position, each in enumerate(given)
        ]
        self._set_numbers_aside(entries)
        return entries

    def _member(self, position: int) -> str:
        return f"out[{self._layout.receivers[position]}]" if self._layout.members else "out"

    def _name_of(self, index: int) -> str:
        if self._layout.name_of:
            return self._layout.name_of(index)
        leaf, position = divmod(index, len(self._given))
        return self._member(position) + (self._forest.path_text(leaf) if self._forest else "")

    def _set_numbers_aside(self, entries: list[Tensor | None]) -> None:
        """Python's numbers and text cannot be written, so `commit` replaces them where they are."""
        step, first_in = len(self._given), dict[int, int]()
        for index in self._layout.in_python:
            if self._layout.targets[index] in (OPAQUE, KEY):
                entries[index] = None
            elif entries[index] is not None and is_python(entries[index]):
                container, key = self._place_of_number(index)
                first = first_in.setdefault(id(container), index)
                if first % step != index % step and container is not self._out:
                    raise ArgumentError(
                        f"{self._name_of(first)} and {self._name_of(index)} are in one "
                        f"{type(container).__name__}. Give each member's results their own."
                    )
                self._numbers.append((index, container, key))
                entries[index] = None

    def _place_of_number(self, index: int) -> tuple[Tree, Hashable]:
        leaf, position = divmod(index, len(self._given))
        path = self._forest.paths[leaf] if self._forest else ()
        path = (self._layout.receivers[position], *path) if self._layout.members else path
        container = self._out
        for key in path[:-1]:
            if (isinstance(container, tuple) or _is_record(container)) and isinstance(key, str):
                container = getattr(container, key)
            else:  # what another kind of container hands out may be a copy
                container = container[key] if isinstance(container, Mapping | Sequence) else None
        if _is_record(container) and hasattr(container, "__dict__"):
            container = None if container.__dataclass_params__.frozen else vars(container)
        if not isinstance(container, MutableMapping | list):
            raise UnsupportedError(
                f"{self._name_of(index)} is a Python number or text that no dict or list holds, so "
                "it cannot be written. Put None in its place."
            )
        return container, path[-1]

    def _stage_overlaps(self, written: list[Region | None], read: list[Region | None]) -> None:
        layout, endangered = self._layout, list(read)
        for region, own in zip(written, layout.overwrites):
            if region == read[own]:
                endangered[own] = None
        for i, j in overlapping(written + endangered, len(written)):
            self.direct[i] = None
            if j >= len(written):
                continue
            (first, position), (second, other_position) = map(self._leaf_of, (i, j))
            alike = position == other_position and layout.targets[i] == layout.targets[j]
            if written[i] != written[j] or not alike:
                raise ArgumentError(
                    f"{self._name_of(i)} and {self._name_of(j)} share memory. Give each result "
                    "memory of its own."
                )
            # One tensor under two keys. Unless every member ties them, their results may differ.
            self.direct[j] = None
            tied = [read[k] for k in first] == [read[k] for k in second]
            if not (tied and layout.has_all_sources):
                self._ties.append((i, j))
        if self._ties and not layout.batched:
            self.direct = [None] * len(written)

    def _leaf_of(self, index: int) -> tuple[range, int]:
        """The sources of a result's leaf, and the result's position among that leaf's."""
        leaves = self._layout.leaves
        sources, results = leaves[bisect_right(leaves, index, key=lambda leaf: leaf[1].stop)]
        return sources, index - results.start

    def commit(self, results: Sequence[Tensor]) -> Tree:
        """Write what is not yet in `out`. Returns `out`, or if it has gaps, a filled-in copy."""
        for i, j in self._ties:
            if not self._owners[i].same_bits(results[i], results[j]):
                raise MismatchError(
                    f"{self._name_of(i)} and {self._name_of(j)} are one tensor, but their results "
                    "differ. Tie these leaves in every member, or in none."
                )
        final = []
        for backend, entry, result in zip(self._owners, self._entries, results):
            if entry is not None and entry is not result:
                backend.write(entry, result)
            final.append(result if entry is None else entry)
        for index, container, key in self._numbers:
            container[key] = final[index]
        layout, out = self._layout, self._out
        fits = not layout.members or (type(out) is list and len(self._given) == len(out))
        if fits and all(self._complete):
            return out
        assembled = layout.assemble(final, self._forest)
        if self._forest and layout.members:
            for member, given, complete in zip(layout.receivers, self._given, self._complete):
                if complete:
                    assembled[member] = given
        return assembled


def _is_record(container: Tree) -> bool:
    return is_dataclass(container) and not isinstance(container, Mapping)


def _check_list(out: object, members: int) -> None:
    if not isinstance(out, list | tuple):
        raise UnsupportedError(
            f"out must be a list with an entry for each member, but is a {type(out).__name__}."
        )
    if len(out) != members:
        raise ArgumentError(f"out has {len(out)} entries for {members} members.")
