"""The quick way to the memory of plain CPU tensors, for the replay of small calls."""

from types import NotImplementedType

import torch
from torch.autograd import forward_ad

from collectives import DirectAccess, UnsupportedError
from collectives_torch import modes
from collectives_torch.readable import check_readable
from collectives_torch.writes import announce_write

_CPU = torch.device("cpu")
Found = tuple[int, tuple[int, ...], torch.UntypedStorage] | NotImplementedType | None


def direct_access(dtype: torch.dtype) -> DirectAccess:
    """It declines whatever `describe`, `check_result` or `check_writable` would look twice at."""
    may_be_conjugate = dtype.is_complex

    def read(tensor: torch.Tensor) -> Found:
        if modes.active() or forward_ad._current_level >= 0:
            return None
        if tensor.dtype is not dtype or not tensor.is_cpu:
            return NotImplemented  # type: ignore[no-any-return]
        if tensor.requires_grad and torch.is_grad_enabled():
            return None
        try:
            if (
                tensor.is_neg()
                or (may_be_conjugate and tensor.is_conj())
                or not tensor.is_contiguous()
            ):
                return None
            shape, address, nbytes = tensor.shape, tensor.data_ptr(), tensor.nbytes
            storage = tensor.untyped_storage()
            held = address and address + nbytes <= storage.data_ptr() + storage.nbytes()
        except RuntimeError:
            try:
                check_readable(tensor)
            except UnsupportedError:
                return None
            raise  # it was a signal handler's
        return (address, shape, storage) if held or not nbytes else None

    def write(tensor: torch.Tensor) -> Found:
        found = read(tensor)
        if type(found) is tuple and tensor.is_inference() and not torch.is_inference_mode_enabled():
            return None
        return found

    return DirectAccess(dtype, read, write, _empty, announce_write)


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[int, torch.Tensor]:
    if modes.function_modes() or modes.dispatch_modes():  # on a rank that passes no tensor
        with modes.hidden():
            return (tensor := torch.empty(size=shape, dtype=dtype, device=_CPU)).data_ptr(), tensor
    return (tensor := torch.empty(size=shape, dtype=dtype, device=_CPU)).data_ptr(), tensor
