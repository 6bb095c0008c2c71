"""The runner, which carries out every plan, and the decorator of every public operation."""

import functools
import sys
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, ParamSpec, TypeVar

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


def entry_point(operation: Callable[P, T], traceable: bool = False) -> Callable[P, T]:
    """Name the operation in errors and torch's profiles, and hide it from `torch.compile`.

    Inside a transformation such as `jax.jit`, a `traceable` method goes to its object's `_trace`.
    """
    modules, untraced, imported = sys.modules, {}, 0

    def profiled(*args: P.args, **kwargs: P.kwargs) -> T:
        with modules["torch"].profiler.record_function(f"collectives:{operation.__name__}"):
            return operation(*args, **kwargs)

    @functools.wraps(operation)
    def enter(*args: P.args, **kwargs: P.kwargs) -> T:
        nonlocal imported
        profiler = modules.get("torch.autograd.profiler")
        chosen = profiled if getattr(profiler, "_is_profiler_enabled", False) else operation
        try:
            if traceable:
                if imported != len(modules):  # a framework may be new, and tracing already
                    registry.wake()
                    imported = len(modules)
                for is_tracing, backend in registry.catalog.tracing:
                    if is_tracing():
                        return args[0]._trace(backend, operation, args[1:], kwargs)  # type: ignore[attr-defined, no-any-return]
            # torch.compile rewrites NumPy code too, so this cannot wait for the torch backend.
            if "torch._dynamo.decorators" not in modules:
                return chosen(*args, **kwargs)
            if chosen not in untraced:
                untraced[chosen] = modules["torch"].compiler.disable(chosen)
            return untraced[chosen](*args, **kwargs)  # type: ignore[no-any-return]
        except CollectiveError as error:
            raise_if_interrupt(error)  # which inner code may have taken for a fault of its own
            add_context(error, operation.__name__)
            raise

    return enter


def traceable(operation: Callable[P, T]) -> Callable[P, T]:
    return entry_point(operation, traceable=True)
