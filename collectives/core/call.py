"""A checked call: everything that is known about it, except the values."""

from dataclasses import dataclass
from typing import NamedTuple

from collectives.core.dtypes import DType, Kind, dtype_text, kind_of
from collectives.core.operations import OPERATIONS, Operation
from collectives.core.reductions import ReduceOp
from collectives.core.request import Sizes
from collectives.core.specs import Device, TensorSpec


class Leaf(NamedTuple):
    """One position in the members' trees. A call on plain tensors has one leaf.

    Dims are never negative, and are None where the operation does not split or does not join.
    """

    sources: tuple[TensorSpec, ...]  # one for each member passed in
    targets: tuple[TensorSpec, ...]  # one for each of the call's receivers
    dtype: DType  # of the targets, and of the sources once they are cast
    op: ReduceOp | None = None  # on bools, `any`, `all`, `min` and `max` arrive as `or` and `and`
    split_dim: int | None = None
    sizes: tuple[Sizes, ...] = ()  # sizes[i][j]: source i's share for target j, along split_dim
    concat_dim: int | None = None
    stack: bool = False  # whether concat_dim is a new dim

    @property
    def devices(self) -> tuple[Device, ...]:
        """Those of the sources and targets, each once."""
        return tuple(dict.fromkeys(spec.device for spec in self.sources + self.targets))

    @property
    def even(self) -> bool:
        """Whether all sources are of one shape, and so are all the shares cut from them."""
        shapes = {source.shape for source in self.sources}
        return len(shapes) == 1 and len({size for row in self.sizes for size in row}) <= 1


@dataclass(frozen=True, slots=True)
class Call:
    """What an engine is asked to run. Tensors and results are listed leaf by leaf."""

    operation: str
    leaves: tuple[Leaf, ...]
    members: int
    root: int = 0
    offset: int = 0
    wrap: bool = True
    weighted: bool = False
    deterministic: bool = False

    @property
    def leaf(self) -> Leaf:
        """The only leaf, which is all that an engine gets unless it declares `"trees"`."""
        (leaf,) = self.leaves
        return leaf

    @property
    def receivers(self) -> tuple[int, ...]:
        """The members that get a result."""
        if row_of(self).rooted:
            return (self.root,)
        members = range(self.members)
        return tuple(members if self.wrap else filter(self.senders_to, members))

    def senders_to(self, member: int) -> range:
        """The sources that a receiver's result is made of, in order."""
        senders = row_of(self).senders
        if senders != "neighbour":
            return range(self.members if senders == "all" else 1)
        sender = (member - self.offset) % self.members if self.wrap else member - self.offset
        return range(sender, sender + 1) if 0 <= sender < self.members else range(0)


def row_of(call: Call) -> Operation:
    return OPERATIONS[call.operation]


def senders_of(call: Call) -> tuple[int, ...]:
    """In a call on ranks, the rank behind each source of a leaf."""
    return (call.root,) if row_of(call).senders == "one" else tuple(range(call.members))


def needs_cast(leaf: Leaf) -> bool:
    return any(source.dtype != leaf.dtype for source in leaf.sources)


def after_cast(leaf: Leaf) -> Leaf:
    return leaf._replace(sources=tuple(each._replace(dtype=leaf.dtype) for each in leaf.sources))


def why_raw(leaf: Leaf) -> str | None:
    """Plugins are handed only the dtypes that `as_dtype` takes."""
    raw = (spec.dtype for spec in leaf.sources if kind_of(spec.dtype) is Kind.RAW)
    return next((f"{dtype_text(dtype)} is moved only on the host" for dtype in raw), None)
