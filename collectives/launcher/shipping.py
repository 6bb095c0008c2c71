"""Pickles a function so that a new process can load it, even if it cannot import its module."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType

import cloudpickle


@contextmanager
def sent_by_value_if_need_be(job: object) -> Iterator[None]:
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
