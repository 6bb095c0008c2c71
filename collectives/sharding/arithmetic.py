"""Arithmetic on sharded tensors: the moves that a rule asks for, then work on each shard."""

import cmath
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from collectives.core.dtypes import DType, Kind, as_dtype, kind_of
from collectives.core.errors import ArgumentError, MismatchError, OutOfRangeError, UnsupportedError
from collectives.core.numbers import NUMBER_DTYPES, Number
from collectives.core.reductions import ReduceOp
from collectives.core.request import parse_int
from collectives.core.specs import Device, Tensor, TensorSpec
from collectives.lists.tensors import to_device
from collectives.plugins.registry import registry
from collectives.runtime.tracing import nested_calls
from collectives.sharding.checks import describe_tensor
from collectives.sharding.copies import parts_of
from collectives.sharding.mesh import Mesh
from collectives.sharding.moves import plan_move
from collectives.sharding.operators import Work, local_function
from collectives.sharding.participants import errors_reach, fail_all, participants_of
from collectives.sharding.promotion import (
    WIDE,
    Type,
    agreed_dtype,
    check_holds,
    number_as,
    own_dtype,
    plain_dtype,
)
from collectives.sharding.rules import RULES, Dims, place
from collectives.sharding.spec import ShardSpec
from collectives.sharding.steps import MeshPlanner


class Sharded(NamedTuple):
    """A sharded tensor's spec, and the shards held here."""

    spec: ShardSpec
    shards: Sequence[Tensor]


class _Whole(NamedTuple):
    """A plain tensor, which every rank has."""

    spec: TensorSpec
    tensor: Tensor


_Operand: TypeAlias = Sharded | _Whole | Number


class _Decision(NamedTuple):
    """All that the operands' specs settle. An operand that stays as it is has no planner."""

    targets: list[ShardSpec]
    planners: list[MeshPlanner | None]
    result: ShardSpec
    work: Work


def apply(name: str, mesh: Mesh, values: Sequence[object], option: object = None) -> Sharded | None:
    """An operator of `RULES` on sharded tensors, whole tensors and numbers.

    `option` is its dims, dtype or function. A rank outside the mesh gets None where only the
    shards could tell it the result's dtype.
    """
    dims: Dims = ()
    try:
        operands = [each if type(each) is Sharded else _operand(each) for each in values]
        home, first = next(each for each in enumerate(operands) if type(each[1]) is Sharded)
        assert isinstance(first, Sharded)
        if name in ("sum", "mean"):
            dims = _parse_dims(option, len(first.spec.shape))
        dtype = _parse_cast(first.spec.dtype, option) if name == "astype" else None
        if name == "map" and not callable(option):
            raise UnsupportedError(f"fn must be a function, but is {option!r}.")
        decision = _decide(name, mesh, operands, dims, dtype)
    except Exception as error:
        fail_all(participants_of([mesh]), error)
    if not mesh.positions:
        return None if decision is None or name == "map" else Sharded(decision.result, ())
    if decision is None or (dtype is not None and dtype in WIDE and dtype != first.spec.dtype):
        dtype = _dtype_by_frameworks(name, operands, first, dtype)
        with errors_reach(participants_of([mesh])):
            decision = _decide(name, mesh, operands, dims, dtype)
            assert decision is not None
    columns = list(map(_placed, operands, decision.targets, decision.planners))
    if callable(option) and name == "map":
        return _mapped(option, decision.result, columns[0])
    try:
        shards = [_computed(decision.work, row, home) for row in zip(*columns)]
    except Exception as error:
        fail_all(participants_of([mesh]), error)
    return Sharded(decision.result, shards)


def _operand(value: object) -> _Whole | Number:
    if isinstance(value, np.generic) and kind_of(value.dtype) is not Kind.RAW:
        value = value.item()  # such as np.sqrt(d), which should not widen a float32
    for kind in NUMBER_DTYPES:
        if isinstance(value, kind):
            number: Number = kind(value)  # of a subclass, such as an IntEnum
            return number
    spec = describe_tensor(value, "the operand")
    if kind_of(spec.dtype) is Kind.RAW:
        raise UnsupportedError("the operand's dtype can only be moved. Cast it to a usual one.")
    return _Whole(spec, value)


def _parse_dims(given: object, ndim: int) -> Dims:
    if given is None:
        return tuple(range(ndim))
    dims = [parse_int(d, "dim") for d in (given if isinstance(given, list | tuple) else [given])]
    for dim in dims:
        if not -ndim <= dim < ndim:
            raise OutOfRangeError(f"dim is {dim}, but the tensor has {ndim} dims.")
    if len(found := {dim % ndim for dim in dims}) < len(dims):
        raise ArgumentError(f"dim is {given}, which names one dim twice.")
    return tuple(sorted(found))


def _parse_cast(source: DType, given: object) -> DType:
    dtype = as_dtype(given)
    if kind_of(source) is Kind.COMPLEX and kind_of(dtype) is not Kind.COMPLEX:
        raise UnsupportedError(
            f"a cast from {source} to {dtype} would drop the imaginary part. Take the part that "
            "you mean first, as with `x.map(lambda z: z.real)`."
        )
    return dtype


def _type_of(operand: _Operand) -> Type:
    return operand.spec.dtype if isinstance(operand, tuple) else type(operand)


