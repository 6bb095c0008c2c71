"""What a rank says about its own side of a call, before it hears from the others."""

import hashlib
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from collectives.core.dtypes import Kind, kind_of
from collectives.core.errors import ArgumentError
from collectives.core.numbers import PYTHON
from collectives.core.operations import OPERATIONS
from collectives.core.reductions import ReduceOp
from collectives.core.specs import SENDER, Device, TensorSpec, Tree
from collectives.core.statics import KEY, NONE, OPAQUE, TEXT, passed_over
from collectives.core.weights import parse_weight
from collectives.groups.handshake.headers import Header, InlineScalars, write_header, write_scalars
from collectives.groups.handshake.scalars import flags_among, has_arguments, numbers_among
from collectives.plugins.registry import registry
from collectives.runtime.cache import BoundedCache
from collectives.runtime.invocation import (
    NOTHING,
    CallOptions,
    Invocation,
    describe,
    refuse_traced,
)
from collectives.runtime.padding import GATHERS

if TYPE_CHECKING:
    from collectives.runtime.trees import Forest

_ONE_SENDER = {"send", *(name for name, row in OPERATIONS.items() if row.senders == "one")}
_X, _OUT = "x".format, "out".format


class Description:
    """What all calls of one signature have in common on this rank.

    `gives` says whether this rank sends a value, and `device` is where results go by default.
    """

    def __init__(self, invocation: Invocation, rank: int, default: Device, algorithm: str) -> None:
        options, specs, out_specs = (
            invocation.options,
            invocation.specs,
            invocation.described_out[1],
        )
        request, self.algorithm, self.default = options.request, algorithm, default
        self.gives = request.operation == "send"
        if row := OPERATIONS.get(request.operation):
            self.gives = row.senders != "one" or request.root == rank
        recorded, idle = options.recorded, self.gives and invocation.forest is None and not specs
        if idle and not (request.operation in GATHERS and recorded is None):
            raise ArgumentError("x is None, but this rank must give a tensor or a tree.")
        refuse_traced(specs + out_specs)
        self.specs = specs = passed_over(request.operation, specs) if invocation.forest else specs
        """As the call sees them."""
        if recorded and self.gives:
            specs = tuple(s._replace(needs_gradient=i in recorded) for i, s in enumerate(specs))
        if request.weighted and request.op is not ReduceOp.MEAN:
            raise ArgumentError(f"weight goes with op='mean', but op is '{request.op}'.")

        self.last_agreed: Any = None
        """The handshake keeps here its guess for the next such call."""
        places = [spec.device for spec in specs if spec.device is not PYTHON]
        self.device = options.device or (places[0] if places else default)
        backward = options.backward_of is not None
        announced = default if self.device is SENDER and not default.on_host else self.device
        header = Header(request, options.grad, backward, options.explain, algorithm, options.site)
        if self.gives:
            header = header._replace(specs=specs, weak=invocation.weak)
        else:
            wants = any(spec.needs_gradient for spec in specs) if places else None
            # In a tree with a counter on the host, it is the accelerator that the root must know.
            told = [spec.device for spec in out_specs or (() if options.device else specs)]
            told = [each for each in told if each is not PYTHON] or told[:1]
            told = [each for each in told if not each.on_host] or told[: len(out_specs)]
            header = header._replace(
                device=told[0] if told else announced,
                holds=bool(specs),
                wants_gradient=wants if recorded is None else bool(recorded),
            )
        out, one_out = invocation.out, len(out_specs) == 1 and not invocation.described_out[2]
        one_out = one_out and out_specs[0].device is not PYTHON
        in_place = invocation.forest and invocation.forest.members[0] is out
        devices = [announced, *(spec.device for spec in specs + out_specs)]
        header = header._replace(
            out_shape=out_specs[0].shape if one_out else None,
            any_shape=all(device.on_host for device in devices)
            and all(kind_of(spec.dtype) is not Kind.RAW for spec in specs)
            and not (recorded or any(spec.needs_gradient for spec in specs))
            and bool(out is None or one_out or (in_place and request.operation == "all_reduce")),
        )
        self.header = write_header(header, _encoded(invocation.forest) if self.gives else None)
        how = {OPAQUE: lambda _: None, KEY: registry.digest}
        self._numbers = [(i, how.get(specs[i], _itself)) for i in numbers_among(header.specs)]
        self._flags = flags_among(request, specs) if invocation.forest else []
        self.has_scalars = bool(has_arguments(header) or self._numbers or self._flags)

    def scalars(self, invocation: Invocation) -> bytes:
        """This call's `InlineScalars`, encoded."""
        options, tensors, flags = invocation.options, invocation.tensors, []
        weight = None if options.weights is None else parse_weight(options.weights, "weight")
        for index in self._flags:
            device = invocation.specs[index].device
            backend = registry.catalog.backends[device.backend]
            values = backend.to_host(tensors[index]).astype(bool)
            flags.append(hashlib.blake2b((values != 0).tobytes(), digest_size=12).hexdigest())
            if weight == 0:  # it has no say, so it must add nothing to the `or` of the ranks
                tensors[index] = backend.from_host(np.zeros(values.shape, bool), device)  # type: ignore[index]
        numbers = tuple([told(tensors[index]) for index, told in self._numbers])
        return write_scalars(
            InlineScalars(weight, options.backward_of, numbers, tuple(flags), options.integers)
        )


class Descriptions:
    """One rank's descriptions in one group, cached by signature."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._cache: BoundedCache[Description] = BoundedCache()

    def describe(
        self, options: CallOptions, x: Tree, out: Tree, default: Device, algorithm: str = "auto"
    ) -> tuple[Invocation, Description]:
        described = outs = NOTHING if x is None else describe((x,), _X)
        if x is None and (spec := self._spec_of_none(options)):
            described = (None,), (spec,), None, ()
        if out is not x:
            outs = NOTHING if out is None else describe((out,), _OUT)
        invocation = Invocation(options, described, out)
        invocation.described_out = outs
        _, specs, forest, weak = described
        request = options.request
        trees: Hashable = None
        if forest or outs[2]:
            trees = forest and forest.structure, outs[2] and outs[2].structure, out is x
            # Structures are equal whatever the order of their keys, which a receiver must be told.
            if request.operation in _ONE_SENDER:
                trees = trees, repr(_encoded(forest))
        signature = (
            (request, options.grad, options.device, options.backward_of is None, options.explain),
            (specs, weak, outs[1], trees, default, algorithm, options.site, registry.catalog),
            options.recorded,
        )
        description = self._cache.get(signature)
        if description is None:
            description = Description(invocation, self._rank, default, algorithm)
            self._cache.put(signature, description, weight=1 + len(specs) * self._size)
        invocation.specs = description.specs
        return invocation, description

    def _spec_of_none(self, options: CallOptions) -> TensorSpec | None:
        """If an `x` that is None is a value to move, and not the lack of one."""
        name, is_root = options.request.operation, options.request.root == self._rank
        if options.recorded is not None:
            return None
        return (
            TEXT if name in ("send", "shift") else NONE if name == "broadcast" and is_root else None
        )


def _itself(value: object) -> object:
    return value


def _encoded(forest: "Forest | None") -> object:
    if forest is None:
        return None
    from collectives.groups.handshake.treespec import encode_treespec  # optree is slow to import

    return encode_treespec(forest.structure)
