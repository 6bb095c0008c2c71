"""A rank's side of a call, worked out before it hears from the others."""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from collectives.core.errors import ArgumentError, CollectiveError, UnsupportedError, add_context
from collectives.core.numbers import PYTHON
from collectives.core.operations import OPERATIONS
from collectives.core.reductions import ReduceOp
from collectives.core.request import Request
from collectives.core.specs import Device, Tensor, TensorSpec
from collectives.core.weights import parse_weight
from collectives.groups.handshake.headers import Header, Note, write_header, write_note
from collectives.plugins.registry import registry
from collectives.runtime.cache import BoundedCache

if TYPE_CHECKING:
    from collectives.runtime.trees import Structure

Specs = tuple[TensorSpec, ...]
_ONE_SENDER = {"send", *(name for name, row in OPERATIONS.items() if row.senders == "one")}


class CallOptions(NamedTuple):
    """The arguments of a call, but for `x` and `out`."""

    request: Request
    weight: Any = None
    grad: str = "sum"
    device: Device | None = None
    return_sizes: bool = False
    follows: int | None = None  # as in `Note`
    values: tuple[int | None, ...] = ()


def survey(value: Any, name: str) -> tuple[list[Tensor], Specs, "Structure | None"]:
    """The leaves of a value and their specs, and its structure if it is a tree."""
    describers = registry.catalog.describers
    if value is None:
        return [], (), None
    try:
        if describe := describers.get(type(value)):
            return [value], (describe(value),), None
        if type(value) not in (dict, list, tuple) and registry.wake().owner(value):
            return [value], (registry.describe(value),), None
    except CollectiveError as error:
        add_context(error, name)
        raise

    from collectives.runtime import trees  # optree is slow to import

    tensors, structure = trees.flatten(value, name)
    specs = []
    try:
        for tensor in tensors:
            specs.append(describers.get(type(tensor), registry.describe)(tensor))
    except CollectiveError as error:
        path = list(trees.paths_of(structure).leaves)[len(specs)]
        add_context(error, f"{name} at {trees.path_text(path)}" if path else name)
        raise
    return tensors, tuple(specs), structure


def _sketch(structure: "Structure | None") -> Any:
    if structure is None:
        return None
    from collectives.groups.handshake.treespec import sketch

    return sketch(structure)


class Offer:
    """What calls of one signature have in common, and the plan that the last of them had."""

    def __init__(
        self,
        terms: CallOptions,
        gives: bool,
        specs: Specs,
        structure: "Structure | None",
        out_specs: Specs,
        default: Device,
    ) -> None:
        request = terms.request
        _check(terms, specs + out_specs)
        self.gives, self.specs, self.sketch = gives, specs, _sketch(structure)
        self.plan: Any = None
        places = [spec.device for spec in specs if spec.device is not PYTHON]
        self.landing = terms.device or (places[0] if places else default)
        backward = terms.follows is not None
        if gives:
            header = Header(request, terms.grad, backward, specs, None, None, None)
        else:
            landing = out_specs[0].device if out_specs else self.landing
            wants = any(spec.needs_gradient for spec in specs) if places else None
            header = Header(request, terms.grad, backward, (), None, landing, wants)
        self.header = write_header(header, self.sketch if gives else None)

        self._numbers = numbers_among(header.specs)
        self._flags = flags_among(request, specs) if structure is not None else []
        self.noted = bool(notes_arguments(header) or self._numbers or self._flags)

    def note(self, terms: CallOptions, tensors: list[Tensor]) -> bytes:
        weight = None if terms.weight is None else parse_weight(terms.weight, "weight")
        flags = []
        for index in self._flags:
            device = self.specs[index].device
            backend = registry.catalog.backends[device.backend]
            values = backend.to_host(tensors[index]).astype(bool)
            flags.append(hashlib.blake2b((values != 0).tobytes(), digest_size=12).hexdigest())
            if weight == 0:  # it has no say, so it must add nothing to the `or` of the ranks
                tensors[index] = backend.from_host(np.zeros(values.shape, bool), device)
        numbers = tuple([tensors[index] for index in self._numbers])
        return write_note(Note(weight, terms.follows, numbers, tuple(flags), terms.values))


def notes_arguments(header: Header) -> bool:
    """Whether the call has a weight, the number of a forward call, or the integers of a poll."""
    polls = header.request.operation not in (*OPERATIONS, "barrier", "send", "recv")
    return polls or header.request.weighted or header.backward


def numbers_among(specs: Sequence[TensorSpec]) -> list[int]:
    """The leaves that a note holds the values of."""
    return [index for index, spec in enumerate(specs) if spec.device is PYTHON]


def flags_among(request: Request, specs: Sequence[TensorSpec]) -> list[int]:
    """The leaves of a tree that a note holds the digests of."""
    if request.op is not ReduceOp.MEAN:
        return []
    return [index for index, spec in enumerate(specs) if (request.dtype or spec.dtype) == np.bool_]


def refuse_traced(specs: Specs) -> None:
    if any(spec.traced for spec in specs):
        raise UnsupportedError(
            "a tensor is being traced, as inside jax.jit, grad or vmap, and has no values to send. "
            "Make the call outside the transformed function."
        )


def _check(terms: CallOptions, specs: Specs) -> None:
    request = terms.request
    refuse_traced(specs)
    if request.weighted and request.op is not ReduceOp.MEAN:
        raise ArgumentError(f"weight goes with op='mean', but op is '{request.op}'.")


class Given:
    """One call on one rank: its arguments, flattened and described."""

    __slots__ = ("blocking", "note", "offer", "out", "structure", "tensors", "terms", "x")

    def __init__(
        self, offers: "Offers", terms: CallOptions, x: Any, out: Any, blocking: bool
    ) -> None:
        self.terms, self.x, self.out, self.blocking = terms, x, out, blocking
        tensors, specs, structure = survey(x, "x")
        self.tensors, self.structure = tensors, structure
        outs = (specs, structure) if out is x else survey(out, "out")[1:]
        request, default = terms.request, offers.default.device
        # Structures are equal whatever the order of their keys, which a receiver must be told.
        told = structure is not None and request.operation in _ONE_SENDER and offers.gives(request)
        order = repr(_sketch(structure)) if told else None
        key = (
            (request, terms.grad, terms.device, terms.follows is None),
            (specs, structure, order, outs, default, registry.catalog),
        )
        offer = offers.cache.get(key)
        if offer is None:
            gives = offers.gives(request)
            if gives and x is None:
                raise ArgumentError("x is None, but this rank must give a tensor or a tree.")
            offer = Offer(terms, gives, specs, structure, outs[0], default)
            offers.cache.put(key, offer, weight=1 + len(specs) * offers.size)
        self.offer = offer
        self.note = offer.note(terms, tensors) if offer.noted else b""


class DefaultDevice:
    """One for each rank, which all its groups share."""

    def __init__(self) -> None:
        self.device = Device("numpy")


class Offers:
    """The offers that one rank has made in one group."""

    def __init__(self, rank: int, size: int, default: DefaultDevice) -> None:
        self.rank, self.size, self.default = rank, size, default
        self.cache: BoundedCache[Offer] = BoundedCache()

    def gives(self, request: Request) -> bool:
        row = OPERATIONS.get(request.operation)
        if row is None:
            return request.operation == "send"
        return row.senders != "one" or request.root == self.rank
