"""One rank's part in some routes: what it sends, receives and copies, and by which means."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from collectives.core.dtypes import Array, DType
from collectives.core.errors import UnsupportedError
from collectives.core.exchange import Exchange, Piece, Transfer
from collectives.core.reductions import ReduceOp
from collectives.core.specs import Device, Shape, Tensor, TensorSpec
from collectives.engines.host.engine import host_bytes
from collectives.engines.host.program import Program
from collectives.engines.host.staging import Allocation, Reader
from collectives.plugins.backend import Backend
from collectives.sharding.assembly import Assembly, Part
from collectives.sharding.layout import extents, volume
from collectives.sharding.lowering import Route
from collectives.sharding.participants import Participants, refusals

View = tuple[int, tuple[Any, ...]]  # an array's number, and an index into it


class _Landing(NamedTuple):
    """Where a received piece goes: straight into a target, unless it is one term of a fold."""

    shape: Shape
    dtype: DType
    target: View | None


class Itinerary:
    """Sources and targets are those of this rank, route by route, in the order of positions."""

    def __init__(
        self,
        backends: Mapping[str, Backend],
        routes: Sequence[Route],
        here: int,
        sources: Sequence[TensorSpec],
        devices: Sequence[Device],
    ) -> None:
        self._backends, self._here, self.sources = backends, here, sources
        self._targets: list[TensorSpec] = []
        self._assemblies: dict[int, Assembly] = {}
        self._fills: list[tuple[int, Array]] = []
        self._sends: dict[int, list[View]] = defaultdict(list)
        self._receives: dict[int, list[int]] = defaultdict(list)
        self._landings: list[_Landing] = []
        # Inputs are numbered with the sources first, and the landings after them.
        self._copies: list[tuple[Exchange, list[int], list[int]]] = []
        first_source = 0
        for route in routes:
            held = [i for i, rank in enumerate(route.source_ranks) if rank == here]
            numbers = {position: first_source + k for k, position in enumerate(held)}
            self._add(route, numbers, devices)
            first_source += len(held)
        self._prepare()

    def _add(self, route: Route, sources: dict[int, int], devices: Sequence[Device]) -> None:
        exchange, parts = route.exchange, defaultdict(list)
        for transfer in exchange.transfers:
            for piece in transfer.targets:
                parts[piece.array].append((piece.box, transfer.sources))
        on_host: dict[int, int] = {}
        for position, rank in enumerate(route.target_ranks):
            if rank != self._here:
                continue
            number, its = len(self._targets), parts[position]
            spec = TensorSpec(exchange.targets[position], exchange.dtype, devices[number])
            self._targets.append(spec)
            if assembly := self._assembly(route, spec, its, sources):
                self._assemblies[number] = assembly
                continue
            on_host[position] = number
            if route.fill is not None and sum(volume(box) for box, _ in its) < spec.size:
                self._fills.append((number, route.fill))
        copies = [self._copy(route, each, sources, on_host) for each in exchange.transfers]
        self._add_copies(exchange, [each for each in copies if each.targets])

    def _assembly(
        self, route: Route, spec: TensorSpec, parts: list[Part], sources: dict[int, int]
    ) -> Assembly | None:
        """For a target that is best made on its own device."""
        local = self._backends[spec.device.backend].local
        used = {piece.array for _, pieces in parts for piece in pieces}
        if local is None or not used <= sources.keys():
            return None
        specs = [spec, *(self.sources[sources[position]] for position in used)]
        if any(each.device.backend != spec.device.backend for each in specs):
            return None
        if all(each.device.on_host and not each.traced for each in specs):
            return None
        op = route.exchange.op
        if op is not None and not (op is ReduceOp.SUM and local.computes(spec.dtype)):
            return None
        parts = [
            (box, tuple(Piece(sources[piece.array], piece.box) for piece in pieces))
            for box, pieces in parts
        ]
        return Assembly(local, spec, parts, route.fill)

    def _copy(
        self, route: Route, transfer: Transfer, sources: dict[int, int], targets: dict[int, int]
    ) -> Transfer:
        """Note what is sent and received of a transfer, and return what is left to do here."""
        receivers = dict.fromkeys(route.target_ranks[piece.array] for piece in transfer.targets)
        ours = [Piece(targets[at], box) for at, box in transfer.targets if at in targets]
        inputs, receiving = [], bool(ours)
        for position, box in transfer.sources:
            if position in sources:
                inputs.append(Piece(sources[position], box))
                for rank in receivers.keys() - {self._here}:
                    self._sends[rank].append(_view(inputs[-1]))
            elif receiving:
                direct = _view(ours.pop()) if len(transfer.sources) == 1 else None
                self._receives[route.source_ranks[position]].append(len(self._landings))
                whole = tuple((0, length) for length in extents(box))
                inputs.append(Piece(len(self.sources) + len(self._landings), whole))
                self._landings.append(_Landing(extents(box), route.exchange.dtype, direct))
        return Transfer(tuple(inputs), tuple(ours))

    def _add_copies(self, exchange: Exchange, transfers: list[Transfer]) -> None:
        if not transfers:
            return
        inputs: dict[int, int] = {}
        outputs: dict[int, int] = {}
        renumbered = tuple(
            Transfer(_renumbered(each.sources, inputs), _renumbered(each.targets, outputs))
            for each in transfers
        )
        held = len(self.sources)
        exchange = exchange._replace(
            sources=tuple(
                (self.sources[i] if i < held else self._landings[i - held]).shape for i in inputs
            ),
            targets=tuple(self._targets[i].shape for i in outputs),
            transfers=renumbered,
        )
        self._copies.append((exchange, [*inputs], [*outputs]))

    def _prepare(self) -> None:
        self._inputs = [i for _, inputs, _ in self._copies for i in inputs]
        self._outputs = [i for _, _, outputs in self._copies for i in outputs]
        sent = (number for views in self._sends.values() for number, _ in views)
        self._read = sorted({*sent, *(i for i in self._inputs if i < len(self.sources))})
        self._written = [i for i in range(len(self._targets)) if i not in self._assemblies]
        read = [self.sources[i] for i in self._read]
        written = [self._targets[i] for i in self._written]
        if any(spec.traced for spec in read):
            raise UnsupportedError(
                "a shard is a tracer, as under jit or grad, so it has no values to give to another "
                "rank or framework. Make the call outside the transformation."
            )
        self._reader = Reader(self._backends, [(spec, spec.dtype) for spec in read])
        self._allocation = Allocation(self._backends, written)
        self._program = Program([exchange for exchange, _, _ in self._copies])
        self.host_bytes = host_bytes(read + written)
        self.engine = "device" if self._assemblies and not self._written else "host"
        self.mixed = len({spec.device.backend for spec in (*self.sources, *self._targets)}) > 1

    def run(
        self,
        tensors: Sequence[Tensor],
        out: Sequence[Tensor | None] | None,
        team: Participants | None,
    ) -> list[Tensor]:
        """The targets, which are entries of `out` wherever these could be written directly."""
        with refusals(team):  # a device may fail, or be out of memory
            arrays = dict(zip(self._read, self._reader.read([tensors[i] for i in self._read])))
            slots = self._allocation.slots(out and [out[i] for i in self._written])
        targets = {number: array for number, (array, _) in zip(self._written, slots)}
        for number, fill in self._fills:
            targets[number][...] = fill
        if team is not None:
            landings = [
                np.empty(shape, dtype) if view is None else targets[view[0]][view[1]]
                for shape, dtype, view in self._landings
            ]
            team.trade(
                {to: [arrays[i][at] for i, at in views] for to, views in self._sends.items()},
                {by: [landings[i] for i in numbers] for by, numbers in self._receives.items()},
            )
            arrays.update(enumerate(landings, len(self.sources)))
        if self._copies:
            inputs = [arrays[i] for i in self._inputs]
            self._program.run(inputs, [targets[i] for i in self._outputs])
        results = {number: finish() for number, (_, finish) in zip(self._written, slots)}
        results |= {number: each.build(tensors) for number, each in self._assemblies.items()}
        return [results[number] for number in range(len(self._targets))]


def _view(piece: Piece) -> View:
    return piece.array, (*piece.slices, ...)


def _renumbered(pieces: Sequence[Piece], numbers: dict[int, int]) -> tuple[Piece, ...]:
    return tuple(Piece(numbers.setdefault(array, len(numbers)), box) for array, box in pieces)
