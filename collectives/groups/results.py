"""Where a rank's results go: their devices, and whose containers they are put in."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from collectives.core.dtypes import holds_numbers
from collectives.core.errors import (
    ArgumentError,
    CollectiveError,
    MismatchError,
    UnsupportedError,
    add_context,
)
from collectives.core.numbers import PYTHON, Number
from collectives.core.specs import SENDER, Device, Tensor, TensorSpec
from collectives.core.statics import KEY, OPAQUE, Absent, is_python, is_static
from collectives.groups.handshake.descriptions import Description
from collectives.plugins.devices import parse_device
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
        like_x, has_own, forest_of, self.places = _containers(invocation, treespec)
        forest = forest_of(invocation) if forest_of and out is not None else None
        entries = forest.entries(out, "out") if forest else [out] * len(arriving)

        like = cache(partial(_like, description.default))

        def device_of(spec: TensorSpec, place: int) -> Device:
            if is_static(spec):
                return PYTHON
            if not is_python(entries[place]):
                return registry.describe(entries[place]).device
            if spec.device is PYTHON and (treespec or chosen in (None, SENDER)):
                return PYTHON
            if chosen is SENDER:
                return invocation.specs[place].device if description.gives else like(spec.device)
            own = invocation.specs[place].device if like_x and not chosen else None
            return own if own and (description.gives or own is not PYTHON) else description.device

        by_place = sorted(zip(self.places, arriving))
        targets = tuple(TensorSpec(*spec[:2], device_of(spec, place)) for place, spec in by_place)
        each = [range(place, place + 1) for place in range(len(targets))]
        models = [(its if like_x and not chosen else range(0), its) for its in each]
        is_weak = {self.places[index] for index in weak}.__contains__
        self.layout = OutputLayout(
            backends,
            sources,
            targets,
            [(its if sources else range(0), its) for its in each],
            forest_of=forest_of,
            overwrites=range(len(sources)) if in_place else (),
            inherited=inherited(backends, invocation.specs, targets, models, is_weak),
            takes_out=bool(targets),
        )
        self._own: Callable[[Invocation], Sequence[Tensor]] = (
            attrgetter("tensors") if like_x else lambda its: its.described_out[0]
        )
        held = invocation.specs if like_x else invocation.described_out[1] if has_own else ()
        for place, target in enumerate(targets):
            if target == OPAQUE and not (held and not holds_numbers(held[place].dtype)):
                trees = forest_of(invocation) if forest_of else None
                where = f" at {trees.path_text(place)}" if trees else ""
                raise UnsupportedError(
                    f"the sender's x{where} is a function or another object that cannot be sent. "
                    "Send its name in its place. A rank that passes x or out keeps its own."
                )
        if treespec is None and not is_python(out):
            try:
                check_out(backends[targets[0].device.backend], out, targets[0])
            except CollectiveError as error:
                add_context(error, "out")
                raise
            self.one_out = True

    def number(self, invocation: Invocation, value: Number, place: int) -> Tensor:
        """An inline scalar as the result at `place`, unless this rank's own leaf stays there."""
        _, dtype, device, *_ = target = self.layout.targets[place]
        if target in (OPAQUE, KEY):
            return None if type(own := self._own(invocation)[place]) is Absent else own
        if device is PYTHON:
            return value
        try:
            array = np.array(value, dtype)
        except OverflowError as error:
            raise ArgumentError(f"the Python int {value} does not fit in an int64.") from error
        return self.layout.backends[device.backend].from_host(array, device)


def _like(default: Device, theirs: Device) -> Device:
    """This rank's device of the framework and kind of a peer's."""
    if (theirs.backend, theirs.kind) == (default.backend, default.kind):
        return default
    if theirs.backend not in registry.wake().backends:  # a peer must not make it import one
        raise UnsupportedError(
            f"the sender has {theirs.backend} tensors, but this rank has not imported that. Import "
            "it first, or pass device='numpy'."
        )
    return parse_device(":".join(filter(None, (theirs.backend, theirs.kind))))


def _containers(
    invocation: Invocation, treespec: "WireTreeSpec | None"
) -> "tuple[bool, bool, Callable[[Invocation], Forest | None] | None, Sequence[int]]":
    """The result takes the containers of x or `out`, if either has the sender's keys.

    Returns whether it is those of x, whether of either, a function that gets them from a call, and
    the places.
    """
    forest, out_forest = invocation.forest, invocation.described_out[2]
    if treespec is None:
        if out_forest:
            raise MismatchError("out is a tree, but the result is one tensor. Pass a tensor.")
        return bool(invocation.specs) and forest is None, True, None, [0]
    from collectives.groups.handshake.treespec import WireTreeSpec, encode_treespec
    from collectives.runtime.trees import Forest

    for own, get in (forest, attrgetter("forest")), (out_forest, lambda its: its.described_out[2]):
        if own:
            with contextlib.suppress(MismatchError):
                places = treespec.positions_in(
                    WireTreeSpec(encode_treespec(own.structure)), ("", "")
                )
                return own is forest, True, get, places
    treespec.check_keys()
    senders = Forest([treespec.tree], "the sender's tree".format)
    return False, False, lambda _: senders, range(len(treespec.positions))
