"""The process's plugins: those of the entry-point group, and those passed to `register`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from collectives.core.errors import PluginError, UnsupportedError, add_context
from collectives.core.locks import fork_safe_lock
from collectives.core.specs import Tensor, TensorSpec
from collectives.plugins.catalog import Catalog
from collectives.plugins.parts import Hooks, Parts

_RESERVED = {"backends": {"python"}, "engines": {"host", "device"}}


@dataclass
class Plugin:
    """A plugin is dormant until it has either `parts` or an `error`."""

    name: str
    source: object = None
    hooks: Hooks | None = None
    framework: str | None = None
    parts: Parts | None = None
    error: str | None = None

    @property
    def dormant(self) -> bool:
        return self.parts is None and self.error is None


class Registry:
    def __init__(self) -> None:
        self.catalog = Catalog()
        """Read without the lock on every call, so it is replaced whole."""
        self._plugins: list[Plugin] = []
        self._discovered = False
        self._lock = fork_safe_lock()

    def plugins(self) -> list[Plugin]:
        with self._lock:
            self._discover()
            return list(self._plugins)

    def wake(self, wanted: Callable[[Plugin], bool] = lambda plugin: False) -> Catalog:
        """The catalog, with every plugin whose framework is imported or that is `wanted`."""
        for plugin in self.plugins():
            if plugin.dormant and (_framework_imported(plugin) or wanted(plugin)):
                self._isolate(plugin, partial(self._activate, plugin))
        return self.catalog

    def describe(self, value: Tensor) -> TensorSpec:
        if describer := self.catalog.describers.get(type(value)):
            return describer(value)
        if owner := self.wake().owner(value):
            return owner.describe(value)
        name = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
        raise UnsupportedError(
            f"no backend takes the type {name}. The loaded ones are "
            f"{', '.join(self.catalog.backends)}; convert it, or install a plugin for it."
            + self.failures()
        )

    def failures(self) -> str:
        """Sentences about the plugins that failed, for errors that these may be the cause of."""
        failed = (plugin for plugin in self.plugins() if plugin.error)
        return "".join(f" The plugin '{each.name}' failed to load: {each.error}" for each in failed)

    def register(self, source: object, name: str | None) -> None:
        plugin = Plugin(name or getattr(source, "__name__", None) or type(source).__name__)
        self.wake()
        try:
            _open(plugin, source)
            parts = plugin.hooks.parts() if plugin.hooks and _framework_imported(plugin) else None
            with self._lock:
                for other in self._plugins:
                    if other.source is source or (name and other.name == name):
                        raise PluginError("it is registered already. Unregister it first.")
                self._add_parts(plugin, parts)
                self._plugins.append(plugin)
                self._publish()
        except PluginError as error:
            add_context(error, f"plugin '{plugin.name}'")
            raise
        except Exception as error:
            raise PluginError(f"plugin '{plugin.name}': {type(error).__name__}: {error}") from error

    def unregister(self, source: object) -> None:
        with self._lock:
            for plugin in self.plugins():
                if plugin.source is source or (isinstance(source, str) and plugin.name == source):
                    self._plugins = [other for other in self._plugins if other is not plugin]
                    return self._publish()
        raise PluginError(f"{source!r} is not a registered plugin.")

    def _discover(self) -> None:
        if self._discovered:
            return
        from importlib.metadata import entry_points  # slow to import

        points = sorted(entry_points(group="collectives"), key=lambda p: (p.name, p.value))
        self._discovered = True
        for point in points:
            plugin = Plugin(point.name)
            self._plugins.append(plugin)
            self._isolate(plugin, lambda: _open(plugin, point.load()))  # noqa: B023

    def _isolate(self, plugin: Plugin, step: Callable[[], None]) -> None:
        """Run a step of loading, so that its failure costs that plugin alone."""
        try:
            step()
        except Exception as error:
            plugin.error = f"{type(error).__name__}: {error}"
            # An extra that is not installed is no fault.
            if not (isinstance(error, ModuleNotFoundError) and error.name == plugin.framework):
                import logging

                logging.getLogger("collectives").warning(
                    "the plugin '%s' failed to load: %s", plugin.name, plugin.error
                )

    def _activate(self, plugin: Plugin) -> None:
        if plugin.hooks is None:  # it is importing this library's API while it loads
            return
        parts = plugin.hooks.parts()  # without the lock: it imports, and imports have locks too
        with self._lock:
            if plugin.dormant:
                self._add_parts(plugin, parts)
                self._publish()

    def _add_parts(self, plugin: Plugin, parts: Parts | None) -> None:
        for field in Parts._fields if parts else ():
            taken = dict.fromkeys(_RESERVED.get(field, ()), "collectives")
            for other in self._plugins:
                taken |= {part.name: other.name for part in getattr(other.parts, field, ())}
            for part in getattr(parts, field):
                if part.name in taken:
                    raise PluginError(
                        f"'{taken[part.name]}' already has '{part.name}' among its {field}. "
                        "Rename one, or unregister the other."
                    )
                taken[part.name] = plugin.name
        plugin.parts = parts

    def _publish(self) -> None:
        self.catalog = Catalog(plugin.parts for plugin in self._plugins if plugin.parts)


def _open(plugin: Plugin, source: object) -> None:
    hooks = Hooks(source)
    plugin.source, plugin.framework, plugin.hooks = source, hooks.framework(), hooks


def _framework_imported(plugin: Plugin) -> bool:
    return plugin.framework is None or sys.modules.get(plugin.framework) is not None


registry = Registry()


def register(plugin: object, name: str | None = None) -> None:
    """Add a plugin: a module or an object whose hooks are marked with `@collectives.hookimpl`.

    A malformed plugin, or one that reuses the name of a backend or an engine, raises `PluginError`.
    """
    registry.register(plugin, name)


def unregister(plugin: object) -> None:
    """Remove a plugin, given itself or its name. An entry point's plugin has the entry's name."""
    registry.unregister(plugin)
