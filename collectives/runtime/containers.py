"""Which classes are containers. They go by their protocols, and optree is taught each once."""

import dataclasses
import sys
from collections import OrderedDict, UserList, defaultdict, deque
from collections.abc import Iterable, Mapping
from functools import partial
from types import MemberDescriptorType
from typing import Any

import optree

from collectives.core.interrupts import raise_if_interrupt
from collectives.core.locks import fork_safe_lock
from collectives.plugins.backend import Container
from collectives.plugins.registry import registry

NAMESPACE = "collectives"
DICTS, SEQUENCES = (dict, OrderedDict, defaultdict), (list, tuple, deque)
_registering = fork_safe_lock()
_dataclasses: dict[tuple[str, str], type] = {}  # for those that their module does not name


def is_container(value: object) -> bool:
    kind: Any = type(value)
    if kind in registry.catalog.describers or value is None or kind is str:
        return False
    if kind in DICTS or kind in SEQUENCES or _known_to_optree(kind):
        return True
    catalog = registry.wake()
    offers = (backend.container(kind) for backend in catalog.backends.values())
    functions = next(filter(None, offers), None) or _by_protocol(kind)
    if functions is None or catalog.owner(value):
        return False
    with _registering:
        if not _known_to_optree(kind):
            optree.register_pytree_node(kind, *functions, namespace=NAMESPACE)
        if dataclasses.is_dataclass(value):
            _dataclasses[kind.__module__, kind.__qualname__] = kind
    return True


def _known_to_optree(kind: Any) -> bool:
    return optree.register_pytree_node.get(kind, namespace=NAMESPACE) is not None


def _by_protocol(kind: type) -> Container | None:
    if issubclass(kind, Mapping):
        return _items, partial(_mapping, kind)
    if issubclass(kind, list | tuple | UserList):
        return lambda node: (list(node), None), partial(_sequence, kind)
    # The library's own, such as a ShardSpec, are leaves.
    if dataclasses.is_dataclass(kind) and not kind.__module__.startswith("collectives."):
        return _fields, lambda keys, values: record(kind, dict(zip(keys, values)))
    return None


def _items(mapping: Any) -> Any:
    return list(mapping.values()), tuple(mapping), tuple(mapping)


def _fields(node: Any) -> Any:
    """With the attributes that `__post_init__` has added, but without cached properties."""
    names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
    names += [n for n in getattr(node, "__dict__", ()) if n not in names and _is_new(type(node), n)]
    return _items({name: getattr(node, name) for name in names})


def _is_new(kind: type, name: str) -> bool:
    return not name.startswith("__") and all(name not in vars(base) for base in kind.__mro__)


def _mapping(kind: Any, keys: Any, values: Iterable[Any]) -> Any:
    """A mapping of that class if it can be made from a dict, and otherwise the dict."""
    items = dict(zip(keys, values))
    if issubclass(kind, dict) and hasattr(kind, "__dataclass_fields__"):
        return record(kind, items)
    try:
        mapping = kind(items)
        return mapping if mapping.keys() == items.keys() else items
    except (TypeError, ValueError, AttributeError) as error:
        raise_if_interrupt(error)
        return items


def _sequence(kind: Any, metadata: None, values: Iterable[Any]) -> Any:
    """Likewise, or else a plain tuple or list."""
    plain = tuple(values) if issubclass(kind, tuple) else list(values)
    try:
        return sequence if len(sequence := kind(plain)) == len(plain) else plain
    except (TypeError, ValueError) as error:
        raise_if_interrupt(error)
        return plain


def record(kind: type, items: Mapping[str, object]) -> object:
    """An instance of a dataclass or a named tuple, made without running any of its code."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items.values())
    base: Any = next((each for each in (OrderedDict, dict) if issubclass(kind, each)), object)
    made = base.__new__(kind)
    for name, value in items.items():
        if base is not object:  # a dataclass that is a dict too, as a Hugging Face model's output
            base.__setitem__(made, name, value)
        if isinstance(slot := getattr(kind, name, None), MemberDescriptorType):
            slot.__set__(made, value)
        else:
            vars(made)[name] = value
    return made


def known_class(module: str, name: str, keys: tuple[str, ...]) -> type | None:
    """The dataclass or named tuple of that name, if it is loaded, and has fields for these keys."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):  # not by getattr, which may import
        found = getattr(found, "__dict__", {}).get(part)
    found = found or _dataclasses.get((module, name))
    if not isinstance(found, type) or hasattr(found, "__del__"):
        return None
    if issubclass(found, tuple):
        return found if getattr(found, "_fields", None) == keys else None
    if not dataclasses.is_dataclass(found) or module.startswith("collectives"):
        return None
    fields = {field.name for field in dataclasses.fields(found)}
    complete = fields <= set(keys) or issubclass(found, dict)
    has_dict = "__slots__" not in vars(found)
    fits = all(key in fields or (has_dict and _is_new(found, key)) for key in keys)
    return found if complete and fits else None
