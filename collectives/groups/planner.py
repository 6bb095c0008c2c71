"""The planner of calls on ranks: from the agreed headers to this rank's plan."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from collectives.core.call import Call, Leaf, row_of
from collectives.core.errors import RouteError
from collectives.core.numbers import PYTHON, stays_in_python
from collectives.core.rules import numbers_beside_tensors, piece_shape, split_sizes
from collectives.core.specs import Device, Tensor, TensorSpec, Tree
from collectives.engines.host.staging import Out
from collectives.groups.communicator import Communicator
from collectives.groups.gradients import RankGradients
from collectives.groups.handshake.compare import Agreement
from collectives.groups.handshake.descriptions import Description
from collectives.groups.handshake.protocol import RankPlan
from collectives.groups.on_devices import DeviceRoutes
from collectives.groups.on_host import HostRoute, tensors_at
from collectives.groups.results import Results
from collectives.plugins.engine import Declined
from collectives.plugins.registry import registry
from collectives.plugins.transport import LinkRunner
from collectives.runtime.invocation import Invocation
from collectives.runtime.outputs import result_checks
from collectives.runtime.plan import (
    Check,
    Explanation,
    Instructions,
    Plan,
    Run,
    Step,
    check_numbers,
)

_OWN = "the transport has a collective of its own"


def plan_call(
    communicator: Communicator,
    invocation: Invocation,
    description: Description,
    agreement: Agreement,
    spans: Sequence[range],
    may_be_native: bool,
) -> RankPlan:
    """Each leaf goes by the link's own collective, in the frames, or by a streaming algorithm."""
    link, backends, whole = communicator.link, registry.wake().backends, agreement.call
    rank, transport, wanted = link.rank, communicator.transport, agreement.request.route
    results = _results(invocation, description, agreement, rank)
    outputs = results.layout
    own = agreement.positions[agreement.senders.index(rank)] if description.gives else ()
    targets = [outputs.targets[place] for place in results.places]
    whole = _with_likely_targets(whole, rank, targets) if agreement.treespec else whole

    # Python numbers travel in the handshake, and all other leaves as the payload.
    numbers = [index for index, leaf in enumerate(whole.leaves) if stays_in_python(leaf)]
    payload = sorted(set(range(len(whole.leaves))) - set(numbers))
    refusal = _why_not_native(description.algorithm, wanted, may_be_native)
    off_host = [] if refusal else [i for i in payload if _is_off_host(whole.leaves[i])]
    devices = DeviceRoutes(link, transport, backends, whole, off_host)
    on_devices = [index for route in devices.routes for index in route.leaves]
    on_host = sorted(set(payload) - set(on_devices))

    call = replace(whole, leaves=tuple(whole.leaves[index] for index in on_host))
    reads, kept = ([own[index] for index in part if own] for part in (on_host, on_devices))
    writes = [results.places[index] for index in on_host if targets]
    instructions = Instructions(backends, len(reads + kept), outputs.targets)
    refusal = refusal or "; ".join(dict.fromkeys(devices.declined.values()))
    refusal = refusal or "some leaves stay on devices" * bool(on_devices)
    host = HostRoute(link, call, results, reads, writes, refusal)
    route, reason = _route(wanted, call, host.native, bool(on_devices))
    planned = RankPlan(None, spans[rank].start)
    if on_host or not (numbers or on_devices):
        planned = host.write(instructions, invocation, transport, description.algorithm, spans)
        if host.staged_bytes and wanted == "auto" and not invocation.options.explain:
            communicator.note_staging(whole.operation, host.staged_bytes, reason)
    read = host.read
    if on_devices:
        given = zip(instructions.sources[len(reads) :], (invocation.specs[i] for i in kept))
        got = zip((instructions.results[place] for place in results.places), targets)
        devices.write(instructions, dict(zip(on_devices, given)), dict(enumerate(got)))
        routes = repr([route[:2] for route in devices.routes]).encode()
        planned, read = planned._replace(routes=planned.routes + routes), partial(_then, read, kept)
    if numbers:
        places = [results.places[index] for index in numbers if results.places]
        step = Step(whole.operation, transport, "eager, Python numbers")
        instructions.add(
            step, _numbers(results, places), (), [instructions.results[i] for i in places]
        )

    checks = _checks(agreement, whole, results, own, rank)
    backward = None
    if agreement.differentiable and results.places and invocation.options.recorded is None:
        gradients = RankGradients(communicator, agreement, results, invocation, description.gives)
        backward, checks = gradients.backward, [gradients.check, *checks]
    owners = {device.backend for leaf in set(whole.leaves) for device in leaf.devices}
    owners.discard(PYTHON.backend)
    how = owners.pop() if len(owners) == 1 else None, transport, reason, instructions.steps
    names = [host.algorithm, *(route.algorithm for route in devices.routes)]
    name = "+".join(dict.fromkeys(filter(None, names))) or "eager"
    explanation = Explanation(whole.operation, route, *how, name)
    passed = sum(spec.nbytes for spec in outputs.sources)
    received = sum(_received(whole, leaf, rank) for leaf in whole.leaves) if results.places else 0
    plan = Plan(
        instructions.joined(), outputs, explanation, backward, checks, read, passed, received
    )
    return planned._replace(plan=plan, sizes=partial(_sizes, whole, rank, results))


