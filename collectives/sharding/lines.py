"""A step of a move that is a named collective, as calls on the lines of its mesh."""

from collections.abc import Sequence
from itertools import chain

from collectives.core.errors import MismatchError
from collectives.core.rules import split_sizes
from collectives.core.specs import Tensor
from collectives.engines.host.staging import Out
from collectives.groups.group import kept_subgroup, untraced
from collectives.plugins.registry import registry
from collectives.runtime.invocation import Invocation
from collectives.sharding.moves import Move
from collectives.sharding.participants import Participants
from collectives.sharding.planner import REDUCTIONS, Transition


class LineCollectives:
    """A call for each line of the mesh: on a list if this rank holds it all, else on a group.

    `alone` is the move, if this call is its whole plan. The ranks have then not compared their
    specs, so the joined shape is checked afterwards.
    """

    def __init__(
        self, step: Transition, leaves: int, ranks: Participants | None, alone: Move | None
    ) -> None:
        grid, self._name, self._leaves = step.before.grid, step.operation, leaves
        self._world, self._alone = ranks and ranks.world, None if step.concat_dim is None else alone
        slot = {position: k for k, position in enumerate(grid.held_by(ranks.here if ranks else 0))}
        self._lines, self._held = [], len(slot)
        # All ranks take the lines in one order, so that none waits for a rank that waits for it.
        for line in grid.lines(step.axes).tolist():
            if slots := [slot[position] for position in line if position in slot]:
                on_list = len(slots) == len(line)
                group = None if on_list else tuple(grid.ranks[position] for position in line)
                self._lines.append((slots, group, collective_arguments(step, line, on_list)))

    def run(self, shards: Sequence[Tensor], out: Out, invocation: Invocation) -> list[Tensor]:
        members, outs, held = list(shards), out, self._held
        if self._leaves > 1:  # each position's member is a list, with its shard of each leaf
            members = [members[k::held] for k in range(held)]
            outs = out and [list(out[k::held]) for k in range(held)]
        for slots, ranks, arguments in self._lines:
            if ranks and self._world:
                (slot,), operation = (
                    slots,
                    getattr(untraced(kept_subgroup(self._world, ranks)), self._name),
                )
                members[slot] = operation(members[slot], out=outs and outs[slot], **arguments)
                continue
            line, its_out = (
                [members[slot] for slot in slots],
                outs and [outs[slot] for slot in slots],
            )
            results = getattr(invocation.ops, self._name)(line, out=its_out, **arguments)
            for slot, result in zip(slots, results):
                members[slot] = result
        if self._alone:
            _check_lengths(members, self._alone)
        return members if self._leaves == 1 else list(chain.from_iterable(zip(*members)))


def collective_arguments(step: Transition, line: list[int], on_list: bool) -> dict[str, object]:
    both_dims = step.operation == "all_to_all"
    arguments: dict[str, object] = {"op": step.before.op} if step.operation in REDUCTIONS else {}
    if step.concat_dim is not None:
        arguments["concat_dim" if both_dims else "dim"] = step.concat_dim
    if step.split_dim is not None:
        arguments["split_dim" if both_dims else "dim"] = step.split_dim
        sizes = tuple(step.after.shapes[position][step.split_dim] for position in line)
        if sizes != split_sizes(sum(sizes), len(line)):
            arguments["sizes"] = [sizes] * len(line) if both_dims and on_list else sizes
    return arguments


def _check_lengths(shards: Sequence[Tensor], move: Move) -> None:
    target = move.target
    for shard, position in zip(shards, target.mesh.positions):
        if (shape := registry.describe(shard).shape) != target._layout.shapes[position]:
            raise MismatchError(
                f"the ranks' shards{move.path} join to shape {shape}, which is no part of "
                f"{target._head}. Every rank must move the same tensors, in the same order."
            )
