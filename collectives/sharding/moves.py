"""A move: the plan for one tensor, from one spec to another."""

from typing import NamedTuple

from collectives.core.dtypes import Kind, kind_of
from collectives.core.errors import MismatchError
from collectives.sharding.planner import Steps, plan_steps
from collectives.sharding.spec import ShardSpec


class Move(NamedTuple):
    """The steps from `source` to `target`. For errors, `path` names the tensor in its tree."""

    source: ShardSpec
    target: ShardSpec
    steps: Steps
    path: str


def plan_move(source: ShardSpec, target: ShardSpec, path: str = "") -> Move:
    if (source.shape, source.dtype) != (target.shape, target.dtype):
        raise MismatchError(
            f"the source{path} is {source.dtype}{list(source.shape)}, but the target is "
            f"{target.dtype}{list(target.shape)}. A move keeps both, so cast or reshape first."
        )
    floating = kind_of(source.dtype) is not Kind.INT
    return Move(source, target, plan_steps(source._layout, target._layout, floating), path)
