"""Pickles a function so that a new process can load it, even if it cannot import its module.

cloudpickle sends such code by value, but drops its file name, and leaves what the script defines
out of the new process's `__main__`, where pickle looks for it. This module restores both.
"""

import io
import linecache
import marshal
import pickle
import sys
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from weakref import WeakValueDictionary

import cloudpickle

# In a rank, those that its launcher has by name. The keys are their ids.
_script_classes: WeakValueDictionary[int, type] = WeakValueDictionary()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, by_name: Container[int] = ()) -> None:
        super().__init__(file)
        self._by_name = by_name
        self.definitions: dict[str, type | FunctionType] = {}  # of `__main__`, by qualified name
        self.files: set[str] = set()

    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, CodeType):
            self.files.add(obj.co_filename)
            with suppress(ValueError):  # its constants have been tampered with
                return marshal.loads, (marshal.dumps(obj),)
        elif isinstance(obj, type | FunctionType) and _in_main(obj.__qualname__) is obj:
            if id(obj) in self._by_name:  # by value, it would overwrite the launcher's methods
                return NotImplemented
            if obj.__module__ == "__main__":
                self.definitions[obj.__qualname__] = obj
        return super().reducer_override(obj)


def pack(value: object) -> bytes:
    """For a rank to `unpack`."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    with _sent_by_value_if_need_be(value):
        pickler.dump(value)
        # A notebook's cells are in this cache alone, with no time of change.
        cached = {name: linecache.cache.get(name, ()) for name in pickler.files}
        sources = {name: entry for name, entry in cached.items() if entry[1:2] == (None,)}
        pickler.dump((pickler.definitions.copy(), sources))
    return file.getvalue()


def pack_definition(name: str) -> bytes:
    """The script's class or function of this name, or else None, for a rank to `unpack`."""
    if isinstance(found := _in_main(name), type | FunctionType):
        with suppress(Exception):
            return pack(found)
    return pack(None)


def unpack(packed: bytes) -> object:
    unpickler = pickle.Unpickler(io.BytesIO(packed))
    value, (definitions, sources) = unpickler.load(), unpickler.load()
    linecache.cache.update(sources)
    for name, definition in definitions.items():
        definition.__qualname__ = name
        if "." not in name:
            setattr(sys.modules["__main__"], name, definition)
        if isinstance(definition, type):
            _script_classes[id(definition)] = definition
    return value


def pack_reply(value: object) -> bytes:
    """For the launcher to load with pickle."""
    file = io.BytesIO()
    _Pickler(file, _script_classes).dump(value)
    return file.getvalue()


def _in_main(qualified_name: str) -> object:
    found: object = sys.modules["__main__"]
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found


@contextmanager
def _sent_by_value_if_need_be(job: object) -> Iterator[None]:
    """cloudpickle refers to any module in `sys.modules` by name, even one loaded from a path."""
    parts = [job.func, *job.args] if isinstance(job, partial) else [job]
    modules = {sys.modules.get(getattr(part, "__module__", None) or "") for part in parts}
    with ExitStack() as stack:
        for module in filter(None, modules):
            registered = module.__name__ in cloudpickle.list_registry_pickle_by_value()
            if not registered and not _can_be_imported(module):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _can_be_imported(module: ModuleType) -> bool:
    names, path = module.__name__.split("."), None
    for depth in range(1, len(names) + 1):
        name = ".".join(names[:depth])
        try:
            spec = next(filter(None, (f.find_spec(name, path) for f in sys.meta_path)), None)
        except (ImportError, KeyError, AttributeError):
            return False
        if spec is None:
            return False
        path = list(spec.submodule_search_locations or ())
    return True
