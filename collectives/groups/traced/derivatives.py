"""Derivatives of traced calls. Their backward passes make the very calls that eager ranks make."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from collectives.core.call import row_of
from collectives.core.dtypes import Array, Kind, accumulator, kind_of
from collectives.core.errors import GradientError
from collectives.core.reductions import ReduceOp
from collectives.core.request import Request
from collectives.core.specs import Specs, Tensor, TensorSpec
from collectives.groups.gradients import Adjoints
from collectives.groups.traced.collective import TracedCollective
from collectives.groups.traced.values import HOST, Context, Leaves, number_spec
from collectives.plugins.transforms import TracedCall
from collectives.runtime.autograd import NONLINEAR
from collectives.runtime.invocation import CallOptions

Tensors = Sequence[Tensor]


def differentiate(
    traced: TracedCollective, operands: Tensors, tangents: Sequence[Tensor | None]
) -> tuple[list[Tensor], list[Tensor | None]]:
    """`TracedCall.jvp` for a collective."""
    call, x, first_dynamic = traced.call, traced.x, len(operands) - len(traced.dynamic)
    if any(tangent is not None for tangent in tangents[first_dynamic:]):
        raise GradientError("weight has no gradient. Pass jax.lax.stop_gradient(weight).")
    given = {
        leaf: (operand, tangent)
        for leaf, operand, tangent in zip(x.tensors, operands, tangents)
        if tangent is not None and kind_of(call.leaves[leaf].dtype) in (Kind.FLOAT, Kind.COMPLEX)
    }
    if not given:
        return traced.bind(operands), [None] * len(traced.results)
    if not call.wrap:
        raise GradientError("x needs a gradient, but some ranks would get None. Pass fill=.")
    rule = _Derivative(traced, sorted(given, key=x.where))
    results = rule.recording.bind(operands)
    if not rule.recording.is_as_assumed:  # the call will raise, on all ranks alike
        return results[: len(traced.results)], [None] * len(traced.results)
    facts = results[len(traced.values.specs) :]
    saved = [given[leaf][0] for leaf in rule.leaves if call.leaves[leaf].op in NONLINEAR]
    outputs = rule.leaves if traced.receives else []
    found = traced.context.transforms.linear(
        rule.forward,
        rule.transpose,
        [*operands[first_dynamic:], *facts[:3], *saved],
        [given[leaf][1] for leaf in rule.leaves],
        tuple(traced.values.specs[leaf] for leaf in outputs),
    )
    by_leaf, count = dict(zip(outputs, found)), len(traced.results)
    return results[:count], list(map(by_leaf.get, range(count)))


class _Derivative:
    """The linear map from the tangents of these `leaves` to those of their results.

    Its residuals are the dynamic operands, the first facts, and the inputs of nonlinear folds.
    """

    def __init__(self, traced: TracedCollective, leaves: list[int]) -> None:
        self.traced, self.leaves, options = traced, leaves, traced.options
        self._rooted, local = row_of(traced.call).rooted, traced.context.backend.local
        assert local
        self._local = local
        ragged = row_of(traced.call).combine == "join" and not options.request.stack
        self._follows_sizes = ragged and len(traced.x.specs) == 1 and options.grad == "sum"
        # A rank with no result has nothing to start a backward pass from, unless it is traced.
        recorded = () if self._rooted else tuple(sorted({*leaves, *(options.recorded or ())}))
        self.recording = replace(
            traced,
            options=options._replace(recorded=recorded),
            facts=True,
            assumed=(*traced.assumed, *leaves * (ragged and not self._follows_sizes)),
        )

    def _split(self, residuals: Tensors) -> tuple[Tensors, Tensors, Tensors]:
        facts_at = len(self.traced.dynamic)
        saved_at = facts_at + 2 + self.traced.joins
        return residuals[:facts_at], residuals[facts_at:saved_at], residuals[saved_at:]

    def forward(self, residuals: Tensors, tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        traced, local, (dynamic, facts, saved) = self.traced, self._local, self._split(residuals)
        terms: Tensors = tangents
        options = traced.options._replace(recorded=(), return_sizes=False)
        if saved:
            partials: Tensors = self._adjoints(facts[0], None).partials(list(saved), 0)
            terms = [
                local.cast(term, its.dtype) * local.reshape(its, term.shape).conj()
                for term, its in zip(terms, partials)
            ]
            options = options._replace(
                request=options.request._replace(op=ReduceOp.SUM, dtype=None)
            )
        specs = [traced.values.specs[leaf] for leaf in self.leaves] if traced.receives else []
        likes = [
            spec._replace(dtype=term.dtype) if saved else spec for spec, term in zip(specs, terms)
        ]
        results = collective(
            traced.context, options, terms, likes, dict(zip(traced.dynamic, dynamic))
        )
        return [local.cast(result, spec.dtype) for result, spec in zip(results, specs)]

    def transpose(
        self, residuals: Tensors, cotangents: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        traced, local, (_, facts, saved) = self.traced, self._local, self._split(residuals)
        if not self._rooted and all(each is None for each in cotangents):
            return [None] * len(self.leaves)  # as torch skips a result that no loss uses
        gradients = [
            local.zeros(_traced(traced, traced.values.specs[leaf])) if each is None else each
            for leaf, each in zip(self.leaves, cotangents)
        ]
        number, share, *lengths = facts
        adjoints = self._adjoints(number, lengths[:1] if self._follows_sizes else None)
        inputs = adjoints.gradients(gradients, list(saved), None, 0)
        if not traced.gives:  # zeros, which must be batched where the other ranks' gradients are
            where = traced.context.transforms.where
            return [where(False, given.sum(), zero) for given, zero in zip(gradients, inputs)]
        if not traced.call.weighted:
            return inputs
        return [_weighed(traced.context, each, share * traced.size) for each in inputs]

    def _adjoints(self, number: Tensor, lengths: Tensors | None) -> "_TracedAdjoints":
        return _TracedAdjoints(self.traced, self.leaves, number, lengths)


def _traced(traced: TracedCollective, spec: TensorSpec) -> TensorSpec:
    return spec._replace(device=traced.context.transforms.device, traced=True)


def _weighed(context: Context, gradient: Tensor, factor: Tensor) -> Tensor:
    local = context.backend.local
    assert local
    wide = local.cast(gradient, accumulator(gradient.dtype))
    # A product with zero would turn an infinity into NaN.
    return local.cast(context.transforms.where(factor > 0, wide * factor, 0), gradient.dtype)


class _TracedAdjoints(Adjoints):
    """`number` is the forward call's. `lengths`, if not None, has those that this rank got."""

    def __init__(
        self, traced: TracedCollective, leaves: list[int], number: Tensor, lengths: Tensors | None
    ) -> None:
        self._context, self._number, self._lengths = traced.context, number, lengths
        local, options = traced.context.backend.local, traced.options
        assert local
        super().__init__(
            traced.call,
            [traced.call.leaves[leaf] for leaf in leaves],
            [_traced(traced, traced.x.specs[leaf]) for leaf in leaves],
            traced.rank,
            traced.gives,
            options,
            local,
            traced.context.transforms.partials,
        )

    def _replicate(self, gradients: list[Tensor]) -> list[Tensor]:
        return replicate(self._context, Leaves.listed(_specs_of(gradients)), gradients)

    def _gather(self, options: CallOptions, xs: list[Tensor]) -> list[Tensor]:
        dynamic = {"backward_of": self._number}
        return collective(self._context, options, xs, None, dynamic)

    def _adjoint_call(
        self, options: CallOptions, xs: list[Tensor], indices: list[int]
    ) -> list[Tensor]:
        likes, dynamic = [], {"backward_of": self._number}
        for index in indices:
            leaf, shape = self._leaves[index], list(self._specs[index].shape)
            if leaf.stack:
                shape.insert(leaf.concat_dim or 0, 1)
            likes.append(TensorSpec(tuple(shape), leaf.dtype, HOST))
        if self._lengths is not None:
            options = options._replace(request=options.request._replace(sizes=None))
            dynamic |= zip(["sizes"], self._lengths)  # which only the root of a gather has
        return collective(self._context, options, xs, likes, dynamic) or [None] * len(indices)


