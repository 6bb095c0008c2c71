"""The containers and keys of a tree, in a form that JSON can carry to another rank."""

from collections import OrderedDict, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Any

from collectives.calls.trees import MAX_DEPTH, Structure, flatten, match, paths_of
from collectives.core.errors import UnsupportedError


@dataclass(frozen=True, order=True)
class _Opaque:
    """A key that can be compared by its `repr`, but not made again."""

    text: str

    def __repr__(self) -> str:
        return self.text


def sketch(structure: Structure) -> Any:
    """The tree as JSON values, with each leaf's position in its place."""
    return _sketch(structure.unflatten(range(structure.num_leaves)))


def _sketch(node: Any) -> Any:
    if node is None or type(node) is int:
        return node
    if isinstance(node, Mapping):
        kind = "ordered" if isinstance(node, OrderedDict) else "dict"
        return [kind, [_sketch_key(key) for key in node], [_sketch(v) for v in node.values()]]
    children = [_sketch(child) for child in node]
    if hasattr(node, "_fields"):
        return ["named", [type(node).__name__, *node._fields], children]
    return ["tuple" if isinstance(node, tuple) else "list", [], children]


def _sketch_key(key: Any) -> Any:
    if key is None or isinstance(key, str | int | float):
        return key
    if isinstance(key, Integral):
        return int(key)
    return [_sketch_key(part) for part in key] if isinstance(key, tuple) else {"repr": repr(key)}


class Outline:
    """A sketch, read back. Leaf `k` of `structure` is leaf `positions[k]` of the original."""

    def __init__(self, sketched: Any) -> None:
        self.tree = _build(sketched, 0)
        self.positions, self.structure = flatten(self.tree, "a tree")
        if sorted(self.positions) != list(range(len(self.positions))):
            raise ValueError("the leaves of its tree are misnumbered")
        self.paths = list(paths_of(self.structure).leaves)

    def positions_in(self, other: "Outline", names: tuple[str, str]) -> list[int]:
        """For each leaf, where the original of `other` has the one with that path."""
        if other is self:
            return self.positions
        order: list[Any] = match(self.structure, other.structure, names)
        return [other.positions[leaf] for leaf in order]

    def check_keys(self) -> None:
        """Refuse a tree that cannot be handed to the caller as it is."""
        for path in self.paths:
            for key in filter(_is_opaque, path):
                raise UnsupportedError(
                    f"the sender's tree has the key {key}, which cannot be sent. Use strings or "
                    "numbers as keys, or pass a tree with the same keys on this rank too."
                )


def _is_opaque(key: Any) -> bool:
    return any(map(_is_opaque, key)) if isinstance(key, tuple) else isinstance(key, _Opaque)


def _build(node: Any, depth: int) -> Any:
    if node is None or type(node) is int:
        return node
    if depth > MAX_DEPTH:
        raise ValueError("its tree is nested too deeply")
    kind, keys, children = node
    values = [_build(child, depth + 1) for child in children]
    if kind == "named":
        return _named_tuple(*keys)(*values)
    if kind in ("dict", "ordered"):
        items = zip(map(_build_key, keys), values, strict=True)
        return dict(items) if kind == "dict" else OrderedDict(items)
    return {"list": list, "tuple": tuple}[kind](values)


def _build_key(key: Any) -> Any:
    if isinstance(key, list):
        return tuple(map(_build_key, key))
    return _Opaque(str(key["repr"])) if isinstance(key, dict) else key


@lru_cache(maxsize=256)
def _named_tuple(name: str, *fields: str) -> Any:
    return namedtuple(name if name.isidentifier() else "Named", fields, rename=True)
