"""The operators' work on one position's shards, which gives one dtype in every framework."""

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from collectives.core.dtypes import DType, Kind, accumulator, kind_of
from collectives.core.errors import GradientError
from collectives.core.numbers import Number
from collectives.core.specs import Device, Tensor
from collectives.engines.host.staging import cast
from collectives.plugins.backend import Backend
from collectives.sharding.rules import Dims

# With those that `Local` promises, what a tensor needs to compute on its own device.
_METHODS = ("__sub__", "__rsub__", "__neg__", "__truediv__", "__matmul__", "sum", "swapaxes")
_FLOAT32 = np.dtype(np.float32)


def _transposed(x: Tensor) -> Tensor:
    for dim in range(x.ndim // 2):  # torch's own T is only for matrices
        x = x.swapaxes(dim, -1 - dim)
    return x


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "matmul": operator.matmul,
    "T": _transposed,
    "astype": lambda x: x,
}


class Work(NamedTuple):
    """An operator and its result's dtype. `sum` and `mean` add so many `terms` along `dims`."""

    name: str
    dtype: DType
    dims: Dims = ()
    terms: int = 1
    has_number: bool = False

    def compute(self, *operands: Tensor) -> Tensor:
        if self.name in FUNCTIONS:
            return FUNCTIONS[self.name](*operands)
        (x,) = operands
        total = x.sum(self.dims) if self.dims else x  # for torch, no dims means all
        return total / self.terms if self.name == "mean" else total

    def working_dtype(self, on_host: bool) -> DType:
        if self.name in ("T", "astype"):
            return self.dtype
        if self.name == "matmul" and kind_of(self.dtype) is Kind.BOOL:
            return _FLOAT32  # torch has no product of bools
        if self.has_number and self.dtype == np.float16:
            return _FLOAT32  # JAX would round a number such as 2**16 to infinity first
        widen = on_host or self.dtype.itemsize == 1 or self.name in ("sum", "mean")
        return accumulator(self.dtype) if widen else self.dtype


@lru_cache(maxsize=1024)
def local_function(
    work: Work, backend: Backend, device: Device, kind: type
) -> Callable[[Sequence[Tensor]], Tensor]:
    """`work` as a function of numbers and of tensors on `device`, such as those of type `kind`.

    NumPy does it where the backend cannot.
    """
    local, working = backend.local, work.working_dtype(on_host=False)
    able = local and (kind_of(working) is not Kind.INT or local.computes(working))
    if not (local and able and all(hasattr(kind, method) for method in _METHODS)):
        return partial(_on_host, work, backend, device)

    def on_device(operands: Sequence[Tensor]) -> Tensor:
        alike = [x if _is_number(x) else local.cast(x, working) for x in operands]
        return local.cast(work.compute(*alike), work.dtype)

    return local.compile(on_device)


def _on_host(work: Work, backend: Backend, device: Device, operands: Sequence[Tensor]) -> Tensor:
    working = work.working_dtype(on_host=True)
    if backend.autograd and kind_of(work.dtype) in (Kind.FLOAT, Kind.COMPLEX):
        if any(backend.describe(x).needs_gradient for x in operands if not _is_number(x)):
            raise GradientError(
                f"a shard needs a gradient, but {backend.name} tensors lack one of "
                f"{', '.join(_METHODS)}, so NumPy would compute. Use local_map."
            )
    arrays = [x if _is_number(x) else cast(backend.to_host(x), working) for x in operands]
    result = cast(np.asarray(work.compute(*arrays)), work.dtype)
    dense = result.flags.c_contiguous and result.flags.writeable
    return backend.from_host(result if dense else result.copy(), device)


def _is_number(value: object) -> bool:
    return isinstance(value, Number) and not isinstance(value, np.generic)
