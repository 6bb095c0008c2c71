"""Copies and arithmetic on torch's devices. Work is queued on each device's current stream."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from collectives import Device, Local, ReduceOp, TensorSpec
from collectives_torch.names import torch_device, torch_dtype

_COMBINE: dict[ReduceOp, Callable[[Tensor, Tensor], Tensor]] = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PROD: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.AND: torch.bitwise_and,
    ReduceOp.OR: torch.bitwise_or,
    ReduceOp.XOR: torch.bitwise_xor,
}


def dense(tensor: Tensor) -> Tensor:
    """The values in plain row-major memory. `contiguous` alone can keep a lazy sign."""
    return tensor.resolve_conj().resolve_neg().contiguous()


def reinterpreted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes of `tensor` as a 1-d tensor of `dtype`: a view, if `tensor` is dense."""
    count = tensor.numel()
    if count == 0:
        return tensor.new_empty(0, dtype=dtype)
    # A tensor of one element counts as contiguous at any stride, which `view` refuses.
    return dense(tensor).as_strided((count,), (1,)).view(dtype)


class TorchLocal(Local):
    def copy(self, tensor: Tensor, device: Device) -> Tensor:
        return tensor.to(torch_device(device), copy=True, memory_format=torch.contiguous_format)

    def move(self, tensor: Tensor, device: Device) -> Tensor:
        return tensor.to(torch_device(device))

    def slice(self, tensor: Tensor, dim: int, start: int, stop: int) -> Tensor:
        return tensor.narrow(dim, start, stop - start)

    def view(
        self, tensor: Tensor, start: tuple[int, ...], axes: Sequence[tuple[int, int, int]]
    ) -> Tensor:
        strides = tensor.stride()
        offset = tensor.storage_offset() + sum(i * stride for i, stride in zip(start, strides))
        shape, steps = [n for n, _, _ in axes], [strides[dim] * step for _, dim, step in axes]
        return tensor.detach().as_strided(shape, steps, offset)

    def concat(self, tensors: Sequence[Tensor], dim: int) -> Tensor:
        with torch.autocast(tensors[0].device.type, enabled=False):  # it refuses other halves
            return torch.cat(list(tensors), dim).contiguous()

    def reshape(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        return tensor if tensor.shape == shape else tensor.reshape(shape)

    def cast(self, tensor: Tensor, dtype: np.dtype) -> Tensor:
        if tensor.is_complex() and dtype.kind != "c":  # the gradient of a real member
            tensor = tensor.real
        return tensor.to(torch_dtype(dtype))

    def bitcast(self, flat: Tensor, dtype: np.dtype) -> Tensor:
        return reinterpreted(flat, torch_dtype(dtype))

    def zeros(self, spec: TensorSpec) -> Tensor:
        dtype, device = torch_dtype(spec.dtype), torch_device(spec.device)
        return torch.zeros(spec.shape, dtype=dtype, device=device)

    def fold(self, op: ReduceOp, tensors: Sequence[Tensor]) -> Tensor:
        return functools.reduce(_COMBINE[op], tensors).contiguous()

    def divide(self, tensor: Tensor, divisor: float) -> Tensor:
        if tensor.is_complex():
            return torch.complex(
                self.divide(tensor.real, divisor), self.divide(tensor.imag, divisor)
            )
        # CUDA would multiply by the reciprocal of a Python number.
        return tensor / tensor.new_full((), divisor)

    def computes(self, dtype: np.dtype) -> bool:
        return not dtype.name.startswith(("float8", "uint16", "uint32", "uint64"))

    def rounds_as_the_host(self, dtype: np.dtype) -> bool:
        return dtype.kind != "c"  # a complex product is fused

    def with_quiet_nans(self, tensor: Tensor) -> Tensor:
        return tensor.masked_fill(tensor.isnan(), torch.nan)
