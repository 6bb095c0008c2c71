"""The route of a call's leaves that cross the link in host memory. They all go together."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter

import numpy as np

from collectives.core.call import Call, needs_cast, why_raw
from collectives.core.dtypes import Array, Kind, kind_of
from collectives.core.numbers import PYTHON
from collectives.core.reductions import ROUNDING
from collectives.core.specs import Tensor, TensorSpec
from collectives.engines.host.engine import host_bytes
from collectives.engines.host.staging import Allocation, Out, Reader
from collectives.groups.algorithms.eager import EagerProtocol
from collectives.groups.algorithms.select import Algorithm, streamed
from collectives.groups.handshake.protocol import RankPlan
from collectives.groups.on_devices import on_link, summary
from collectives.groups.results import Results
from collectives.plugins.engine import Declined
from collectives.plugins.transport import Link, LinkRunner
from collectives.runtime.invocation import Invocation
from collectives.runtime.outputs import OutputLayout
from collectives.runtime.plan import Instructions, Run, Step


class HostRoute:
    """The link's own collective if it has one, or else the frames, or else a streaming algorithm.

    `reads` has the places of the leaves that this rank gives, and `writes` of those that it gets.
    `refusal`, unless empty, is why the link is not asked.
    """

    def __init__(
        self,
        link: Link,
        call: Call,
        results: Results,
        reads: list[int],
        writes: list[int],
        refusal: str,
    ) -> None:
        self._link, self._call, self._results = link, call, results
        self._reads, self._writes = reads, writes
        self._targets = [results.layout.targets[place] for place in writes]
        self.native = Declined(refusal) if refusal else _ask_link(link, call, self._targets)
        self.read: Callable[[Invocation], Sequence[Tensor]] = partial(tensors_at, reads)
        self.algorithm = ""
        self.staged_bytes = 0

    def write(
        self,
        instructions: Instructions,
        invocation: Invocation,
        transport: str,
        wanted: str,
        spans: Sequence[range],
    ) -> RankPlan:
        """Add the instruction for the algorithm `wanted`. Returns what the frame is to carry."""
        link, call, targets = self._link, self._call, self._targets
        planned = RankPlan(None, spans[link.rank].start)
        move: Run
        if isinstance(self.native, Declined):
            sources = [invocation.specs[place] for place in self._reads]
            eager = EagerProtocol(call, link.rank, spans)
            algorithm: Algorithm
            if eager.fits and (wanted in ("auto", "eager") or not call.leaves):
                self.algorithm, algorithm = "eager", eager.run
                pack = None if invocation.options.explain else eager.pack
                planned = RankPlan(None, eager.end, pack)
            else:
                self.algorithm, algorithm = streamed(link, call, wanted)
            move = partial(
                _through_host, Allocation(self._results.layout.backends, targets), algorithm
            )
            copied = self.algorithm == "eager"  # before anything is written
            self.read = _Staging(self._results, call, link.rank, sources, self._reads, copied).read
            self.staged_bytes = host_bytes(sources + targets)
        else:
            self.algorithm, move = transport, partial(on_link, self.native, len(targets))
            planned = planned._replace(routes=b"host")
        detail = f"{self.algorithm}, {summary(call.leaves)}"
        instructions.add(
            Step(call.operation, transport, detail, self.staged_bytes),
            move,
            instructions.sources[: len(self._reads)],
            [instructions.results[place] for place in self._writes],
        )
        return planned


def tensors_at(places: list[int], invocation: Invocation) -> list[Tensor]:
    return [invocation.tensors[place] for place in places]


def _ask_link(link: Link, call: Call, targets: Sequence[TensorSpec]) -> LinkRunner | Declined:
    if not call.leaves or call.weighted:
        return Declined("the call has weights, or no tensors")
    for leaf in set(call.leaves):
        if PYTHON in leaf.devices or needs_cast(leaf) or why_raw(leaf):
            return Declined("the call needs a cast, or has a dtype that only the host moves")
        inexact = kind_of(leaf.dtype) in (Kind.FLOAT, Kind.COMPLEX) and leaf.op in ROUNDING
        if inexact and call.deterministic:
            return Declined("deterministic=True was passed")
    for leaf, target in zip(call.leaves, targets):
        if str(leaf.targets[call.receivers.index(link.rank)].device) != str(target.device):
            return Declined("a result lands on another device")
    return link.prepare(call)


class _Staging:
    """Reads the tensors at `reads` as host arrays, and takes the short path for a dense `out`."""

    def __init__(
        self,
        results: Results,
        call: Call,
        rank: int,
        specs: list[TensorSpec],
        reads: list[int],
        copied: bool,
    ) -> None:
        dtypes = [leaf.dtype for leaf in call.leaves]
        self._read = Reader(results.layout.backends, list(zip(specs, dtypes))).read
        self._reads, self._copied = reads, copied
        self._dense: OutputLayout | None = results.layout if results.one_out and dtypes else None
        uncast = [spec.dtype for spec in specs] == dtypes
        self._in_place = uncast and (copied or bool(results.layout.overwrites))
        self._own_part = None  # its offset in a gathered result, where FSDP keeps its input
        if uncast and self._dense and call.operation == "all_gather" and not call.leaf.concat_dim:
            self._own_part = (
                sum(spec.size for spec in call.leaf.sources[:rank]) * dtypes[0].itemsize
            )

    def read(self, invocation: Invocation) -> list[Array]:
        out, tensors = invocation.out, invocation.tensors
        view = self._dense.dense_view(out) if self._dense else None
        if view is not None and self._in_place and out is tensors[0]:
            invocation.view = view
            return [view]
        arrays = self._read(list(map(tensors.__getitem__, self._reads)))
        if view is not None and (
            self._copied
            or not (arrays and np.may_share_memory(view, arrays[0]))
            or (arrays[0].flags.c_contiguous and _offset(arrays[0], view) == self._own_part)
        ):
            invocation.view = view
        return arrays


def _offset(part: Array, whole: Array) -> int:
    return part.ctypes.data - whole.ctypes.data


def _through_host(
    allocation: Allocation,
    algorithm: Algorithm,
    sources: Sequence[Array],
    out: Out,
    invocation: Invocation,
) -> list[Tensor]:
    if invocation.view is not None:
        algorithm(sources, [invocation.view], invocation)
        return []
    slots = allocation.slots(out)
    algorithm(sources, list(map(itemgetter(0), slots)), invocation)
    return list(map(operator.call, map(itemgetter(1), slots)))
