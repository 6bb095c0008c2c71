"""The dtype of an operator's result: the frameworks' own, and one for all positions."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from collectives.core.dtypes import DType, Kind, as_dtype, kind_of
from collectives.core.errors import ArgumentError, UnsupportedError
from collectives.core.numbers import NUMBER_DTYPES, Number
from collectives.core.specs import Device, Tensor, TensorSpec
from collectives.plugins.registry import registry
from collectives.sharding.participants import Participants

Type = DType | type  # a tensor's dtype, or the class of a Python number

_KINDS = list(Kind)
_NUMBERS = dict(zip(Kind, NUMBER_DTYPES))
WIDE = tuple(map(np.dtype, ("int64", "uint64", "float64", "complex128")))  # some devices lack them


def plain_dtype(name: str, types: Sequence[Type]) -> DType | None:
    """The result's dtype where all frameworks agree on it: that of an operand. Otherwise None."""
    dtypes = [each for each in types if isinstance(each, np.dtype)]
    kind = max((kind_of(NUMBER_DTYPES.get(each, each)) for each in types), key=_KINDS.index)  # type: ignore[arg-type]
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
    backend = registry.catalog.backends[device.backend]
    ones = [np.ones(1, each) if isinstance(each, np.dtype) else each(1) for each in types]

    def tried(a: Tensor, b: Tensor = 1) -> Tensor:
        return a / b if name in ("divide", "mean") else a.sum() if name == "sum" else a * b

    if backend.local and not device.spread:
        with suppress(RuntimeError, TypeError, ValueError):  # it has no such promotion
            samples = [
                backend.local.zeros(TensorSpec((1,), each, device))
                if isinstance(each, np.dtype)
                else each(1)
                for each in types
            ]
            return registry.describe(tried(*samples)).dtype
    return as_dtype(tried(*ones).dtype)


def agreed_dtype(
    dtypes: Iterable[DType], devices: Iterable[Device], ranks: Participants | None, title: str
) -> DType:
    """The widest of all positions' dtypes that every one of their devices can hold."""
    offered = {dtype.name for dtype in dtypes}
    lacking = {each.name for device in set(devices) for each in WIDE if not _holds(device, each)}
    if ranks and ranks.has_peers:
        for text in ranks.agree(title, text=json.dumps([[*offered], [*lacking]])).values():
            theirs = json.loads(text)
            offered.update(theirs[0])
            lacking.update(theirs[1])
    if not offered - lacking:
        raise UnsupportedError(
            f"the result would be {min(offered)}, which a position's device cannot hold. Use a "
            "narrower dtype, or for JAX turn on jax_enable_x64."
        )
    return max(map(as_dtype, sorted(offered - lacking)), key=_width)


def _width(dtype: DType) -> tuple[int, int]:
    return _KINDS.index(kind_of(dtype)), dtype.itemsize


def _holds(device: Device, dtype: DType) -> bool:
    try:
        registry.catalog.backends[device.backend].check_result(TensorSpec((), dtype, device))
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
