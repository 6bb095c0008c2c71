"""The members of a gather on a list, padded, and with idle ones made empty."""

from collections.abc import Callable

from collectives.core.specs import Tree
from collectives.core.statics import passed_over
from collectives.runtime.invocation import CallOptions, describe
from collectives.runtime.padding import conformed, fitted, nothing


def gathered(
    options: CallOptions, members: list[Tree], name_of: Callable[[int], str]
) -> list[Tree]:
    """`members` itself, if they need no change."""
    present = [i for i, member in enumerate(members) if member is not None]
    if not present:
        return members
    described = describe([members[i] for i in present], lambda k: name_of(present[k]))
    specs, forest = passed_over(options.request.operation, described[1]), described[2]
    given = {member: list(specs[k :: len(present)]) for k, member in enumerate(present)}
    held = list(map(given.get, range(len(members))))
    if (wanted := fitted(options.request, held)) == held:
        return members

    def member(i: int) -> Tree:
        own = wanted[i]
        if i in present:
            return conformed(described, own, options.pad, present.index(i))
        leaves = [nothing(spec, spec.device) for spec in own]
        return forest.build(0, leaves) if forest else leaves[0]

    return list(map(member, range(len(members))))
