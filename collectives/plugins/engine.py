"""`Engine`: one way to run a call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeAlias

from collectives.core.call import Call
from collectives.core.reductions import ReduceOp
from collectives.core.specs import Tensor

Runner: TypeAlias = Callable[..., Sequence[Tensor]]

OPTIONS = frozenset(
    {"deterministic", "out", "ragged", "spread", "traced", "trees", "weights", "cast"}
)


class Declined(NamedTuple):
    """An engine's answer to a call whose meaning it cannot give."""

    reason: str


class Engine(ABC):
    """Runs calls whose tensors are all of one backend. It is offered only what it declares.

    `options` names what it handles beyond one leaf of plain, equally shaped tensors:

    - `"ragged"`: sources or shares that differ in size.
    - `"deterministic"`: float reductions that must have the reference's bits.
    - `"weights"`: if `call.weighted`, the runner also gets `weights=`, a `Weights`.
    - `"out"`: the runner may also get `out=`, with a tensor or None for each result. It may write
      into any of them, and then returns that very tensor. An entry overlaps no source, or is the
      same member's source in `all_reduce` or `reduce`.
    - `"trees"`: several leaves at once. Without it, small leaves arrive packed into one.
    - `"cast"`: sources that are not yet of `leaf.dtype`. Without it, they arrive cast.
    - `"spread"`, `"traced"`: see `Device` and `TensorSpec`.
    """

    name: str
    priority: int = 0
    """The highest is asked first. `nccl` and `lax` are at -10, `host` -20, and `device` -30."""
    backends: Collection[str] | None = None
    """The names of the backends whose tensors it takes, or None for any."""
    operations: Collection[str]
    """The names of the operations that it runs."""
    reductions: Collection[ReduceOp | str] = ()
    """The folds that it runs, as `Leaf.op` gives them."""
    options: Collection[str] = ()
    takes_host_memory: bool = True
    """If not, small calls in host memory are replayed at new shapes without being offered to it."""

    @abstractmethod
    def prepare(self, call: Call) -> Runner | Declined:
        """A function from the call's tensors to its results, or the reason why there is none.

        The answer is cached. It may go unused, so leave compiling to the first run. The runner
        changes no input, and its results share memory with nothing that can change.
        """
