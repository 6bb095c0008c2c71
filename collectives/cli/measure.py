"""Times one call on each route, and checks what it gave."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from collectives.cli.results import Row
from collectives.cli.timing import race
from collectives.core.dtypes import Array, DType
from collectives.core.errors import RouteError
from collectives.core.operations import OPERATIONS
from collectives.core.specs import Device, Tensor, TensorSpec, Tree
from collectives.lists.dispatcher import Dispatcher
from collectives.plugins.backend import Backend
from collectives.runtime.plan import Explanation
from collectives.testing import oracle, samples
from collectives.testing.subject import backend_of, make, read

_PERIOD = 65521  # a prime, so that values which repeat after it still show a misplaced block


class Case(NamedTuple):
    """As in nccl-tests, `size` is the larger of what one member gives and what it gets."""

    operation: str
    devices: tuple[Device, ...]
    dtype: DType
    size: int
    op: str

    @property
    def shares(self) -> int:
        row = OPERATIONS[self.operation]
        return len(self.devices) if row.splits or row.combine == "join" else 1

    @property
    def elements(self) -> int:
        """Those of one share."""
        return max(1, self.size // self.dtype.itemsize // self.shares)

    @property
    def options(self) -> dict[str, Any]:
        return {"op": self.op} if OPERATIONS[self.operation].combine == "fold" else {}

    def arguments(self, members: Sequence[Tensor]) -> tuple[object, ...]:
        one = OPERATIONS[self.operation].senders == "one"
        return (members[0], self.devices) if one else (members,)

    def __str__(self) -> str:
        return f"{self.operation} of {self.size} bytes on {' '.join(map(str, self.devices))}"


def bus_factor(operation: str, members: int) -> float:
    """The share of `size` that the busiest link must carry, as nccl-tests defines it."""
    if operation in ("broadcast", "reduce"):
        return 1.0
    return (members - 1) / members * (2 if operation == "all_reduce" else 1)


class _Contender:
    """Makes the call and waits for it. It keeps the first results, to be checked."""

    def __init__(self, case: Case, call: Callable[[], Tree], how: Explanation) -> None:
        self.how, self._call = how, call
        self._rooted = OPERATIONS[case.operation].rooted
        self._waits = [(i, backend_of(d).wait) for i, d in enumerate(case.devices) if _queues(d)]
        self.first: list[Tensor] | None = None

    def __call__(self) -> list[Tensor]:
        results: list[Tensor] = [self._call()] if self._rooted else self._call()
        for member, wait in self._waits:
            if member < len(results):
                wait(results[member])
        if self.first is None:
            self.first = results
        return results


def _queues(device: Device) -> bool:
    """Whether a result may still be in the making. Asking would slow the smallest calls."""
    return not device.on_host or type(backend_of(device)).wait is not Backend.wait


def measure(case: Case, engines: Sequence[str], seconds: float) -> tuple[list[Row], list[str]]:
    """A row for each distinct way to run the case, and the reasons of the engines that decline."""
    for device in case.devices:
        backend_of(device).check_result(TensorSpec((1,), case.dtype, device))
    arrays = _members(case)
    tensors = list(map(make, arrays, case.devices))
    for tensor, device in zip(tensors, case.devices):
        backend_of(device).wait(tensor)
    contenders, declines, shared = _contenders(case, tensors, engines)
    timings = race(contenders, seconds, rounds=5)
    size, rows = case.elements * case.shares * case.dtype.itemsize, []
    wrong = _judge(case, arrays)
    for name, contender in contenders.items():
        timing, how = timings[name], contender.how
        bandwidth = size / timing.median
        row = Row(
            operation=case.operation,
            devices=tuple(map(str, case.devices)),
            size=size,
            count=case.elements,
            dtype=case.dtype.name,
            op=case.options.get("op"),
            route=how.route,
            engine="+".join(dict.fromkeys(step.engine for step in how.steps)),
            both_routes=name == shared,
            time=timing.median,
            spread=timing.spread,
            first_time=timing.first,
            algbw=bandwidth,
            busbw=bandwidth * bus_factor(case.operation, len(case.devices)),
            wrong=max(wrong(contender.first or []), wrong(contender())),
        )
        rows.append(row)
    return rows, declines


def _members(case: Case) -> list[Array]:
    row, random = OPERATIONS[case.operation], np.random.default_rng(0)
    length = case.elements * (case.shares if row.splits else 1)
    senders = case.devices[:1] if row.senders == "one" else case.devices
    np.empty(length, case.dtype)  # a size that cannot fit fails here at once, and slowly in resize
    period = (min(length, _PERIOD),)
    return [np.resize(samples.operands(random, period, case.dtype), length) for _ in senders]


def _contenders(
    case: Case, tensors: Sequence[Tensor], engines: Sequence[str]
) -> tuple[dict[str, _Contender], list[str], str | None]:
    """Ways that take the same steps are timed once. The last answer names the one that both are."""
    ways: dict[str, tuple[list[str] | None, str]] = {name: ([name], "native") for name in engines}
    ways = (ways or {"auto": (None, "auto")}) | {"emulated": (None, "emulated")}
    arguments, contenders = case.arguments(tensors), dict[str, _Contender]()
    declines, shared = [], None
    for name, (allowed, route) in ways.items():
        options = case.options | {"route": route}
        try:
            how = Dispatcher(allowed).explain(case.operation, *arguments, **options)
        except RouteError as error:
            declines.append(str(error).partition("not possible: ")[2].rpartition(". ")[0])
            continue
        twin = next((key for key, each in contenders.items() if each.how.steps == how.steps), None)
        if twin is None:
            # A dispatcher of its own, so that the first call pays for its plan.
            call = partial(getattr(Dispatcher(allowed), case.operation), *arguments, **options)
            contenders[name] = _Contender(case, call, how)
        elif contenders[twin].how.route == "native":
            shared = twin
    return contenders, declines, shared


def _judge(case: Case, arrays: Sequence[Array]) -> Callable[[Sequence[Tensor]], int]:
    """A function that counts the wrong elements in a call's results."""
    row, bound = OPERATIONS[case.operation], None
    if row.combine == "fold":  # the oracle is slow, and one period has all the values
        periods = [array[:_PERIOD] for array in arrays]
        total = np.resize(oracle.fold(periods, case.op), arrays[0].size)
        expected = (oracle.scatter if row.splits else oracle.broadcast)(total, case.devices)
        bound = samples.rounding_bound(periods, case.op)
    else:
        moved = getattr(oracle, case.operation)(*case.arguments(arrays))
        expected = [moved] if row.rooted else moved

    def wrong_in(got: Array, want: Array) -> int:
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return int(want.size)
        return int(np.count_nonzero(samples.wrong_elements(got, want, bound)))

    return lambda results: sum(map(wrong_in, map(read, results), expected))
