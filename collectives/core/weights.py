"""The weights of a mean."""

import copy
import math
from collections.abc import Sequence
from typing import Any, TypeVar

from collectives.core.errors import ArgumentError, GradientError, UnsupportedError
from collectives.core.reductions import ReduceOp
from collectives.core.request import parse_list

T = TypeVar("T")


class Weights:
    """Checked weights, one for each member. Their values are no part of a plan.

    `factors` are the weights times a power of two, which changes no result but keeps very large
    and very small weights within float32's range; `total` is their sum. A float mean is
    `sum(factor * x) / total`, over the members that `counted` keeps.
    """

    __slots__ = ("factors", "given", "total")

    def __init__(self, given: Sequence[int | float]) -> None:
        self.given = tuple(given)
        if (largest := max(given)) >= 1:
            shift = 1 - math.frexp(largest)[1]
        else:  # no further than to a sum of 1, where the terms could start to overflow
            shift = max(0, -math.frexp(math.fsum(given))[1])
        tiny = math.ulp(0.0)  # only a weight of zero has a factor of zero
        self.factors = tuple(max(math.ldexp(w, shift), tiny) if w else 0.0 for w in given)
        self.total = math.fsum(self.factors)

    def counted(self, values: Sequence[T]) -> list[T]:
        """Those of `values`, one for each member, whose weight is not zero."""
        return [value for value, weight in zip(values, self.given) if weight]

    def merged(self, groups: Sequence[Sequence[int]]) -> "Weights":
        """For the rest of a float mean, once each group of several is one weighted sum."""
        factors = [[self.factors[member] for member in group] for group in groups]
        merged = copy.copy(self)
        merged.given = merged.factors = tuple(
            float(any(group)) if len(group) > 1 else group[0] for group in factors
        )
        return merged

    def whole(self) -> list[int]:
        """The smallest integers in exactly the weights' proportions."""
        ratios = [weight.as_integer_ratio() for weight in self.given]
        scale = math.lcm(*(denominator for _, denominator in ratios))
        integers = [numerator * (scale // denominator) for numerator, denominator in ratios]
        common = math.gcd(*integers)
        return [integer // common for integer in integers]


def parse_weight(weight: Any, name: str) -> int | float:
    _refuse_gradient(weight, name)
    if getattr(weight, "shape", None) == ():
        (weight,) = parse_list(weight.reshape(1), name)
    if not isinstance(weight, int | float):
        raise UnsupportedError(f"{name} must be a real number, but is {weight!r}.")
    if not 0 <= weight < 2.0**1023:
        raise ArgumentError(f"{name} is {weight}, but weights must be finite and not negative.")
    return weight


def parse_weights(weights: object, op: ReduceOp | None, members: int) -> Weights:
    if op is not ReduceOp.MEAN:
        raise ArgumentError(f"weights go with op='mean', but op is '{op}'.")
    _refuse_gradient(weights, "weights")
    entries = parse_list(weights, "weights")
    if len(entries) != members:
        raise ArgumentError(f"there are {len(entries)} weights for {members} members.")
    given = [parse_weight(entry, f"weights[{i}]") for i, entry in enumerate(entries)]
    if not any(given):
        raise ArgumentError("all weights are zero, so there is no mean. One must be positive.")
    return Weights(given)


def _refuse_gradient(value: object, name: str) -> None:
    if getattr(value, "requires_grad", False):
        raise GradientError(
            f"{name} needs a gradient, but weights are constants. Detach it, or multiply each "
            "member by its weight over the sum of all weights, and use op='sum'."
        )
