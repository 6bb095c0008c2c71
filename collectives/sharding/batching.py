"""Which steps of which tensors share a call. All ranks derive the same batches and stages."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from collectives.core.dtypes import DType
from collectives.runtime.buckets import batches
from collectives.sharding.moves import Move
from collectives.sharding.planner import LOCAL, Transition, peak_elements

# Tensors share calls up to this many bytes a position. What a batch makes on the way, and what it
# stages for devices, is let go before the next one starts.
BATCH_BYTES = 16 << 20


class Task(NamedTuple):
    """One step of one leaf. `turn` is as in `lower_step`."""

    leaf: int
    step: Transition
    dtype: DType
    last: bool
    turn: int


class Batch(NamedTuple):
    """Leaves that go between the same two meshes, and their steps, in one list for each call."""

    leaves: list[int]
    stages: list[list[Task]]


def batched(moves: Sequence[Move]) -> list[Batch]:
    def nbytes(leaf: int) -> int:
        source, _, steps, _ = moves[leaf]
        return max(peak_elements(steps), int(source._layout.volumes.max())) * source.dtype.itemsize

    def grids(leaf: int) -> Hashable:
        return moves[leaf].source._layout.grid, moves[leaf].target._layout.grid

    turns: dict[Transition, int] = {}
    found = batches(range(len(moves)), nbytes, most_bytes=BATCH_BYTES, key=grids)
    return [Batch(leaves, [*_stages(moves, leaves, turns)]) for leaves in found]


def _stages(
    moves: Sequence[Move], leaves: list[int], turns: dict[Transition, int]
) -> Iterator[list[Task]]:
    """All first steps that are alike, then all second ones."""
    for depth in range(max(len(moves[leaf].steps) for leaf in leaves)):
        alike: dict[Hashable, list[Task]] = defaultdict(list)
        for leaf in leaves:
            source, _, steps, _ = moves[leaf]
            if depth < len(steps):
                step = steps[depth]
                # Equal steps, as in a model's layers, go round the replicas, whatever lies between.
                turns[step] = turns.get(step, len(turns)) + 1
                task = Task(leaf, step, source.dtype, depth == len(steps) - 1, turns[step])
                alike[_kind(step), step.before.grid, step.after.grid].append(task)
        yield from alike.values()


def _kind(step: Transition) -> Hashable:
    """Equal for steps between the same meshes that may share a call."""
    if not is_collective(step):
        return step.operation
    sizes = None
    if step.split_dim is not None:
        cut, parts = step.before.cuts[step.split_dim], step.before.grid.count(step.axes)
        if step.after.cuts[step.split_dim].sizes != cut.default_sizes(parts):
            sizes = step.after.cuts[step.split_dim]
    return step.operation, step.axes, step.split_dim, step.concat_dim, step.before.op, sizes


def is_collective(step: Transition) -> bool:
    """Whether a step runs as a named collective on each line of its mesh, or as an exchange."""
    named = step.operation not in LOCAL and step.operation != "exchange"
    return named and step.before.grid.fits_collectives(step.axes)
