"""JAX's devices and shardings, to and from the library's devices."""

from functools import lru_cache
from typing import Any

import jax
from jax.sharding import Sharding

from collectives import ArgumentError, Device, UnsupportedError

TRACED = Device("jax", "traced")
# Later releases deprecate the class.
_on_one_device = (
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)


def our_device(device: Any) -> Device:
    return Device("jax", device.platform, device.id)


def device_for(sharding: Sharding) -> Device:
    if not sharding.is_fully_addressable:
        raise UnsupportedError(
            f"{sharding} has other processes' devices. Name a device or a sharding of this one."
        )
    devices: set[Any] = sharding.device_set
    first, *others = devices
    if others or sharding.memory_kind != first.default_memory().kind:
        whole = sharding.is_fully_replicated
        return Device("jax", first.platform, handle=sharding, spread=True, replicated=whole)
    return our_device(first)


@lru_cache(maxsize=1024)
def sharding_for(device: Device) -> Sharding:
    if isinstance(device.handle, Sharding):
        return device.handle
    return _on_one_device(jax_device(device))


def jax_device(device: Device) -> Any:
    for candidate in () if device is TRACED else jax.local_devices(backend=device.kind):
        if candidate.id == device.index:
            return candidate
    raise ArgumentError(f"'{device}' is not a device of this process.")
