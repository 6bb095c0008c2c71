"""Makes the members of a gather fit together: short ones are padded, and idle ones made empty.

The gather is then an ordinary one, so padding works on every route, and has a gradient.
"""

from collections.abc import Sequence

import numpy as np

from collectives.core.errors import ArgumentError
from collectives.core.numbers import PYTHON
from collectives.core.request import Request
from collectives.core.specs import Device, Tensor, TensorSpec, Tree
from collectives.core.statics import Absent, is_python, is_static
from collectives.plugins.registry import registry
from collectives.runtime.fill import fill_element
from collectives.runtime.invocation import Described

GATHERS = ("all_gather", "gather")


def fitted(request: Request, sources: Sequence[TensorSpec | None]) -> list[TensorSpec]:
    """What the members of one leaf must become; None is an idle one, which gets another's device.

    What cannot be made to fit stays as it is, for the shape rules to refuse.
    """
    given = [spec for spec in sources if spec]
    model = max(given, key=lambda spec: (spec.size > 0, spec.size > 0 or len(spec.shape)))
    ndim = len(model.shape)
    if request.stack and None in sources:
        raise ArgumentError(
            "x is None, but stack=True takes an entry from everyone. Leave stack out, and give "
            "each tensor that dim, as with x[None]."
        )
    if model.device is PYTHON or not (request.stack or -ndim <= request.concat_dim < ndim):
        return [spec or model for spec in sources]
    dim = None if request.stack else request.concat_dim % ndim
    alike = [spec.shape for spec in given if len(spec.shape) == ndim]
    longest = tuple(map(max, zip(*alike))) if request.padded else model.shape

    def shape(length: int) -> tuple[int, ...]:
        return tuple(length if each == dim else most for each, most in enumerate(longest))

    def fit(spec: TensorSpec | None) -> TensorSpec:
        if spec is None:
            return TensorSpec(shape(0), model.dtype, model.device)
        own = shape(spec.shape[dim or 0]) if spec.shape and len(spec.shape) == ndim else None
        if own and (request.padded or own == spec.shape):
            return spec._replace(shape=own, dtype=spec.dtype if spec.size else model.dtype)
        if spec.size or (request.stack and not request.padded):
            return spec
        return spec._replace(shape=shape(0), dtype=model.dtype)

    return list(map(fit, sources))


def conformed(described: Described, wanted: Sequence[TensorSpec], pad: Tree, member: int) -> Tree:
    """A member with leaves of these specs. `pad` is one number, or a tree with one for each."""
    tensors, specs, forest, _ = described
    step = len(tensors) // len(wanted) if wanted else 1
    pads = (
        forest.entries(pad, "pad")
        if forest and not is_python(pad) and not np.isscalar(pad)
        else None
    )
    leaves = [
        _conformed(*each)
        for each in zip(
            tensors[member::step], specs[member::step], wanted, pads or [pad] * len(wanted)
        )
    ]
    return forest.build(member, leaves) if forest else leaves[0]


def nothing(spec: TensorSpec, device: Device) -> Tensor:
    """An idle member's leaf."""
    if spec.device is PYTHON:
        return Absent() if is_static(spec) else 0
    backend = registry.catalog.backends[device.backend]
    backend.check_result(spec._replace(device=device))
    return backend.from_host(np.zeros(spec.shape, spec.dtype), device)


def _conformed(tensor: Tensor, spec: TensorSpec, wanted: TensorSpec, pad: Tree) -> Tensor:
    if spec[:2] == wanted[:2] or is_static(wanted):
        return tensor
    backend, (shape, dtype, *_) = registry.catalog.backends[spec.device.backend], wanted
    backend.check_result(spec._replace(shape=shape, dtype=dtype))
    element = fill_element(pad, dtype, "pad") if wanted.size else np.zeros((), dtype)
    local, device = backend.local, spec.device
    if local is None or (device.on_host and not spec.needs_gradient):
        array = np.full(shape, element)
        if spec.size:
            array[tuple(map(slice, spec.shape))] = backend.to_host(tensor)
        return backend.from_host(array, device)

    def block(*lengths: int) -> Tensor:
        return local.zeros(TensorSpec(lengths, dtype, device)) + element.item()

    if not spec.size:  # it stays in the graph, so that this rank takes part in a backward pass
        flat = local.cast(local.reshape(tensor, (0,)), dtype)
        return local.reshape(local.concat([flat, local.cast(block(wanted.size), dtype)], 0), shape)
    for dim, (length, most) in enumerate(zip(spec.shape, shape)):
        if length < most:
            rest = block(*shape[:dim], most - length, *spec.shape[dim + 1 :])
            tensor = local.concat([tensor, local.cast(rest, dtype)], dim)
    return tensor
