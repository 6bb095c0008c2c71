"""What to pass in place of the usual values that are neither tensors nor trees."""

from collections.abc import Iterator, Sequence, Set, ValuesView
from numbers import Number
from types import SimpleNamespace

# By a method that the value's class has. The first that fits is the most faithful.
_BY_METHOD = {
    "state_dict": "Pass its state_dict(): `x.state_dict()`.",
    "add_done_callback": "It is a future, not yet a value. Pass `x.result()`.",
    "redistribute": "It is sharded. Pass the whole tensor, `x.full()`, or use redistribute.",
    "toarray": "It is sparse. Pass `x.toarray()`.",
}
_BY_PROTOCOL = {
    "__array__": "`np.asarray(x)`",
    "__array_interface__": "`np.asarray(x)`",
    "__array_struct__": "`np.asarray(x)`",
    "__dlpack__": "`np.from_dlpack(x)`, or torch.from_dlpack(x) if it is on a GPU",
    "__cuda_array_interface__": "torch.as_tensor(x, device='cuda')",
}
_EXPORTS = "It exports an array, but no result could be made of its type. Convert it with {}."


def how_to_convert(value: object) -> str | None:
    if isinstance(value, str | bytes):
        return "Here only a tensor will do."
    for method, advice in _BY_METHOD.items():
        if hasattr(type(value), method):
            return advice
    for protocol, conversion in _BY_PROTOCOL.items():
        if hasattr(type(value), protocol) or protocol in getattr(value, "__dict__", ()):
            return _EXPORTS.format(conversion)
    if _is_buffer(value):
        return _EXPORTS.format("`np.asarray(memoryview(x))`")
    if isinstance(value, SimpleNamespace):
        return "A namespace is not taken apart. Pass its fields: `vars(x)`."
    if isinstance(value, set | frozenset):
        return "A set has no order in which to pair its items. Pass `sorted(x)`."
    if isinstance(value, Sequence | Set | Iterator | ValuesView):  # a range, or parameters()
        return "Make a plain list of it: `list(x)`."
    if isinstance(value, Number):
        return "No dtype holds it exactly. Pass `float(x)`."
    return None


def _is_buffer(value: object) -> bool:
    try:
        memoryview(value).release()  # type: ignore[arg-type]
    except (TypeError, ValueError, BufferError):
        return False
    return True
