"""Device names, and the devices that they stand for."""

from collections.abc import Iterable
from functools import lru_cache

from collectives.core.errors import ArgumentError, UnsupportedError
from collectives.core.specs import Device, Tensor
from collectives.plugins.catalog import Catalog
from collectives.plugins.registry import registry

# What each framework calls the kinds of device that people name without one.
_KINDS = {
    "jax": {"cpu": "cpu", "cuda": "cuda", "gpu": "gpu", "tpu": "tpu"},
    "torch": {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda", "mps": "mps", "xpu": "xpu"},
}


def devices() -> list[Device]:
    """The devices of every installed backend. This imports their frameworks."""
    catalog = registry.wake(lambda plugin: True)
    return [device for backend in catalog.backends.values() for device in backend.devices()]


def device_of(tensor: Tensor) -> Device:
    """The device that holds `tensor`.

    >>> str(collectives.device_of(torch.ones(2)))
    'torch:cpu'
    """
    return registry.describe(tensor).device


def parse_device(value: object) -> Device:
    """The device for a name, a `Device`, or a framework's own device object."""
    if isinstance(value, Device):
        if value.backend not in registry.catalog.backends:
            _load(value.backend, str(value))
        return value
    if isinstance(value, str):
        device, is_short = _named(value, registry.catalog)
        owner = registry.catalog.backends[device.backend]
        # The framework's current device, which may change.
        return (is_short and owner.parse_device(value.strip().lower())) or device
    for backend in registry.wake().backends.values():
        if own := backend.parse_device(value):
            return own
    raise UnsupportedError(
        f"{value!r} is not a device. Pass a name such as 'numpy', 'torch:cpu' or 'jax:cpu:0', or "
        "a framework's device object."
    )


def parse_devices(values: object) -> tuple[Device, ...]:
    # A set, such as JAX's `array.devices()`, has no order for the members to take.
    if isinstance(values, str | set | frozenset) or not isinstance(values, Iterable):
        raise UnsupportedError(
            f"devices must be a list, but is {values!r}. "
            "Make it one, with a device for each member."
        )
    parsed = tuple(map(parse_device, values))
    if not parsed:
        raise ArgumentError("devices is empty. Name at least one.")
    return parsed


@lru_cache(maxsize=1024)
def _named(text: str, valid_for: Catalog) -> tuple[Device, bool]:
    """The device, and whether the name gives only the kind of an accelerator."""
    name = text.strip().lower()
    backend = name.partition(":")[0]
    owner = _load(backend, text).backends[backend]
    known = owner.devices()
    # A name that stops short, such as "jax:cpu", means the first device that it begins.
    for device in known:
        if str(device) == name:
            return device, False
    for device in known:
        if str(device).startswith(f"{name}:") or f"{device}:0" == name:
            return device, not device.on_host and name == f"{backend}:{device.kind}"
    if alias := owner.parse_device(name):
        return alias, False
    raise ArgumentError(f"there is no device {text!r}. {backend} has {_listed(known)}.")


def _load(backend: str, text: str) -> Catalog:
    catalog = registry.wake(lambda plugin: backend in (plugin.name, plugin.framework))
    if backend in catalog.backends:
        return catalog
    names = {plugin.name for plugin in registry.plugins() if plugin.dormant and plugin.framework}
    names |= {name for name, each in catalog.backends.items() if name != "python"}
    kind, colon, index = text.strip().lower().partition(":")
    if frameworks := [name for name, kinds in _KINDS.items() if kind in kinds]:
        places = {name: f"{name}:{_KINDS[name][kind]}{colon}{index}" for name in frameworks}
        if kind == "cpu" and index != "0":
            places["torch"] = "torch:cpu"  # its only one
        choices = _listed(place for name, place in places.items() if name in names)
        raise ArgumentError(
            f"the device {text!r} is ambiguous. Start it with a framework: {choices}, or use "
            "'numpy' for a plain array."
        )
    raise ArgumentError(
        f"the device {text!r} names no backend. The backends are {_listed(sorted(names))}."
        + registry.failures()
    )


def _listed(names: Iterable[object]) -> str:
    return ", ".join(f"'{name}'" for name in names) or "none"
