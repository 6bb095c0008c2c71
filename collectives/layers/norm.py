"""All-reduce, residual and RMSNorm as one operation, on lists and on groups."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import perf_counter

from collectives.core.annotations import Grad
from collectives.core.dtypes import DType, accumulator
from collectives.core.errors import ArgumentError, CollectiveError, MismatchError, UnsupportedError
from collectives.core.specs import Tensor, Tree
from collectives.groups.group import Group, communicator_of, untraced
from collectives.layers.norm_checks import (
    Member,
    Specs,
    describe,
    describe_members,
    parse_eps,
    parse_members,
)
from collectives.layers.norm_ways import ON_HOST, Results, finish, on_host, suits_host, to_host
from collectives.layers.stages import Junction
from collectives.lists.dispatcher import dispatch
from collectives.runtime.plan import Explanation, Step, explain_nested
from collectives.runtime.runner import entry_point
from collectives.runtime.tracing import active_traces, nested_calls, record
from collectives.transports.lookup import stays_on_devices

# Up to this many ranks, gathering 16-bit terms moves no more bytes than summing them in float32.
_MOST_GATHERED = 4


@entry_point
def all_reduce_rms_norm(
    tensors: Tree,
    residuals: Tree,
    scales: Tree,
    eps: float = 1e-6,
    *,
    group: Group | None = None,
    grad: Grad = "sum",
) -> tuple[Tree, Tree]:
    """Sum the tensors, add each member's residual, and normalise that over the last dim.

    Three lists give two, `(normed, new_residuals)`; with `group`, this rank's three tensors give
    two. It computes in float32 (float64 for float64) and rounds once. `residuals` may be None.
    `grad` is as in `Group.all_reduce`.

        new_residual = sum(tensors) + residual
        normed = new_residual / sqrt(mean(new_residual ** 2) + eps) * scale

    >>> from collectives.layers import all_reduce_rms_norm
    >>> x, residual, scale = torch.tensor([[1.0, -2], [0, 2], [3, 5]])
    >>> normed, residuals = all_reduce_rms_norm([x, x], [residual] * 2, [scale] * 2, eps=0)
    >>> normed[0], residuals[0]
    (tensor([ 3., -5.]), tensor([ 2., -2.]))
    """
    if group is not None:
        if not isinstance(group, Group):
            raise UnsupportedError(f"group must be a collectives.Group, but is {group!r}.")
        return _observed(partial(_on_group, group, tensors, residuals, scales, eps, grad))[0]
    if grad != "sum":
        raise ArgumentError(f"grad is {grad!r}, but on a list the members' losses always add up.")
    results = _observed(partial(_on_list, parse_members(tensors, residuals, scales), eps))
    return [normed for normed, _ in results], [added for _, added in results]


def rms_norm(scale: Tensor, eps: float = 1e-6, name: str = "norm") -> Junction:
    """The junction that adds a value to the residual and normalises. It absorbs an all-reduce."""
    eps = parse_eps(eps)

    @entry_point
    def rms_norm(x: Tensor, residual: Tensor) -> Results:
        member = Member(x, residual, scale)
        return finish(x, member, describe(member), eps)[0]

    def fused(x: Tensor, residual: Tensor, group: Group) -> Results:
        return all_reduce_rms_norm(x, residual, scale, eps, group=group)

    return Junction(rms_norm, fused, name)


_Outcome = tuple[list[Results], tuple[Specs, ...], list[str]]


def _on_list(members: list[Member], eps: object) -> _Outcome:
    eps, specs = parse_eps(eps), describe_members(members)
    tensors = [member.tensor for member in members]
    if all(map(suits_host, specs)):
        terms = list(map(to_host, tensors, specs))
        return on_host(terms, members, specs, eps), specs, [ON_HOST]
    # An accelerator's own collective sums in the tensors' dtype. Elsewhere nothing is rounded yet.
    off_host = not any(each.tensor.device.on_host or each.tensor.traced for each in specs)
    dtype = None if off_host and _one_backend(specs) else accumulator(specs[0].tensor.dtype)
    totals = dispatch.all_reduce(tensors, dtype=dtype)
    outcomes = list(map(partial(finish, eps=eps), totals, members, specs))
    return [results for results, _ in outcomes], specs, [way for _, way in outcomes]


def _on_group(
    group: Group, x: Tensor, residual: Tensor, scale: Tensor, eps: object, grad: Grad
) -> _Outcome:
    member = Member(x, residual, scale)
    try:
        eps, specs = parse_eps(eps), describe(member)
    except CollectiveError as error:
        communicator_of(group).fail_call(error)
    try:
        total, stacked = _sum_on_group(group, x, specs.tensor.dtype, grad)
    except MismatchError as error:
        error.add_note(
            f"This rank's tensor is {specs.tensor.dtype}. The dtype decides which collective the "
            "norm calls, so all ranks' must be the same."
        )
        raise
    results, way = finish(total, member, specs, eps, stacked)
    return [results], (specs,), [way]


def _sum_on_group(group: Group, x: Tensor, dtype: DType, grad: Grad) -> tuple[Tensor, bool]:
    """The sum, or its stacked terms. The choice rests on what all ranks share: not on devices."""
    wide = accumulator(dtype)
    if dtype == wide or stays_on_devices(group.transport):
        return untraced(group).all_reduce(x, grad=grad), False
    if group.size <= _MOST_GATHERED:
        return untraced(group).all_gather(x, stack=True, grad=grad), True
    # Ranks compare keys, but not the dtypes that they cast from.
    return untraced(group).all_reduce({str(dtype): x}, grad=grad, dtype=wide)[str(dtype)], False


def _one_backend(specs: tuple[Specs, ...]) -> bool:
    return len({each.tensor.device.backend for each in specs}) == 1


def _observed(run: Callable[[], _Outcome]) -> list[Results]:
    """A trace gets one record, whichever collective served."""
    if not active_traces.get():
        return run()[0]
    start = perf_counter()
    with nested_calls() as inner:
        results, specs, ways = run()
    passed = sum(spec.nbytes for each in specs for spec in each if spec)
    staged = sum(
        sum(spec.nbytes for spec in (*each, each.normed, each.new_residual) if spec)
        for each, way in zip(specs, ways)
        if way == ON_HOST and not each.tensor.device.on_host
    )
    route = "native" if _one_backend(specs) else "emulated"
    name, way = "all_reduce_rms_norm", " or ".join(dict.fromkeys(ways))
    how = Explanation(name, route, None, "host", way, ())
    if inner:
        how = replace(explain_nested(name, inner), reason=f"{inner[0].operation}, then {way}")
    how = replace(how, steps=(*how.steps, Step("norm", "host", way, staged)))
    record(how, passed, sum(call.received for call in inner), perf_counter() - start)
    return results
