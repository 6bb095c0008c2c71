"""A ragged exchange between positions, as a call of its own: its plan, and its backward pass."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from collectives.core.dtypes import Array
from collectives.core.errors import GradientError, UnsupportedError
from collectives.core.exchange import Exchange, Piece, Transfer, volume
from collectives.core.reductions import ReduceOp
from collectives.core.request import Request
from collectives.core.specs import Device, Specs, Tensor, TensorSpec
from collectives.core.weights import Weights
from collectives.engines.host.engine import host_bytes
from collectives.engines.host.staging import Allocation, Out, Reader
from collectives.groups.algorithms.all_to_all_v import AllToAllV, round_share
from collectives.plugins.backend import Backend
from collectives.plugins.registry import registry
from collectives.runtime.autograd import Backward
from collectives.runtime.buckets import offsets
from collectives.runtime.cache import BoundedCache
from collectives.runtime.invocation import CallOptions, Invocation, describe
from collectives.runtime.local_exchange import LocalExchange
from collectives.runtime.outputs import OutputLayout
from collectives.runtime.plan import Explanation, Instructions, Plan, Step
from collectives.runtime.runner import run
from collectives.sharding.assembly import Assembly, Part
from collectives.sharding.device_exchange import DeviceExchange, first_accelerator, stays_on
from collectives.sharding.participants import Participants, errors_reach

# A piece is packed this much at a time, which bounds memory and stays in cache.
PIECE_BYTES = 1 << 20

_OPTIONS = CallOptions(Request("exchange"))
_REASON = "pieces go straight from holders to targets"
_STAGED = "not every rank has its shards of a tensor on one accelerator"


class RaggedExchange:
    """The part of rank `here` in some exchanges. Shards are listed exchange by exchange.

    `peers` is None if no piece leaves any rank. A `traced` one appears in traces.
    """

    def __init__(
        self, exchanges: Sequence[Exchange], here: int, peers: Participants | None, traced: bool
    ) -> None:
        self._exchanges, self._here, self._peers, self._traced = exchanges, here, peers, traced
        self._sources = spans([each.source_ranks.count(here) for each in exchanges])
        self._targets = spans([each.target_ranks.count(here) for each in exchanges])
        self._plans: BoundedCache[Plan] = BoundedCache(entries=8)

    def call(
        self,
        tensors: Sequence[Tensor],
        devices: tuple[Device, ...],
        out: Out,
        title: str,
        needs: str,
    ) -> list[Tensor]:
        """The targets, on `devices`. The handshake compares the ranks' `title` and `needs`.

        The entries of `out` have been checked, and may be written at once.
        """
        with errors_reach(self._peers):
            invocation = Invocation(_OPTIONS, describe(tensors, "shard {}".format, trees=False))
        kept = self._kept_on_devices(invocation.specs, devices, title, needs)
        with errors_reach(self._peers):
            key = invocation.specs, devices, kept, registry.catalog
            if (plan := self._plans.get(key)) is None:
                self._plans.put(key, plan := self._plan(invocation.specs, devices, kept))
        plan.bind(invocation)
        invocation.direct, invocation.title = out, (title, needs)
        if plan.backward and self._peers:
            invocation.sequence = self._peers.communicator.count("exchange")
        results: list[Tensor] = run(plan, invocation)
        return results

    def _kept_on_devices(
        self, sources: Specs, devices: Sequence[Device], title: str, needs: str
    ) -> tuple[bool, ...]:
        """For each exchange, whether all ranks can keep it on one accelerator each."""
        if not (self._peers and self._peers.communicator.on_devices):
            return (False,) * len(self._exchanges)
        home = first_accelerator(sources, devices)
        votes = [
            stays_on(home, exchange, [sources[i] for i in reads], [devices[i] for i in writes])
            for exchange, reads, writes in zip(self._exchanges, self._sources, self._targets)
        ]
        return self._peers.vote(votes, title, needs)

    def _plan(self, sources: Specs, devices: Sequence[Device], kept: Sequence[bool]) -> Plan:
        backends = registry.catalog.backends
        shapes = [
            (each.targets[position], each.dtype)
            for each in self._exchanges
            for position in _held(each.target_ranks, self._here)
        ]
        targets = tuple(TensorSpec(*shape, device) for shape, device in zip(shapes, devices))
        instructions = Instructions(backends, len(sources), targets)
        for kind in dict.fromkeys(DeviceExchange if each else _Work for each in kept):
            chosen = [k for k, each in enumerate(kept) if each == (kind is DeviceExchange)]
            reads = [i for k in chosen for i in self._sources[k]]
            writes = [i for k in chosen for i in self._targets[k]]
            specs = tuple(sources[i] for i in reads), tuple(targets[i] for i in writes)
            work = kind(
                backends, [self._exchanges[k] for k in chosen], self._here, self._peers, *specs
            )
            step = Step("exchange", work.engine, _REASON, work.host_bytes)
            instructions.add(step, work.run, reads, [instructions.results[i] for i in writes])
            if self._peers:
                self._peers.communicator.note_staging("a move", work.host_bytes, _STAGED)
        outputs = OutputLayout(backends, sources, targets, (), len(targets), range(len(targets)))
        mixed = len({spec.device.backend for spec in sources + targets}) > 1
        steps, algorithm = instructions.steps, "all_to_all_v" if self._peers else None
        how = None, "+".join(step.engine for step in steps), _REASON, steps, algorithm
        explanation = Explanation("exchange", "emulated" if mixed else "native", *how)
        traced = explanation if self._traced else None
        return Plan(instructions.joined(), outputs, traced, self._backward(sources))

    def _backward(self, specs: Specs) -> Backward | None:
        """The same pieces go the other way."""
        sources = enumerate(self._sources)
        recorded = [k for k, span in sources if any(specs[i].needs_gradient for i in span)]
        if not recorded:
            return None
        exchanges = [self._exchanges[k] for k in recorded]
        for op in {each.op for each in exchanges} - {None, ReduceOp.SUM, ReduceOp.MEAN}:
            raise GradientError(
                f"a Partial {op} has no gradient where a rank holds several of its terms, but "
                "not all. Detach it, or give each rank one position."
            )
        inputs = [i for k in recorded for i in self._sources[k]]
        backend = registry.catalog.backends[specs[inputs[0]].device.backend]
        local, homes = backend.local, tuple(specs[i].device for i in inputs)
        if backend.autograd is None or local is None:
            raise GradientError(f"the gradients of {backend.name} cannot flow here. Detach.")
        transposed = [each.transposed() for each in exchanges]
        adjoint = RaggedExchange(transposed, self._here, self._peers, traced=False)
        terms = [
            len(each.transfers[0].sources) if each.op is ReduceOp.MEAN and each.transfers else 0
            for k, each in zip(recorded, exchanges)
            for _ in self._sources[k]
        ]

        def backward(
            gradients: list[Tensor], saved: list[Tensor], weights: Weights | None, number: int
        ) -> list[Tensor | None]:
            again = any(registry.describe(each).needs_gradient for each in gradients)
            title = f"the backward pass of exchange {number}"
            sums = adjoint.call(gradients, homes, None, title, "a gradient" * again)
            return [local.divide(x, count) if count else x for x, count in zip(sums, terms)]

        outputs = [i for k in recorded for i in self._targets[k]]
        return Backward(backend.autograd, inputs, outputs, backward)


class _Work:
    """The instruction for exchanges whose pieces cross between ranks in host memory.

    A target whose pieces are all on devices of its backend here is assembled on its device. The
    others are made in host memory.
    """

    def __init__(
        self,
        backends: Mapping[str, Backend],
        exchanges: Sequence[Exchange],
        here: int,
        peers: Participants | None,
        sources: Specs,
        targets: Specs,
    ) -> None:
        self._peers, self._first_target = peers, len(sources)
        self._assemblies: dict[int, Assembly] = {}
        self._fills: list[tuple[int, Array]] = []
        source_numbers, target_numbers = iter(range(len(sources))), iter(range(len(targets)))
        on_host = []
        for exchange in exchanges:
            held = dict(zip(_held(exchange.source_ranks, here), source_numbers))
            parts, assembled = _parts_by_target(exchange), set()
            for position, number in zip(_held(exchange.target_ranks, here), target_numbers):
                spec, its = targets[number], parts[position]
                if assembly := _assembly(backends, exchange, spec, its, held, sources):
                    self._assemblies[number] = assembly
                    assembled.add(position)
                elif exchange.fill is not None and sum(volume(box) for box, _ in its) < spec.size:
                    self._fills.append((len(sources) + number, exchange.fill))
            on_host.append(_without(exchange, assembled))
        self._exchange = local = LocalExchange(on_host, here)

        transfers = (transfer for each in local.copies for transfer in each.transfers)
        used = [*local.sends.values(), *(transfer.sources for transfer in transfers)]
        self._read = sorted({i for pieces in used for i, _ in pieces if i < len(sources)})
        self._written = [i for i in range(len(targets)) if i not in self._assemblies]
        read, written = [sources[i] for i in self._read], [targets[i] for i in self._written]
        if any(spec.traced for spec in read):
            raise UnsupportedError(
                "a shard is a tracer, as under jit or grad, so it has no values to give to another "
                "rank or framework. Make the call outside the transformation."
            )
        self._reader = Reader(backends, [(spec, spec.dtype) for spec in read])
        self._allocation, self._count = Allocation(backends, written), len(targets)
        self.host_bytes = host_bytes(read + written)
        self.engine = "device" if self._assemblies and not self._written else "host"
        if peers:
            link = peers.communicator.link
            self._all_to_all_v = AllToAllV(
                link, local, round_share(link, splits=True), peers.ranks, PIECE_BYTES
            )

    def run(self, tensors: Sequence[Tensor], out: Out, invocation: Invocation) -> list[Tensor]:
        first = self._first_target
        arrays: list[Tensor] = [None] * (first + self._count)
        with errors_reach(self._peers):  # a device may fail, or be out of memory
            for i, array in zip(self._read, self._reader.read([tensors[i] for i in self._read])):
                arrays[i] = array
            slots = self._allocation.slots(out and [out[i] for i in self._written])
            arrays += self._exchange.scratch()
        for i, (array, _) in zip(self._written, slots):
            arrays[first + i] = array
        for i, fill in self._fills:
            arrays[i][...] = fill
        if self._peers:
            self._peers.exchange(self._all_to_all_v, arrays, *invocation.title)
        self._exchange.copy(arrays)
        results = {number: finish() for number, (_, finish) in zip(self._written, slots)}
        results |= {number: each.build(tensors) for number, each in self._assemblies.items()}
        return [results[number] for number in range(self._count)]


def _assembly(
    backends: Mapping[str, Backend],
    exchange: Exchange,
    spec: TensorSpec,
    parts: list[Part],
    held: dict[int, int],
    sources: Specs,
) -> Assembly | None:
    """For a target that is best made on its own device. `held` numbers the sources here."""
    local = backends[spec.device.backend].local
    used = {piece.array for _, pieces in parts for piece in pieces}
    if local is None or not used <= held.keys():
        return None
    specs = [spec, *(sources[held[position]] for position in used)]
    if any(each.device.backend != spec.device.backend for each in specs):
        return None
    if not all(map(local.handles, specs)):
        return None
    if all(each.device.on_host and not each.traced for each in specs):
        return None
    if exchange.op and not (exchange.op is ReduceOp.SUM and local.computes(spec.dtype)):
        return None
    parts = [(box, tuple(Piece(held[at], its) for at, its in pieces)) for box, pieces in parts]
    return Assembly(local, spec, parts, exchange.fill)


def _parts_by_target(exchange: Exchange) -> dict[int, list[Part]]:
    parts = defaultdict(list)
    for transfer in exchange.transfers:
        for piece in transfer.targets:
            parts[piece.array].append((piece.box, transfer.sources))
    return parts


def _without(exchange: Exchange, positions: set[int]) -> Exchange:
    """The exchange, but for what goes to these targets."""
    transfers = tuple(
        Transfer(sources, tuple(piece for piece in targets if piece.array not in positions))
        for sources, targets in exchange.transfers
    )
    return exchange._replace(transfers=transfers)


def _held(ranks: Sequence[int], here: int) -> list[int]:
    return [position for position, rank in enumerate(ranks) if rank == here]


def spans(counts: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(offsets(counts))]
