"""The runner, which carries out every plan, and the decorator of every public operation."""

import functools
import sys
from collections.abc import Callable
from functools import partial
from time import perf_counter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from collectives.core.errors import CollectiveError, add_context
from collectives.core.interrupts import raise_if_interrupt
from collectives.core.specs import Tree
from collectives.plugins.registry import registry
from collectives.runtime.tracing import active_traces, record

if TYPE_CHECKING:
    from collectives.runtime.invocation import Invocation
    from collectives.runtime.plan import Plan

P = ParamSpec("P")
T = TypeVar("T")

_NO_PROFILER = SimpleNamespace(_is_profiler_enabled=False)


def run(plan: "Plan", invocation: "Invocation") -> Tree:
    """Run a plan that is bound to this invocation, and return what the caller gets."""
    if plan.backward is None:
        results = plan.execute(invocation.sources, invocation.direct, invocation)
    else:
        results = plan.backward.attach(plan.execute, invocation)
    invocation.finished = True
    outputs = plan.outputs
    if outputs.inherited:
        results = outputs.inherit(results, invocation.tensors)
    if invocation.view is not None:
        value = invocation.out
    elif invocation.buffers:
        value = invocation.buffers.commit(results)
    elif outputs.plain:
        value = results[0] if outputs.members is None else results
    else:
        value = outputs.assemble(
            results, outputs.forest_of(invocation) if outputs.forest_of else None
        )
    if active_traces.get() and plan.explanation:
        record(plan.explanation, plan.bytes, plan.received, perf_counter() - invocation.started)
    return value


def _profiled(operation: Callable[..., T], *args: object, **kwargs: object) -> T:
    with sys.modules["torch"].profiler.record_function(f"collectives:{operation.__name__}"):
        return operation(*args, **kwargs)


def entry_point(operation: Callable[P, T], traceable: bool = False) -> Callable[P, T]:
    """Name the operation in errors and torch's profiles, and hide it from `torch.compile`.

    Inside a transformation such as `jax.jit`, a `traceable` method goes to its object's `_trace`.
    """
    modules, imported = sys.modules, 0
    plain, profiled = operation, partial(_profiled, operation)
    profiler: Any = _NO_PROFILER
    hidden = False

    def notice_imports() -> None:
        nonlocal imported, plain, profiled, profiler, hidden
        count = len(modules)
        if traceable:  # a framework that is new may be tracing already
            registry.wake()
        if hasattr(found := modules.get("torch.autograd.profiler"), "_is_profiler_enabled"):
            profiler = found
        # torch.compile rewrites NumPy code too, so this cannot wait for the torch backend.
        if not hidden and "torch._dynamo.decorators" in modules:
            disable = modules["torch"].compiler.disable
            plain, profiled, hidden = disable(plain), disable(profiled), True
        imported = count

    @functools.wraps(operation)
    def enter(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            if imported != len(modules):
                notice_imports()
            if traceable:
                for is_tracing, backend in registry.catalog.tracing:
                    if is_tracing():
                        return args[0]._trace(backend, operation, args[1:], kwargs)  # type: ignore[attr-defined, no-any-return]
            return (profiled if profiler._is_profiler_enabled else plain)(*args, **kwargs)
        except CollectiveError as error:
            raise_if_interrupt(error)  # which inner code may have taken for a fault of its own
            add_context(error, operation.__name__)
            raise

    return enter


def traceable(operation: Callable[P, T]) -> Callable[P, T]:
    return entry_point(operation, traceable=True)
