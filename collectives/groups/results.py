"""Where a rank's results go: their devices, and whose containers they are put in."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from collectives.core.errors import ArgumentError, CollectiveError, MismatchError, add_context
from collectives.core.numbers import NUMBER_DTYPES, PYTHON, Number
from collectives.core.specs import Device, Tensor, TensorSpec
from collectives.groups.handshake.descriptions import Description
from collectives.plugins.registry import registry
from collectives.runtime.invocation import Invocation
from collectives.runtime.outputs import OutputLayout, check_out, inherited

if TYPE_CHECKING:
    from collectives.groups.handshake.treespec import WireTreeSpec
    from collectives.runtime.trees import Forest


class Results:
    """The `layout` of one rank's results, for a collective or a `recv`.

    `arriving` are their specs in the order of the sender's `treespec`, on `PYTHON` where numbers
    were sent, or None if this rank gets nothing; `weak` are positions among them. The layout has
    this rank's own order, in which result `k` is at `places[k]`.
    """

    def __init__(
        self,
        invocation: Invocation,
        description: Description,
        treespec: "WireTreeSpec | None",
        arriving: Sequence[TensorSpec] | None,
        weak: Collection[int],
        in_place: bool,
    ) -> None:
        backends, out, chosen = registry.wake().backends, invocation.out, invocation.options.device
        sources = invocation.specs if description.gives else ()
        self.one_out = False
        """Whether `out` is one tensor, whose spec has been checked for all calls like this one."""
        if arriving is None:
            self.places: Sequence[int] = ()
            self.layout = OutputLayout(backends, sources, (), (), receivers=(), takes_out=False)
            return
        like_x, forest_of, self.places = _containers(invocation, treespec)
        forest = forest_of(invocation) if forest_of and out is not None else None
        entries = forest.entries(out, "out") if forest else [out] * len(arriving)

        def device_of(spec: TensorSpec, place: int) -> Device:
            if entries[place] is not None and type(entries[place]) not in NUMBER_DTYPES:
                return registry.describe(entries[place]).device
            if spec.device is PYTHON and (treespec or not chosen):
                return PYTHON
            own = invocation.specs[place].device if like_x and not chosen else None
            return own if own and (description.gives or own is not PYTHON) else description.device

        by_place = sorted(zip(self.places, arriving))
        targets = tuple(TensorSpec(*spec[:2], device_of(spec, place)) for place, spec in by_place)
        each = [range(place, place + 1) for place in range(len(targets))]
        like = [(its if like_x and not chosen else range(0), its) for its in each]
        is_weak = {self.places[index] for index in weak}.__contains__
        self.layout = OutputLayout(
            backends,
            sources,
            targets,
            [(its if sources else range(0), its) for its in each],
            forest_of=forest_of,
            overwrites=range(len(sources)) if in_place else (),
            inherited=inherited(backends, invocation.specs, targets, like, is_weak),
            takes_out=bool(targets),
        )
        if treespec is None and out is not None and type(out) not in NUMBER_DTYPES:
            try:
                check_out(backends[targets[0].device.backend], out, targets[0])
            except CollectiveError as error:
                add_context(error, "out")
                raise
            self.one_out = True

    def number(self, value: Number, place: int) -> Tensor:
        """A Python number as the result at `place`."""
        _, dtype, device, *_ = self.layout.targets[place]
        if device is PYTHON:
            return value
        try:
            array = np.array(value, dtype)
        except OverflowError as error:
            raise ArgumentError(f"the Python int {value} does not fit in an int64.") from error
        return self.layout.backends[device.backend].from_host(array, device)


def _containers(
    invocation: Invocation, treespec: "WireTreeSpec | None"
) -> "tuple[bool, Callable[[Invocation], Forest | None] | None, Sequence[int]]":
    """The result takes the containers of x or `out`, if either has the sender's keys.

    Returns whether it is those of x, a function that gets them from a call, and the places.
    """
    forest, out_forest = invocation.forest, invocation.described_out[2]
    if treespec is None:
        if out_forest:
            raise MismatchError("out is a tree, but the result is one tensor. Pass a tensor.")
        return bool(invocation.specs) and forest is None, None, [0]
    from collectives.groups.handshake.treespec import WireTreeSpec, encode_treespec
    from collectives.runtime.trees import Forest

    for own, get in (forest, attrgetter("forest")), (out_forest, lambda its: its.described_out[2]):
        if own:
            with contextlib.suppress(MismatchError):
                places = treespec.positions_in(
                    WireTreeSpec(encode_treespec(own.structure)), ("", "")
                )
                return own is forest, get, places
    treespec.check_keys()
    senders = Forest([treespec.tree], "the sender's tree".format)
    return False, lambda _: senders, range(len(treespec.positions))
