"""Reads the options of a process group's methods, which come as one object or one by one."""

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

_NAMES = {"SUM": "sum", "PREMUL_SUM": "sum", "AVG": "mean", "PRODUCT": "prod", "MIN": "min"}
_NAMES |= {"MAX": "max", "BAND": "and", "BOR": "or", "BXOR": "xor"}
# By number, since torch's members take microseconds to hash or compare.
_OPS = {int(getattr(ReduceOp.RedOpType, theirs)): ours for theirs, ours in _NAMES.items()}
_PREMUL_SUM = int(ReduceOp.RedOpType.PREMUL_SUM)  # type: ignore[attr-defined]
_ON_BOOLS = {"sum": "or", "prod": "and"}
_NO_TIME = timedelta(0)


class _Loose:
    """The fields of torch's options, from a call such as `allreduce(x, ReduceOp.MAX)`."""

    asyncOp, rootRank, reduceOp, timeout = True, 0, ReduceOp(ReduceOp.SUM), _NO_TIME

    def __init__(self, values: tuple[Any, ...]) -> None:
        for value in values:
            if isinstance(value, int):
                self.rootRank = value
            elif isinstance(value, timedelta):
                self.timeout = value
            elif value is not None:
                self.reduceOp = ReduceOp(getattr(value, "op", value))


def options_of(positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
    values = (*positional, *named.values()) if named else positional
    return values[0] if len(values) == 1 and hasattr(values[0], "asyncOp") else _Loose(values)


def seconds(timeout: timedelta | None) -> float | None:
    """torch writes "no limit of its own" as zero, or as less."""
    return timeout.total_seconds() if timeout is not None and timeout > _NO_TIME else None


def reduction(options: Any, x: Tensor) -> tuple[Tensor, str]:
    """The terms to reduce, and the name of the reduction."""
    given = options.reduceOp
    name = _OPS[kind := int(given.op)]
    if kind == _PREMUL_SUM:
        return x * given.__getstate__()[1], name
    return x, _ON_BOOLS.get(name, name) if x.dtype is torch.bool else name
