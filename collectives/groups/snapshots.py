"""What a non-blocking call keeps of its arguments, since its caller goes on meanwhile."""

from collections.abc import Callable

from collectives.core.errors import ArgumentError
from collectives.core.interrupts import raise_if_interrupt
from collectives.core.numbers import PYTHON
from collectives.core.specs import Device, Tree
from collectives.plugins.registry import registry
from collectives.runtime.invocation import NOTHING, CallOptions, Described, describe_one


class Snapshot:
    """`x` and `out` as they are now, in new containers, so that the caller may reuse its own."""

    def __init__(self, x: Tree, out: Tree) -> None:
        self._out = out
        self.asked: Device | None = None
        self.x, (tensors, specs, self._forest, _) = _copy(x)
        self.out, described = (self.x, (tensors, specs)) if out is x else _copy(out)
        if any(spec.device is PYTHON for spec in described[1]):
            self.out = out  # numbers are replaced in the caller's own containers
            self.x = out if out is x else self.x
        self.tensors = [*tensors, *described[0]]
        self._devices = {spec.device for spec in (*specs, *described[1])}
        backends = registry.catalog.backends
        watches = (backends[spec.device.backend].watch(each) for each, spec in zip(tensors, specs))
        self._watches = [(leaf, written) for leaf, written in enumerate(watches) if written]

    def check(self) -> None:
        """Refuse an `x` that the program has written since, where its framework can tell."""
        for leaf, written in self._watches:
            if written():
                where = f" at {self._forest.path_text(leaf)}" if self._forest else ""
                raise ArgumentError(
                    f"x{where} was written while this non-blocking call was in flight, so its "
                    "values cannot be trusted. Wait for the result before writing, or pass a clone."
                )

    def parsed(self, parse: Callable[[], CallOptions], check: bool) -> Callable[[], CallOptions]:
        """Parse now. An error waits for the call's turn, so that all ranks hear of it.

        With `check`, so does a write to `x` before that turn.
        """
        try:
            outcome: CallOptions | Exception = (options := parse())
            self.asked = options.device
        except Exception as error:
            raise_if_interrupt(error)
            outcome = error

        def later() -> CallOptions:
            if isinstance(outcome, Exception):
                raise outcome
            if check:
                self.check()
            return outcome

        return later

    def accelerators(self, default: Device | None) -> set[Device]:
        """Those that the call, once it is `parsed`, may work on."""
        devices = *self._devices, self.asked, default
        return {device for device in devices if device and not device.on_host}

    def finish(self, result: Tree) -> Tree:
        """What the caller gets, once the call has run on `x` and `out`."""
        self.check()
        return self._out if result is self.out else result


def _copy(value: Tree) -> tuple[Tree, Described]:
    try:
        tensors, _, forest, _ = described = describe_one(value, "x")
    except Exception as error:  # the call itself will meet this, and tell the other ranks
        raise_if_interrupt(error)
        return value, NOTHING
    return forest.build(0, tensors) if forest else value, described
