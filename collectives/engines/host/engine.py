"""The `host` engine: members come to host memory, are combined in one pass, and go back."""

from collections.abc import Iterable, Mapping, Sequence

from collectives.core.call import Call
from collectives.core.dtypes import Array
from collectives.core.exchange import lower
from collectives.core.operations import OPERATIONS
from collectives.core.reductions import ReduceOp
from collectives.core.specs import Tensor, TensorSpec
from collectives.core.weights import Weights
from collectives.engines.host.program import Program
from collectives.engines.host.staging import Allocation, Out, Reader
from collectives.plugins.backend import Backend
from collectives.plugins.engine import OPTIONS, Engine, Runner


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
        sources = [(spec, leaf.dtype) for leaf in call.leaves for spec in leaf.sources]
        read = Reader(self._backends, sources).read
        deliver = delivery(self._backends, call)

        def run(
            tensors: Sequence[Tensor], out: Out = None, weights: Weights | None = None
        ) -> Sequence[Tensor]:
            return deliver(read(tensors), out, weights)

        return run


def program_for(call: Call) -> Program:
    exchanges = {leaf: lower(call, leaf) for leaf in set(call.leaves)}
    return Program([exchanges[leaf] for leaf in call.leaves], call.weighted)


def delivery(backends: Mapping[str, Backend], call: Call) -> Runner:
    """A runner for a call whose sources are host arrays already."""
    program = program_for(call)
    allocation = Allocation(backends, [spec for leaf in call.leaves for spec in leaf.targets])

    def deliver(
        arrays: list[Array], out: Out = None, weights: Weights | None = None
    ) -> list[Tensor]:
        slots = allocation.slots(out)
        program.run(arrays, [array for array, _ in slots], weights)
        return [finish() for _, finish in slots]

    return deliver


def host_bytes(specs: Iterable[TensorSpec]) -> int:
    """The bytes that are downloaded or uploaded when these tensors pass through the host."""
    return sum(spec.nbytes for spec in specs if not spec.device.on_host)
