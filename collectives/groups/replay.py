"""Records a small collective on ranks, for the replay in C++."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from collectives.core.dtypes import Array
from collectives.core.numbers import PYTHON, stays_in_python
from collectives.core.specs import Tree
from collectives.groups.handshake import frames
from collectives.groups.handshake.protocol import Proposal
from collectives.groups.handshake.scalars import flags_among
from collectives.groups.work_queue import WorkQueue, WorkQueues
from collectives.plugins.transport import Link
from collectives.runtime.invocation import Invocation
from collectives.runtime.outputs import OutputLayout
from collectives.runtime.replay import (
    Pattern,
    Rule,
    key_of,
    pattern_of,
    recorded_arguments,
    require,
    result_guards,
    rule_of,
)
from collectives.transports.wire import HasRounds

_MOST_LEAVES = 256


class Layout(NamedTuple):
    """Where things lie in one rank's frame."""

    lengths_at: int
    payload_at: int
    gives: bool
    has_out: bool


class RankKind(NamedTuple):
    """What native/ranks.cpp needs. `layouts` and `senders` are by rank, and the rest by leaf."""

    operation: str
    arguments: dict[str, object]
    rank: int
    opening: bytes  # of this rank's frame, up to its lengths
    layouts: Sequence[Layout]
    senders: Sequence[range]
    payload_end: int
    frame_bytes: int
    digest_bytes: int = frames.DIGEST_BYTES
    x: Pattern = Pattern()
    out: Pattern = Pattern()
    result: Pattern = Pattern()
    out_is_x: bool = False
    has_sizes: bool = False  # whether the ranks that give pass `sizes`
    return_sizes: bool = False
    rules: Sequence[Rule] = ()
    dims: Sequence[int] = ()
    numbers: str = ""  # the tag of each leaf that is a Python number, or "-"
    checks: tuple[Callable[[], bool], ...] = ()
    inherit: Callable[[Tree, Tree], Tree] | None = None


def rank_kind(
    link: Link,
    proposal: Proposal,
    arguments: Mapping[str, object],
    x: Tree,
    invocation: Invocation,
    returned: Tree,
    same_device: Callable[[], bool],
) -> tuple[Hashable, RankKind]:
    """The kind of a call that has just run by the eager protocol, and a key for it.

    `same_device` says whether the default device is still what it is now.
    """
    agreement, texts, plan, rank = (
        proposal.agreement,
        proposal.texts,
        proposal.planned.plan,
        link.rank,
    )
    call, headers, options = agreement.call, agreement.headers, invocation.options
    lengths = [frames.lengths_span(text) for text in texts]
    spans = [frames.payload_span(link, text) for text in texts]
    receivers = set(call.receivers if plan else ())
    kind = RankKind(
        options.request.operation,
        recorded_arguments(arguments),
        rank,
        proposal.opening[: lengths[rank].start],
        [
            Layout(at.start, span.start, bool(header.specs), header.out_shape is not None)
            for at, span, header in zip(lengths, spans, headers)
        ],
        [call.senders_to(peer) if peer in receivers else range(0) for peer in range(link.size)],
        spans[rank].stop,
        link.frame_bytes,
    )
    if plan is None:
        return (kind.operation,), kind

    layout, out, forest = plan.outputs, invocation.out, invocation.forest
    require(0 < len(call.leaves) <= _MOST_LEAVES and not any(header.weak for header in headers))
    require(all(list(its) == sorted(its) for its in agreement.positions))
    require(all(header.specs or not header.request.sizes for header in headers))
    require(not any(h.treespec and flags_among(h.request, h.specs) for h in headers))
    require(not (options.return_sizes and forest))
    own_forest = layout.forest_of(invocation) if layout.forest_of else None
    require(not own_forest or (agreement.treespec and own_forest.paths == agreement.treespec.paths))
    require(out is None or not any(map(stays_in_python, call.leaves)))
    for leaf, target in zip(call.leaves, layout.targets):
        require((target.device is PYTHON) == stays_in_python(leaf))
    rules = list(map(rule_of, call.leaves))
    value, out_specs = (
        returned[0] if options.return_sizes else returned,
        invocation.described_out[1],
    )
    numbers = [
        pattern_of(0, None, (leaf.sources[0]._replace(dtype=leaf.dtype),), True).leaves[0].number
        if stays_in_python(leaf)
        else "-"
        for leaf in call.leaves
    ]
    by_default = not headers[rank].specs and out is None
    kind = kind._replace(
        x=pattern_of(x, forest, invocation.specs),
        out=Pattern() if out is x else pattern_of(out, None, out_specs),
        result=pattern_of(value, own_forest, layout.targets, result=True),
        out_is_x=out is x and x is not None,
        has_sizes=agreement.request.sizes is not None,
        return_sizes=options.return_sizes,
        rules=rules,
        dims=[len(leaf.sources[0].shape) for leaf in call.leaves],
        numbers="".join(numbers),
        checks=result_guards(layout.targets, invocation.specs + out_specs)
        + (same_device,) * by_default,
        inherit=_inheriting(layout, own_forest.paths if own_forest else ())
        if layout.inherited
        else None,
    )
    given = tuple((len(spec.shape), spec[1:]) for spec in invocation.specs + out_specs)
    return (kind.operation, repr(kind.arguments), given, key_of(kind.x, kind.out)), kind


def _inheriting(
    layout: OutputLayout, paths: Sequence[tuple[Hashable, ...]]
) -> Callable[[Tree, Tree], Tree]:
    if not paths:
        return lambda result, x: layout.inherit([result], [x])[0]
    keys = [key for (key,) in paths]

    def inherit(result: Tree, x: Tree) -> Tree:
        leaves = layout.inherit([result[key] for key in keys], [x[key] for key in keys])
        return result | dict(zip(keys, leaves))

    return inherit


class Hooks(NamedTuple):
    """What the replay uses of a communicator, in the order of `Hook` in native/ranks.cpp."""

    replays: object
    python: Callable[..., Tree]  # makes the call, if the replay misses
    abort: Callable[[BaseException], None]
    communicator: object  # for its `timeout`
    queue: WorkQueue
    begin: Callable[[str], object]
    inside: set[int]
    acquire: Callable[[bool], bool]
    release: Callable[[], None]
    finished: Callable[[Tree], object]
    frame: Callable[[], Array | None]
    share: Callable[[int, float | None], Sequence[Array]]
    start_share: Callable[[int, float], Sequence[Array] | None] | None


def hooks(
    replays: object,
    python: Callable[..., Tree],
    abort: Callable[[BaseException], None],
    communicator: object,
    begin: Callable[[str], object],
    queues: WorkQueues,
    link: Link,
) -> Hooks:
    queue = queues.collectives
    turn = queue, begin, queues.inside, queue.turn.acquire, queue.turn.release, queue.finished
    if isinstance(link, HasRounds):
        return Hooks(replays, python, abort, communicator, *turn, *link.rounds())
    return Hooks(replays, python, abort, communicator, *turn, link.frame, link.share, None)
