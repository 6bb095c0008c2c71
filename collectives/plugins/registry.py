"""The process's plugins: those of the entry-point group, and those passed to `register`."""

import importlib
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from collectives.core.errors import PluginError, UnsupportedError, add_context
from collectives.core.interrupts import raise_if_interrupt
from collectives.core.locks import fork_safe_lock
from collectives.core.specs import Tensor, TensorSpec
from collectives.plugins.catalog import Catalog
from collectives.plugins.conversions import how_to_convert
from collectives.plugins.parts import Hooks, Parts

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_RESERVED = {"backends": {"python"}, "engines": {"host", "device"}}


@dataclass(eq=False)
class Plugin:
    """A plugin is dormant until it has either `parts` or an `error`."""

    name: str
    entry_point: "EntryPoint | None" = None
    source: object = None
    hooks: Hooks | None = None
    framework: str | None = None
    parts: Parts | None = None
    error: str | None = None
    absent: bool = False  # the error is only that its framework is not installed

    @property
    def dormant(self) -> bool:
        return self.parts is None and self.error is None


class _Loading(threading.local):
    """The plugins whose code this thread is in, which may itself call the library."""

    def __init__(self) -> None:
        self.plugins: set[Plugin] = set()


class Registry:
    """No plugin's code runs under the lock: that code imports, and imports have locks too."""

    def __init__(self) -> None:
        self.catalog = Catalog()
        """Read without the lock on every call, so it is replaced whole."""
        self._plugins: list[Plugin] = []
        self._discovered = False
        self._lock = fork_safe_lock()
        self._loading = _Loading()

    def plugins(self) -> list[Plugin]:
        """All of them, with the entry points imported, so that their frameworks are known."""
        if not self._discovered:
            self._discover()
        for plugin in self._plugins:
            if plugin.dormant and plugin.hooks is None:
                self._isolate(plugin, _import)
        return list(self._plugins)

    def wake(self, wanted: Callable[[Plugin], bool] = lambda plugin: False) -> Catalog:
        """The catalog, with every plugin whose framework is imported or that is `wanted`."""
        for plugin in self.plugins():
            if plugin.dormant and plugin.hooks and (_framework_imported(plugin) or wanted(plugin)):
                self._isolate(plugin, self._activate)
        return self.catalog

    def describe(self, value: Tensor) -> TensorSpec:
        if describer := self.catalog.describers.get(type(value)):
            return describer(value)
        if owner := self.wake().owner(value):
            return owner.describe(value)
        kind = type(value)
        if kind in (list, tuple) or isinstance(value, Mapping) or hasattr(kind, "_fields"):
            article = "an" if kind.__name__[0] in "AEIOU" else "a"
            raise UnsupportedError(f"it is {article} {kind.__name__}, where one tensor belongs.")
        name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        advice = how_to_convert(value) or (
            f"The loaded ones are {', '.join(self.catalog.backends)}. Pass its tensors, in a dict "
            "or list if it has several, or install a plugin for it."
        )
        raise UnsupportedError(f"no backend takes the type {name}. {advice}{self.failures()}")

    def digest(self, tensor: Tensor) -> str:
        """A short text that is equal for tensors of one dtype, shape and bits."""
        import hashlib  # slow to import

        shape, dtype, device, *_ = self.describe(tensor)
        values = self.catalog.backends[device.backend].to_host(tensor).tobytes()
        return hashlib.blake2b(f"{shape}{dtype}".encode() + values, digest_size=12).hexdigest()

    def failures(self) -> str:
        """Sentences about the plugins that failed, for errors that these may be the cause of."""
        failed = (plugin for plugin in self.plugins() if plugin.error)
        return "".join(f" The plugin '{each.name}' failed to load: {each.error}" for each in failed)

    def register(self, source: object, name: str | None) -> None:
        if not isinstance(name, str | None):
            raise PluginError(f"a plugin's name must be a string, but is {name!r}.")
        plugin = Plugin(name or getattr(source, "__name__", None) or type(source).__name__)
        self.wake()
        try:
            _open(plugin, source)
            self._check_transports(plugin)
            parts = plugin.hooks.parts() if plugin.hooks and _framework_imported(plugin) else None
            with self._lock:
                twins = [p for p in self._plugins if p.source is source or p.name == name]
                if not all(twin.error for twin in twins):  # one that failed may be tried again
                    raise PluginError("it is registered already. Unregister it first.")
                self._add(plugin, parts, [*(p for p in self._plugins if p not in twins), plugin])
        except PluginError as error:
            add_context(error, f"plugin '{plugin.name}'")
            raise
        except Exception as error:
            raise_if_interrupt(error)
            raise PluginError(f"plugin '{plugin.name}': {type(error).__name__}: {error}") from error

    def unregister(self, source: object) -> None:
        self.plugins()
        with self._lock:
            for plugin in self._plugins if source is not None else ():
                if plugin.source is source or (isinstance(source, str) and plugin.name == source):
                    others = [other for other in self._plugins if other is not plugin]
                    self._plugins, self.catalog = (
                        others,
                        Catalog(p.parts for p in others if p.parts),
                    )
                    return
            names = ", ".join(plugin.name for plugin in self._plugins)
        raise PluginError(f"{source!r} is not a registered plugin. These are: {names}.")

    def _discover(self) -> None:
        from importlib.metadata import entry_points  # slow to import

        points = sorted(entry_points(group="collectives"), key=lambda p: (p.name, p.value))
        with self._lock:
            if not self._discovered:
                self._plugins = [Plugin(point.name, point) for point in points]
                self._discovered = True

    def _isolate(self, plugin: Plugin, step: Callable[[Plugin], None]) -> None:
        """Run a step of loading, so that its failure costs that plugin alone."""
        if plugin in self._loading.plugins:
            return
        try:
            self._loading.plugins.add(plugin)
            step(plugin)
        except (Exception, SystemExit) as error:
            raise_if_interrupt(error)  # the plugin stays dormant, for the next call to load
            self._fail(plugin, error)
        finally:
            self._loading.plugins.discard(plugin)

    def _fail(self, plugin: Plugin, error: BaseException) -> None:
        with self._lock:
            if not plugin.dormant:  # another thread got there first
                return
            if isinstance(error, ModuleNotFoundError) and plugin.framework:
                plugin.absent = f"{plugin.framework}.".startswith(f"{error.name}.")
            plugin.error = f"{type(error).__name__}: {error}"
        if not plugin.absent:
            import logging  # slow to import

            logging.getLogger("collectives").warning(
                "the plugin '%s' failed to load: %s", plugin.name, plugin.error
            )

    def _activate(self, plugin: Plugin) -> None:
        assert plugin.hooks is not None
        parts = plugin.hooks.parts()
        with self._lock:
            if plugin.dormant:
                self._add(plugin, parts, self._plugins)

    def _add(self, plugin: Plugin, parts: Parts | None, plugins: list[Plugin]) -> None:
        """Put `plugins` in force, among which `plugin` now has these parts."""
        if parts:
            _check_names(plugin, parts, {p: p.parts for p in self._plugins if p.parts})
        catalog = Catalog(filter(None, (parts if p is plugin else p.parts for p in plugins)))
        # No signal handler runs between plain assignments.
        plugin.parts, self._plugins, self.catalog = parts, plugins, catalog

    def _check_transports(self, plugin: Plugin) -> None:
        """A dormant plugin's transports are in force, so their names are taken already."""
        if plugin.hooks and (transports := plugin.hooks.transports()):
            others = {p: p.parts for p in self._plugins if p.parts}
            for other in self._plugins:
                if other.dormant and other.hooks:
                    try:
                        others[other] = Parts(transports=other.hooks.transports())
                    except Exception as error:  # it is reported when that plugin wakes
                        raise_if_interrupt(error)
            _check_names(plugin, Parts(transports=transports), others)


