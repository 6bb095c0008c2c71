"""One rank's part in an agreed call, made once for each set of headers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from collectives.core.call import Call, Leaf, row_of
from collectives.core.dtypes import Array, Kind, kind_of
from collectives.core.errors import PluginError, RouteError
from collectives.core.numbers import PYTHON, Number
from collectives.core.reductions import ROUNDING
from collectives.core.rules import piece_shape, split_sizes
from collectives.core.specs import Tensor, TensorSpec
from collectives.core.weights import Weights
from collectives.engines.host.engine import host_bytes
from collectives.engines.host.staging import Allocation, Reader
from collectives.groups.algorithms.landing import Landing, Outlet
from collectives.groups.algorithms.streams import Stream
from collectives.groups.algorithms.whole import Whole, lay_out
from collectives.groups.gradients import Recording
from collectives.groups.handshake import frames
from collectives.groups.handshake.compare import agree
from collectives.groups.handshake.headers import Header
from collectives.groups.handshake.offers import Given
from collectives.groups.handshake.scalars import Tally
from collectives.plugins.engine import Declined
from collectives.plugins.registry import registry
from collectives.plugins.transport import Link, LinkRunner
from collectives.runtime.tracing import CallRecord

_NOTE_ROOM = 64  # enough for a weight and the number of a call


class Plan:
    """It runs in one of three ways: the link's `native` collective, `whole`, or as a stream."""

    def __init__(
        self,
        link: Link,
        given: Given,
        texts: Sequence[bytes],
        headers: Sequence[Header],
        may_be_native: bool = True,
    ) -> None:
        self._link, self._backends = link, registry.wake().backends
        self.agreement = agreement = agree(headers)
        self.tally = Tally(agreement, headers, link.rank)
        call, rank, numbers = agreement.call, link.rank, set(self.tally.numbers)
        # The leaves that travel as bytes, which are all but the Python numbers.
        self._leaves = [index for index in range(len(call.leaves)) if index not in numbers]
        self._call = replace(call, leaves=tuple(call.leaves[index] for index in self._leaves))

        self._reads: list[int] = []
        if rank in agreement.senders:
            positions = agreement.positions[agreement.senders.index(rank)]
            self._reads = [positions[index] for index in self._leaves]
        self._sources = [given.offer.specs[position] for position in self._reads]
        dtypes = [leaf.dtype for leaf in self._call.leaves]
        self._read = Reader(self._backends, list(zip(self._sources, dtypes))).read

        self.landing = self._land(given) if rank in call.receivers and agreement.senders else None
        self._writes = [self.landing.places[index] for index in self._leaves if self.landing]
        self._targets = [self.landing.specs[place] for place in self._writes if self.landing]
        self._slots = Allocation(self._backends, self._targets).slots
        self._in_order = not numbers and self._writes == list(range(len(self._writes)))

        self.native, self._route, self._reason = self._choose_route(may_be_native)
        self.stamp = frames.stamp_for(texts, self.native is not None)
        self.opening = frames.opening(link, self.stamp, texts[rank])
        self.whole, self.end = self._lay_out(texts)
        if not self.native and not self.whole:
            self._stream = Stream(link, self._call, agreement.senders)
        # Whether a tensor that is both x and out can be read through the view that writes it.
        uncast = [spec.dtype for spec in self._sources] == dtypes
        self._reads_view = uncast and bool(self.whole or (self.landing and self.landing.in_place))
        self.recording = None
        if agreement.differentiable and self.landing:
            self.recording = Recording(self._backends, agreement, rank, self.landing, given)

    def _land(self, given: Given) -> Landing:
        call, rank = self.agreement.call, self._link.rank
        position, row = call.receivers.index(rank), row_of(call)
        arriving = [_arriving(leaf, position) for leaf in call.leaves]
        in_place = not row.splits and (row.combine == "fold" or row.senders == "one")
        return Landing(self._backends, given, self.agreement.outline, arriving, in_place)

    def _choose_route(self, may_be_native: bool) -> tuple[LinkRunner | None, str, str]:
        wanted, link = self.agreement.request.route, self._link
        if wanted == "emulated":
            return None, wanted, "route='emulated' was passed"
        devices = {device for leaf in self._call.leaves for device in leaf.devices} - {PYTHON}
        answer = self._ask_link() if may_be_native else Declined("another rank declined")
        if not isinstance(answer, Declined):
            return answer, "native", "the transport has a collective of its own"
        backends = sorted({device.backend for device in devices})
        if len(backends) > 1:
            reason = f"the ranks mix {' and '.join(backends)}"
        elif not all(device.on_host for device in devices) and link.size > 1:
            reason = f"the transport declined to keep the data on its devices: {answer.reason}"
        else:
            return None, "native", "the ranks' tensors are in host memory"
        if wanted == "native":
            raise RouteError(f"route='native' was passed, but {reason}.")
        return None, "emulated", reason

    def _ask_link(self) -> LinkRunner | Declined:
        call, rank = self._call, self._link.rank
        if not call.leaves or call.weighted or self.tally.numbers:
            return Declined("the call has weights, Python numbers or no tensors")
        for leaf in set(call.leaves):
            if PYTHON in leaf.devices or any(spec.dtype != leaf.dtype for spec in leaf.sources):
                return Declined("the call needs a cast")
            inexact = kind_of(leaf.dtype) in (Kind.FLOAT, Kind.COMPLEX) and leaf.op in ROUNDING
            if inexact and call.deterministic:
                return Declined("deterministic=True was passed")
        for leaf, target in zip(call.leaves, self._targets):
            if str(leaf.targets[call.receivers.index(rank)].device) != str(target.device):
                return Declined("a result lands on another device")
        return self._link.prepare(call)

    def _lay_out(self, texts: Sequence[bytes]) -> tuple[Whole | None, int]:
        """A `Whole` if the payloads fit in the frames, and where this rank's stops."""
        link, senders = self._link, self.agreement.senders
        start = frames.payload_start(link, texts[link.rank])
        layouts = [
            lay_out(self._call.leaves, source, frames.payload_start(link, texts[sender]))
            for source, sender in enumerate(senders)
        ]
        if self.native or any(layout[-1] + _NOTE_ROOM > link.frame_bytes for layout in layouts):
            return None, start
        end = layouts[senders.index(link.rank)][-1] if link.rank in senders else start
        return Whole(self._call, link.rank, senders, layouts), end

    def bind(self, given: Given) -> tuple[list[Tensor], Outlet | None]:
        """Make every check that is left, and read what this rank gives."""
        if self.recording:
            self.recording.check(given)
        landing, out = self.landing, given.out
        sources = list(map(given.tensors.__getitem__, self._reads))
        if self.native:
            return sources, landing.check(given) if landing else None
        view = None if out is None or not self._writes or not landing else landing.dense_view(out)
        if view is not None and out is given.x and self._reads_view:
            return [view], Outlet((out,), view)
        sources = self._read(sources)
        # A whole payload is copied before anything is written, so then `out` may overlap it.
        if view is not None and (self.whole or not _overlaps(view, sources)):
            return sources, Outlet((out,), view)
        return sources, landing.check(given) if landing else None

    def move(
        self,
        shared: Sequence[Array],
        sources: list[Tensor],
        outlet: Outlet | None,
        weights: Weights | None,
        timeout: float | None,
    ) -> list[Tensor]:
        """The results of the leaves that travel as bytes."""
        direct = outlet and outlet.direct
        if direct and not self._in_order:
            direct = [direct[place] for place in self._writes]
        if self.native:
            results = list(self.native(sources, direct or [None] * len(self._writes), timeout))
            if len(results) != len(self._writes):
                raise PluginError(f"the link gave {len(results)} results for {len(self._writes)}.")
            return results
        if outlet and outlet.view is not None:
            slots, targets = [], [outlet.view]
        else:
            slots = self._slots(direct)
            targets = [array for array, _ in slots]
        if self.whole:
            self.whole.unpack(shared, targets, weights)
        else:
            self._stream.run(sources, targets, weights, timeout)
        return [finish() for _, finish in slots] if slots else []

    def arrange(self, moved: list[Tensor], numbers: Sequence[Number]) -> list[Tensor]:
        """All results, in this rank's order."""
        if self._in_order or self.landing is None:
            return moved
        results: list[Any] = [None] * len(self.landing.places)
        for place, result in zip(self._writes, moved):
            results[place] = result
        for index, number in zip(self.tally.numbers, numbers):
            place = self.landing.places[index]
            results[place] = self.landing.number(number, place)
        return results

    def sizes(self, given: Given) -> Any:
        """For each leaf of a join, the length of what came from each rank."""
        assert self.landing
        call, lengths = self.agreement.call, {}
        for place, leaf in zip(self.landing.places, call.leaves):
            shapes = (piece_shape(leaf, sender, self._link.rank) for sender in range(call.members))
            lengths[place] = [shape[leaf.concat_dim or 0] for shape in shapes]
        return self.landing.build(given, [lengths[place] for place in sorted(lengths)])

    def record(self, given: Given, transport: str, seconds: float) -> CallRecord:
        call, rank = self.agreement.call, self._link.rank
        passed = sum(spec.nbytes for spec in given.offer.specs) if given.offer.gives else 0
        staged = 0 if self.native else host_bytes(self._sources + self._targets)
        received = 0
        if self.landing:
            received = sum(_received(call, leaf, rank) for leaf in call.leaves)
        how = self.agreement.request.operation, self._route, transport, self._reason
        return CallRecord(*how, passed, staged, seconds, received)


def _arriving(leaf: Leaf, position: int) -> TensorSpec:
    numbers = all(source.device is PYTHON for source in leaf.sources)
    device = PYTHON if numbers else next(s.device for s in leaf.sources if s.device is not PYTHON)
    return leaf.targets[position]._replace(device=device)


def _received(call: Call, leaf: Leaf, rank: int) -> int:
    """The bytes from other ranks, counting an all_reduce as a reduce_scatter and a gather."""
    if call.operation == "all_reduce":
        total = leaf.sources[0].size
        own = split_sizes(total, call.members)[rank]
        return ((call.members - 1) * own + total - own) * leaf.dtype.itemsize
    own_source = rank if row_of(call).senders != "one" else 0 if rank == call.root else None
    pieces = (piece_shape(leaf, s, rank) for s in call.senders_to(rank) if s != own_source)
    return sum(map(math.prod, pieces)) * leaf.dtype.itemsize


def _overlaps(view: Array, sources: list[Array]) -> bool:
    return bool(sources) and np.may_share_memory(view, sources[0])
