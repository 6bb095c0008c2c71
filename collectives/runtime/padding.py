"""Makes the members of a gather fit together: short ones are padded, and idle ones made empty.

The gather is then an ordinary one, so padding works on every route, and has a gradient.
"""

from collections.abc import Sequence

import numpy as np

from collectives.core.dtypes import Kind, kind_of
from collectives.core.errors import ArgumentError
from collectives.core.numbers import PYTHON
from collectives.core.request import Request
from collectives.core.specs import Device, Shape, Tensor, TensorSpec, Tree
from collectives.core.statics import Absent, is_python, is_static
from collectives.engines.host.staging import cast
from collectives.plugins.registry import registry
from collectives.runtime.fill import fill_element, full
from collectives.runtime.invocation import Described

GATHERS = ("all_gather", "gather")


def fitted(
    request: Request, members: Sequence[Sequence[TensorSpec] | None]
) -> list[list[TensorSpec]]:
    """What each member's leaves must become. One that is None gets the devices of another's.

    What cannot be made to fit stays as it is, for the shape rules to refuse.
    """
    if request.stack and None in members and any(members):
        raise ArgumentError(
            "x is None, but stack=True takes an entry from everyone. Leave stack out, and give "
            "each tensor that dim, as with x[None]."
        )
    idle = [all(is_static(spec) or not spec.size for spec in its or ()) for its in members]
    count = max(len(its or ()) for its in members)
    absent: Sequence[TensorSpec | None] = [None] * count
    rows = list(zip(*(its or absent for its in members)))
    done = {row: _fitted(request, row, idle) for row in set(rows)}
    return [[done[row][member] for row in rows] for member in range(len(members))]


def _fitted(
    request: Request, sources: Sequence[TensorSpec | None], idle: Sequence[bool]
) -> list[TensorSpec]:
    given = [spec for spec in sources if spec]
    model = max(given, key=lambda spec: (spec.size > 0, spec.size > 0 or len(spec.shape)))
    ndim = len(model.shape)
    if model.device is PYTHON or not (request.stack or -ndim <= request.concat_dim < ndim):
        return [spec or model for spec in sources]
    dim = None if request.stack else request.concat_dim % ndim

    def rows(spec: TensorSpec) -> int:
        return 0 if len(spec.shape) != ndim else 1 if dim is None else spec.shape[dim]

    shapes = [spec.shape for spec in given if request.padded and rows(spec)] or [model.shape]
    longest = tuple(map(max, zip(*shapes)))
    asked = request.dtype if kind_of(model.dtype) is not Kind.RAW else None

    def shape(length: int) -> Shape:
        return tuple(length if each == dim else most for each, most in enumerate(longest))

    def fit(spec: TensorSpec | None, is_idle: bool) -> TensorSpec:
        if spec is None:
            return TensorSpec(shape(0), asked or model.dtype, model.device, False, model.traced)
        own = spec.dtype if spec.size else model.dtype
        if spec.shape == shape(rows(spec)):
            return spec if asked else spec._replace(dtype=own)
        if request.padded and rows(spec):
            return spec._replace(shape=shape(rows(spec)), dtype=asked or own)
        # To drop the rows of one leaf alone would misalign it with the others.
        if spec.size or (rows(spec) and not is_idle) or (request.stack and not request.padded):
            return spec
        return spec._replace(shape=shape(0), dtype=asked or own)

    return list(map(fit, sources, idle))


def conformed(described: Described, wanted: Sequence[TensorSpec], pad: Tree, member: int) -> Tree:
    """A member with leaves of these specs. `pad` is one number, or a tree with one for each."""
    tensors, specs, forest, _ = described
    step = len(tensors) // len(wanted) if wanted else 1
    one_pad = is_python(pad) or np.isscalar(pad)
    pads = [pad] * len(wanted) if one_pad or not forest else forest.entries(pad, "pad")
    leaves = list(map(_conformed, tensors[member::step], specs[member::step], wanted, pads))
    return forest.build(member, leaves) if forest else leaves[0]


def nothing(spec: TensorSpec, device: Device) -> Tensor:
    """An idle member's leaf."""
    if spec.device is PYTHON:
        return Absent() if is_static(spec) else 0
    backend = registry.catalog.backends[device.backend]
    backend.check_result(spec._replace(device=device))
    if spec.traced and backend.local:
        return backend.local.zeros(spec)
    return backend.from_host(np.zeros(spec.shape, spec.dtype), device)


def _conformed(tensor: Tensor, spec: TensorSpec, wanted: TensorSpec, pad: Tree) -> Tensor:
    if spec[:2] == wanted[:2] or is_static(wanted):
        return tensor
    backend, (shape, dtype, *_) = registry.catalog.backends[spec.device.backend], wanted
    backend.check_result(spec._replace(shape=shape, dtype=dtype))
    element = fill_element(pad, dtype, "pad") if wanted.size else np.zeros((), dtype)
    local, device = backend.local, spec.device
    if local is None or (device.on_host and not spec.needs_gradient) or kind_of(dtype) is Kind.RAW:
        array = np.full(shape, element)
        if spec.size:
            array[tuple(map(slice, spec.shape))] = cast(backend.to_host(tensor), dtype)
        return backend.from_host(array, device)

    tensor = tensor if spec.dtype == dtype else local.cast(tensor, dtype)
    if not spec.size:  # it stays in the graph, so that this rank takes part in a backward pass
        flat = full(local, TensorSpec((wanted.size,), dtype, device), element)
        return local.reshape(local.concat([local.reshape(tensor, (0,)), flat], 0), shape)
    for dim, (length, most) in enumerate(zip(spec.shape, shape)):
        if length < most:
            rest = TensorSpec((*shape[:dim], most - length, *spec.shape[dim + 1 :]), dtype, device)
            tensor = local.concat([tensor, full(local, rest, element)], dim)
    return tensor
