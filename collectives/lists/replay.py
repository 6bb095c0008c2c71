"""Records a small call on a list, for the replay in C++."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from collectives.core.call import Call, row_of
from collectives.core.numbers import PYTHON
from collectives.core.rules import must_agree
from collectives.core.specs import Tensor, Tree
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

MOST_BYTES = 1 << 20  # read and written; beyond it, the kernel's threads gain more than a replay
_MOST_TENSORS = 256


class ListKind(NamedTuple):
    """What native/lists.cpp needs. `senders` is by member, and `results` and `outs` by receiver."""

    operation: str
    arguments: dict[str, object]
    members: Sequence[Pattern]
    results: Sequence[Pattern]
    outs: Sequence[Pattern]
    rules: Sequence[Rule]
    senders: Sequence[range]
    rooted: bool
    in_place: bool  # whether a result may be written over its member's source
    same_results: bool
    checks: tuple[Callable[[], bool], ...]
    inherit: Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]] | None
    most_bytes: int = MOST_BYTES


def list_kind(
    call: Call,
    layout: OutputLayout,
    arguments: Mapping[str, object],
    members: Sequence[Tree],
    invocation: Invocation,
    returned: Tree,
) -> tuple[Hashable, ListKind]:
    """The kind of a call that the host engine has just run, and a key for it."""
    row, receivers, forest, out = row_of(call), call.receivers, invocation.forest, invocation.out
    sources, targets, count = layout.sources, layout.targets, len(receivers)
    require(0 < len(targets) <= _MOST_TENSORS and len(sources) <= _MOST_TENSORS)
    require(not invocation.weak and type(members) is list)
    for leaf in call.leaves:
        require(not must_agree(invocation.options.request, leaf))
        require(PYTHON not in leaf.devices or (leaf.devices == (PYTHON,) and out is None))
    if layout.inherited:
        require(forest is None and (row.rooted or count == call.members))
    values = [returned] if row.rooted else [returned[member] for member in receivers]
    results = [pattern_of(x, forest, targets[k::count], True) for k, x in enumerate(values)]
    outs = []
    if out is not None:
        require(returned is out)  # so it has no gaps
        outs = [pattern_of(x, forest, targets[k::count]) for k, x in enumerate(values)]
    given = [pattern_of(x, forest, sources[k :: len(members)]) for k, x in enumerate(members)]
    kind = ListKind(
        call.operation,
        recorded_arguments(arguments),
        given,
        results,
        outs,
        list(map(rule_of, call.leaves)),
        [call.senders_to(k) if k in receivers else range(0) for k in range(call.members)],
        row.rooted,
        bool(layout.overwrites),
        not row.splits and row.senders != "neighbour",
        result_guards(targets, sources),
        layout.inherit if layout.inherited else None,
    )
    tensors = tuple((len(spec.shape), spec[1:]) for spec in sources)
    return (call.operation, repr(kind.arguments), tensors, key_of(*given, *outs)), kind
