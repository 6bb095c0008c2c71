"""What the replay in C++ is told about tensors and leaves. Python decides, and C++ replays.

Once a small call has run, its planner records the call's kind: all about it but its shapes and
`sizes`. A later call of that kind is fitted to its own shapes and run in `native/`, with no plan.
"""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum, auto
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from collectives.core.call import Leaf
from collectives.core.dtypes import Array, Kind, kind_of
from collectives.core.errors import CollectiveError
from collectives.core.interrupts import raise_if_interrupt
from collectives.core.numbers import NUMBER_DTYPES, PYTHON, stays_in_python
from collectives.core.reductions import ReduceOp
from collectives.core.specs import Device, Shape, Specs, Tensor, TensorSpec, Tree
from collectives.engines.host.pool import pool
from collectives.engines.host.program import kernel_fold
from collectives.engines.host.staging import allocator
from collectives.plugins.backend import Allocator, Backend, DirectAccess
from collectives.plugins.registry import registry
from collectives.runtime.tracing import active_traces

if TYPE_CHECKING:
    from collectives.runtime.trees import Forest


class Miss(Enum):
    """Why a replay gave no result. It has written none, either."""

    UNKNOWN = auto()  # no such kind is recorded
    DECLINED = auto()  # the kind is known, but this call is too large, strided or faulty
    SHARED = auto()  # on ranks: its frame is shared, and Python has to go on from there


def _load() -> Any:
    if os.environ.get("COLLECTIVES_REPLAY", "").strip() == "0":
        return None
    try:
        import _collectives_replay
    except ImportError:
        return None
    _collectives_replay.configure(registry, active_traces, *Miss)
    return _collectives_replay


native = _load()
"""The compiled module, or None if it is switched off or was not built."""


class Unreplayable(Exception):
    """The call that is being recorded has something that the replay does not do."""


def require(condition: object) -> None:
    if not condition:
        raise Unreplayable


_TAGS = {NUMBER_DTYPES[float]: "d", NUMBER_DTYPES[int]: "q", NUMBER_DTYPES[bool]: "?"}
_PLAIN = (type(None), bool, int, str, ReduceOp, Device)


class Access(NamedTuple):
    """How C++ reaches tensors of one type, dtype, device and number of dims.

    The fields from `dtype` to `announce` are those of `DirectAccess`. For a backend that has none,
    `read` and `write` give a NumPy view.
    """

    type: type | None  # None for results
    dims: int
    itemsize: int
    number: str = ""  # the tag of a Python number's type
    dtype: object = None
    read: Callable[[Tensor], object] | None = None
    write: Callable[[Tensor], object] | None = None
    empty: Callable[[Shape, object], object] | None = None
    announce: Callable[[Tensor], object] | None = None
    allocate: Callable[[Shape], tuple[Array, Callable[[], Tensor]]] | None = None
    pooled_from: int = pool.smallest


class Pattern(NamedTuple):
    """One value, a dict of them, or None. `places` gives each key's leaf, in the dict's order."""

    leaves: Sequence[Access] = ()
    places: dict[str, int] | None = None


class Rule(NamedTuple):
    """What a plan fixes about a leaf. A dim is -1 where there is none."""

    itemsize: int
    split_dim: int
    concat_dim: int
    stack: bool
    fold: tuple[int, int] | None


def recorded_arguments(arguments: Mapping[str, object]) -> dict[str, object]:
    """The arguments that a replay must be passed again. `...` stands for any sizes."""

    def frozen(name: str, value: object) -> object:
        if name in ("sizes", "size_table") and value is not None:
            return ...
        several = name == "devices" and isinstance(value, list | tuple)
        require(all(type(each) in _PLAIN for each in (value if several else [value])))  # type: ignore[attr-defined]
        return value[:] if several else value  # type: ignore[index]

    require(arguments.get("dtype") is None and arguments.get("weights") is None)
    return {name: frozen(name, value) for name, value in arguments.items()}