def _why_not_native(algorithm: str, route: str, may_be_native: bool) -> str:
    if algorithm != "auto":
        return f"the algorithm '{algorithm}' was asked for"
    return "another rank declined" if route == "emulated" or not may_be_native else ""


def _checks(
    agreement: Agreement, call: Call, results: Results, own: Sequence[int], rank: int
) -> list[Check]:
    """What each run looks at: this rank's results, and its numbers that stand beside tensors."""
    checks: list[Check] = [*result_checks(results.layout.backends, results.layout.targets)]
    yielding = numbers_beside_tensors(agreement.request, call)
    if ours := [(own[i], to) for i, source, to in yielding if agreement.senders[source] == rank]:
        checks.append(partial(check_numbers, ours))
    return checks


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


def _with_likely_targets(call: Call, rank: int, targets: Sequence[TensorSpec]) -> Call:
    """A rank that gives nothing names one device for a whole tree, and the root names none.

    So take the root's results to lie as its leaves do, and host leaves to stay on the host.
    """
    if row_of(call).senders != "one" or not any(map(_is_off_host, call.leaves)):
        return call

    @cache
    def likely(leaf: Leaf, own: Device) -> Leaf:
        home, devices = leaf.sources[0].device, [spec.device for spec in leaf.targets]
        if home.on_host:
            devices = [to if to.on_host else home for to in devices]
            devices[rank] = own
        devices[call.root] = home
        moved = (spec._replace(device=to) for spec, to in zip(leaf.targets, devices))
        return leaf._replace(targets=tuple(moved))

    leaves = (likely(leaf, own.device) for leaf, own in zip(call.leaves, targets))
    return replace(call, leaves=tuple(leaves))


def _is_off_host(leaf: Leaf) -> bool:
    return not all(spec.device.on_host for spec in leaf.sources)


def _route(
    wanted: str, call: Call, native: LinkRunner | Declined, some_on_devices: bool
) -> tuple[str, str]:
    """The route, and why. `call` has the leaves that did not stay on devices."""
    if wanted == "emulated":
        return wanted, "route='emulated' was passed"
    if not isinstance(native, Declined):
        return "native", _OWN
    devices = {device for leaf in call.leaves for device in leaf.devices} - {PYTHON}
    backends = sorted({device.backend for device in devices})
    if len(backends) > 1:
        reason = f"the ranks mix {' and '.join(backends)}"
    elif not all(device.on_host for device in devices) and call.members > 1:
        reason = f"the transport declined to keep the data on its devices: {native.reason}"
    else:
        return "native", _OWN if some_on_devices else "the ranks' tensors are in host memory"
    if wanted == "native":
        raise RouteError(f"route='native' was passed, but {reason}.")
    return "emulated", reason


def _then(
    read: Callable[[Invocation], Sequence[Tensor]], places: list[int], invocation: Invocation
) -> list[Tensor]:
    return [*read(invocation), *tensors_at(places, invocation)]


def _numbers(results: Results, places: list[int]) -> Run:
    def run(tensors: Sequence[Tensor], out: Out, invocation: Invocation) -> list[Tensor]:
        invocation.finished = True  # the link is done with, whatever a conversion may raise
        return list(map(partial(results.number, invocation), invocation.numbers, places))

    return run


def _sizes(call: Call, rank: int, results: Results, invocation: Invocation) -> Tree:
    """For each leaf of a concatenation, the length of what came from each rank."""
    lengths, layout = {}, results.layout
    for place, leaf in zip(results.places, call.leaves):
        shapes = (piece_shape(leaf, sender, rank) for sender in range(call.members))
        dim = leaf.concat_dim
        lengths[place] = None if dim is None else [shape[dim] for shape in shapes]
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
