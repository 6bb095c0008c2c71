"""The planner of calls on ranks: from the agreed headers to this rank's plan."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

import numpy as np

from collectives.core.call import Call, Leaf, row_of
from collectives.core.dtypes import Array, Kind, kind_of
from collectives.core.errors import PluginError, RouteError
from collectives.core.numbers import PYTHON, stays_in_python
from collectives.core.reductions import ROUNDING
from collectives.core.rules import piece_shape, split_sizes
from collectives.core.specs import Tensor, TensorSpec, Tree
from collectives.engines.host.engine import host_bytes
from collectives.engines.host.staging import Allocation, Out, Reader
from collectives.groups.algorithms.eager import EagerProtocol
from collectives.groups.algorithms.select import Algorithm, streamed
from collectives.groups.communicator import Communicator
from collectives.groups.gradients import RankGradients
from collectives.groups.handshake.compare import Agreement
from collectives.groups.handshake.descriptions import Description
from collectives.groups.handshake.protocol import RankPlan
from collectives.groups.results import Results
from collectives.plugins.engine import Declined
from collectives.plugins.registry import registry
from collectives.plugins.transport import LinkRunner
from collectives.runtime.invocation import Invocation
from collectives.runtime.outputs import OutputLayout, result_checks
from collectives.runtime.plan import Check, Explanation, Instructions, Plan, Run, Step


def plan_call(
    communicator: Communicator,
    invocation: Invocation,
    description: Description,
    agreement: Agreement,
    spans: Sequence[range],
    may_be_native: bool,
) -> RankPlan:
    """The payload goes by the link's own collective, in the frames, or by a streaming algorithm."""
    link, backends, whole = communicator.link, registry.wake().backends, agreement.call
    rank, wanted = link.rank, description.algorithm
    results = _results(invocation, description, agreement, rank)
    # Python numbers travel in the handshake, and all other leaves as the payload.
    numbers = [index for index, leaf in enumerate(whole.leaves) if stays_in_python(leaf)]
    payload = sorted(set(range(len(whole.leaves))) - set(numbers))
    call = replace(whole, leaves=tuple(whole.leaves[index] for index in payload))
    positions = agreement.positions[agreement.senders.index(rank)] if description.gives else ()
    reads = [positions[index] for index in payload if positions]
    writes = [results.places[index] for index in payload if results.places]
    outputs = results.layout
    sources, targets = [invocation.specs[i] for i in reads], [outputs.targets[i] for i in writes]

    if wanted != "auto":
        native: LinkRunner | Declined = Declined(f"the algorithm '{wanted}' was asked for")
    elif agreement.request.route == "emulated" or not may_be_native:
        native = Declined("another rank declined")
    else:
        native = _ask_link(communicator, call, bool(numbers), targets)
    route, reason = _route(agreement.request.route, call, native)
    planned, crossing = RankPlan(None, spans[rank].start), 0
    read: Callable[[Invocation], Sequence[Tensor]]
    if isinstance(native, Declined):
        eager, crossing = EagerProtocol(call, rank, spans), host_bytes(sources + targets)
        algorithm: Algorithm
        if eager.fits and (wanted in ("auto", "eager") or not payload):
            name, algorithm = "eager", eager.run
            planned = RankPlan(None, eager.end, None if invocation.options.explain else eager.pack)
        else:
            name, algorithm = streamed(link, call, wanted)
        move = partial(_through_host, Allocation(backends, targets), algorithm)
        # The eager protocol copies its payload before anything is written.
        read = _Staging(results, call, rank, sources, reads, name == "eager").read
    else:
        name, move = communicator.transport, partial(_on_link, native, len(writes))
        planned = planned._replace(native=True)
        read = lambda its: [its.tensors[i] for i in reads]  # noqa: E731

    instructions = Instructions(backends, len(reads), outputs.targets)
    if payload or not numbers:
        step = Step(whole.operation, communicator.transport, f"{name}, {_summary(call)}", crossing)
        instructions.add(
            step, move, instructions.sources, [instructions.results[i] for i in writes]
        )
    if numbers:
        places = [results.places[index] for index in numbers if results.places]
        step = Step(whole.operation, communicator.transport, "eager, Python numbers")
        instructions.add(
            step, _numbers(results, places), (), [instructions.results[i] for i in places]
        )

    checks: list[Check] = [*result_checks(backends, outputs.targets)]
    backward = None
    if agreement.differentiable and results.places and invocation.options.recorded is None:
        gradients = RankGradients(communicator, agreement, results, invocation, description.gives)
        backward, checks = gradients.backward, [gradients.check, *checks]
    owners = {device.backend for leaf in call.leaves for device in leaf.devices} - {PYTHON.backend}
    how = owners.pop() if len(owners) == 1 else None, communicator.transport, reason
    explanation = Explanation(whole.operation, route, *how, instructions.steps, name)
    passed = sum(spec.nbytes for spec in outputs.sources)
    received = sum(_received(whole, leaf, rank) for leaf in whole.leaves) if results.places else 0
    plan = Plan(
        instructions.joined(), outputs, explanation, backward, checks, read, passed, received
    )
    return planned._replace(plan=plan, sizes=partial(_sizes, whole, rank, results))


