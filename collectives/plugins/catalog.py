"""The backends and engines that are in force at one moment."""

from collections.abc import Callable, Iterable

import numpy as np

from collectives.core.errors import CollectiveError, PluginError
from collectives.core.interrupts import raise_if_interrupt
from collectives.core.specs import Device, Tensor, TensorSpec
from collectives.plugins.backend import Backend
from collectives.plugins.numbers import NumberBackend
from collectives.plugins.parts import Parts

_NUMBERS = NumberBackend()
_MAX_TYPES = 1024


class Catalog:
    """Its parts never change: the registry makes a new one, and caches made for this one lapse."""

    def __init__(self, offers: Iterable[Parts] = ()) -> None:
        offers = list(offers)
        backends = [_NUMBERS, *(backend for parts in offers for backend in parts.backends)]
        self.backends = {backend.name: backend for backend in backends}
        self.engines = tuple(engine for parts in offers for engine in parts.engines)
        self.tracing = [(each.transforms.active, each) for each in backends if each.transforms]
        # One dictionary hit on the type is all that a call spends on finding a backend.
        self.describers: dict[type, Callable[[Tensor], TensorSpec]] = {}
        self.is_weak: dict[type, Callable[[Tensor], bool]] = {}

    def owner(self, value: object) -> Backend | None:
        """The backend of highest priority that owns `value`."""
        owners = [backend for backend in self.backends.values() if backend.owns(value)]
        if not owners:
            return None
        best, *others = sorted(owners, key=lambda backend: -backend.priority)
        if others and others[0].priority == best.priority:
            raise PluginError(
                f"the backends '{best.name}' and '{others[0].name}' both own "
                f"{type(value).__qualname__}. Give one a higher priority, or unregister it."
            )
        try:
            spec = best.describe(value)
        except CollectiveError as error:  # the caller meets it again, and knows where
            raise_if_interrupt(error)
            return best
        _check_spec(best, spec)
        if len(self.describers) >= _MAX_TYPES:
            self.describers.clear()
        if type(best).is_weak is not Backend.is_weak:
            self.is_weak[type(value)] = best.is_weak
        self.describers[type(value)] = best.describe
        return best


def _check_spec(backend: Backend, spec: object) -> None:
    """Once for each type, since a malformed spec would otherwise fail far from its cause."""
    if not (
        isinstance(spec, TensorSpec)
        and isinstance(spec.shape, tuple)
        and isinstance(spec.dtype, np.dtype)
        and isinstance(spec.device, Device)
        and spec.device.backend == backend.name
    ):
        raise PluginError(
            f"{type(backend).__name__}.describe must give a TensorSpec of a tuple, a NumPy dtype "
            f"and a Device of '{backend.name}', but gave {spec!r}."
        )
