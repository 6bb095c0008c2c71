"""The containers and keys of a tree, in a form that JSON can carry to another rank."""

import keyword
from collections import OrderedDict, UserList, namedtuple
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, is_dataclass
from functools import lru_cache
from itertools import count
from numbers import Integral
from typing import Any

import optree
from optree import PyTreeKind

from collectives.core.errors import UnsupportedError
from collectives.core.specs import Tree
from collectives.runtime.containers import NAMESPACE, known_class, record
from collectives.runtime.trees import MAX_DEPTH, Structure, flatten, match, paths_of
from collectives.transports.wire import expect


@dataclass(frozen=True, order=True)
class _Opaque:
    """A key that can be compared by its `repr`, but not made again."""

    text: str

    def __repr__(self) -> str:
        return self.text


def encode_treespec(structure: Structure) -> object:
    """The tree as JSON values, with each leaf's position in its place."""
    return _encode(structure, count())


def _encode(node: Structure, positions: Iterator[int]) -> object:
    if node.kind == PyTreeKind.LEAF:
        return next(positions)
    if node.kind == PyTreeKind.NONE:
        return None
    container: Any = node.type
    children = [_encode(child, positions) for child in node.children()]
    if node.kind == PyTreeKind.NAMEDTUPLE:
        return ["named", [*_name_of(container), *container._fields], children]
    if node.kind in (PyTreeKind.LIST, PyTreeKind.DEQUE):
        return ["list", [], children]
    if node.kind in (PyTreeKind.TUPLE, PyTreeKind.STRUCTSEQUENCE):
        return ["tuple", [], children]
    if issubclass(container, list | tuple | UserList):
        return ["tuple" if issubclass(container, tuple) else "list", [], children]
    items: Any = dict(zip(node.entries(), children))
    if is_dataclass(container) and all(type(key) is str for key in items):
        return ["dataclass", [*_name_of(container), *items], children]
    if node.kind in (PyTreeKind.DICT, PyTreeKind.DEFAULTDICT):  # whose entries come sorted
        items = node.one_level().unflatten(children)  # type: ignore[union-attr]
    kind = "ordered" if issubclass(container, OrderedDict) else "dict"
    keys = [_encode_key(key) for key in items]
    if len(set(map(repr, keys))) < len(keys):
        raise UnsupportedError(
            f"two keys of a {container.__name__} print alike, so other ranks could not tell them "
            "apart. Use strings or numbers as keys."
        )
    return [kind, keys, list(items.values())]


def _name_of(container: Any) -> tuple[str, str]:
    return container.__module__, container.__qualname__


def _encode_key(key: object) -> object:
    if key is None or isinstance(key, str | int | float):
        return key
    if isinstance(key, Integral):
        return int(key)
    return [_encode_key(part) for part in key] if isinstance(key, tuple) else {"repr": repr(key)}


class WireTreeSpec:
    """An encoded tree, read back. Leaf `k` of `structure` is the original's `positions[k]`."""

    def __init__(self, encoded: object) -> None:
        self.tree = _build(encoded, 0)
        self.positions, self.structure = flatten(self.tree, "a tree")
        if sorted(self.positions) != list(range(len(self.positions))):
            raise ValueError("the leaves of its tree are misnumbered")
        self.paths = list(paths_of(self.structure).leaves)

    def positions_in(self, other: "WireTreeSpec", names: tuple[str, str]) -> list[int]:
        """For each leaf, where the original of `other` has the one with that path."""
        if other is self:
            return self.positions
        order: list[Any] = match(self.structure, other.structure, names)
        return [other.positions[leaf] for leaf in order]

    def check_keys(self) -> None:
        """Refuse a tree that cannot be handed to the caller as it is."""
        for path in (*self.paths, *paths_of(self.structure).nones):
            for key in filter(_is_opaque, path):
                raise UnsupportedError(
                    f"the sender's tree has the key {key}, which cannot be sent. Use strings or "
                    "numbers as keys, or pass a tree with the same keys on this rank too."
                )


def _is_opaque(key: object) -> bool:
    return any(map(_is_opaque, key)) if isinstance(key, tuple) else isinstance(key, _Opaque)


def _build(node: Any, depth: int) -> Tree:
    if node is None or type(node) is int:
        return node
    if depth > MAX_DEPTH:
        raise ValueError("its tree is nested too deeply")
    kind, keys, children = node
    values = [_build(child, depth + 1) for child in children]
    if kind in ("named", "dataclass"):
        module, name, *fields = (expect(str, key) for key in keys)
        if len({*fields}) != len(values) or len(fields) != len(values):
            raise ValueError("the fields of a class do not match its values")
        return _Record(values, (kind, module, name, tuple(fields)))
    if kind in ("dict", "ordered"):
        items = zip(map(_build_key, keys), values, strict=True)
        return dict(items) if kind == "dict" else OrderedDict(items)
    return {"list": list, "tuple": tuple}[kind](values)


def _build_key(key: object) -> object:
    if isinstance(key, list):
        return tuple(map(_build_key, key))
    return _Opaque(str(key["repr"])) if isinstance(key, dict) else key


@dataclass
class _Record:
    """A dataclass or a named tuple of a peer's. Its class is looked for when a result is built."""

    values: list[Tree]
    label: tuple[str, str, str, tuple[str, ...]]  # its kind, module, name and fields


def _instance(label: Any, values: Iterable[Tree]) -> Any:
    kind, module, name, fields = label
    items = dict(zip(fields, values))
    if known := known_class(module, name, fields):
        return record(known, items)
    return _named_tuple(name.rpartition(".")[2], fields)(*values) if kind == "named" else items


optree.register_pytree_node(
    _Record,  # type: ignore[arg-type]
    lambda node: (node.values, node.label, node.label[-1]),  # type: ignore[attr-defined]
    _instance,
    namespace=NAMESPACE,
)


@lru_cache(maxsize=256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Callable[..., tuple[object, ...]]:
    usable = name.isidentifier() and not keyword.iskeyword(name)
    return namedtuple(name if usable else "Named", fields, rename=True)