def _results(
    invocation: Invocation, description: Description, agreement: Agreement, rank: int
) -> Results:
    call, row = agreement.call, row_of(agreement.call)
    if rank not in call.receivers:
        return Results(invocation, description, None, None, (), in_place=False)
    position = call.receivers.index(rank)
    # Whatever its own framework, a rank gets a number only for a leaf that is numbers on all.
    arriving = [
        leaf.targets[position]._replace(
            device=next((s.device for s in leaf.sources if s.device is not PYTHON), PYTHON)
        )
        for leaf in call.leaves
    ]
    in_place = not row.splits and (row.combine == "fold" or row.senders == "one")
    return Results(invocation, description, agreement.treespec, arriving, agreement.weak, in_place)


def _ask_link(
    communicator: Communicator, call: Call, has_numbers: bool, targets: Sequence[TensorSpec]
) -> LinkRunner | Declined:
    if not call.leaves or call.weighted or has_numbers:
        return Declined("the call has weights, Python numbers or no tensors")
    for leaf in set(call.leaves):
        if PYTHON in leaf.devices or any(spec.dtype != leaf.dtype for spec in leaf.sources):
            return Declined("the call needs a cast")
        inexact = kind_of(leaf.dtype) in (Kind.FLOAT, Kind.COMPLEX) and leaf.op in ROUNDING
        if inexact and call.deterministic:
            return Declined("deterministic=True was passed")
    for leaf, target in zip(call.leaves, targets):
        position = call.receivers.index(communicator.link.rank)
        if str(leaf.targets[position].device) != str(target.device):
            return Declined("a result lands on another device")
    return communicator.link.prepare(call)


def _route(wanted: str, call: Call, native: LinkRunner | Declined) -> tuple[str, str]:
    """The route that the call takes, and why."""
    if wanted == "emulated":
        return wanted, "route='emulated' was passed"
    if not isinstance(native, Declined):
        return "native", "the transport has a collective of its own"
    devices = {device for leaf in call.leaves for device in leaf.devices} - {PYTHON}
    backends = sorted({device.backend for device in devices})
    if len(backends) > 1:
        reason = f"the ranks mix {' and '.join(backends)}"
    elif not all(device.on_host for device in devices) and call.members > 1:
        reason = f"the transport declined to keep the data on its devices: {native.reason}"
    else:
        return "native", "the ranks' tensors are in host memory"
    if wanted == "native":
        raise RouteError(f"route='native' was passed, but {reason}.")
    return "emulated", reason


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


def _on_link(
    runner: LinkRunner, count: int, tensors: Sequence[Tensor], out: Out, invocation: Invocation
) -> list[Tensor]:
    results = list(runner(tensors, out or [None] * count, invocation.timeout))
    if len(results) != count:
        raise PluginError(f"the link gave {len(results)} results for {count}.")
    return results


def _numbers(results: Results, places: list[int]) -> Run:
    def run(tensors: Sequence[Tensor], out: Out, invocation: Invocation) -> list[Tensor]:
        invocation.finished = True  # the link is done with, whatever a conversion may raise
        return list(map(results.number, invocation.numbers, places))

    return run


def _summary(call: Call) -> str:
    if len(call.leaves) != 1:
        return f"{len(call.leaves)} leaves"
    leaf = call.leaf
    return f"{leaf.op or ''} {leaf.dtype}{list(leaf.sources[0].shape)}".strip()


def _sizes(call: Call, rank: int, results: Results, invocation: Invocation) -> Tree:
    """For each leaf of a concatenation, the length of what came from each rank."""
    lengths, layout = {}, results.layout
    for place, leaf in zip(results.places, call.leaves):
        shapes = (piece_shape(leaf, sender, rank) for sender in range(call.members))
        lengths[place] = [shape[leaf.concat_dim or 0] for shape in shapes]
    forest = layout.forest_of(invocation) if layout.forest_of else None
    return layout.assemble([lengths[place] for place in sorted(lengths)], forest)


def _received(call: Call, leaf: Leaf, rank: int) -> int:
    """The bytes from other ranks, counting an all_reduce as a reduce_scatter and a gather."""
    if call.operation == "all_reduce":
        total = leaf.sources[0].size
        own = split_sizes(total, call.members)[rank]
        return ((call.members - 1) * own + total - own) * leaf.dtype.itemsize
    own_source = rank if row_of(call).senders != "one" else 0 if rank == call.root else None
    pieces = (piece_shape(leaf, s, rank) for s in call.senders_to(rank) if s != own_source)
    return sum(map(math.prod, pieces)) * leaf.dtype.itemsize
