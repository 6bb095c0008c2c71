"""The dtype of an operator's result: the frameworks' own, and one for all positions."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np

from collectives.core.dtypes import DType, Kind, as_dtype, kind_of
from collectives.core.errors import ArgumentError, UnsupportedError
from collectives.core.numbers import NUMBER_DTYPES, Number
from collectives.core.specs import Device, Tensor, TensorSpec
from collectives.plugins.local import Local
from collectives.plugins.registry import registry
from collectives.sharding.participants import Participants

Type = DType | type  # a tensor's dtype, or the class of a Python number

_KINDS = list(Kind)
_NUMBERS = dict(zip(Kind, NUMBER_DTYPES))
WIDE = tuple(map(np.dtype, ("int64", "uint64", "float64", "complex128")))  # some devices lack them


def plain_dtype(name: str, types: Sequence[Type]) -> DType | None:
    """The result's dtype where all frameworks agree on it: that of an operand. Otherwise None."""
    dtypes = [each for each in types if isinstance(each, np.dtype)]
    numbers = [NUMBER_DTYPES[each] for each in types if isinstance(each, type)]
    kind = max(map(kind_of, dtypes + numbers), key=_KINDS.index)
    if kind is Kind.BOOL and name in ("subtract", "negative"):
        raise UnsupportedError('bools have no minus. Cast first, as with `x.astype("int32")`.')
    try:
        dtype = np.result_type(*dtypes)
    except TypeError:  # two narrow floats
        return None
    if dtype not in dtypes or kind_of(dtype) is not kind:
        return None
    if kind in (Kind.BOOL, Kind.INT):
        if name in ("divide", "mean") or (name == "sum" and dtype != np.int64):
            return None
    return dtype


def own_dtype(name: str, types: Sequence[Type], device: Device) -> DType:
    """The dtype that the framework of `device` gives, found by trying it on one element."""

    def tried(local: Local | None, make: Callable[[DType], Tensor]) -> DType:
        operands = tuple(make(each) if isinstance(each, np.dtype) else each(1) for each in types)
        return as_dtype(registry.describe(_trial(name, local)(operands)).dtype)

    if local := registry.catalog.backends[device.backend].local:
        # It may have no answer, or one such as torch's complex32.
        with suppress(RuntimeError, TypeError, ValueError, AttributeError, UnsupportedError):
            return tried(local, lambda dtype: local.zeros(TensorSpec((1,), dtype, device)))
    return tried(None, lambda dtype: np.ones(1, dtype))


@lru_cache(maxsize=256)
def _trial(name: str, local: Local | None) -> Callable[[Sequence[Tensor]], Tensor]:
    """An operation that promotes as `name` does. Compiled, it is safe under `jax.set_mesh`."""

    def trial(operands: Sequence[Tensor]) -> Tensor:
        a, b, *_ = *operands, 1
        if name == "sum":
            return a.sum()
        return a / b if name in ("divide", "mean") else a * b

    return local.compile(trial) if local else trial


def agreed_dtype(
    dtypes: Iterable[DType], devices: Iterable[Device], ranks: Participants | None, title: str
) -> DType:
    """Of all positions' dtypes, the widest that every one of their devices can hold."""

    def of_all_ranks(ours: Iterable[DType]) -> set[DType]:
        if not (ranks and ranks.has_peers):
            return set(ours)
        told = ranks.agree(title, text=_written(frozenset(ours)))
        return {dtype for text in set(told.values()) for dtype in _read(text)}

    if len(offered := of_all_ranks(dtypes)) > 1:
        lacking = of_all_ranks(x for device in devices for x in WIDE if not _holds(device, x))
        offered = offered - lacking or offered
    return max(offered, key=_width)


@lru_cache(maxsize=256)
def _written(dtypes: frozenset[DType]) -> str:
    return " ".join(dtype.name for dtype in dtypes)


@lru_cache(maxsize=256)
def _read(text: str) -> tuple[DType, ...]:
    return tuple(map(as_dtype, text.split()))


def _width(dtype: DType) -> tuple[object, ...]:
    """The name breaks ties, alike on all ranks."""
    return _KINDS.index(kind_of(dtype)), dtype.itemsize, dtype.kind == "i", dtype.name


def check_holds(device: Device, dtype: DType) -> None:
    registry.catalog.backends[device.backend].check_result(TensorSpec((), dtype, device))


def _holds(device: Device, dtype: DType) -> bool:
    try:
        check_holds(device, dtype)
    except UnsupportedError:
        return False
    return True


def number_as(number: Number, dtype: DType) -> Number:
    """A number of the kind of `dtype`, since frameworks treat one that does not fit differently."""
    kind = kind_of(dtype)
    with suppress(OverflowError):
        value: Number = _NUMBERS[kind](number)
        if kind is not Kind.INT or np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:  # type: ignore[operator]
            return value
    raise ArgumentError(f"the Python int does not fit in {dtype}. Cast first, with astype.")
