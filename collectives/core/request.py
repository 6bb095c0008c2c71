"""The arguments of a call, checked and made hashable, before any tensor is looked at."""

import operator
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple, TypeAlias

from collectives.core.dtypes import DType
from collectives.core.errors import ArgumentError, UnsupportedError
from collectives.core.interrupts import raise_if_interrupt
from collectives.core.reductions import ReduceOp
from collectives.core.specs import Device

Sizes: TypeAlias = tuple[int, ...]


class Request(NamedTuple):
    operation: str
    dtype: DType | None = None
    route: str = "auto"
    op: ReduceOp | None = None
    weighted: bool = False
    deterministic: bool = False
    root: int = 0
    split_dim: int = 0
    concat_dim: int = 0
    stack: bool = False
    sizes: tuple[Sizes, ...] | None = None  # one row for all senders, or a row for each
    devices: tuple[Device, ...] = ()  # of the receivers, where there is one sender
    offset: int = 1
    wrap: bool = True
    padded: bool = False
    objects: bool = False  # whether the tensors are the encoded values of an object call


def parse_int(value: Any, name: str) -> int:
    if type(value) is int:
        return value
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError as error:
            raise_if_interrupt(error)
    raise UnsupportedError(f"{name} must be an integer, but is {value!r}.")


def parse_route(route: object) -> str:
    if isinstance(route, str) and route in ("auto", "native", "emulated"):
        return route
    raise ArgumentError(f"route is {route!r}, but must be 'auto', 'native' or 'emulated'.")


def parse_list(values: object, name: str) -> list[Any]:
    """The entries of a sequence, or of a tensor of any framework."""
    if hasattr(values, "tolist"):
        try:
            values = values.tolist()
        except (TypeError, RuntimeError) as error:
            raise UnsupportedError(
                f"the values of {name} cannot be read, as happens when it is being traced. "
                "Pass Python numbers."
            ) from error
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping | Set):
        raise UnsupportedError(f"{name} must be a list or a tensor, but is {values!r}.")
    return list(values)


def parse_sizes(sizes: object, name: str = "sizes") -> Sizes:
    row = tuple(parse_int(size, f"each of {name}") for size in parse_list(sizes, name))
    if any(size < 0 for size in row):
        raise ArgumentError(f"{name} is {list(row)}, but no size may be negative.")
    return row


def parse_size_table(sizes: object) -> tuple[Sizes, ...]:
    rows = parse_list(sizes, "sizes")
    return tuple(parse_sizes(row, f"sizes[{i}]") for i, row in enumerate(rows))


def parse_size_row(sizes: object) -> tuple[Sizes] | None:
    """One row of sizes, if any was passed, as a table."""
    return None if sizes is None else (parse_sizes(sizes),)