def _decide(
    name: str, mesh: Mesh, operands: Sequence[_Operand], dims: Dims, dtype: DType | None
) -> _Decision | None:
    """None if no `dtype` is given, and the frameworks may differ on it."""
    linear = _keeps_terms_finite(name, operands)
    key = (name, dims, dtype, linear, *map(_signature, operands))
    decision: _Decision | None = mesh._cache.get(key)
    if decision is not None:
        return decision
    if dtype is None and (dtype := plain_dtype(name, list(map(_type_of, operands)))) is None:
        return None
    sources = [_source(each, mesh, dtype) for each in operands]
    rule = RULES[name] if linear else RULES[name]._replace(linear=())
    targets, result = place(rule, sources, dtype, dims)
    planners = [
        MeshPlanner([plan_move(source, target)])
        if type(each) is Sharded and source._layout != target._layout
        else None
        for each, source, target in zip(operands, sources, targets)
    ]
    count = math.prod(sources[0].shape[dim] for dim in dims)
    work = Work(name, dtype, dims, count, any(isinstance(each, Number) for each in operands))
    decision = _Decision(targets, planners, result, work)
    mesh._cache.put(key, decision, weight=mesh.size)
    return decision


def _keeps_terms_finite(name: str, operands: Sequence[_Operand]) -> bool:
    """False where terms could become infinite, and so add up to NaN, though the whole would not."""
    if name == "divide":
        return not isinstance(operands[1], tuple) and abs(operands[1]) > 0
    if name == "multiply":
        return all(cmath.isfinite(x) for x in operands if isinstance(x, float | complex))
    return True


def _signature(operand: _Operand) -> object:
    if type(operand) is Sharded:
        return operand.spec._head
    return operand.spec[:2] if type(operand) is _Whole else type(operand)


def _source(operand: _Operand, mesh: Mesh, dtype: DType) -> ShardSpec:
    """Whole tensors and numbers count as replicated."""
    if isinstance(operand, Sharded):
        return operand.spec
    shape, dtype = operand.spec[:2] if isinstance(operand, _Whole) else ((), dtype)
    return ShardSpec(shape, dtype, mesh, "R" * len(mesh.shape))


def _dtype_by_frameworks(
    name: str, operands: Sequence[_Operand], first: Sharded, cast: DType | None
) -> DType:
    """A `cast` leaves them no choice, but all ranks learn whether each device can hold it."""
    mesh, types = first.spec.mesh, list(map(_type_of, operands))
    with errors_reach(ranks := participants_of([mesh])):
        devices = {registry.describe(shard).device for shard in first.shards}
        dtypes = [own_dtype(name, types, each) if cast is None else cast for each in devices]
        for device, dtype in zip(devices, dtypes):
            check_holds(device, dtype)
    return agreed_dtype(dtypes, devices, ranks, f"{name} of {first.spec._head} on {mesh._title}")


def _placed(operand: _Operand, target: ShardSpec, planner: MeshPlanner | None) -> Sequence[Tensor]:
    """An operand's value at each position that is held here."""
    if isinstance(operand, Sharded):
        return planner.call(operand.shards) if planner else operand.shards
    mesh, layout = target.mesh, target._layout
    if isinstance(operand, _Whole):
        ranks = participants_of([mesh])
        with nested_calls():  # each rank copies from its own, so a trace has nothing to show
            return parts_of([operand.tensor], (operand.spec,), mesh, [target], [""], ranks)[0]
    try:
        number = number_as(operand, target.dtype)
    except ArgumentError as error:
        fail_all(participants_of([mesh]), error)
    if layout.op is ReduceOp.SUM:  # it counts once
        return [number if layout.terms[at] == 0 else type(number)() for at in mesh.positions]
    return [number] * len(mesh.positions)


def _computed(work: Work, row: Sequence[Tensor], home: int = 0) -> Tensor:
    """One position's result. It lies with an operand that is differentiated, else with `home`."""
    values = list(row)
    specs = {k: registry.describe(x) for k, x in enumerate(row) if type(x) not in NUMBER_DTYPES}
    lead = next((k for k, spec in specs.items() if spec.needs_gradient or spec.traced), home)
    device, backends = specs[lead].device, registry.catalog.backends
    check_holds(device, work.dtype)
    for k, spec in specs.items():
        if spec.device is not device:
            # JAX puts a host array wherever the tracer is.
            to_host = backends[spec.device.backend].to_host
            values[k] = to_host(row[k]) if specs[lead].traced else _copy(row[k], device)
    for k, value in enumerate(row):
        if type(value) is int and work.dtype.kind == "u":  # JAX would read it as signed
            array = np.array(value, work.dtype)
            values[k] = array if specs[lead].traced else _copy(array, device)
    kind: type = type(row[lead])
    return local_function(work, backends[device.backend], device, kind)(values)


def _copy(tensor: Tensor, device: Device) -> Tensor:
    with nested_calls():  # a copy within one position is no collective
        return to_device(tensor, device)


def _mapped(fn: Callable[[Tensor], Tensor], spec: ShardSpec, shards: Sequence[Tensor]) -> Sharded:
    mesh, ranks = spec.mesh, participants_of([spec.mesh])
    with errors_reach(ranks):
        before, results = list(map(registry.describe, shards)), list(map(fn, shards))
        after = [describe_tensor(each, "the result of fn") for each in results]
        for given, made in zip(before, after):
            if made.shape != given.shape:
                raise MismatchError(
                    f"fn must be elementwise, but gave shape {made.shape} for a shard of shape "
                    f"{given.shape}. Use local_map or global_map for other functions."
                )
    devices = [each.device for each in before]
    title = f"map of {spec._head} on {mesh._title}"
    dtype = agreed_dtype([each.dtype for each in after], devices, ranks, title)
    for k, (made, device) in enumerate(zip(after, devices)):
        if made.dtype != dtype:
            results[k] = _computed(Work("astype", dtype), [results[k]])
        if made.device is not device and not (made.traced or before[k].traced):
            results[k] = _copy(results[k], device)
    same = dtype == spec.dtype
    return Sharded(spec if same else ShardSpec(spec.shape, dtype, mesh, spec.placements), results)
