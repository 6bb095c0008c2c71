"""Chooses the algorithm for each batch of a call that is too large for the eager protocol.

Every rank derives the same batches and rounds from the call, so none need be announced.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias, get_args

from collectives.core.call import Call, Leaf, row_of
from collectives.core.dtypes import Array
from collectives.core.errors import ArgumentError
from collectives.core.exchange import lower
from collectives.groups.algorithms.all_to_all_v import AllToAllV, round_share
from collectives.groups.algorithms.reduce import OneShotReduce, TwoShotReduce
from collectives.plugins.transport import Link
from collectives.runtime.buckets import SMALL_ARRAY, batches
from collectives.runtime.invocation import Invocation
from collectives.runtime.local_exchange import LocalExchange
from collectives.transports.wire import FoldsPairs

AlgorithmName: TypeAlias = Literal["auto", "eager", "one_shot", "two_shot", "all_to_all_v"]
# (this rank's sources, its targets, the call)
Algorithm: TypeAlias = Callable[[Sequence[Array], list[Array], Invocation], None]

_BUCKET_BYTES = 4 << 20
_HALVED_BYTES = 4 << 20


def parse_algorithm(name: object, source: str) -> AlgorithmName:
    known: tuple[AlgorithmName, ...] = get_args(AlgorithmName)
    for each in known:
        if isinstance(name, str) and name.strip().lower() == each:
            return each
    raise ArgumentError(f"{source} is {name!r}, but must be one of {', '.join(known)}.")


def streamed(link: Link, call: Call, wanted: str) -> tuple[str, Algorithm]:
    """The algorithms' names, and a function that runs them. Small leaves go in buckets."""

    def nbytes(index: int) -> int:
        leaf = call.leaves[index]
        return max(source.size for source in leaf.sources) * leaf.dtype.itemsize

    def kind(index: int) -> object:  # a reduction computes in one dtype
        leaf = call.leaves[index]
        return leaf.op and (leaf.op, leaf.dtype)

    limits = {"most_bytes": _BUCKET_BYTES, "alone_from": SMALL_ARRAY}
    names, stages = [], []
    for batch in batches(range(len(call.leaves)), nbytes, key=kind, **limits):
        name, stage = _select(
            link, replace(call, leaves=tuple(call.leaves[i] for i in batch)), wanted
        )
        names.append(name)
        stages.append((batch, stage))

    def run(sources: Sequence[Array], targets: list[Array], invocation: Invocation) -> None:
        for batch, stage in stages:
            given = [sources[i] for i in batch] if sources else []
            stage(given, [targets[i] for i in batch] if targets else [], invocation)

    return "+".join(dict.fromkeys(names)), stages[0][1] if len(stages) == 1 else run


def _select(link: Link, call: Call, wanted: str) -> tuple[str, Algorithm]:
    row, longest = row_of(call), sum(map(_largest_piece, call.leaves))
    if row.combine == "fold" and not row.splits and wanted != "one_shot":
        # Two ranks send as much either way. Halving the arithmetic pays for the second phase only
        # if there is much of it, and never beats a compiled loop.
        large = not row.rooted and longest >= _HALVED_BYTES and not isinstance(link, FoldsPairs)
        if wanted == "two_shot" or link.size > 2 or (link.size == 2 and large):
            return "two_shot", TwoShotReduce(link, call).run
    lowered = {leaf: lower(call, leaf, link.rank) for leaf in set(call.leaves)}
    exchange = LocalExchange([lowered[leaf] for leaf in call.leaves], link.rank)
    if row.combine == "fold":
        return "one_shot", OneShotReduce(link, call, exchange, longest).run
    step = round_share(link, row.splits)
    all_to_all_v = AllToAllV(link, exchange, step, range(link.size))
    rounds = -(-longest // step) if link.size > 1 else 0

    def move(sources: Sequence[Array], targets: list[Array], invocation: Invocation) -> None:
        arrays = [*sources, *targets]
        all_to_all_v.run(arrays, rounds, invocation.timeout)
        exchange.copy(arrays)

    return "all_to_all_v", move


def _largest_piece(leaf: Leaf) -> int:
    """The most bytes that one rank gives another."""
    sizes, dim = [source.size for source in leaf.sources], leaf.split_dim
    if dim is not None:
        rows = zip(sizes, leaf.sources, leaf.sizes)
        sizes = [size and size // source.shape[dim] * max(row) for size, source, row in rows]
    return max(sizes) * leaf.dtype.itemsize
