"""`Transforms`, by which a framework takes a group's calls into the programs that it traces."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

from collectives.core.dtypes import Array
from collectives.core.reductions import ReduceOp
from collectives.core.specs import Device, Specs, Tensor, TensorSpec

# (the residuals, the tangents or the cotangents) -> those of the other side. None is a zero.
LinearRule: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor | None]], list[Tensor | None]]


class TracedCall(ABC):
    """A call on a group, as an operation from a list of tensors to a list of tensors."""

    results: Specs
    """One on the device `"python"` is a Python number, and takes the framework's default width."""
    in_thread: bool = False
    """Whether its rank is a thread of this process, so that others need the process too."""
    in_place: int = 0
    """So many results, from the first, may be given the memory of the operands at their places."""
    is_identity: bool = False
    """Whether the results are the operands, so that only its derivative matters."""

    @abstractmethod
    def run(self, operands: Sequence[Array], results: Sequence[Array]) -> None:
        """Make the call, and fill `results`. It uses NumPy alone."""

    def jvp(
        self, operands: Sequence[Tensor], tangents: Sequence[Tensor | None]
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        """The results and their tangents. None is a zero. Any call with operands has this."""
        raise NotImplementedError

    def batched(self, size: int, mapped: Sequence[bool]) -> "tuple[TracedCall, int] | None":
        """One call for `size` of these, of which these operands differ; None if there is none.

        With it comes how many of its operands, from the first, have the batch as a leading dim.
        """
        return None


class Transforms(ABC):
    """A framework's tracing, as under `jax.jit`, `grad` and `vmap`. It needs a `Local` too."""

    device: Device
    """That of its tracers."""

    @abstractmethod
    def active(self) -> bool:
        """Whether this thread is inside a transformation. It is asked at every call on a group."""

    @abstractmethod
    def compiling(self) -> bool:
        """Whether operations on constants are being recorded too, to run later."""

    @abstractmethod
    def template(self, value: object) -> TensorSpec | None:
        """The spec of the framework's own stand-in for a tensor, if `value` is one."""

    @abstractmethod
    def bind(self, call: TracedCall, operands: Sequence[Tensor]) -> list[Tensor]:
        """Record the call. It must run whenever the program does, in the order of binding."""

    @abstractmethod
    def linear(
        self,
        forward: LinearRule,
        transpose: LinearRule,
        residuals: Sequence[Tensor],
        tangents: Sequence[Tensor],
        results: Specs,
    ) -> list[Tensor]:
        """`forward(residuals, tangents)`, whose backward pass is `transpose`. Both bind calls."""

    @abstractmethod
    def partials(self, op: ReduceOp, tensors: Sequence[Tensor]) -> list[Tensor]:
        """As `Autograd.partials`."""

    @abstractmethod
    def where(self, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
        """As NumPy's. A backward pass reaches `chosen`, with zeros where it was not."""

    @abstractmethod
    def rank_state(self, rank: int, size: int) -> AbstractContextManager[object]:
        """Entered by a rank that is a thread, so that it reuses no other rank's traces."""
