"""Where a rank's results go: their devices, the containers around them, and `out`."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from collectives.core.call import Call, Leaf
from collectives.core.dtypes import Array
from collectives.core.errors import ArgumentError, CollectiveError, MismatchError, add_context
from collectives.core.numbers import NUMBER_DTYPES, PYTHON, Number
from collectives.core.specs import Device, Tensor, TensorSpec
from collectives.groups.handshake.offers import Given, survey
from collectives.plugins.backend import Backend
from collectives.plugins.registry import registry
from collectives.runtime.outputs import Outputs, check_out
from collectives.runtime.results import Destination

if TYPE_CHECKING:
    from collectives.groups.handshake.treespec import WireTreeSpec
    from collectives.runtime.trees import Forest

# `Outputs` trusts leaves that are tied in every source. This one stands for the other ranks'.
_ELSEWHERE = TensorSpec((), NUMBER_DTYPES[float], PYTHON)


class Outlet(NamedTuple):
    """A checked `out`. `direct` has the entries that may be written as the data arrives."""

    direct: Sequence[Tensor | None]
    view: Array | None = None  # of an `out` that is one dense tensor, and needs nothing below
    outputs: Outputs | None = None
    destination: Destination | None = None


class Landing:
    """`arriving` are the results in the order of `outline`, on `PYTHON` if numbers were sent.

    Everything else here is in this rank's own order: result `k` of those is at `places[k]`.
    """

    def __init__(
        self,
        backends: Mapping[str, Backend],
        given: Given,
        outline: "WireTreeSpec | None",
        arriving: Sequence[TensorSpec],
        in_place: bool,
    ) -> None:
        self._backends, self._outline, self.in_place = backends, outline, in_place
        self._sources = given.offer.specs if given.offer.gives else ()
        self.template, self.places = self._choose_template(given)
        forest = self._forest(given) if given.out is not None else None
        entries = forest.entries(given.out, "out") if forest else [given.out] * len(arriving)
        self.specs = list(arriving)
        for spec, place in zip(arriving, self.places):
            device = self._device(given, spec, place, entries[place])
            self.specs[place] = TensorSpec(spec.shape, spec.dtype, device)

        firsts = {(spec.device, spec.dtype): spec for spec in self.specs}
        owners = ((backends[spec.device.backend], spec) for spec in firsts.values())
        self.checks = [
            (backend.check_result, spec)
            for backend, spec in owners
            if type(backend).check_result is not Backend.check_result
        ]
        self._owner = None
        if outline is None and given.out is not None and type(given.out) not in NUMBER_DTYPES:
            self._owner = backends[self.specs[0].device.backend]
            try:
                check_out(self._owner, given.out, self.specs[0])  # its spec is part of the offer
            except CollectiveError as error:
                add_context(error, "out")
                raise

    def _choose_template(self, given: Given) -> tuple[str | None, list[int]]:
        """Which of x and out lends the result its containers, if either has the sender's keys."""
        if self._outline is None:
            if given.out is not None and survey(given.out, "out")[2] is not None:
                raise MismatchError("out is a tree, but the result is one tensor. Pass a tensor.")
            return ("x" if given.x is not None and given.structure is None else None), [0]
        from collectives.groups.handshake.treespec import WireTreeSpec, sketch

        for name, structure in (("x", given.structure), ("out", survey(given.out, "out")[2])):
            if structure is not None:
                try:
                    return name, self._outline.positions_in(
                        WireTreeSpec(sketch(structure)), ("", "")
                    )
                except MismatchError:
                    pass
        self._outline.check_keys()
        return None, list(range(len(self._outline.positions)))

    def _tree(self, given: Given) -> Any:
        assert self._outline
        return getattr(given, self.template) if self.template else self._outline.tree

    def _forest(self, given: Given) -> "Forest | None":
        if self._outline is None:
            return None
        from collectives.runtime.trees import Forest

        return Forest([self._tree(given)])

    def _device(self, given: Given, arriving: TensorSpec, place: int, entry: Any) -> Device:
        if entry is not None and type(entry) not in NUMBER_DTYPES:
            return registry.describe(entry).device
        offer, chosen = given.offer, given.terms.device
        if arriving.device is PYTHON and (self._outline or not chosen):
            return PYTHON
        if self.template == "x" and not chosen:
            own = offer.specs[place].device
            return own if offer.gives or own is not PYTHON else offer.landing
        return offer.landing

    def dense_view(self, out: Tensor) -> Array | None:
        """The memory of `out` in the usual case, which is quick to check: one dense host tensor."""
        if self._owner is None:
            return None
        try:
            for check, spec in self.checks:
                check(spec)
            self._owner.check_writable(out)
        except CollectiveError:
            return None
        view = self._owner.writable_view(out)
        return view if view is not None and view.flags.c_contiguous else None

    def check(self, given: Given) -> Outlet | None:
        """Refuse what cannot land."""
        for check, spec in self.checks:
            check(spec)
        out = given.out
        if out is None or not self.specs:
            return None
        call, tensors = self._as_call
        if self._sources:
            tensors = list(chain.from_iterable(zip(given.tensors, tensors)))
        destination = Destination(call, self._forest(given), out)
        outputs = Outputs(self._backends, call, tensors, destination.entries, destination.name_of)
        return Outlet(outputs.direct, None, outputs, destination)

    @cached_property
    def _as_call(self) -> tuple[Call, list[Tensor]]:
        """This rank's side in the terms of `Outputs`, with a stand-in for the other ranks."""
        own = [self._sources[place : place + 1] for place in range(len(self.specs))]
        leaves = (
            Leaf((*its, _ELSEWHERE), (spec,), spec.dtype) for its, spec in zip(own, self.specs)
        )
        call = Call("reduce" if self.in_place else "gather", tuple(leaves), 2)
        return call, [float(index) for index in range(len(self.specs))]  # each an object of its own

    def number(self, value: Number, place: int) -> Tensor:
        """A Python number as the result at `place`."""
        spec = self.specs[place]
        if spec.device is PYTHON:
            return value
        try:
            array = np.array(value, spec.dtype)
        except OverflowError as error:
            raise ArgumentError(f"the Python int {value} does not fit in an int64.") from error
        return self._backends[spec.device.backend].from_host(array, spec.device)

    def deliver(self, given: Given, outlet: Outlet | None, results: list[Any]) -> Any:
        """What the caller gets."""
        if outlet is None:
            return results[0] if self._outline is None else self.build(given, results)
        if outlet.outputs and outlet.destination:
            return outlet.destination.returned(outlet.outputs.commit(results))
        return given.out

    def build(self, given: Given, leaves: list[Any]) -> Any:
        """These leaves in the result's containers."""
        if self._outline is None:
            return leaves[0]
        from collectives.runtime.trees import flatten, unflatten

        tree = self._tree(given)
        own = given.structure if self.template == "x" else None
        return unflatten(flatten(tree, "out")[1] if own is None else own, leaves, like=tree)
