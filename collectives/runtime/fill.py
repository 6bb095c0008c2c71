"""Tensors with one number in every element, as for `shift(..., fill=)` and for padding."""

from collections.abc import Sequence

import numpy as np

from collectives.core.dtypes import DType, Kind, as_dtype, dtype_text, kind_of
from collectives.core.errors import ArgumentError
from collectives.core.numbers import NUMBER_DTYPES, PYTHON
from collectives.core.request import parse_int
from collectives.core.specs import Tensor, TensorSpec, Tree
from collectives.core.statics import is_static
from collectives.plugins.local import Local
from collectives.plugins.registry import registry
from collectives.runtime.buckets import BYTE
from collectives.runtime.invocation import describe_one


def check_fill(fill: complex, wrap: object, x: Tree, dtype: object) -> None:
    if wrap:
        raise ArgumentError("fill goes with wrap=False, since in a ring every member has a sender.")
    if type(fill) not in NUMBER_DTYPES and not isinstance(fill, np.generic):
        raise ArgumentError(f"fill is {fill!r}, but must be a number.")
    for spec in describe_one(x, "x")[1]:
        if not is_static(spec):
            fill_element(fill, spec.dtype if dtype is None else as_dtype(dtype))


def ring_with_fill(
    members: Sequence[Tree], offset: int, wrap: bool, fill: complex, dtype: object
) -> list[Tree]:
    """The members, with a fill in place of each whose value would wrap round."""
    offset = parse_int(offset, "offset")
    check_fill(fill, wrap, members[0], dtype)
    return [
        member if 0 <= sender + offset < len(members) else filled_like(member, fill, dtype)
        for sender, member in enumerate(members)
    ]


def filled_like(x: Tree, fill: complex, dtype: object = None) -> Tree:
    """A tree like `x`, on its devices, with `fill` in every element."""
    tensors, specs, forest, weak = describe_one(x, "x")
    cast = None if dtype is None else as_dtype(dtype)
    leaves = [
        _filled(tensor, spec, fill, cast, leaf in weak and cast is None)
        for leaf, (tensor, spec) in enumerate(zip(tensors, specs))
    ]
    return forest.build(0, leaves) if forest else next(iter(leaves), None)


def _filled(
    like: Tensor, spec: TensorSpec, fill: complex, cast: DType | None, weak: bool
) -> Tensor:
    if is_static(spec):
        return like
    element = fill_element(fill, spec.dtype if cast is None else cast)
    if spec.device is PYTHON:
        return element.item()
    backend = registry.catalog.backends[spec.device.backend]
    if spec.traced and backend.transforms:
        return backend.inherit(backend.transforms.where(False, like, element), [like], weak)
    backend.check_result(spec._replace(dtype=element.dtype))
    return backend.inherit(
        backend.from_host(np.full(spec.shape, element), spec.device), [like], weak
    )


def full(local: Local, spec: TensorSpec, element: np.ndarray | None) -> Tensor:
    """A tensor of `element`, or of zeros, made on its device."""
    pattern = b"" if element is None else element.tobytes()
    if not (spec.size and any(pattern)):
        return local.zeros(spec)
    # Made of bytes, since a device may have no arithmetic in the dtype.
    column = local.zeros(TensorSpec((spec.size, 1), BYTE, spec.device))
    flat = local.reshape(local.concat([column + byte for byte in pattern], 1), (spec.nbytes,))
    return local.reshape(
        flat if spec.dtype == BYTE else local.bitcast(flat, spec.dtype), spec.shape
    )


def fill_element(fill: complex, dtype: DType, name: str = "fill") -> np.ndarray:
    """Floats round. Nothing else may change the value."""
    given, kind = np.asarray(fill), kind_of(dtype)
    if kind is Kind.RAW:
        if fill != 0:
            raise ArgumentError(f"{name} is {fill!r}, but for {dtype_text(dtype)} it must be 0.")
        return np.zeros((), dtype)
    if (
        given.dtype.kind not in "OUS"
        and not given.ndim
        and (kind is Kind.COMPLEX or not given.imag)
    ):
        with np.errstate(all="ignore"):
            element: np.ndarray = (given if kind is Kind.COMPLEX else given.real).astype(dtype)
        if kind in (Kind.FLOAT, Kind.COMPLEX) or element == given:
            return element
    raise ArgumentError(f"{name} is {fill!r}, which {dtype_text(dtype)} cannot hold.")
