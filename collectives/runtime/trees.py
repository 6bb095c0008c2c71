"""Members that are trees: their leaves matched by key, and results put back in their shape."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import optree

from collectives.core.errors import ArgumentError, MismatchError
from collectives.core.specs import Tensor, Tree
from collectives.runtime.containers import DICTS, NAMESPACE, SEQUENCES, is_container

Path: TypeAlias = tuple[Any, ...]
Structure: TypeAlias = optree.PyTreeSpec

MAX_DEPTH = 100


def flatten(tree: Tree, owner: str) -> tuple[list[Tensor], Structure]:
    """The leaves of `tree`, None apart, and its structure. `owner` names it in errors."""
    try:
        if is_container(tree):
            _inspect(tree, [], owner)
        return optree.tree_flatten(tree, namespace=NAMESPACE)
    except RecursionError as error:
        raise ArgumentError(f"{owner} is nested too deeply, or contains itself.") from error


def unflatten(structure: Structure, leaves: Sequence[Tensor], like: Tree = None) -> Tree:
    tree = structure.unflatten(leaves)
    if type(like) is OrderedDict:  # a state_dict keeps its modules' versions in an attribute
        vars(tree).update(vars(like))
    return tree


def _inspect(node: Any, ancestors: list[int], owner: str) -> None:
    """Find cycles before optree would, which is only after a thousand turns around them."""
    if id(node) in ancestors:
        raise ArgumentError(f"{owner} contains itself, so it is not a tree.")
    if len(ancestors) == MAX_DEPTH:
        raise ArgumentError(f"{owner} is nested more than {MAX_DEPTH} deep. Flatten it first.")
    children = node if isinstance(node, SEQUENCES) else children_by_key(node).values()
    samples = dict(zip(map(type, children), children))
    if containers := {kind for kind, sample in samples.items() if is_container(sample)}:
        ancestors.append(id(node))
        for child in children:
            if type(child) in containers:
                _inspect(child, ancestors, owner)
        ancestors.pop()


def children_by_key(node: Any) -> Mapping[Any, Any]:
    """The children of a container that is no sequence."""
    if type(node) in DICTS:
        return node  # type: ignore[no-any-return]
    children, _, keys, _ = optree.tree_flatten_one_level(node, namespace=NAMESPACE)
    return dict(zip(keys, children))


class Paths(NamedTuple):
    leaves: dict[Path, int]  # in the order of the flat list
    nones: frozenset[Path]


@lru_cache(maxsize=16)
def paths_of(structure: Structure) -> Paths:
    found = list(_walk(structure, ()))
    leaves = [path for path, is_none in found if not is_none]
    nones = frozenset(path for path, is_none in found if is_none)
    return Paths({path: position for position, path in enumerate(leaves)}, nones)


def _walk(structure: Structure, path: Path) -> Iterator[tuple[Path, bool]]:
    if structure.is_leaf(strict=True) or structure.kind == optree.PyTreeKind.NONE:
        yield path, structure.num_leaves == 0
        return
    named = structure.kind == optree.PyTreeKind.NAMEDTUPLE
    keys = optree.namedtuple_fields(structure.type) if named else structure.entries()  # type: ignore[arg-type]
    for key, child in zip(keys, structure.children()):
        yield from _walk(child, (*path, key))


def path_text(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path) or "the top"


@lru_cache(maxsize=64)
def match(
    reference: Structure, other: Structure, names: tuple[str, str], none_is_wild: bool = False
) -> list[int | None]:
    """For each leaf of `reference`, where `other` has the one with that path.

    With `none_is_wild`, a None in `other` stands for all below it, and these positions are None.
    """
    both = reference, other
    ours, theirs = map(paths_of, both)

    def require(paths: Any, within: Any, has: int, what: str) -> None:
        for path in paths:
            wild = none_is_wild and has == 0
            wild = wild and any(path[:depth] in theirs.nones for depth in range(len(path) + 1))
            if path in within or wild:
                continue
            if not path:
                raise MismatchError(
                    f"{names[has]} is {what}, but {names[1 - has]} is {_in_words(both[1 - has])}. "
                    "Pass tensors for both, or trees with the same keys."
                )
            found = f"{names[has]} has {what} at {path_text(path)}, but {names[1 - has]}"
            if path in (theirs, ours)[has].nones:
                raise MismatchError(
                    f"{found} has None there. Pass None in both or in neither, as with zeros for "
                    "the gradient of an unused parameter."
                )
            raise MismatchError(f"{found} does not. The trees must have the same keys.")

    require(ours.leaves, theirs.leaves, 0, "a value")
    require(theirs.leaves, ours.leaves, 1, "a value")
    if not none_is_wild:
        require(ours.nones, theirs.nones, 0, "None")
        require(theirs.nones, ours.nones, 1, "None")
    return [theirs.leaves.get(path) for path in ours.leaves]


def _in_words(structure: Structure) -> str:
    if structure.type is None:
        return "a value"
    return "None" if structure.type is type(None) else f"a {structure.type.__name__}"


class Forest:
    """Trees with the same keys, one for each member. `tensors` lists them leaf by leaf."""

    def __init__(self, members: Sequence[Tree], name_of: Callable[[int], str]) -> None:
        self.members = members
        self._columns: list[list[Tensor]] = []
        self._structures: list[Structure] = []
        self._orders: list[list[int] | None] = []
        for index, member in enumerate(members):
            leaves, structure = flatten(member, name_of(index))
            self._structures.append(structure)
            order = self._order(structure, (name_of(0), name_of(index))) if index else None
            self._orders.append(order)
            self._columns.append(leaves if order is None else [leaves[i] for i in order])
        self.structure = self._structures[0]
        self.tensors = list(chain.from_iterable(zip(*self._columns)))

    def _order(self, other: Structure, names: tuple[str, str], wild: bool = False) -> Any:
        reference = self._structures[0]
        return None if other == reference else match(reference, other, names, wild)

    @property
    def plain(self) -> bool:
        """Whether the members are no trees after all."""
        return self.structure.is_leaf(strict=True)

    @cached_property
    def paths(self) -> list[Path]:
        return list(paths_of(self.structure).leaves)

    def path_text(self, leaf: int) -> str:
        return path_text(self.paths[leaf])

    def entries(self, out: Tree, name: str) -> list[Tensor | None]:
        """One member's `out`, as an entry for each leaf."""
        if out is self.members[0]:
            return self._columns[0]
        leaves, structure = flatten(out, name)
        order = self._order(structure, ("the result", name), wild=True)
        return leaves if order is None else [None if i is None else leaves[i] for i in order]

    def build(self, member: int, leaves: Sequence[Tensor]) -> Tree:
        """A tree with that member's containers and key order."""
        member = min(member, len(self.members) - 1)  # a lone sender's tree serves every receiver
        if order := self._orders[member]:
            placed = [None] * len(leaves)
            for position, leaf in zip(order, leaves):
                placed[position] = leaf
            leaves = placed
        return unflatten(self._structures[member], leaves, like=self.members[member])
