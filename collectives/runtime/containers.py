"""Which classes are containers. They go by their protocols, and optree is taught each once."""

import dataclasses
import sys
import threading
from collections import OrderedDict, UserList, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from inspect import getattr_static
from types import MemberDescriptorType, ModuleType
from typing import Any

import optree

from collectives.core.interrupts import raise_if_interrupt
from collectives.core.locks import fork_safe_lock
from collectives.core.statics import is_python
from collectives.plugins.backend import Container
from collectives.plugins.registry import registry

NAMESPACE = "collectives"
DICTS, SEQUENCES = (dict, OrderedDict, defaultdict), (list, tuple, deque)
_registering = fork_safe_lock()
# Dataclasses that their module does not name. Ranks that are threads may each have defined one.
_seen: dict[str, type] = {}
_seen_here = threading.local()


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
    return True


def _known_to_optree(kind: Any) -> bool:
    return optree.register_pytree_node.get(kind, namespace=NAMESPACE) is not None


def _by_protocol(kind: type) -> Container | None:
    if issubclass(kind, Mapping):
        return _items, partial(_mapping, kind)
    if issubclass(kind, list | tuple | UserList):
        return lambda node: (list(node), _attributes(node)), partial(_sequence, kind)
    # The library's own, such as a ShardSpec, are leaves.
    if dataclasses.is_dataclass(kind) and not kind.__module__.startswith("collectives."):
        return _fields, lambda keys, values: record(kind, dict(zip(keys, values)))
    return None


def _attributes(node: object, keys: Collection[object] = ()) -> tuple[tuple[str, object], ...]:
    """Those of a mapping or a sequence that its results get too: numbers, text and the like."""
    own = getattr(node, "__dict__", {}).items()
    return tuple((name, x) for name, x in own if name not in keys and is_python(x))


def _items(mapping: Any) -> Any:
    keys = tuple(mapping)
    return list(mapping.values()), (keys, _attributes(mapping, mapping)), keys


def _fields(node: Any) -> Any:
    """With the attributes that `__post_init__` has added, but without cached properties."""
    kind = type(node)
    for seen in _seen, vars(_seen_here):
        seen[f"{kind.__module__} {kind.__qualname__}"] = kind
    names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
    names += [n for n in getattr(node, "__dict__", ()) if n not in names and _is_state(kind, n)]
    return [getattr(node, name) for name in names], tuple(names), tuple(names)


def _is_state(kind: type, name: str) -> bool:
    return not (name.startswith("__") or hasattr(getattr_static(kind, name, None), "__get__"))


def _mapping(kind: Any, metadata: Any, values: Iterable[Any]) -> Any:
    keys, attributes = metadata
    items = dict(zip(keys, values))
    is_record = issubclass(kind, dict) and hasattr(kind, "__dataclass_fields__")

    def holds_them(made: Any) -> bool:
        # A config's class may wrap the dicts in it.
        same = (made[key] is x or isinstance(x, Mapping | list | tuple) for key, x in items.items())
        return made.keys() == items.keys() and all(same)

    return _rebuilt(partial(record, kind) if is_record else kind, items, holds_them, attributes)


def _sequence(kind: Any, attributes: Any, values: Iterable[Any]) -> Any:
    plain = tuple(values) if issubclass(kind, tuple) else list(values)

    def holds_them(made: Any) -> bool:
        pairs = zip(made, plain)  # a torch.Size makes its integers anew
        return len(made) == len(plain) and all(
            a is b or (type(a) is int and a == b) for a, b in pairs
        )

    return _rebuilt(kind, plain, holds_them, attributes)


def _rebuilt(kind: Any, plain: Any, holds_them: Callable[[Any], bool], attributes: Any) -> Any:
    """`kind(plain)`, or else `plain`, if that class takes other arguments or changes its items."""
    try:
        if not holds_them(made := kind(plain)):
            return plain
    except (TypeError, ValueError, AttributeError) as error:
        raise_if_interrupt(error)
        return plain
    if attributes:
        vars(made).update(attributes)
    return made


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
    for part in name.split("."):  # not by getattr, which may import, or load a lazy module
        is_scope = issubclass(type(found), ModuleType | type)
        found = object.__getattribute__(found, "__dict__").get(part) if is_scope else None
    if found is None:
        found = vars(_seen_here).get(key := f"{module} {name}") or _seen.get(key)
    if not issubclass(type(found), type) or hasattr(found, "__del__"):
        return None
    if issubclass(found, tuple):
        return found if getattr(found, "_fields", None) == keys else None
    if not hasattr(found, "__dataclass_fields__") or module.startswith("collectives"):
        return None
    fields = {field.name: field.default for field in dataclasses.fields(found)}
    may_be_missing = issubclass(found, dict)  # as an output of a model leaves out what is None
    if not all(name in keys or (may_be_missing and it is None) for name, it in fields.items()):
        return None
    has_dict = "__slots__" not in vars(found)
    fits = all(key in fields or (has_dict and _is_state(found, key)) for key in keys)
    return found if fits else None
