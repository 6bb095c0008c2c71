"""Runs routes on this rank's shards, differentiably: the backward pass runs them in reverse."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise

from collectives.core.errors import GradientError
from collectives.core.reductions import ReduceOp
from collectives.core.specs import Device, Tensor, TensorSpec
from collectives.plugins.registry import registry
from collectives.runtime.cache import BoundedCache
from collectives.sharding.itinerary import Itinerary
from collectives.sharding.lowering import Route
from collectives.sharding.participants import Participants


class Mover:
    """Shards are listed route by route. `team` is None if no piece leaves any rank."""

    def __init__(self, routes: Sequence[Route], here: int, team: Participants | None) -> None:
        self._routes, self._here, self._team = routes, here, team
        self._sources = _spans([route.source_ranks.count(self._here) for route in routes])
        self._targets = _spans([route.target_ranks.count(self._here) for route in routes])
        self._itineraries: BoundedCache[Itinerary] = BoundedCache(entries=8)
        self._adjoints: BoundedCache[Mover] = BoundedCache(entries=8)

    def itinerary(self, tensors: Sequence[Tensor], devices: tuple[Device, ...]) -> Itinerary:
        specs = tuple(map(registry.describe, tensors))
        key = (specs, devices, registry.catalog)
        itinerary = self._itineraries.get(key)
        if itinerary is None:
            backends = registry.catalog.backends
            itinerary = Itinerary(backends, self._routes, self._here, specs, devices)
            self._itineraries.put(key, itinerary)
        return itinerary

    def run(
        self,
        itinerary: Itinerary,
        tensors: Sequence[Tensor],
        out: Sequence[Tensor | None] | None = None,
    ) -> list[Tensor]:
        specs = itinerary.sources
        if not any(spec.needs_gradient for spec in specs):
            return itinerary.run(tensors, out, self._team)
        recorded = tuple(
            k for k, span in enumerate(self._sources) if any(specs[i].needs_gradient for i in span)
        )
        adjoint = self._adjoint(recorded)
        inputs = [i for k in recorded for i in self._sources[k]]
        outputs = [i for k in recorded for i in self._targets[k]]
        backend = registry.catalog.backends[specs[inputs[0]].device.backend]
        if backend.autograd is None:
            raise GradientError(f"the gradients of {backend.name} cannot flow here. Detach.")
        number = self._team.number_exchange() if self._team else 0
        results: list[Tensor] = []

        def forward() -> list[Tensor]:
            results.extend(itinerary.run(tensors, None, self._team))
            return [results[i] for i in outputs]

        def backward(gradients: list[Tensor], saved: list[Tensor]) -> list[Tensor | None]:
            if self._team:
                again = any(registry.describe(each).needs_gradient for each in gradients)
                self._team.agree(f"the backward pass of exchange {number}", "a gradient" * again)
            homes = tuple(specs[i].device for i in inputs)
            sums = adjoint.run(adjoint.itinerary(gradients, homes), gradients)
            return [*map(self._share, inputs, sums, (specs[i] for i in inputs))]

        attached = backend.autograd.attach([tensors[i] for i in inputs], forward, backward, [])
        recorded_results = dict(zip(outputs, attached))
        return [recorded_results.get(i, result) for i, result in enumerate(results)]

    def _adjoint(self, recorded: tuple[int, ...]) -> "Mover":
        adjoint = self._adjoints.get(recorded)
        if adjoint is None:
            routes = [self._routes[k] for k in recorded]
            for op in {route.exchange.op for route in routes} - {None, ReduceOp.SUM, ReduceOp.MEAN}:
                raise GradientError(
                    f"a Partial {op} has no gradient where a rank holds several of its terms, but "
                    "not all. Detach it, or give each rank one position."
                )
            adjoint = Mover([route.reversed() for route in routes], self._here, self._team)
            self._adjoints.put(recorded, adjoint)
        return adjoint

    @cached_property
    def _divisors(self) -> dict[int, int]:
        """For each source that is a term of a mean, the number of terms."""
        return {
            source: len(route.exchange.transfers[0].sources)
            for route, span in zip(self._routes, self._sources)
            for source in span
            if route.exchange.op is ReduceOp.MEAN and route.exchange.transfers
        }

    def _share(self, source: int, gradient: Tensor, spec: TensorSpec) -> Tensor:
        local = registry.catalog.backends[spec.device.backend].local
        if local is None or source not in self._divisors:
            return gradient
        return local.divide(gradient, self._divisors[source])


def _spans(counts: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise((0, *accumulate(counts)))]
