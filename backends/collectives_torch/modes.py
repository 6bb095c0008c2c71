"""torch's modes and transforms, none of which sees memory that is used through its address."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch._C import _functorch

from collectives import UnsupportedError

dispatch_modes = torch._C._len_torch_dispatch_stack
function_modes = torch._C._len_torch_function_stack
_tracing = torch._C._is_tracing
transformed = torch._C._are_functorch_transforms_active

_Key = torch._C._TorchDispatchModeKey
_callers_obstacle: ContextVar[str | None] = ContextVar("callers_obstacle", default=None)
_carried = _callers_obstacle.get

IN_TRANSFORM = (
    "the call is inside a transform of torch.func, or a batched backward pass. Make it outside; "
    "torch.autograd differentiates it, one gradient at a time."
)


def active() -> bool:
    """A quick test for whether there could be an `obstacle`."""
    # export's dispatch modes are on no stack, but come with function modes.
    return bool(function_modes() or dispatch_modes() or _tracing() or transformed() or _carried())


def obstacle() -> str | None:
    """Why no call can use torch tensors now, if that is so."""
    if not active():
        return None
    exporting = torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    if _tracing() or exporting or torch._C._get_dispatch_mode(_Key.PROXY):
        return (
            "torch.export, torch.jit.trace or make_fx is recording the call, and would not see the "
            "result being written. Make the call outside the trace, or use torch.compile."
        )
    if torch._C._get_dispatch_mode(_Key.FAKE) or torch._C._get_dispatch_mode(_Key.FUNCTIONAL):
        return (
            "FakeTensorMode or FunctionalTensorMode is on, under which tensors have no memory. "
            "Make the call outside the mode, on tensors that were made outside it."
        )
    # Unlike the others, vmap leaves alone the tensors that it does not map over.
    layers = _functorch.get_interpreter_stack() or ()
    if any(layer.key() != _functorch.TransformType.Vmap for layer in layers):
        return IN_TRANSFORM
    return _carried()


def check() -> None:
    """Refuse the modes under which a call cannot give the right value."""
    if reason := obstacle():
        raise UnsupportedError(reason)


@contextmanager
def carrying(reason: str | None) -> Iterator[None]:
    """Give this thread the obstacle of the one that it works for, since modes are per thread."""
    token = _callers_obstacle.set(reason)
    try:
        yield
    finally:
        _callers_obstacle.reset(token)


@contextmanager
def hidden() -> Iterator[None]:
    """For allocating: a mode could swap the tensor for another kind, or save it and replay it."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield
