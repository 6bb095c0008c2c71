"""`HeldShards`: the parts that this process holds of a tensor that its framework has spread."""

from collections.abc import Sequence
from typing import NamedTuple

from collectives.core.dtypes import DType
from collectives.core.specs import Shape, Tensor


class HeldShards(NamedTuple):
    """The whole tensor's shape and dtype, and plain tensors, each with the index of its start."""

    shape: Shape
    dtype: DType
    parts: Sequence[tuple[Shape, Tensor]]
