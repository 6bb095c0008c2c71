"""The arguments of a traced call, taken apart into operands and what is known while tracing."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from collectives.core.dtypes import Array, Kind, kind_of
from collectives.core.errors import CollectiveError, MismatchError, add_context
from collectives.core.numbers import NUMBER_DTYPES, PYTHON
from collectives.core.specs import Device, Specs, Tensor, TensorSpec, Tree
from collectives.core.statics import Absent
from collectives.groups.communicator import Communicator
from collectives.groups.hangs.sites import Site
from collectives.plugins.backend import Backend
from collectives.plugins.transforms import Transforms
from collectives.runtime.trees import Path, Structure, flatten, path_text, paths_of

HOST = Device("numpy")
_ONE_SHAPE = (
    "A traced call must know its result, and assumes that all ranks pass what this one does. If "
    "they do not, pass out=, as a jax.ShapeDtypeStruct of the result."
)


class Context(NamedTuple):
    """Where a call was traced."""

    communicator: Communicator
    backend: Backend
    transforms: Transforms
    site: Site


class Leaves(NamedTuple):
    """A tree without its tensors, which are a call's operands. Its Python numbers stay here.

    `structure` has None for each static leaf. If there are any, `whole` is the structure with
    them, which the other ranks must see, and `places` has each other leaf's position in it.
    """

    specs: Specs = ()
    numbers: tuple[object, ...] = ()  # None for each tensor
    structure: Structure | None = None
    whole: Structure | None = None
    places: tuple[int, ...] = ()

    @classmethod
    def plain(cls, specs: Sequence[TensorSpec]) -> "Leaves":
        """One tensor, or a list of several."""
        return cls.listed(specs) if specs[1:] else cls.listed(specs)._replace(structure=None)

    @classmethod
    def listed(cls, specs: Sequence[TensorSpec]) -> "Leaves":
        structure = flatten([0] * len(specs), "x")[1]
        return cls(tuple(on_host(spec) for spec in specs), (None,) * len(specs), structure)

    def keyed(self, leaves: Sequence[int]) -> "Leaves":
        """Some of the leaves, in a flat dict by their paths, as `replicate` sends gradients."""
        if self.structure is None:
            return self
        paths = _paths(self.structure)
        structure = flatten(OrderedDict((paths[leaf], 0) for leaf in leaves), "x")[1]
        return Leaves(tuple(self.specs[leaf] for leaf in leaves), (None,) * len(leaves), structure)

    @property
    def tensors(self) -> list[int]:
        """The leaf of each operand."""
        return [leaf for leaf, spec in enumerate(self.specs) if spec.device is not PYTHON]

    def with_operands(self, operands: Sequence[Tensor]) -> Tree:
        leaves = list(self.numbers)
        for leaf, operand in zip(self.tensors, operands):
            leaves[leaf] = operand
        return self.build_whole(leaves)

    def build_whole(self, leaves: Sequence[object]) -> Tree:
        """With stand-ins for the static leaves, for each of which a call returns None."""
        if self.whole is None:
            return self.build(leaves)
        return self.whole.unflatten(self.placed(leaves, [Absent()] * self.whole.num_leaves))

    def placed(self, leaves: Sequence[object], statics: Sequence[object]) -> list[object]:
        """The leaves of `whole`: those of `statics`, but for `leaves` at their places."""
        by_place = dict(zip(self.places, leaves))
        return [by_place.get(place, static) for place, static in enumerate(statics)]

    def build(self, leaves: Sequence[object]) -> Tree:
        if self.structure is None:
            return leaves[0] if leaves else None
        return self.structure.unflatten(leaves)

    def read(self, tree: Tree) -> list[Tensor]:
        """The leaves of a tree of this structure."""
        return [tree] if self.structure is None else self.structure.flatten_up_to(tree)

    def as_out(self, results: Sequence[Array]) -> Tree:
        """The `out` that writes into `results`. It has None for each Python number."""
        pairs = zip(self.specs, results)
        return self.build([None if spec.device is PYTHON else array for spec, array in pairs])

    def store_numbers(self, tree: Tree, results: Sequence[Array]) -> None:
        """Write the Python numbers of `tree`, which `as_out` left out, into `results`."""
        if any(spec.device is PYTHON for spec in self.specs):
            for spec, leaf, array in zip(self.specs, self.read(tree), results):
                if spec.device is PYTHON:
                    _store(leaf, array)

    def where(self, leaf: int) -> str:
        """As `Agreement.where`."""
        return "" if self.structure is None else f" at {path_text(_paths(self.structure)[leaf])}"

    def batched(self, size: int) -> "Leaves":
        def wider(spec: TensorSpec) -> TensorSpec:
            return spec if spec.device is PYTHON else spec._replace(shape=(size, *spec.shape))

        return self._replace(specs=tuple(map(wider, self.specs)))


@lru_cache(maxsize=16)
def _paths(structure: Structure) -> list[Path]:
    return list(paths_of(structure).leaves)


def on_host(spec: TensorSpec) -> TensorSpec:
    """As the call will see it when it runs."""
    return TensorSpec(spec.shape, spec.dtype, PYTHON if spec.device is PYTHON else HOST)


def number_spec(kind: type, *shape: int) -> TensorSpec:
    return TensorSpec(shape, NUMBER_DTYPES[kind], PYTHON)


@contextmanager
def named_errors(operation: str) -> Iterator[None]:
    """As `entry_point`, for a call that runs later. The `out` that it gets is not the user's."""
    try:
        yield
    except CollectiveError as error:
        text, _, advice = str(error).partition(" Pass one that matches")
        if advice and isinstance(error, MismatchError):
            error.args = (f"{text} {_ONE_SHAPE}",)
        add_context(error, operation)
        raise


def _store(value: object, into: Array) -> None:
    """Write a result that came as Python numbers into the narrower array that stands for them."""
    array, rounds = np.asarray(value), kind_of(into.dtype) in (Kind.FLOAT, Kind.COMPLEX)
    if array.shape == into.shape and np.can_cast(array.dtype, into.dtype, "same_kind"):
        with np.errstate(over="ignore"):
            into[...] = array
        if rounds or np.array_equal(into, array):
            return
    raise MismatchError(
        f"the result is {value!r}, but was traced as {into.dtype}{list(into.shape)}. Pass an array "
        "whose dtype holds it, on every rank."
    )
