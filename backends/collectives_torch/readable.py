"""Which tensors are no more than the values at their address."""

from functools import lru_cache

import torch

from collectives import UnsupportedError
from collectives_torch import modes

_OPERATORS = ("__add__", "__mul__", "__truediv__", "__and__", "__or__", "__xor__", "add", "mul")
_PLAIN_HOOKS = (
    vars(torch.Tensor)["__torch_function__"].__func__,
    torch._C._disabled_torch_function_impl,
)
# By name, since their modules are slow to import.
_ADVICE = {
    "DTensor": (
        "Its shards are parts of one tensor: call .full_tensor() on every rank of its mesh, and "
        "pass that. To move the shards themselves, use collectives_torch.interop.from_dtensor."
    ),
    "AsyncCollectiveTensor": "Pass .clone(), which waits for its values.",
    "MaskedTensor": "Pass .to_tensor(value), with a value that has no effect, as 0 in a sum.",
    "FakeTensor": "It has no values. Pass a tensor that was made outside FakeTensorMode.",
}


@lru_cache(maxsize=256)
def _fault_of(kind: type[torch.Tensor]) -> str | None:
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        known = (_ADVICE[base.__name__] for base in kind.__mro__ if base.__name__ in _ADVICE)
        advice = next(known, "Convert it to a plain torch.Tensor.")
        return f"it is a {kind.__name__}, which is not plain memory. {advice}"
    hook = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    same = all(getattr(kind, name) is getattr(torch.Tensor, name) for name in _OPERATORS)
    if hook in _PLAIN_HOOKS and same:
        return None
    return (
        f"it is a {kind.__name__}, whose own arithmetic would be lost. Bring the members to one "
        "unit or scale, if they have any, and pass .as_subclass(torch.Tensor) of each."
    )


def check_readable(tensor: torch.Tensor) -> None:
    """Memory is read through raw addresses, so refuse every tensor that these do not describe."""
    modes.check()
    if torch.nn.parameter.is_lazy(tensor):
        raise UnsupportedError("it is not initialised yet. Run its module once first.")
    with torch._C.DisableTorchFunctionSubclass():
        if tensor.is_nested:
            raise UnsupportedError("it is a nested tensor. Pass its parts, from .unbind().")
    if fault := _fault_of(type(tensor)):
        raise UnsupportedError(fault)
    if tensor.layout is not torch.strided:
        raise UnsupportedError(f"it is sparse or opaque ({tensor.layout}). Use .to_dense().")
    try:
        held = tensor.untyped_storage().nbytes()
        tensor.data_ptr()
    except RuntimeError as error:
        raise UnsupportedError(modes.IN_TRANSFORM) from error
    recorded = modes.transformed() and tensor.requires_grad and torch.is_grad_enabled()
    if recorded or torch._is_functional_tensor(tensor):
        raise UnsupportedError(modes.IN_TRANSFORM)
    reach = tensor.numel()
    if reach and not tensor.is_contiguous():
        reach = 1 + sum(step * (length - 1) for step, length in zip(tensor.stride(), tensor.shape))
    if reach and (tensor.storage_offset() + reach) * tensor.itemsize > held:
        if not tensor._is_zerotensor():
            raise UnsupportedError("its storage has been freed or shrunk, so its values are gone.")
