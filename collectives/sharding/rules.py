"""The rules of arithmetic: where an operator needs its operands, and where its result then lies.

They are pure: they see specs, and no tensor or group. Along each axis of the mesh, an operator can
work on replicas, on operands that are split alike along one dim, or on the terms of a Partial in
which it is linear. Of these, `place` takes what the operands reach by the cheapest moves.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, product
from typing import NamedTuple

from collectives.core.dtypes import DType, Kind, kind_of
from collectives.core.errors import ArgumentError, MismatchError, UnsupportedError
from collectives.core.reductions import ReduceOp
from collectives.core.request import Sizes
from collectives.core.specs import Shape
from collectives.sharding.moves import plan_move
from collectives.sharding.placements import Partial, Placement, Replicate, Shard
from collectives.sharding.planner import elements_moved
from collectives.sharding.spec import ShardSpec

Dims = tuple[int, ...]
# As in einsum, dims with one label go together. A label is a dim of the result, or is negative if
# the dim is summed over. It is None where a length of 1 is broadcast.
Labels = tuple[int | None, ...]
Choice = tuple[Placement, ...]  # along one axis of the mesh: each operand's, then the result's

_MOST_TRIED = 512  # the combinations grow exponentially with the mesh's axes
_R = Replicate()


class Labelled(NamedTuple):
    """The result's shape, and the labels of each operand's dims."""

    shape: Shape
    operands: Sequence[Labels]


def _elementwise(shapes: Sequence[Shape], _: Dims = ()) -> Labelled:
    ndim = max(map(len, shapes))
    padded = [(1,) * (ndim - len(shape)) + shape for shape in shapes]
    lengths = [set(column) - {1} or {1} for column in zip(*padded)]
    if any(len(each) > 1 for each in lengths):
        raise MismatchError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast.")
    whole = tuple(each.pop() for each in lengths)
    labels = [
        tuple(dim if n == whole[dim] else None for dim, n in enumerate(shape, ndim - len(shape)))
        for shape in shapes
    ]
    return Labelled(whole, labels)


def _matmul(shapes: Sequence[Shape], _: Dims) -> Labelled:
    a, b = shapes
    if not (a and b):
        raise MismatchError(f"the shapes are {a} and {b}, but @ takes no 0-d operand. Use *.")
    if a[-1] != (inner := b[-2:][0]):
        raise MismatchError(
            f"the shapes {a} and {b} cannot be multiplied: the inner lengths are {a[-1]} and "
            f"{inner}."
        )
    batch, (left, right) = _elementwise([a[:-2], b[:-2]])
    rows, columns = a[-2:-1], b[1:][-1:]  # a vector has none
    whole = batch + rows + columns
    left += (len(batch),) * len(rows) + (-1,)
    right += (-1,) + (len(whole) - 1,) * len(columns)
    return Labelled(whole, [left, right])


def _reduced(shapes: Sequence[Shape], dims: Dims) -> Labelled:
    (shape,) = shapes
    kept = [dim for dim in range(len(shape)) if dim not in dims]
    labels = tuple(kept.index(dim) if dim in kept else -1 - dim for dim in range(len(shape)))
    return Labelled(tuple(shape[dim] for dim in kept), [labels])


def _reversed(shapes: Sequence[Shape], _: Dims) -> Labelled:
    (shape,) = shapes
    return Labelled(shape[::-1], [tuple(reversed(range(len(shape))))])


class Rule(NamedTuple):
    """How an operator's dims go together, and which operands may stay Partial.

    Each entry of `linear` has a letter for each operand, and gives a Partial result.
    """

    labels: Callable[[Sequence[Shape], Dims], Labelled]
    linear: tuple[str, ...] = ()
    any_partial: bool = False  # else only a sum, or a mean that does not truncate


RULES = {
    "add": Rule(_elementwise, ("PP",)),
    "subtract": Rule(_elementwise, ("PP",)),
    "multiply": Rule(_elementwise, ("PR", "RP")),
    "divide": Rule(_elementwise, ("PR",)),
    "negative": Rule(_elementwise, ("P",)),
    "matmul": Rule(_matmul, ("PR", "RP")),
    "sum": Rule(_reduced, ("P",)),
    "mean": Rule(_reduced, ("P",)),
    "T": Rule(_reversed, ("P",), any_partial=True),
    "astype": Rule(_elementwise, ("P",), any_partial=True),
    "map": Rule(_elementwise),
}


def place(
    rule: Rule, operands: Sequence[ShardSpec], dtype: DType, dims: Dims = ()
) -> tuple[list[ShardSpec], ShardSpec]:
    """The specs to move the operands to, and that of the result, which has this `dtype`."""
    mesh, labelled = operands[0].mesh, rule.labels([each.shape for each in operands], dims)
    kinds = [*((each.shape, each.dtype) for each in operands), (labelled.shape, dtype)]
    axes = range(len(mesh.shape))
    choices = [dict.fromkeys(_choices(rule, operands, dtype, labelled, axis)) for axis in axes]
    replicated = tuple((_R,) * len(kinds) for _ in axes)
    found = []
    for chosen in chain(islice(product(*choices), _MOST_TRIED), [replicated]):
        try:
            *targets, result = (
                ShardSpec(*kind, mesh, placements) for kind, placements in zip(kinds, zip(*chosen))
            )
        except (ArgumentError, UnsupportedError):
            if chosen is replicated:
                raise
            continue  # sizes of another split, two kinds of Partial, or a sum of bools
        moved = sum(map(_bytes_moved, operands, targets))
        if not moved:
            return targets, result
        found.append(((moved, int(result._layout.volumes.max())), targets, result))
    return min(found, key=lambda each: each[0])[1:]


def _bytes_moved(source: ShardSpec, target: ShardSpec) -> int:
    return elements_moved(plan_move(source, target).steps) * source.dtype.itemsize


def _choices(
    rule: Rule, operands: Sequence[ShardSpec], dtype: DType, labelled: Labelled, axis: int
) -> Iterator[Choice]:
    """What is right along one axis. Those that keep an operand as it is come first."""
    held = [each.placements[axis] for each in operands]
    for letters in rule.linear:
        terms = [each for each, letter in zip(operands, letters) if letter == "P"]
        # The cast of a sum is not the sum of the casts.
        if not any(each._layout.partial and each.dtype != dtype for each in terms):
            for its in (each.placements[axis] for each in terms):
                if isinstance(its, Partial) and (rule.any_partial or _is_linear(its.op, dtype)):
                    yield *(its if letter == "P" else _R for letter in letters), its
    for its, labels in zip(held, labelled.operands):
        if isinstance(its, Shard) and (label := labels[its.dim]) is not None:
            yield _split(labelled, label, its.sizes)
            yield _split(labelled, label, None)
    yield (_R,) * (len(operands) + 1)
    if any(isinstance(its, Partial) for its in held):
        # A reduce-scatter moves half of what an all-reduce does.
        yield from (_split(labelled, dim, None) for dim in range(len(labelled.shape)))


def _is_linear(op: ReduceOp, dtype: DType) -> bool:
    return op is ReduceOp.SUM or (op is ReduceOp.MEAN and kind_of(dtype) is not Kind.INT)


def _split(labelled: Labelled, label: int, sizes: Sizes | None) -> Choice:
    operands = (Shard(its.index(label), sizes) if label in its else _R for its in labelled.operands)
    return *operands, Partial() if label < 0 else Shard(label, sizes)
