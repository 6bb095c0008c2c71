"""A call together with its plan: what the cache holds, and the one place where calls run."""

from collections.abc import Mapping, Sequence
from time import perf_counter

from collectives.core.call import Call
from collectives.core.specs import Tensor
from collectives.core.weights import Weights
from collectives.engines.host.staging import Out
from collectives.plugins.backend import Backend
from collectives.runtime.gradients import Recording, RunCall
from collectives.runtime.plan import Explanation, Plan
from collectives.runtime.tracing import CallRecord, active_traces, record


class Prepared:
    def __init__(
        self,
        backends: Mapping[str, Backend],
        call: Call,
        plan: Plan,
        explanation: Explanation,
        run_call: RunCall,
    ) -> None:
        self.backends, self.call, self.explanation = backends, call, explanation
        self._run = plan.runner()
        self._bytes = sum(spec.nbytes for leaf in call.leaves for spec in leaf.sources)
        distinct = dict.fromkeys(call.leaves)
        self.recording = None
        if any(spec.needs_gradient for leaf in distinct for spec in leaf.sources):
            self.recording = Recording(backends, call, run_call)

    def run(self, tensors: Sequence[Tensor], out: Out, weights: Weights | None) -> list[Tensor]:
        traces = active_traces.get()
        start = perf_counter() if traces else 0
        if self.recording is None:
            results = self._run(tensors, out, weights)
        else:
            results = self.recording.run(
                lambda: list(self._run(tensors, None, weights)), tensors, weights
            )
        if traces:
            how, seconds = self.explanation, perf_counter() - start
            sizes = self._bytes, how.host_bytes
            record(CallRecord(how.operation, how.route, how.engine, how.reason, *sizes, seconds))
        return results  # type: ignore[return-value]
