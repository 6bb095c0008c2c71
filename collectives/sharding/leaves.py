"""The leaves of a tree that is to be sharded: which are tensors, and the placements of each."""

from collections.abc import Mapping, Sequence

import numpy as np

from collectives.core.dtypes import DType
from collectives.core.errors import CollectiveError, MismatchError, UnsupportedError, add_context
from collectives.core.numbers import Number
from collectives.core.specs import Shape, Tree
from collectives.core.statics import is_python
from collectives.runtime.trees import (
    Path,
    children_by_key,
    flatten,
    path_text,
    paths_of,
    unflatten,
)
from collectives.sharding.mesh import Mesh
from collectives.sharding.placements import Placement, Placements
from collectives.sharding.spec import ShardSpec
from collectives.sharding.tensor import ShardedTensor


def is_plain(leaf: object) -> bool:
    """Whether a leaf is never sharded: a number, a string, a PRNG key, a function or the like."""
    if isinstance(leaf, ShardedTensor | ShardSpec):
        return False
    if isinstance(leaf, np.generic | Number) or is_python(leaf):
        return True
    return str(getattr(leaf, "dtype", "")).startswith("key<")


def located(path: Path) -> str:
    """What errors put after a tensor's name."""
    return f" at {path_text(path)}" if path else ""


class Leaves:
    """A tree's leaves by path. `tensors` has the paths of its tensors, in one order on all ranks.

    A value that is no container counts as a tensor. `names` says which do in a tree that only has
    their places, as `located` writes them.
    """

    def __init__(self, tree: Tree, names: Sequence[str] | None = None) -> None:
        leaves, self._structure = flatten(tree, "the tree")
        self._tree, self.values = tree, dict(zip(paths_of(self._structure).leaves, leaves))
        if names is None:
            found = (path for path, leaf in self.values.items() if not (path and is_plain(leaf)))
            self.tensors = sorted(found, key=path_text)
        else:
            paths = {located(path): path for path in self.values}
            self.tensors = [paths[name] for name in names]
        if isinstance(tree, list) and leaves and not self.tensors:
            raise UnsupportedError("the list holds no tensor. Make it one: `np.asarray(x)`.")

    def rebuilt(self, new: Mapping[Path, object]) -> Tree:
        """The tree, with `new` in place of those leaves."""
        leaves = [new.get(path, leaf) for path, leaf in self.values.items()]
        return unflatten(self._structure, leaves, like=self._tree)


def is_one_entry(given: object, mesh: Mesh) -> bool:
    """Whether `given` places one tensor, or is a tree. A list with one for each axis is no tree."""
    if type(given) in (list, tuple) and isinstance(given, Sequence):
        flat = len(given) <= len(mesh.shape) and all(isinstance(x, str | Placement) for x in given)
        return flat and len(Placements(given)) == len(mesh.shape)
    if given is None or isinstance(given, str | Placement | Placements):
        return True
    return flatten(given, "placements")[1].is_leaf(strict=True)


def spec_at(given: Tree, path: Path, shape: Shape, dtype: DType, mesh: Mesh) -> ShardSpec:
    """A leaf's spec, by its entry in the placements `given`, or that of a subtree which holds it.

    A 0-d leaf, such as a counter, is replicated unless it has an entry of its own.
    """
    replicated = "R" * len(mesh.shape)
    for key in path:
        children = _children(given, mesh)
        if children is not None and key in children:
            given = children[key]
            continue
        if not shape:
            given = replicated
        elif children is not None:
            raise MismatchError(
                f"the tree has a tensor{located(path)}, but placements has no entry for it. Give "
                "it one, or pass the same placements for all tensors."
            )
        break
    try:
        return ShardSpec(shape, dtype, mesh, replicated if given is None and path else given)
    except CollectiveError as error:
        if path:
            add_context(error, f"the tensor{located(path)}")
        raise


def _children(node: Tree, mesh: Mesh) -> Mapping[object, Tree] | None:
    if isinstance(node, dict):
        return node
    if is_one_entry(node, mesh):
        return None
    if isinstance(node, Sequence):
        return dict(zip(getattr(node, "_fields", range(len(node))), node))
    return children_by_key(node)
