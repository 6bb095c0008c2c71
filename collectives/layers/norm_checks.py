"""What the fused norm asks of its arguments."""

import math
from collections.abc import Sequence
from functools import lru_cache
from numbers import Real
from typing import NamedTuple

from collectives.core.dtypes import accumulator
from collectives.core.errors import (
    ArgumentError,
    CollectiveError,
    MismatchError,
    UnsupportedError,
    add_context,
)
from collectives.core.numbers import PYTHON
from collectives.core.specs import Tensor, TensorSpec, Tree
from collectives.plugins.registry import registry

_DTYPES = ("bfloat16", "float16", "float32", "float64")
_ROLES = ("tensor", "residual", "scale")


class Member(NamedTuple):
    tensor: Tensor
    residual: Tensor | None
    scale: Tensor


class Specs(NamedTuple):
    """Those of a `Member`."""

    tensor: TensorSpec
    residual: TensorSpec | None
    scale: TensorSpec

    @property
    def normed(self) -> TensorSpec:
        return TensorSpec(*self.tensor[:3])

    @property
    def new_residual(self) -> TensorSpec:
        return TensorSpec(*(self.residual or self.tensor)[:3])

    @property
    def recorded(self) -> bool:
        """Whether the framework must see the arithmetic, to differentiate or to compile it."""
        return any(spec.needs_gradient or spec.traced for spec in self if spec)


def parse_eps(eps: object) -> float:
    if isinstance(eps, bool) or not isinstance(eps, float | Real):
        raise UnsupportedError(f"eps must be a number, but is {eps!r}.")
    if not 0 <= float(eps) < math.inf:
        raise ArgumentError(f"eps is {eps}, but must be finite and not negative.")
    return float(eps)


def parse_members(tensors: Tree, residuals: Tree, scales: Tree) -> list[Member]:
    if residuals is None and isinstance(tensors, list | tuple):
        residuals = [None] * len(tensors)
    for role, given in zip(_ROLES, (tensors, residuals, scales)):
        if not isinstance(given, list | tuple):
            raise UnsupportedError(
                f"{role}s must be a list with an entry for each member, but is one "
                f"{type(given).__name__}. For one rank's tensors, pass group=."
            )
        if len(given) != len(tensors):
            raise MismatchError(
                f"there are {len(tensors)} tensors, but {len(given)} {role}s. Pass one for each."
            )
    if not tensors:
        raise ArgumentError("the list of members is empty. Pass at least one.")
    if len({residual is None for residual in residuals}) > 1:
        raise MismatchError("some residuals are None. Pass one for each member, or none at all.")
    return list(map(Member, tensors, residuals, scales))


def describe_members(members: Sequence[Member]) -> tuple[Specs, ...]:
    described: list[Specs] = []
    for index, member in enumerate(members):
        try:
            described.append(describe(member))
        except CollectiveError as error:
            add_context(error, f"member {index}")
            raise
        first, this = described[0].tensor, described[-1].tensor
        if this[:2] != first[:2]:
            raise MismatchError(
                f"member {index} is {_text(this)}, but member 0 is {_text(first)}. Members must "
                "share a shape and a dtype."
            )
    return tuple(described)


def describe(member: Member) -> Specs:
    tensor, residual, scale = member
    specs = Specs(
        _describe(tensor, "tensor"),
        None if residual is None else _describe(residual, "residual"),
        _describe(scale, "scale"),
    )
    _check(specs)
    registry.catalog.backends[specs.tensor.device.backend].check_result(specs.tensor)
    return specs


def _describe(value: object, role: str) -> TensorSpec:
    try:
        spec = registry.describe(value)
        if spec.device is PYTHON:
            raise UnsupportedError(f"it is the number {value}, and not a tensor.")
    except CollectiveError as error:
        add_context(error, f"the {role}")
        raise
    return spec


@lru_cache(maxsize=1024)
def _check(specs: Specs) -> None:
    tensor = specs.tensor
    if tensor.dtype.name not in _DTYPES or not tensor.shape:
        raise UnsupportedError(
            f"the tensor is {_text(tensor)}, but needs a dim to normalise over, and one of the "
            f"dtypes {', '.join(_DTYPES)}."
        )
    dtypes = dict.fromkeys([tensor.dtype, accumulator(tensor.dtype)])
    for role, spec, shape in zip(_ROLES[1:], specs[1:], (tensor.shape, tensor.shape[-1:])):
        if spec and (spec.shape != shape or spec.dtype not in dtypes):
            wanted = " or ".join(f"{dtype}{list(shape)}" for dtype in dtypes)
            raise MismatchError(
                f"the {role} is {_text(spec)}, but the tensor is {_text(tensor)}. Make the {role} "
                f"{wanted}."
            )
        if spec and spec.device is not tensor.device:
            _check_elsewhere(role, spec, tensor)


def _check_elsewhere(role: str, spec: TensorSpec, tensor: TensorSpec) -> None:
    """A framework places what it traces, and a scale cannot be spread as rows are."""
    if spec.device.backend == tensor.device.backend:
        if spec.traced or tensor.traced or (role == "scale" and tensor.device.spread):
            return
    where = (
        "spread in another way" if str(spec.device) == str(tensor.device) else f"on {spec.device}"
    )
    raise MismatchError(
        f"the {role} is {where}, but the tensor is on {tensor.device}. Move it there with "
        "collectives.to_device."
    )


def _text(spec: TensorSpec) -> str:
    return f"{spec.dtype}{list(spec.shape)}"
