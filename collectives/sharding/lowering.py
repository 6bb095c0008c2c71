"""Lowers a step to an exchange of pieces between positions.

A rank derives only the pieces that it sends or receives, since all of them together grow with the
square of the mesh. Both ends of a piece find the same one, in the same order.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import numpy as np

from collectives.core.dtypes import Array, DType, Kind, kind_of
from collectives.core.errors import UnsupportedError
from collectives.core.exchange import Box, Exchange, Piece, Transfer
from collectives.core.reductions import ReduceOp, fold_for
from collectives.sharding.layout import Layout
from collectives.sharding.planner import REDUCTIONS, Transition

Deliveries = Iterator[tuple[tuple[Piece, ...], Piece]]  # the sources of each piece of a target

# Copies of a value reduce to that value, so no position needs the identity.
_IDEMPOTENT = frozenset(ReduceOp) - {ReduceOp.SUM, ReduceOp.PROD, ReduceOp.XOR}


def lower_step(step: Transition, dtype: DType, here: int, turn: int) -> Exchange:
    """The part of rank `here`. Each `turn` starts with another of the replicas that could send."""
    before, after, op, fill = step.before, step.after, None, None
    if step.operation == "to_partial":
        deliveries, fill = _padded(before, after, here), _identity(after.op, dtype)
    elif step.operation in REDUCTIONS and before.op:
        deliveries, op = _reduced(step, here), fold_for(before.op, dtype)
    else:
        deliveries = _copied(before, after, here, turn)
    receiving = defaultdict(list)
    for sources, target in sorted(deliveries):
        if all(start < stop for start, stop in target.box):
            receiving[sources].append(target)
    transfers = tuple(Transfer(sources, tuple(to)) for sources, to in receiving.items())
    ranks = before.grid.ranks, after.grid.ranks
    return Exchange(dtype, op, before.shapes, after.shapes, transfers, *ranks, fill)


def _copied(before: Layout, after: Layout, here: int, turn: int) -> Deliveries:
    """Each target gets its part of every cell that it overlaps. A cell is a source's box."""
    needs = {
        (cell, position)
        for position in after.grid.held_by(here)
        for cell in _cells(before, after.boxes[position])
    }
    needs.update(
        (before.boxes[holder], position)
        for holder in before.grid.held_by(here)
        for wanted in _cells(after, before.boxes[holder])
        for position in after.replicas[wanted, before.terms[holder]]
    )
    twins = after.grid.twins(before.grid)
    for cell, position in needs:
        replicas, sender = before.replicas[cell, after.terms[position]], twins[position]
        if sender not in replicas:
            rank = after.grid.ranks[position]
            near = [each for each in replicas if before.grid.ranks[each] == rank]
            senders = near or replicas
            place = _place_in_queue(after, cell, position, not near) if len(senders) > 1 else 0
            sender = senders[(turn + place) % len(senders)]
        if here in (before.grid.ranks[sender], after.grid.ranks[position]):
            wanted = after.boxes[position]
            box = _intersection(cell, wanted)
            yield (Piece(sender, _within(box, cell)),), Piece(position, _within(box, wanted))


def _place_in_queue(layout: Layout, cell: Box, position: int, by_rank: bool) -> int:
    """A number among the positions that overlap `cell`.

    With `by_rank`, a rank's replicas share a number, so that one message serves them all.
    """
    box, place = layout.boxes[position], 0
    for interval, own, cut in zip(cell, box, layout.cuts):
        blocks = _blocks(cut.bounds, *interval)
        place = place * len(blocks) + blocks.index(_blocks(cut.bounds, *own)[0])
    queue = layout.replicas[box, layout.terms[position]]
    if by_rank:
        ranks = layout.grid.ranks
        queue, position = list(dict.fromkeys(ranks[each] for each in queue)), ranks[position]
    return place * len(queue) + queue.index(position)


def _blocks(bounds: tuple[int, ...], start: int, stop: int) -> range:
    return range(bisect_right(bounds, start) - 1, bisect_left(bounds, stop))


def _cells(layout: Layout, box: Box) -> Iterator[Box]:
    """The boxes of `layout` that have elements in common with `box`."""
    spans = []
    for (start, stop), (_, bounds) in zip(box, layout.cuts):
        intervals = ((bounds[k], bounds[k + 1]) for k in _blocks(bounds, start, stop))
        spans.append([(low, high) for low, high in intervals if max(low, start) < min(high, stop)])
    return product(*spans)


def _reduced(step: Transition, here: int) -> Deliveries:
    held, ours = step.before.boxes, set(step.before.grid.held_by(here))
    for line in step.before.grid.lines(step.axes).tolist():
        for position in () if ours.isdisjoint(line) else line:
            box = step.after.boxes[position]
            terms = tuple(Piece(each, _within(box, held[each])) for each in line)
            yield terms, Piece(position, _within(box, box))


def _padded(before: Layout, after: Layout, here: int) -> Deliveries:
    copies = () if after.op in _IDEMPOTENT else tuple(filter(before.replicates, after.partial))
    firsts = before.grid.indices(copies) == 0
    for position in before.grid.held_by(here):
        if firsts[position]:
            box = before.boxes[position]
            whole = Piece(position, _within(box, box))
            yield (whole,), Piece(position, _within(box, after.boxes[position]))


def _intersection(a: Box, b: Box) -> Box:
    return tuple((max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b))


def _within(box: Box, outer: Box) -> Box:
    return tuple((start - origin, stop - origin) for (start, stop), (origin, _) in zip(box, outer))


def _identity(op: ReduceOp | None, dtype: DType) -> Array | None:
    """The value that leaves every other as it is under `op`, bit for bit. A mean has none."""
    if op is None or op is ReduceOp.MEAN:
        return None
    op, kind = fold_for(op, dtype), kind_of(dtype)
    if op is ReduceOp.AND:
        return np.array(~np.zeros((), dtype))
    if op in (ReduceOp.MIN, ReduceOp.MAX):
        return np.array(_limits(dtype)[op is ReduceOp.MIN], dtype)
    if op is ReduceOp.PROD:
        return np.ones((), dtype)
    # A positive zero would turn a negative one positive.
    zero = np.array(complex(-0.0, -0.0) if kind is Kind.COMPLEX else -0.0).astype(dtype)
    if float(abs(zero)) != 0:
        raise UnsupportedError(f"{dtype} has no zero, so it cannot be a Partial sum. Cast it.")
    return zero


def _limits(dtype: DType) -> tuple[float, float]:
    if kind_of(dtype) is Kind.INT:
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    if dtype.itemsize > 1:
        return -np.inf, np.inf
    values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)  # some have no infinity
    return float(np.nanmin(values)), float(np.nanmax(values))