def rule_of(leaf: Leaf) -> Rule:
    dtype, sources = leaf.dtype, {source.dtype for source in leaf.sources}
    require(kind_of(dtype) is not Kind.RAW)
    if any(source.device is PYTHON for source in leaf.sources):
        require(stays_in_python(leaf) and dtype in _TAGS)
        # Numbers are held in 64 bits, where a product of integers may not be exact.
        exact = leaf.op not in (None, ReduceOp.PROD) or (leaf.op is None and len(sources) == 1)
        require(exact or sources == {NUMBER_DTYPES[float]})
        require(len(leaf.sources) <= native.MOST_NUMBERS)
        dtype = np.dtype(np.int64) if dtype == np.bool_ else dtype
    require(len(leaf.sources[0].shape) + leaf.stack <= native.MOST_DIMS)
    fold = None
    if leaf.op:
        require(codes := kernel_fold(dtype, leaf.op, weighted=False))
        fold = codes[0].value, codes[1].value
    dims = (-1 if dim is None else dim for dim in (leaf.split_dim, leaf.concat_dim))
    return Rule(dtype.itemsize, *dims, leaf.stack, fold)  # type: ignore[call-arg, arg-type]


def pattern_of(value: Tree, forest: "Forest | None", specs: Specs, result: bool = False) -> Pattern:
    """For a value whose leaves have these specs, in the order of `forest`."""
    if value is None:
        return Pattern()
    leaves, places = [value], None
    if forest:
        require(type(value) is dict and all(type(key) is str for key in value))
        order = {path: place for place, path in enumerate(forest.paths)}
        require(value and order.keys() == {(key,) for key in value})
        leaves, places = [value[key] for (key,) in order], {key: order[key,] for key in value}
    kinds = [None if result else type(leaf) for leaf in leaves]
    return Pattern(list(map(_access, kinds, specs)), places)


def key_of(*patterns: Pattern) -> Hashable:
    """What tells these patterns from others with the same specs."""
    return tuple((tuple(x.type for x in p.leaves), tuple(p.places or ())) for p in patterns)


def _access(kind: type | None, spec: TensorSpec) -> Access:
    dims, backend = len(spec.shape), registry.catalog.backends[spec.device.backend]
    if spec.device is PYTHON:
        require(spec.dtype in _TAGS and kind in (None, *NUMBER_DTYPES))
        return Access(kind, 0, 8, _TAGS[spec.dtype])
    require(spec.device.on_host and not (spec.needs_gradient or spec.traced))
    require(dims <= native.MOST_DIMS and kind_of(spec.dtype) is not Kind.RAW)

    @lru_cache(maxsize=16)
    def allocator_for(shape: Shape) -> Allocator:
        return allocator(backend, TensorSpec(shape, spec.dtype, spec.device))

    direct = backend.direct_access(kind, spec) or DirectAccess(
        spec.dtype, partial(_view, backend, spec, False), partial(_view, backend, spec, True), None
    )
    return Access(
        kind, dims, spec.dtype.itemsize, "", *direct, lambda shape: allocator_for(shape)()
    )


def _view(backend: Backend, like: TensorSpec, writing: bool, tensor: Tensor) -> object:
    """The way to a tensor's memory that every backend has."""
    try:
        if backend.describe(tensor)[1:] != like[1:] or backend.is_weak(tensor):
            return NotImplemented
        if writing:
            backend.check_writable(tensor)
        view = backend.writable_view(tensor) if writing else backend.to_host(tensor)
    except Exception as error:  # Python meets it again, and tells the other ranks
        raise_if_interrupt(error)
        return None
    return view if isinstance(view, np.ndarray) and view.dtype == like.dtype else None


def result_guards(targets: Specs, read: Specs) -> tuple[Callable[[], bool], ...]:
    """Predicates that repeat `Backend.check_result` at each replay.

    None is needed for a dtype and device that the direct access to one of `read` checks already.
    """
    backends, guards = registry.catalog.backends, []
    covered = {
        spec[1:3] for spec in read if backends[spec.device.backend].direct_access(None, spec)
    }
    for spec in {spec[1:3]: spec for spec in targets if spec[1:3] not in covered}.values():
        backend = backends[spec.device.backend]
        if type(backend).check_result is not Backend.check_result:
            guards.append(partial(_holds, backend, spec))
    return tuple(guards)


def _holds(backend: Backend, spec: TensorSpec) -> bool:
    try:
        backend.check_result(spec)
    except CollectiveError as error:
        raise_if_interrupt(error)
        return False
    return True
