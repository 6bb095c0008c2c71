"""Keeps the leaves of a call on their accelerators, by the link's own collectives.

Each leaf is routed by itself. All ranks derive the same routes from the call, and confirm them in
the handshake.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from collectives.core.call import Call, Leaf, after_cast, needs_cast, row_of, senders_of, why_raw
from collectives.core.dtypes import Kind, kind_of
from collectives.core.errors import PluginError
from collectives.core.reductions import ROUNDING, ReduceOp
from collectives.core.request import Request
from collectives.core.rules import build_call
from collectives.core.specs import Specs, Tensor, TensorSpec
from collectives.engines.device import fold_terms, why_not_fold
from collectives.engines.host.engine import host_bytes
from collectives.engines.host.staging import Out
from collectives.lists.tensors import to_device
from collectives.plugins.backend import Backend
from collectives.plugins.engine import Declined
from collectives.plugins.local import Local
from collectives.plugins.transport import Link, LinkRunner
from collectives.runtime.buckets import Bucket, in_buckets
from collectives.runtime.invocation import Invocation
from collectives.runtime.plan import Instructions, Run, Step
from collectives.runtime.tracing import nested_calls

_MEAN = ReduceOp.MEAN


class Route(NamedTuple):
    """How one leaf, or one bucket of leaves, crosses the link."""

    leaves: list[int]
    algorithm: str
    run: Run
    bucket: Bucket | None = None


class DeviceRoutes:
    """The `routes` of the leaves at `indices` that the link takes, and why it `declined` others."""

    def __init__(
        self,
        link: Link,
        transport: str,
        backends: Mapping[str, Backend],
        call: Call,
        indices: Sequence[int],
    ) -> None:
        self._link, self._transport, self._backends, self._call = link, transport, backends, call
        self.routes: list[Route] = []
        self.declined: dict[int, str] = {}
        way_of, leaves = cache(self._way), {}
        for index in indices:
            if isinstance(way := way_of(call.leaves[index]), Declined):
                self.declined[index] = way.reason
            else:
                leaves[index] = after_cast(call.leaves[index])
        for batch in in_buckets(list(leaves), leaves.__getitem__):
            if len(batch) > 1 and (local := self._local(leaves[batch[0]])):
                bucket = Bucket(local, call, [leaves[index] for index in batch])
                if not isinstance(way := way_of(bucket.call.leaf), Declined):
                    self.routes.append(Route(batch, *way, bucket))
                    continue
            self.routes += [Route([i], *way_of(call.leaves[i])) for i in batch]

    def _local(self, leaf: Leaf) -> Local | None:
        if len({device.backend for device in leaf.devices}) > 1:
            return None
        return self._backends[leaf.devices[0].backend].local

    def _way(self, leaf: Leaf) -> tuple[str, Run] | Declined:
        call, local = self._call, self._local(leaf)
        if reason := why_raw(leaf):
            return Declined(reason)
        if needs_cast(leaf):
            dtypes = {leaf.dtype, *(source.dtype for source in leaf.sources)}
            if call.deterministic or local is None or not all(map(local.computes, dtypes)):
                return Declined(f"the cast to {leaf.dtype} has to be made on the host")
            leaf = after_cast(leaf)
        inexact = kind_of(leaf.dtype) in (Kind.FLOAT, Kind.COMPLEX) and leaf.op in ROUNDING
        ordered, weighted = call.deterministic and inexact, call.weighted and leaf.op is _MEAN
        own = replace(call, leaves=(leaf,), weighted=False, deterministic=False)
        runner = Declined("the call has weights, or deterministic=True")
        if not (ordered or weighted):
            if not isinstance(answer := self._link.prepare(own), Declined):
                return self._transport, partial(on_link, answer, self._count(own))
            runner = answer
        if leaf.op is None or local is None:
            return runner
        if reason := why_not_fold(local, call, leaf):
            return Declined(reason)
        if ordered and not local.rounds_as_the_host(leaf.dtype):
            return Declined(f"only the host gives the bits of deterministic=True for {leaf.dtype}")
        return self._two_shot(local, own, weighted, ordered)

    def _count(self, call: Call) -> int:
        return len(call.leaves) * (self._link.rank in call.receivers)

    def _two_shot(
        self, local: Local, call: Call, weighted: bool, ordered: bool
    ) -> tuple[str, Run] | Declined:
        """For a fold that the link lacks: each rank gets all terms of a slice, and folds them."""
        leaf, rank, members, row = call.leaf, self._link.rank, call.members, row_of(call)
        dim, sources = leaf.split_dim or 0, leaf.sources
        if not row.splits:
            sources = tuple(spec._replace(shape=(spec.size,)) for spec in sources)
        request = Request("all_to_all", split_dim=dim, concat_dim=dim, sizes=leaf.sizes or None)
        calls = [build_call(request, members, [sources])]
        sizes = calls[0].leaf.sizes[0]
        if not row.splits:
            slices = tuple(spec._replace(shape=(n,)) for spec, n in zip(sources, sizes))
            request = Request("gather" if row.rooted else "all_gather", root=call.root)
            calls.append(build_call(request, members, [slices]))
        runners = []
        for each in calls:
            if isinstance(runner := self._link.prepare(each), Declined):
                return runner
            runners.append(partial(on_link, runner, self._count(each)))
        length, op = sizes[rank], leaf.op or _MEAN

        def run(tensors: Sequence[Tensor], out: Out, invocation: Invocation) -> list[Tensor]:
            (terms,) = runners[0](
                [local.reshape(tensors[0], sources[rank].shape)], None, invocation
            )
            terms = [local.slice(terms, dim, i * length, (i + 1) * length) for i in range(members)]
            factors, divisor = None, float(members)
            if weighted and (weights := invocation.weights):
                terms, divisor = weights.counted(terms), weights.total
                factors = weights.counted(weights.factors)
            total = fold_terms(local, op, leaf.dtype, terms, factors, divisor)
            total = local.with_quiet_nans(total) if ordered else total
            if row.splits:
                return [local.copy(total, sources[rank].device)]  # it may be a view of the terms
            wholes = runners[1]([total], None, invocation)
            return [local.reshape(whole, leaf.targets[0].shape) for whole in wholes]

        return "two_shot", run

    def write(
        self,
        instructions: Instructions,
        reads: Mapping[int, tuple[int, TensorSpec]],
        writes: Mapping[int, tuple[int, TensorSpec]],
    ) -> None:
        """Add the instructions. Each leaf that this rank gives or gets has a slot and a spec."""
        for route in self.routes:
            slots, sources = _slots_and_specs(reads, route.leaves)
            results, targets = _slots_and_specs(writes, route.leaves)
            *first, (last_step, last, _) = self._chain(route, sources, targets)
            for step, run, count in first:
                before, slots = slots, instructions.slots(count)
                instructions.add(step, run, before, slots)
            instructions.add(last_step, last, slots, results)

    def _chain(
        self, route: Route, sources: Specs, targets: Specs
    ) -> Iterator[tuple[Step, Run, int]]:
        """Instructions that each read what the one before wrote, with how many tensors that is."""
        call, rank, bucket = self._call, self._link.rank, route.bucket
        leaves = [call.leaves[index] for index in route.leaves]
        local, what = self._local(leaves[0]), summary(leaves)
        dtypes = [leaf.dtype for leaf in leaves]
        if local and any(spec.dtype != dtype for spec, dtype in zip(sources, dtypes)):
            cast = _each([partial(local.cast, dtype=dtype) for dtype in dtypes])
            yield Step("cast", "device", f"to {dtypes[0]}"), cast, len(leaves)
        if bucket and sources:
            pack = bucket.packers[senders_of(call).index(rank)]
            yield Step("pack", "device", what), lambda tensors, *_: [pack(tensors)], 1
        step = Step(call.operation, self._transport, f"{route.algorithm}, {what}")
        yield step, route.run, len(targets[:1])
        if not targets:
            return
        position = call.receivers.index(rank)
        if bucket:
            unpack = bucket.unpackers[position]
            yield Step("unpack", "device", what), lambda tensors, *_: unpack(*tensors), len(leaves)
        # The other ranks know only one device of a rank that gives nothing.
        pairs = [(leaf.targets[position], target) for leaf, target in zip(leaves, targets)]
        if astray := [spec for pair in pairs if _differ(*pair) for spec in pair]:
            deliver = _each([partial(_deliver, *pair) for pair in pairs])
            yield Step("copy", "device", what, host_bytes(astray)), deliver, len(leaves)


def on_link(
    runner: LinkRunner, count: int, tensors: Sequence[Tensor], out: Out, invocation: Invocation
) -> list[Tensor]:
    """A link's runner as an instruction that has `count` results."""
    results = list(runner(tensors, out or [None] * count, invocation.timeout))
    if len(results) != count:
        raise PluginError(f"the link gave {len(results)} results for {count}.")
    return results


def summary(leaves: Sequence[Leaf]) -> str:
    if len(leaves) != 1:
        return f"{len(leaves)} leaves"
    return f"{leaves[0].op or ''} {leaves[0].dtype}{list(leaves[0].sources[0].shape)}".strip()


def _slots_and_specs(
    known: Mapping[int, tuple[int, TensorSpec]], leaves: list[int]
) -> tuple[Sequence[int], Specs]:
    pairs = [known[leaf] for leaf in leaves if known]
    return [slot for slot, _ in pairs], tuple(spec for _, spec in pairs)


def _each(functions: Sequence[Callable[[Tensor], Tensor]]) -> Run:
    return lambda tensors, *_: [function(x) for function, x in zip(functions, tensors)]


def _differ(arriving: TensorSpec, target: TensorSpec) -> bool:
    return str(arriving.device) != str(target.device)


def _deliver(arriving: TensorSpec, target: TensorSpec, tensor: Tensor) -> Tensor:
    with nested_calls():
        return to_device(tensor, target.device) if _differ(arriving, target) else tensor
