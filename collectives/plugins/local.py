"""The optional parts of a backend: work on its own devices, and gradients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from collectives.core.dtypes import DType
from collectives.core.reductions import ReduceOp
from collectives.core.specs import Device, Shape, Tensor, TensorSpec

Function = TypeVar("Function", bound=Callable[..., object])


class Local(ABC):
    """Copies and arithmetic on a backend's devices.

    No method changes its arguments. Only `copy`, `concat` and `zeros` must return new memory.
    The tensors must also take Python's operators: `* + // % < != &`, with a tensor or a number.
    """

    @abstractmethod
    def copy(self, tensor: Tensor, device: Device) -> Tensor:
        """A dense copy on `device`, bit for bit."""

    @abstractmethod
    def slice(self, tensor: Tensor, dim: int, start: int, stop: int) -> Tensor:
        """The elements from `start` to `stop` along `dim`."""

    @abstractmethod
    def concat(self, tensors: Sequence[Tensor], dim: int) -> Tensor:
        """Tensors of one device joined along `dim`, dense and bit for bit."""

    @abstractmethod
    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        """The same elements, in row-major order."""

    @abstractmethod
    def cast(self, tensor: Tensor, dtype: DType) -> Tensor:
        """The values converted to `dtype`."""

    @abstractmethod
    def bitcast(self, flat: Tensor, dtype: DType) -> Tensor:
        """The bytes of a 1-d tensor read as `dtype`. One of the two dtypes is uint8."""

    @abstractmethod
    def zeros(self, spec: TensorSpec) -> Tensor:
        """A new tensor of zeros."""

    @abstractmethod
    def fold(self, op: ReduceOp, tensors: Sequence[Tensor]) -> Tensor:
        """The left fold of tensors of one device, in their dtype. NaN wins `min` and `max`.

        `op` is never `mean`, `any` or `all`.
        """

    def divide(self, tensor: Tensor, divisor: float) -> Tensor:
        """A true division of floats or complex numbers, not a product with the reciprocal."""
        return tensor / divisor

    def move(self, tensor: Tensor, device: Device) -> Tensor:
        """Like `copy`, but may return `tensor` itself if it is there already."""
        return self.copy(tensor, device)

    def view(self, tensor: Tensor, start: Shape, axes: Sequence[tuple[int, int, int]]) -> Tensor:
        """A view of some elements that shares their memory; None if the backend has no views.

        It starts at the index `start`. Each of its `axes` is a length, the dim of `tensor` that it
        runs along, and a positive step. Weight sync reads and writes devices through it.
        """
        return None

    def computes(self, dtype: DType) -> bool:
        """Whether casts and arithmetic work on `dtype`. Copies must work on all."""
        return True

    def rounds_as_the_host(self, dtype: DType) -> bool:
        """Whether `fold`, `divide` and `*` give IEEE's bits, with subnormals, and fuse nothing.

        Ranks then keep `deterministic=True` on the devices, and need `with_quiet_nans`.
        """
        return False

    def with_quiet_nans(self, tensor: Tensor) -> Tensor:
        """The same floats, with the positive quiet NaN in place of every other."""
        raise NotImplementedError("a Local that rounds as the host must define with_quiet_nans")

    def handles(self, spec: TensorSpec) -> bool:
        """Whether its device has this tensor's dtype at all. If not, calls go through the host."""
        return True

    def bitcasts(self, device: Device) -> bool:
        """Whether `bitcast` is cheap on `device`. If not, each bucket there holds one dtype."""
        return True

    def compile(self, function: Function) -> Function:
        """A faster form of a pure function of numbers and of tensors on one device."""
        return function


class Autograd(ABC):
    """Ties results to a framework's tape. Needs `Backend.local`, itself differentiable."""

    @abstractmethod
    def attach(
        self,
        inputs: Sequence[Tensor],
        forward: Callable[[], list[Tensor]],
        backward: Callable[[list[Tensor], list[Tensor]], list[Tensor | None]],
        saved: Sequence[Tensor],
    ) -> list[Tensor]:
        """Run `forward` unrecorded, and return its tensors as functions of `inputs`.

        `backward(gradients, saved)` takes one gradient for each of these tensors, zeros for those
        unused, and returns one, or None, for each input. It is itself differentiable.
        """

    @abstractmethod
    def partials(self, op: ReduceOp, tensors: Sequence[Tensor]) -> list[Tensor]:
        """For `prod`, `min` or `max`: what each tensor multiplies the fold's gradient by."""
