"""Which checks there are, and on which members and engines each one runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple, TypeAlias
from unittest import SkipTest

from collectives.core.errors import ArgumentError
from collectives.core.operations import OPERATIONS
from collectives.core.specs import Device
from collectives.lists.dispatcher import Dispatcher, dispatch
from collectives.lists.protocol import CollectiveOps
from collectives.plugins.devices import parse_device, parse_devices
from collectives.plugins.registry import registry
from collectives.testing import backend_checks, operation_checks
from collectives.testing.subject import Subject, backend_of

Body: TypeAlias = Callable[[Subject], None]
Named: TypeAlias = Iterator[tuple[str, Body]]

_DTYPES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64"),
    *("complex64", "complex128"),
)
_FEWEST_MEMBERS = 3  # with two, some wrong orders look right


class Outcome(NamedTuple):
    """How a check ended. `detail` is the fault, or the reason why the check does not apply."""

    status: Literal["passed", "failed", "skipped"]
    detail: str = ""


@dataclass(frozen=True, repr=False)
class Check:
    """One check of the kit. `str` gives its name, such as `mixed/reductions[int8]`."""

    name: str
    _body: Body = field(compare=False)
    _devices: tuple[Device, ...]
    _ops: CollectiveOps

    def __call__(self) -> None:
        """Raise `ConformanceError` at a fault, and let the plugin's own errors through.

        A dtype that the backend refuses, or calls that the engine all declines, raise
        `unittest.SkipTest`, which pytest reports as a skip.
        """
        subject = Subject(self._devices, self._ops)
        self._body(subject)
        if subject.declines and not subject.calls:
            raise SkipTest(subject.declines[0])

    def outcome(self) -> Outcome:
        """Run the check, and say how it ended instead of raising."""
        try:
            self()
        except SkipTest as skip:
            return Outcome("skipped", str(skip))
        except Exception as error:
            return Outcome("failed", f"{type(error).__name__}: {error}")
        return Outcome("passed")

    def __repr__(self) -> str:
        return self.name


def checks(devices: str | Sequence[object], ops: CollectiveOps | None = None) -> list[Check]:
    """The checks for a list of devices, one for each member, or for one name, such as a backend's.

    A name stands for the backend's devices of one kind, repeated if there are fewer than three.
    The calls go to `ops`. Without it they go to `dispatch`, and to each native engine alone.

    >>> from collectives.testing import checks
    >>> {check.outcome().status for check in checks("numpy") if "shift" in check.name}
    {'passed'}
    """
    if ops is not None and not isinstance(ops, CollectiveOps):
        raise ArgumentError(f"ops must be a CollectiveOps, such as dispatch, but is {ops!r}.")
    members = _members(devices) if isinstance(devices, str) else parse_devices(devices)
    first, numpy = members[0], parse_device("numpy")
    main = dispatch if ops is None else ops
    rounds = [("backend", tuple(dict.fromkeys(members)), main, _of_backend())]
    rounds.append(("members", members, main, _of_operations()))
    for engine in _engines(first) if ops is None else ():
        rounds.append((f"engine-{engine}", members, Dispatcher([engine]), _of_operations()))
    if members != (numpy,) * len(members):
        rounds.append(("mixed", (members[-1], numpy, *members[:-1]), main, _of_operations()))
    rounds.append(("alone", (first,), main, _of_placement()))
    if len(set(members)) > 1:
        rounds.append(("repeated", (members[-1], first, members[-1]), main, _of_placement()))
    return [
        Check(f"{title}/{name}", body, its_devices, its_ops)
        for title, its_devices, its_ops, named in rounds
        for name, body in named
    ]


def _members(name: str) -> tuple[Device, ...]:
    first = parse_device(name)
    alike = [device for device in backend_of(first).devices() if device.kind == first.kind]
    if name.strip().lower() == str(first) or len(alike) < 2:
        return (first,) * _FEWEST_MEMBERS
    # Distinct devices are what a native engine takes. Their order is not the framework's own.
    return (*alike[1:], alike[0])


def _engines(device: Device) -> list[str]:
    offered = [
        engine.name
        for engine in registry.wake().engines
        if engine.backends is None or device.backend in engine.backends
    ]
    return offered + ["device"] * (backend_of(device).local is not None)


def _of_backend() -> Named:
    yield "describe", backend_checks.describes
    yield "strides", backend_checks.strides
    for dtype in _DTYPES:
        yield f"round_trip[{dtype}]", partial(backend_checks.round_trip, name=dtype)


def _of_placement() -> Named:
    for operation in OPERATIONS:
        yield operation, partial(operation_checks.arguments, operation=operation)
    yield "ownership", operation_checks.ownership


def _of_operations() -> Named:
    yield from _of_placement()
    for dtype in _DTYPES:
        yield f"moves[{dtype}]", partial(operation_checks.moves, name=dtype)
        yield f"reductions[{dtype}]", partial(operation_checks.reductions, name=dtype)
    for body in (
        operation_checks.odd_shapes,
        operation_checks.strided_members,
        operation_checks.nan_wins,
        operation_checks.half_mean,
        operation_checks.deterministic,
        operation_checks.weights,
        operation_checks.casts,
        operation_checks.trees,
        operation_checks.outputs,
        operation_checks.results_last,
        operation_checks.mismatches,
    ):
        yield body.__name__, body
