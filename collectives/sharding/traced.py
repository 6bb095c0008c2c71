"""Moves between ranks of shards that are being traced, as under `jax.grad` or `jax.jit`.

They are made of the group's traceable calls and of `Local` operations, which JAX differentiates.
"""

from collectives.core.errors import UnsupportedError
from collectives.core.specs import Tensor, TensorSpec
from collectives.groups.group import kept_subgroup
from collectives.plugins.local import Local
from collectives.plugins.registry import registry
from collectives.sharding.batching import is_collective
from collectives.sharding.device_exchange import DeviceExchange
from collectives.sharding.lines import collective_arguments
from collectives.sharding.lowering import lower_step
from collectives.sharding.moves import Move
from collectives.sharding.participants import Participants
from collectives.sharding.planner import Transition


def check_traceable(move: Move, ranks: Participants) -> None:
    for mesh in (move.source.mesh, move.target.mesh):
        if tuple(sorted(mesh._grid.ranks)) != ranks.ranks:
            raise UnsupportedError(
                "a tensor is being traced, as inside jax.jit, grad or vmap. On ranks, that needs "
                "meshes in which each of the same ranks has one position, and no root=. Make the "
                "call outside the transformed function."
            )


def run_traced(move: Move, shard: Tensor, ranks: Participants) -> Tensor:
    """This rank's shard of the target."""
    source = registry.describe(shard)
    backends = registry.catalog.backends
    local = backends[source.device.backend].local
    assert local
    for step in move.steps:
        (position,) = step.after.grid.held_by(ranks.here)
        target = TensorSpec(step.after.shapes[position], source.dtype, source.device)
        if is_collective(step):
            line = next(x for x in step.before.grid.lines(step.axes).tolist() if position in x)
            group = kept_subgroup(ranks.world, tuple(step.before.grid.ranks[at] for at in line))
            arguments = collective_arguments(step, line, on_list=False)
            if step.concat_dim is not None:  # the ranks' lengths may differ
                arguments["out"] = local.zeros(target)
            shard = getattr(group, step.operation)(shard, **arguments)
        else:
            shard = _TracedExchange(step, ranks, registry.describe(shard), target).call(shard)
    return shard


class _TracedExchange(DeviceExchange):
    """One step. Its result depends on its source, even where it takes no element of that."""

    def __init__(
        self, step: Transition, ranks: Participants, source: TensorSpec, target: TensorSpec
    ) -> None:
        exchange = lower_step(step, source.dtype, ranks.here, 0)
        backends = registry.catalog.backends
        super().__init__(backends, [exchange], ranks.here, ranks, (source,), (target,))
        self._communicates = bool(step.received.any())

    def call(self, shard: Tensor) -> Tensor:
        self._latest = shard
        (result,) = self.exchanged([shard])
        return _depending_on(self._local, result, self._latest)

    def _all_to_all(self, packed: Tensor, sizes: list[int], received: TensorSpec) -> Tensor:
        if self._communicates:
            packed, like = _depending_on(self._local, packed, self._latest), self._local.zeros
            self._latest = self._peers.group.all_to_all(packed, sizes=sizes, out=like(received))
        return self._latest


def _depending_on(local: Local, value: Tensor, source: Tensor) -> Tensor:
    """`value`, joined with no elements of `source`.

    Without that, this rank's backward pass would skip the calls that led to `source`, and the other
    ranks would wait for it.
    """
    ours, theirs = registry.describe(value), registry.describe(source)
    nothing = local.slice(local.reshape(source, (theirs.size,)), 0, 0, 0)
    return local.reshape(local.concat([local.reshape(value, (ours.size,)), nothing], 0), ours.shape)
