"""The hooks through which a plugin offers its parts."""

from collections.abc import Iterable

import pluggy

from collectives.plugins.backend import Backend
from collectives.plugins.engine import Engine
from collectives.plugins.transport import Transport

hookspec = pluggy.HookspecMarker("collectives")
hookimpl = pluggy.HookimplMarker("collectives")


@hookspec
def collectives_framework() -> str:  # type: ignore[empty-body]
    """The module that the plugin adapts, such as `"torch"`.

    Its backends and engines are not asked for until the program imports that module or names the
    plugin in a device, so their hooks may import it.
    """


@hookspec
def collectives_backends() -> Iterable[Backend]:  # type: ignore[empty-body]
    """The plugin's backends."""


@hookspec
def collectives_engines() -> Iterable[Engine]:  # type: ignore[empty-body]
    """The plugin's engines."""


@hookspec
def collectives_transports() -> Iterable[Transport]:  # type: ignore[empty-body]
    """The plugin's transports. Called even while it is dormant, so it imports no framework."""
