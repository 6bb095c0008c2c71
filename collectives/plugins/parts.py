"""Collects a plugin's parts through its hooks, and refuses malformed ones."""

import inspect
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import pluggy

from collectives.core.errors import PluginError
from collectives.core.operations import OPERATIONS
from collectives.core.reductions import ReduceOp
from collectives.plugins import hooks
from collectives.plugins.backend import Backend
from collectives.plugins.engine import OPTIONS, Engine
from collectives.plugins.local import Autograd, Local
from collectives.plugins.transport import Transport


class Parts(NamedTuple):
    backends: tuple[Backend, ...] = ()
    engines: tuple[Engine, ...] = ()
    transports: tuple[Transport, ...] = ()


class Hooks:
    """One plugin's hooks. Each plugin has a manager of its own, so a failure costs no other."""

    def __init__(self, plugin: object) -> None:
        if inspect.isclass(plugin):
            raise PluginError(f"it is the class {plugin.__name__}. Register an instance of it.")
        self._manager = pluggy.PluginManager("collectives")
        self._manager.add_hookspecs(hooks)
        try:
            self._manager.register(plugin)
            self._manager.check_pending()
        except pluggy.PluginValidationError as error:
            raise PluginError(f"{error}. The hooks are {_HOOK_NAMES}.") from error
        if not self._manager.get_hookcallers(plugin):
            raise PluginError(f"it has no hook. Mark one of {_HOOK_NAMES} with @hookimpl.")

    def framework(self) -> str | None:
        answers = self._manager.hook.collectives_framework()
        if answers and not isinstance(answers[0], str):
            raise PluginError(f"collectives_framework must return a name, not {answers[0]!r}.")
        return answers[0] if answers else None

    def parts(self) -> Parts:
        backends, engines = self._ask("backends", Backend), self._ask("engines", Engine)
        parts = Parts(backends, engines, self.transports())
        for backend in parts.backends:
            _check_backend(backend)
        for engine in parts.engines:
            _check_engine(engine)
        return parts

    def transports(self) -> tuple[Transport, ...]:
        transports: tuple[Transport, ...] = self._ask("transports", Transport)
        for transport in transports:
            _check_transport(transport)
        return transports

    def _ask(self, what: str, base: type) -> tuple[Any, ...]:
        hook = f"collectives_{what}"
        parts: list[Any] = []
        for answer in getattr(self._manager.hook, hook)():
            if not isinstance(answer, Iterable):
                raise PluginError(f"{hook} must return a list, but returned {answer!r}.")
            parts += answer
        for part in parts:
            _check_instance(part, base, f"each of the {what} from {hook}")
            name = getattr(part, "name", None)
            if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
                raise PluginError(
                    f"{type(part).__name__}.name is {name!r}, but must be a lower-case word."
                )
            if not isinstance(getattr(part, "priority", 0), int | float):
                raise PluginError(f"{type(part).__name__}.priority must be a number.")
        return tuple(parts)


_HOOK_NAMES = ", ".join(name for name in vars(hooks) if name.startswith("collectives_"))


def _check_instance(part: object, base: type, role: str) -> None:
    if not isinstance(part, base):
        raise PluginError(
            f"{role} must be an instance of a collectives.{base.__name__} subclass, not {part!r}."
        )
    for name, declared in inspect.getmembers(base, inspect.isfunction):
        arguments = list(inspect.signature(declared).parameters)[1:]
        try:
            inspect.signature(getattr(part, name)).bind(*arguments)
        except TypeError as error:
            raise PluginError(
                f"{type(part).__name__}.{name} must be a method of ({', '.join(arguments)})."
            ) from error


def _check_backend(backend: Backend) -> None:
    owner = type(backend)
    if backend.local is not None:
        _check_instance(backend.local, Local, f"{owner.__name__}.local")
    if backend.autograd is not None:
        _check_instance(backend.autograd, Autograd, f"{owner.__name__}.autograd")
        if backend.local is None:
            raise PluginError(f"{owner.__name__} has an autograd, so it needs a local too.")
    if owner.check_writable is not Backend.check_writable and owner.write is Backend.write:
        raise PluginError(f"{owner.__name__} has check_writable, so it needs write too.")


def _check_engine(engine: Engine) -> None:
    known: dict[str, Collection[str] | None] = {
        "operations": OPERATIONS,
        "reductions": list(ReduceOp),
        "options": OPTIONS,
    }
    if engine.backends is not None:
        known["backends"] = None
    for field, choices in known.items():
        where, declared = f"{type(engine).__name__}.{field}", getattr(engine, field, None)
        if isinstance(declared, str) or not isinstance(declared, Collection):
            raise PluginError(f"{where} must be a collection of names, but is {declared!r}.")
        for name in declared:
            if choices is not None and name not in choices:
                raise PluginError(
                    f"{where} has {name!r}; choose from {', '.join(sorted(choices))}."
                )
    folds = any(OPERATIONS[name].combine == "fold" for name in engine.operations)
    if folds and not engine.reductions:
        raise PluginError(f"{type(engine).__name__} reduces, so it must declare its reductions.")


def _check_transport(transport: Transport) -> None:
    owner, ways = type(transport), ("open", "from_environment", "wrap")
    if transport.name in ("auto", "threads", "shm"):
        raise PluginError(f"{owner.__name__}.name is '{transport.name}', which is built in.")
    if all(getattr(owner, way) is getattr(Transport, way) for way in ways):
        raise PluginError(f"{owner.__name__} opens no link. Implement one of {', '.join(ways)}.")
