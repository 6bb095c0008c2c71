"""How many rows each position has on a call. A schedule holds them as the bounds of the shares."""

from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

from collectives.core.errors import ArgumentError, CollectiveError, MismatchError, UnsupportedError
from collectives.core.request import Sizes, parse_sizes
from collectives.core.rules import split_sizes
from collectives.core.specs import Tensor
from collectives.groups.group import Group, communicator_of, untraced
from collectives.sharding.layout import Layout

RowCheck: TypeAlias = Callable[[Tensor, Sizes], None]


def share_bounds(counts: Any, positions: int) -> Sizes:
    """Where each position's share of the rows starts, and where the last stops."""
    plain = type(counts) in (list, tuple) and set(map(type, counts)) == {int}
    return _bounds(tuple(counts) if plain else parse_sizes(counts, "counts"), positions)


@lru_cache(maxsize=256)
def _bounds(counts: Sizes, positions: int) -> Sizes:
    if not parse_sizes(counts, "counts") or positions % len(counts):
        raise ArgumentError(
            f"there are {len(counts)} counts for {positions} ranks. Pass one for each rank, or "
            "one for each of some equal runs of ranks, which then share its rows."
        )
    shares = (share for count in counts for share in split_sizes(count, positions // len(counts)))
    return (0, *accumulate(shares))


def own_bounds(x: Tensor, layout: Layout, position: int) -> Sizes:
    """As if the rows of the input `x` were all that there are."""
    start, stop = layout.boxes[position][0]
    return _bounds_of_span(_row_count(x, "the input"), start, stop, layout.shape[0])


@lru_cache(maxsize=256)
def _bounds_of_span(rows: int, start: int, stop: int, positions: int) -> Sizes:
    inside = accumulate(split_sizes(rows, stop - start))
    return (0,) * (start + 1) + tuple(inside) + (rows,) * (positions - stop)


def gathered_bounds(x: Tensor, layout: Layout, group: Group) -> Sizes:
    """From the rows of all ranks' inputs."""
    try:
        count = _row_count(x, "the input")
    except CollectiveError as error:
        communicator_of(group).fail_call(error)
    held = untraced(group).all_gather(np.array([count], np.int64)).tolist()
    holders: dict[tuple[int, int], int] = {}
    for position, box in enumerate(layout.boxes):
        if held[first := holders.setdefault(box[0], position)] != held[position]:
            raise MismatchError(
                f"the input has {held[first]} rows at position {first} and {held[position]} at "
                f"position {position}, but its placements give them the same rows."
            )
    return _bounds(tuple(held[holders[span]] for span in sorted(holders)), len(held))


def row_check(layout: Layout, position: int, subject: str) -> RowCheck:
    start, stop = layout.boxes[position][0]

    def check(x: Tensor, bounds: Sizes) -> None:
        try:
            if x.shape[0] == bounds[stop] - bounds[start]:
                return
        except (AttributeError, IndexError):
            pass
        shares = [after - before for before, after in pairwise(bounds[start : stop + 1])]
        raise MismatchError(
            f"{subject} has {_row_count(x, subject)} rows at position {position}, which should "
            f"hold {sum(shares)}, in shares of {shares}. Pass the same counts on all ranks, and "
            "keep to the declared placements."
        )

    return check


def _row_count(x: Tensor, subject: str) -> int:
    try:
        return int(x.shape[0])
    except (AttributeError, IndexError):
        what = "has no dims" if hasattr(x, "shape") else f"is a {type(x).__name__}"
        raise UnsupportedError(f"{subject} must be a tensor of rows, but {what}.") from None
