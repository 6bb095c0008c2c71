"""torch's tensors as a group takes them.

To torch, a tensor in a collective is a run of elements: its shape need not match its peers', and
autograd sees neither the read nor the write. So the group gets flat views of each one's `.data`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from collectives import ArgumentError, MismatchError, UnsupportedError

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def only(tensors: Any) -> Tensor:
    """The tensor of a list of one, as torch passes it; or a bare one."""
    if type(tensors) is not list and isinstance(tensors, Tensor):  # which alone is slow
        return tensors
    if len(tensors) != 1:
        raise UnsupportedError(f"a rank passes one tensor, not a list of {len(tensors)}.")
    tensor: Tensor = tensors[0]
    return tensor


def one_each(tensors: Any, size: int) -> list[Tensor]:
    """A list with a tensor for each rank, which torch passes inside another."""
    found = only(tensors) if tensors and not isinstance(tensors[0], Tensor) else tensors
    if len(found) != size:
        raise ArgumentError(f"the list has {len(found)} tensors, but the group has {size} ranks.")
    return list(found)


def _data(tensor: Tensor) -> Tensor:
    if type(tensor) not in _PLAIN_TYPES:
        if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
            tensor = tensor.trigger_wait()
        elif type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
            tensor = tensor.as_subclass(Tensor)
        else:
            raise UnsupportedError(f"a {type(tensor).__name__} is not plain memory.")
    if tensor.layout is not torch.strided:
        raise UnsupportedError("only all_reduce takes a sparse tensor. Use .to_dense().")
    if tensor.is_inference():  # which only inference_mode may write, unlike a twin on its storage
        with torch.inference_mode(False):
            place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(*place)
    return tensor.data


def flat(tensor: Tensor) -> Tensor:
    """An input's elements."""
    return _data(tensor).flatten()


def joined(tensors: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    """The elements of several inputs in a row, and how many each has."""
    return torch.cat(list(map(flat, tensors))), lengths(tensors)


def lengths(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def split_lengths(tensor: Tensor, rows: Sequence[int], size: int) -> list[int]:
    """The elements in each rank's part of a tensor that is split along dim 0; by default evenly."""
    total = len(tensor) if tensor.dim() else 1
    if len(rows := list(rows) or [total // size] * size) != size or sum(rows) != total:
        raise ArgumentError(f"{total} rows cannot be split among {size} ranks as {rows}.")
    width = tensor.numel() // max(total, 1)
    return [count * width for count in rows]


class Outputs:
    """Where one call's results go. `finish` copies those that could not be written in place."""

    def __init__(self, results: Sequence[Tensor], expected: list[int] | None = None) -> None:
        """With the `expected` elements from each rank, the call must use `return_sizes`."""
        self.results, self._expected = results, expected
        self._copies: list[tuple[Tensor, Tensor]] = []

    def flat(self, tensor: Tensor) -> Tensor:
        """An `out` for this tensor, which starts with its values."""
        data = _data(tensor)
        if data.is_contiguous():
            return data if data.ndim == 1 else data.flatten()
        self._copies.append((data, copy := data.contiguous().flatten()))
        return copy

    def joined(self, tensors: Sequence[Tensor]) -> Tensor:
        """One `out` for these tensors in a row."""
        targets, sizes = list(map(_data, tensors)), lengths(tensors)
        whole = targets[0].new_empty(sum(sizes))
        self._copies += zip(targets, whole.split(sizes))
        return whole

    def rows(self, tensors: Sequence[Tensor]) -> Tensor:
        """One `out` with a row for each of these tensors."""
        if len(set(sizes := lengths(tensors))) > 1:
            raise ArgumentError(f"the outputs must be of one size, but have {sizes} elements.")
        return self.joined(tensors).view(len(sizes), sizes[0])

    @property
    def in_place(self) -> bool:
        """Whether the call itself writes all that there is to write."""
        return not self._copies

    def finish(self, returned: Any) -> None:
        if self._expected is not None and returned[1] != self._expected:
            raise MismatchError(
                f"the ranks sent {returned[1]} elements, but the outputs expect {self._expected}."
            )
        for target, values in self._copies:
            target.copy_(values.view(target.shape))


class SparseSum(Outputs):
    """The sum of sparse tensors, from an `all_gather` of their `entries`."""

    in_place = False

    def __init__(self, tensor: Tensor) -> None:
        super().__init__([tensor])
        own = tensor.detach().coalesce()
        self.entries = [own.indices().T, own.values(), own.indices().new_tensor([own.shape])]

    def finish(self, returned: Any) -> None:
        (indices, values, shapes), tensor = returned, self.results[0].detach()
        if (shapes != shapes[0]).any():
            raise MismatchError(f"the ranks' sparse tensors have the shapes {shapes.tolist()}.")
        total = torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=True)
        with torch.no_grad():
            self.results[0].copy_(total.coalesce())