def _check_names(plugin: Plugin, parts: Parts, others: Mapping[Plugin, Parts]) -> None:
    for field in Parts._fields:
        taken = dict.fromkeys(_RESERVED.get(field, ()), "collectives")
        for other, its_parts in others.items():
            taken |= {part.name: other.name for part in getattr(its_parts, field)}
        for part in getattr(parts, field):
            if part.name in taken:
                raise PluginError(
                    f"'{taken[part.name]}' already has '{part.name}' among its {field}. "
                    "Rename one, or unregister the other."
                )
            taken[part.name] = plugin.name


def _import(plugin: Plugin) -> None:
    assert plugin.entry_point is not None
    module = importlib.import_module(plugin.entry_point.module)
    # The program itself may be importing the module, which then has no hooks yet.
    if not getattr(module.__spec__, "_initializing", False):
        _open(plugin, plugin.entry_point.load())


def _open(plugin: Plugin, source: object) -> None:
    hooks = Hooks(source)
    plugin.source, plugin.framework, plugin.hooks = source, hooks.framework(), hooks


def _framework_imported(plugin: Plugin) -> bool:
    return plugin.framework is None or sys.modules.get(plugin.framework) is not None


registry = Registry()


def register(plugin: object, name: str | None = None) -> None:
    """Add a plugin: a module or an object whose hooks are marked with `@collectives.hookimpl`.

    A malformed plugin, or one whose backend, engine or transport has a name that is taken, raises
    `PluginError`.
    """
    registry.register(plugin, name)


def unregister(plugin: object) -> None:
    """Remove a plugin, given itself or its name. An entry point's plugin has the entry's name."""
    registry.unregister(plugin)
