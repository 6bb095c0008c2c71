"""Lowers a step to an exchange of pieces between positions. Every rank derives the same one."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from collectives.core.dtypes import Array, DType, Kind, kind_of
from collectives.core.errors import UnsupportedError
from collectives.core.exchange import Box, Exchange, Piece, Transfer
from collectives.core.reductions import ReduceOp, fold_for
from collectives.sharding.layout import Grid, Layout, volume
from collectives.sharding.planner import REDUCTIONS, Transition

Deliveries = Iterator[tuple[tuple[Piece, ...], Piece]]  # the sources of each piece of a target

# Copies of a value reduce to that value, so no position needs the identity.
_IDEMPOTENT = frozenset(ReduceOp) - {ReduceOp.SUM, ReduceOp.PROD, ReduceOp.XOR}


class Route(NamedTuple):
    """An exchange whose arrays are a mesh's positions. `fill` goes where no piece does."""

    exchange: Exchange
    source_ranks: tuple[int, ...]
    target_ranks: tuple[int, ...]
    fill: Array | None = None

    def crosses_ranks(self) -> bool:
        return any(
            self.source_ranks[source.array] != self.target_ranks[target.array]
            for transfer in self.exchange.transfers
            for source, target in product(*transfer)
        )

    def reversed(self) -> "Route":
        """The adjoint: each piece goes back, and pieces that were copies of one are summed."""
        dtype, _, sources, targets, forward = self.exchange
        transfers = tuple(Transfer(each.targets, each.sources) for each in forward)
        op = ReduceOp.SUM if any(len(each.sources) > 1 for each in transfers) else None
        exchange = Exchange(dtype, op, targets, sources, transfers)
        return Route(exchange, self.target_ranks, self.source_ranks, np.zeros((), dtype))


class Router:
    """Routes the steps of one plan, and spreads their sending over the replicas."""

    def __init__(self) -> None:
        self._sent_by_rank: Counter[int] = Counter()
        self._sent_by_position: Counter[int] = Counter()

    def route(self, step: Transition, dtype: DType) -> Route:
        before, after, op, fill = step.before, step.after, None, None
        if step.operation == "to_partial":
            deliveries, fill = _padded(before, after), identity(after.op, dtype)
        elif step.operation in REDUCTIONS and before.op:
            deliveries, op = _folded(step), fold_for(before.op, dtype)
        else:
            deliveries = self._copied(before, after, dtype.itemsize)
        receiving = defaultdict(list)
        for sources, target in deliveries:
            if all(start < stop for start, stop in target.box):
                receiving[sources].append(target)
        transfers = tuple(Transfer(sources, tuple(to)) for sources, to in receiving.items())
        exchange = Exchange(dtype, op, before.shapes, after.shapes, transfers)
        return Route(exchange, before.grid.ranks, after.grid.ranks, fill)

    def _copied(self, before: Layout, after: Layout, itemsize: int) -> Deliveries:
        # Positions that hold different terms of a Partial are no replicas of each other.
        terms = before.grid.indices(before.partial).tolist()
        holders = defaultdict(list)
        for position, box in enumerate(before.boxes):
            holders[box, terms[position]].append(position)
        for position, twin in enumerate(after.grid.twins(before.grid)):
            wanted, rank = after.boxes[position], after.grid.ranks[position]
            for cell in _cells(before, wanted):
                replicas = holders[cell, terms[twin] if before.partial else 0]
                box, holder = _intersection(cell, wanted), twin
                if twin not in replicas:
                    holder = self._sender(before.grid, replicas, rank, volume(box) * itemsize)
                yield (Piece(holder, _within(box, cell)),), Piece(position, _within(box, wanted))

    def _sender(self, grid: Grid, replicas: list[int], receiver: int, nbytes: int) -> int:
        """A replica on the receiving rank if there is one, and of those, the least busy."""
        ranks, by_rank, by_position = grid.ranks, self._sent_by_rank, self._sent_by_position
        sender = min(
            replicas, key=lambda i: (ranks[i] != receiver, by_rank[ranks[i]], by_position[i])
        )
        by_position[sender] += nbytes
        by_rank[ranks[sender]] += nbytes * (ranks[sender] != receiver)
        return sender


def _cells(layout: Layout, box: Box) -> Iterator[Box]:
    """The boxes of `layout` that have elements in common with `box`."""
    spans = []
    for (start, stop), (_, bounds) in zip(box, layout.cuts):
        blocks = range(bisect_right(bounds, start) - 1, bisect_left(bounds, stop))
        intervals = ((bounds[k], bounds[k + 1]) for k in blocks if start < stop)
        spans.append([interval for interval in intervals if interval[0] < interval[1]])
    return product(*spans)


def _folded(step: Transition) -> Deliveries:
    held = step.before.boxes
    for line in step.before.grid.lines(step.axes).tolist():
        for position in line:
            box = step.after.boxes[position]
            terms = tuple(Piece(each, _within(box, held[each])) for each in line)
            yield terms, Piece(position, _within(box, box))


def _padded(before: Layout, after: Layout) -> Deliveries:
    copies = () if after.op in _IDEMPOTENT else tuple(filter(before.replicates, after.partial))
    for position in before.grid.lines(copies)[:, 0].tolist():
        box = before.boxes[position]
        whole = Piece(position, _within(box, box))
        yield (whole,), Piece(position, _within(box, after.boxes[position]))


def _intersection(a: Box, b: Box) -> Box:
    return tuple((max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b))


def _within(box: Box, outer: Box) -> Box:
    return tuple((start - origin, stop - origin) for (start, stop), (origin, _) in zip(box, outer))


def identity(op: ReduceOp | None, dtype: DType) -> Array | None:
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
