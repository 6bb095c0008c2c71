"""A collective as a traced operation: its shapes, its run on the host, and its batching."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from collectives.core.call import Call
from collectives.core.dtypes import Array
from collectives.core.errors import GradientError
from collectives.core.numbers import PYTHON
from collectives.core.operations import OPERATIONS
from collectives.core.request import parse_size_row
from collectives.core.rules import build_call, piece_shape
from collectives.core.specs import Specs, Tensor
from collectives.groups.communicator import Completed
from collectives.groups.traced.values import HOST, Context, Leaves, named_errors, number_spec
from collectives.plugins.transforms import TracedCall
from collectives.runtime.invocation import CallOptions

if TYPE_CHECKING:
    from collections.abc import Callable

    Derivative: TypeAlias = Callable[
        ["TracedCollective", Sequence[Tensor], Sequence[Tensor | None]],
        tuple[list[Tensor], list[Tensor | None]],
    ]


@dataclass(frozen=True, eq=False)
class TracedCollective(TracedCall):
    """Its operands are the tensors of `x`, then any tracers of `out`, then `dynamic`.

    The tracers of `out` are not read. By them a batch reaches a rank that only receives.

    Its results are this rank's leaves. With `facts`, the call's number follows, then this rank's
    share of the weights, and then for each leaf the length that came from each rank.
    """

    context: Context
    derivative: "Derivative"
    options: CallOptions
    x: Leaves
    out: Leaves | None = None  # where the result's shapes do not follow from `x`
    dynamic: tuple[str, ...] = ()  # any of "weights", "sizes" and "backward_of"
    facts: bool = False
    assumed: tuple[int, ...] = ()  # the leaves whose backward pass needs the lengths in `call`

    @property
    def rank(self) -> int:
        return self.context.communicator.link.rank

    @property
    def size(self) -> int:
        return self.context.communicator.link.size

    @property
    def in_thread(self) -> bool:  # type: ignore[override]
        return self.context.communicator.in_thread

    @cached_property
    def in_place(self) -> int:  # type: ignore[override]
        same = self.options.request.operation == "all_reduce" and self.values.specs == self.x.specs
        return len(self.x.specs) if same and len(self.x.tensors) == len(self.x.specs) else 0

    @cached_property
    def gives(self) -> bool:
        request = self.options.request
        return OPERATIONS[request.operation].senders != "one" or request.root == self.rank

    @cached_property
    def call(self) -> Call:
        """The call, if all ranks pass what this one does."""
        request, x = self.options.request, self.x
        one_sender = OPERATIONS[request.operation].senders == "one"
        request = request._replace(devices=(HOST,) * self.size * one_sender)
        if request.sizes and request.operation == "all_to_all":
            request = request._replace(sizes=request.sizes * self.size)
        leaves = [(spec,) * (1 if one_sender else self.size) for spec in x.specs]
        path_of = None if x.structure is None else lambda leaf: x.where(leaf).removeprefix(" at ")
        return build_call(request, self.size, leaves, path_of, "rank")

    @cached_property
    def receives(self) -> bool:
        return self.rank in self.call.receivers

    @cached_property
    def values(self) -> Leaves:
        """This rank's result."""
        if not self.receives:
            return Leaves()
        if self.out is not None:
            return self.out
        specs = []
        for source, leaf in zip(self.x.specs, self.call.leaves):
            number = source.device is PYTHON and self.options.request.dtype is None
            specs.append(leaf.targets[self._position]._replace(device=PYTHON if number else HOST))
        return self.x._replace(specs=tuple(specs))

    @property
    def is_as_assumed(self) -> bool:
        """False if `out` shows already that the ranks' lengths are not those in `call`."""
        leaves = self.assumed if self.receives else ()
        targets = (self.call.leaves[leaf].targets[self._position] for leaf in leaves)
        return all(its.shape == self.values.specs[leaf].shape for leaf, its in zip(leaves, targets))

    @property
    def _position(self) -> int:
        return self.call.receivers.index(self.rank)

    @cached_property
    def joins(self) -> bool:
        """Whether this rank gets pieces whose lengths it cannot know."""
        request = self.options.request
        joined = OPERATIONS[request.operation].combine == "join"
        return joined and self.receives and (not request.stack or self.options.return_sizes)

    @cached_property
    def results(self) -> Specs:  # type: ignore[override]
        if not self.facts:
            return self.values.specs
        lengths = (number_spec(int, self.size),) * len(self.values.specs) * self.joins
        return *self.values.specs, number_spec(int), number_spec(float), *lengths

    def bind(self, operands: Sequence[Tensor]) -> list[Tensor]:
        return self.context.transforms.bind(self, operands)

    def run(self, operands: Sequence[Array], results: Sequence[Array]) -> None:
        values, options = self.values, self._options_with(operands)
        x = self.x.with_operands(operands) if self.gives else None
        if x is None and values.whole is not None:  # a receiver must show its own static leaves
            x = values.build_whole(results)
        name, (communicator, *_, site) = options.request.operation, self.context
        shared = self.in_place and all(map(np.may_share_memory, operands, results[: self.in_place]))
        out = x if shared else values.as_out(results)  # which is quicker to check
        with named_errors(name):
            done: Completed = communicator.call(name, lambda: options, x, out, site=site)
        value, lengths = done.result if options.return_sizes else (done.result, None)
        values.store_numbers(value, results)
        if self.facts:
            self._store_facts(done, values.read(lengths) if self.joins else [], results)

    @cached_property
    def _run_options(self) -> CallOptions:
        """Those of every run, in which `recorded` counts the static leaves too."""
        recorded, places = self.options.recorded, self.x.places
        if recorded and places:
            recorded = tuple(places[leaf] for leaf in recorded)
        return self.options._replace(return_sizes=self.facts and self.joins, recorded=recorded)

    def _options_with(self, operands: Sequence[Array]) -> CallOptions:
        options = self._run_options
        for name, operand in zip(self.dynamic, operands[len(operands) - len(self.dynamic) :]):
            if name == "sizes":
                options = options._replace(
                    request=options.request._replace(sizes=parse_size_row(operand))
                )
            else:
                options = options._replace(**{name: operand.item()})
        return options

    def _store_facts(
        self, done: Completed, lengths: Sequence[list[int]], results: Sequence[Array]
    ) -> None:
        recorded, agreement, weights = self.options.recorded, done.agreement, done.weights
        if recorded and not self.gives:
            theirs = sorted(map(agreement.where, agreement.differentiable))
            if theirs != sorted(map(self.x.where, recorded)):
                raise GradientError(
                    "the root needs the gradients of other leaves than this rank does."
                )
        for leaf in self.assumed if lengths else ():
            its = self.call.leaves[leaf]
            assumed = [
                piece_shape(its, i, self.rank)[its.concat_dim or 0] for i in range(self.size)
            ]
            if lengths[leaf] != assumed:
                raise GradientError(
                    f"the ranks' lengths{self.x.where(leaf)} are {lengths[leaf]}. Where they "
                    "differ, a traced gradient needs one tensor for each call, and grad='sum'."
                )
        share = weights.factors[self.rank] / weights.total if weights else 0.0
        facts = done.number % 2**31, share, *lengths
        for fact, array in zip(facts, results[len(self.values.specs) :]):
            array[...] = fact

    def jvp(
        self, operands: Sequence[Tensor], tangents: Sequence[Tensor | None]
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        return self.derivative(self, operands, tangents)

    def batched(self, size: int, mapped: Sequence[bool]) -> "tuple[TracedCall, int] | None":
        count, request = len(mapped) - len(self.dynamic), self.options.request
        if any(mapped[count:]):
            return None
        split, concat = (dim + (dim >= 0) for dim in (request.split_dim, request.concat_dim))
        row = OPERATIONS[request.operation]
        request = request._replace(
            split_dim=split if row.splits else request.split_dim,
            concat_dim=concat if row.combine == "join" else request.concat_dim,
        )
        options, out = self.options._replace(request=request), self.out and self.out.batched(size)
        return replace(self, options=options, x=self.x.batched(size), out=out), count
