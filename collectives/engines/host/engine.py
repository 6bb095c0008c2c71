"""The `host` engine: members come to host memory, are combined in one pass, and go back."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from collectives.core.call import Call
from collectives.core.dtypes import Array
from collectives.core.exchange import lower
from collectives.core.numbers import PYTHON
from collectives.core.operations import OPERATIONS
from collectives.core.reductions import ReduceOp
from collectives.core.specs import Tensor, TensorSpec
from collectives.core.weights import Weights
from collectives.engines.host.pool import array_maker
from collectives.engines.host.program import Program
from collectives.engines.host.staging import Allocation, Out, Reader
from collectives.plugins.backend import Backend
from collectives.plugins.engine import OPTIONS, Engine, Runner

_LEAVES_AT_ONCE = 32


class HostEngine(Engine):
    """Gives the reference's bits for any members. It alone may mix backends."""

    name = "host"
    priority = -20
    operations = frozenset(OPERATIONS)
    reductions = frozenset(ReduceOp)
    options = OPTIONS - {"traced"}

    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self._backends = backends

    def prepare(self, call: Call) -> Runner:
        # Downloads all start at once, and Python ints may fail to convert after a write.
        devices = {device for leaf in set(call.leaves) for device in leaf.devices}
        batchable = all(device.on_host and device is not PYTHON for device in devices)
        if batchable and len(call.leaves) > _LEAVES_AT_ONCE:
            return self._in_batches(call)
        sources = [(spec, leaf.dtype) for leaf in call.leaves for spec in leaf.sources]
        return delivery(self._backends, call, Reader(self._backends, sources).read)

    def _in_batches(self, call: Call) -> Runner:
        """Views of thousands of leaves, all alive at once, would keep Python's collector busy."""
        prepare = cache(lambda leaves: self.prepare(replace(call, leaves=leaves)))
        starts = range(0, len(call.leaves), _LEAVES_AT_ONCE)
        runners = [prepare(call.leaves[start : start + _LEAVES_AT_ONCE]) for start in starts]
        first = call.leaves[0]
        reads, writes = (_LEAVES_AT_ONCE * len(x) for x in (first.sources, first.targets))

        def run(
            tensors: Sequence[Tensor], out: Out = None, weights: Weights | None = None
        ) -> list[Tensor]:
            results: list[Tensor] = []
            for i, runner in enumerate(runners):
                its_out = out and out[i * writes : (i + 1) * writes]
                results += runner(tensors[i * reads : (i + 1) * reads], its_out, weights)
            return results

        return run


def program_for(call: Call) -> Program:
    exchanges = {leaf: lower(call, leaf) for leaf in set(call.leaves)}
    return Program([exchanges[leaf] for leaf in call.leaves], call.weighted)


def delivery(
    backends: Mapping[str, Backend],
    call: Call,
    read: Callable[[Sequence[Tensor]], list[Array]] = list,
) -> Runner:
    """A runner for a call whose sources are host arrays already, or once they are `read`."""
    run = program_for(call).run
    targets = [spec for leaf in call.leaves for spec in leaf.targets]
    allocation = Allocation(backends, targets)
    owners, devices = (
        [backends[spec.device.backend] for spec in targets],
        [t.device for t in targets],
    )
    plain = all(type(owner).allocator is Backend.allocator for owner in set(owners))
    makers = list(map(cache(array_maker), targets)) if plain else []
    from_hosts = [owner.from_host for owner in owners]

    def deliver(
        tensors: Sequence[Tensor], out: Out = None, weights: Weights | None = None
    ) -> list[Tensor]:
        arrays = read(tensors)
        if makers and out is None:  # a fifth quicker on small tensors
            results = list(map(operator.call, makers))
            run(arrays, results, weights)
            return list(map(operator.call, from_hosts, results, devices))
        slots = allocation.slots(out)
        run(arrays, [array for array, _ in slots], weights)
        return [finish() for _, finish in slots]

    return deliver


def host_bytes(specs: Iterable[TensorSpec]) -> int:
    """The bytes that are downloaded or uploaded when these tensors pass through the host."""
    return sum(spec.nbytes for spec in specs if not spec.device.on_host)
