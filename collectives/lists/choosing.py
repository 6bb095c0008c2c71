"""Chooses the engine for one leaf of a call, and says why."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from collectives.core.call import Call, Leaf, after_cast, needs_cast, why_raw
from collectives.core.dtypes import Kind, kind_of
from collectives.core.errors import PluginError, RouteError, UnsupportedError
from collectives.core.numbers import PYTHON
from collectives.core.reductions import ReduceOp
from collectives.engines.device import DeviceEngine
from collectives.engines.host.engine import HostEngine
from collectives.plugins.catalog import Catalog
from collectives.plugins.engine import Declined, Engine, Runner
from collectives.plugins.registry import registry


class Choice(NamedTuple):
    engine: Engine
    route: str
    reason: str
    runner: Runner | None = None  # for the leaf alone; the host engine is prepared later, for all


def engines_of(catalog: Catalog) -> dict[str, Engine]:
    """The plugins' engines and the library's own, in the order in which they are asked."""
    engines = [*catalog.engines, HostEngine(catalog.backends), DeviceEngine(catalog.backends)]
    return {engine.name: engine for engine in sorted(engines, key=lambda each: -each.priority)}


class Chooser:
    def __init__(self, catalog: Catalog, allowed: Sequence[str] | None) -> None:
        engines = engines_of(catalog)
        self.backends, self.host = catalog.backends, cast(HostEngine, engines["host"])
        self._engines = [engines[name] for name in engines if allowed is None or name in allowed]
        self._missing = [name for name in allowed or () if name not in engines]
        self.asked = False
        """Whether an engine that may take tensors in host memory has been offered a leaf."""

    def choose(self, call: Call, leaf: Leaf, route: str) -> Choice:
        backends = backends_of(leaf)
        if backends == [PYTHON.backend] and route != "emulated":
            return Choice(self.host, "native", "the members are Python numbers")
        if route == "emulated":
            reason = "route='emulated' was asked for"
        elif len(backends) > 1:
            reason = f"the members mix {', '.join(backends[:-1])} and {backends[-1]}"
        elif route == "auto" and self._engines == [self.host]:
            reason = "this dispatcher has only the host engine"
        elif isinstance(native := self.native(call, leaf), Choice):
            return native
        else:
            reason = native.reason

        if route == "native":
            raise RouteError(f"route='native' is not possible: {reason}. Use route='auto'.")
        if any(source.traced for source in leaf.sources):
            member = next(i for i, source in enumerate(leaf.sources) if source.traced)
            raise UnsupportedError(
                f"member {member} is a tracer, as under jit, grad or vmap. It has no values to "
                f"copy to the host, and this call needs the host: {reason}. Make the call outside "
                "the transformation, or on that framework's tensors alone."
            )
        if self.host not in self._engines and route != "backward":
            if self._missing:
                reason += f"; no loaded plugin has an engine '{self._missing[0]}'"
                reason += registry.failures()
            raise RouteError(f"{reason}. Add 'host' to the dispatcher's engines to fall back on.")
        return Choice(self.host, "emulated", reason)

    def native(self, call: Call, leaf: Leaf) -> Choice | Declined:
        """The first engine that takes a leaf of one backend, without a trip through the host."""
        if not leaf.targets:
            return Choice(self.host, "native", "no member receives anything")
        (backend,) = backends_of(leaf)
        declines: list[str] = []
        for engine in self._engines:
            if engine is self.host:
                specs = leaf.sources + leaf.targets
                if all(spec.device.on_host and not spec.traced for spec in specs):
                    reason = f"all members are {backend} tensors in host memory"
                    return Choice(engine, "native", "; ".join([reason, *declines]))
            elif engine.backends is None or backend in engine.backends:
                answer = self.offer(engine, call, leaf)
                if not isinstance(answer, Declined):
                    reason = f"all members are {backend} tensors"
                    return Choice(engine, "native", "; ".join([reason, *declines]), answer)
                declines.append(f"{engine.name} declined: {answer.reason}")
        return Declined("; ".join(declines) or f"no native engine takes {backend} tensors here")

    def offer(self, engine: Engine, call: Call, leaf: Leaf) -> Runner | Declined:
        self.asked |= engine.takes_host_memory
        if reason := why_raw(leaf):
            return Declined(reason)
        if call.operation not in engine.operations:
            return Declined(f"it has no {call.operation}")
        if leaf.op is not None and leaf.op not in engine.reductions:
            return Declined(f"it has no '{leaf.op}'")
        for option, what in _needs(call, leaf):
            if option not in engine.options:
                return Declined(f"it does not handle {what}")
        local = self.backends[leaf.sources[0].device.backend].local
        for spec in leaf.sources + leaf.targets:
            if local and not local.handles(spec):
                return Declined(f"{spec.device} has no {spec.dtype}")
        if "cast" not in engine.options and needs_cast(leaf):
            dtypes = {leaf.dtype, *(source.dtype for source in leaf.sources)}
            if call.deterministic or local is None or not all(map(local.computes, dtypes)):
                return Declined(f"the cast to {leaf.dtype} has to be made on the host")
            leaf = after_cast(leaf)
        answer = engine.prepare(narrowed(call, [leaf]))
        if not (isinstance(answer, Declined) or callable(answer)):
            raise PluginError(
                f"the {engine.name} engine's prepare gave {answer!r}, but must give a function "
                "or Declined(reason)."
            )
        return answer


def narrowed(call: Call, leaves: Sequence[Leaf]) -> Call:
    """The call on these leaves alone, without the options that mean nothing to them."""
    needed = {option for leaf in set(leaves) for option, _ in _needs(call, leaf)}
    return replace(
        call,
        leaves=tuple(leaves),
        weighted="weights" in needed,
        deterministic="deterministic" in needed,
    )


def _needs(call: Call, leaf: Leaf) -> Iterator[tuple[str, str]]:
    """The options that an engine must declare for this leaf, each with words for it."""
    if any(source.traced for source in leaf.sources):
        yield "traced", "tracers"
    if any(device.spread for device in leaf.devices):
        yield "spread", "a tensor spread over several devices"
    if not leaf.even:
        yield "ragged", "members or shares of differing sizes"
    if call.weighted and leaf.op is ReduceOp.MEAN:
        yield "weights", "weights"
    if call.deterministic and leaf.op and kind_of(leaf.dtype) in (Kind.FLOAT, Kind.COMPLEX):
        yield "deterministic", "deterministic=True"


def backends_of(leaf: Leaf) -> list[str]:
    return list(dict.fromkeys(device.backend for device in leaf.devices))
