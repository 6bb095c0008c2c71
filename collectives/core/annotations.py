"""The types in the signatures of the public operations. Nothing here checks a value."""

from enum import Enum
from typing import Literal, Protocol, TypeAlias, TypedDict, TypeVar

from collectives.core.reductions import ReduceOp
from collectives.core.specs import Tree

T = TypeVar("T")  # a member: a tensor, a Python number, or a tree of them


class TorchReduceOp(Protocol):
    """An instance of `torch.distributed.ReduceOp`, whose members are of an `Enum`."""

    @property
    def SUM(self) -> Enum: ...


Op: TypeAlias = ReduceOp | str | Enum | TorchReduceOp
Route: TypeAlias = Literal["auto", "native", "emulated"]
Grad: TypeAlias = Literal["sum", "replicated"]


class Options(TypedDict, total=False):
    """The keywords that every operation takes, for overloads."""

    out: Tree
    dtype: object
    route: Route


class GatherOptions(Options, total=False):
    root: int
    stack: bool


class PaddedOptions(GatherOptions, total=False):
    pad: Tree
