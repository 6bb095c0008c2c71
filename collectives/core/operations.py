"""The table of operations. Shape rules, exchanges, buckets and gradients all read these rows."""

from typing import Literal, NamedTuple


class Operation(NamedTuple):
    name: str
    # Who gives a receiver something: every member, the one tensor passed, or one neighbour.
    senders: Literal["all", "one", "neighbour"]
    # Whether a receiver takes only its part of what each gives.
    splits: bool
    combine: Literal["fold", "join", None]
    rooted: bool
    adjoint: str


OPERATIONS = {
    row.name: row
    for row in (
        Operation("all_reduce", "all", False, "fold", False, "all_reduce"),
        Operation("reduce", "all", False, "fold", True, "broadcast"),
        Operation("reduce_scatter", "all", True, "fold", False, "all_gather"),
        Operation("all_gather", "all", False, "join", False, "reduce_scatter"),
        Operation("gather", "all", False, "join", True, "scatter"),
        Operation("all_to_all", "all", True, "join", False, "all_to_all"),
        Operation("broadcast", "one", False, None, False, "reduce"),
        Operation("scatter", "one", True, None, False, "gather"),
        Operation("shift", "neighbour", False, None, False, "shift"),
    )
}