def _specs_of(tensors: Tensors) -> list[TensorSpec]:
    return [TensorSpec(tuple(tensor.shape), tensor.dtype, HOST) for tensor in tensors]


def collective(
    context: Context,
    options: CallOptions,
    xs: Tensors,
    likes: Sequence[TensorSpec] | None,
    dynamic: dict[str, Tensor],
) -> list[Tensor]:
    """Bind a call on a list of tensors, whose results have the specs `likes`."""
    x = Leaves.plain(_specs_of(xs)) if xs else Leaves()
    out = Leaves.plain(likes) if likes else None
    options = options._replace(recorded=())
    traced = TracedCollective(context, differentiate, options, x, out, dynamic=tuple(dynamic))
    return traced.bind([*xs, *dynamic.values()])


def replicate(context: Context, x: Leaves, tensors: Tensors) -> list[Tensor]:
    return context.transforms.bind(_Replicate(context, x), tensors)


@dataclass(frozen=True, eq=False)
class _Replicate(TracedCall):
    context: Context
    x: Leaves
    numbered: bool = False  # whether an inner differentiation has put its number last
    is_identity = True

    @property
    def results(self) -> Specs:  # type: ignore[override]
        tensors = [self.x.specs[leaf] for leaf in self.x.tensors]
        return *tensors, *[number_spec(int)] * self.numbered

    def run(self, operands: Sequence[Array], results: Sequence[Array]) -> None:
        for operand, result in zip(operands, results):
            result[...] = operand

    def batched(self, size: int, mapped: Sequence[bool]) -> tuple[TracedCall, int]:
        return replace(self, x=self.x.batched(size)), len(mapped) - self.numbered

    def jvp(
        self, operands: Tensors, tangents: Sequence[Tensor | None]
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        context, x = self.context, self.x
        places = [place for place, tangent in enumerate(tangents) if tangent is not None]
        own = x.keyed([x.tensors[place] for place in places])
        bind = context.transforms.bind
        (number,) = operands[-1:] if self.numbered else bind(_ReplicateNumber(context), [])
        results = bind(replace(self, numbered=True), [*operands[: len(x.tensors)], number])
        found = context.transforms.linear(
            lambda _, given: [*replicate(context, own, given)],
            partial(self._transpose, own),
            [number],
            [tangents[place] for place in places],
            own.specs,
        )
        by_place = dict(zip(places, found))
        return results[: len(operands)], list(map(by_place.get, range(len(operands))))

    def _transpose(
        self, own: Leaves, residuals: Tensors, cotangents: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        context, local = self.context, self.context.backend.local
        assert local
        if all(each is None for each in cotangents):
            return list(cotangents)
        gradients = [
            local.zeros(spec._replace(device=context.transforms.device)) if each is None else each
            for spec, each in zip(own.specs, cotangents)
        ]
        request = Request("all_reduce", op=ReduceOp.SUM)
        options = CallOptions(request, grad="replicated", backward_of=0, recorded=())
        traced = TracedCollective(context, differentiate, options, own, dynamic=("backward_of",))
        return [*traced.bind([*gradients, *residuals])]


class _ReplicateNumber(TracedCall):
    """Counts a `replicate` that is differentiated, as eager ranks do."""

    results = (number_spec(int),)

    def __init__(self, context: Context) -> None:
        self._communicator, self.in_thread = context.communicator, context.communicator.in_thread

    def run(self, operands: Sequence[Array], results: Sequence[Array]) -> None:
        results[0][...] = -self._communicator.count("replicate")
