"""Finds transports, without waking the plugins that offer them."""

from functools import cache

from collectives.core.errors import ArgumentError
from collectives.core.interrupts import raise_if_interrupt
from collectives.plugins.registry import registry
from collectives.plugins.transport import Transport
from collectives.transports.shm import SharedMemory


def known_transports() -> list[Transport]:
    """Those of all plugins and `shm`, the highest priority first. `launch` has two more."""
    found: list[Transport] = [SharedMemory()]
    for plugin in registry.plugins():
        if plugin.parts:
            found += plugin.parts.transports
        elif plugin.dormant and plugin.hooks:
            try:
                found += plugin.hooks.transports()
            except Exception as error:  # it is reported when the plugin wakes
                raise_if_interrupt(error)
    return sorted(found, key=lambda transport: -transport.priority)


def find_transport(name: object) -> Transport:
    known = known_transports()
    for transport in known:
        if isinstance(name, str) and transport.name == name.strip().lower():
            return transport
    names = ", ".join(f"'{transport.name}'" for transport in known)
    raise ArgumentError(
        f"transport is {name!r}, but must be one of {names}, or in launch 'threads' or 'simulated'."
        + registry.failures()
    )


@cache
def stays_on_devices(name: str) -> bool:
    """Whether the transport of this name has collectives that run on accelerators."""
    return any(each.name == name and each.on_devices for each in known_transports())
