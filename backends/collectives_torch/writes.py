"""Tells the program's writes to a tensor from the library's, by torch's version counter."""

import threading
from collections.abc import Callable
from weakref import WeakValueDictionary

import torch


class _Count:
    own_writes = 0


_watched: WeakValueDictionary[int, _Count] = WeakValueDictionary()  # by storage
_lock = threading.RLock()


def announce_write(out: torch.Tensor) -> None:
    """Tell autograd that the library writes `out`. Then write through its memory or its `.data`."""
    with _lock:
        if _watched.data and (  # type: ignore[attr-defined]  # its own len is slow
            count := _watched.get(out.untyped_storage()._cdata)
        ):
            count.own_writes += 1
        torch._C._increment_version((out,))


def watch(tensor: torch.Tensor) -> Callable[[], bool] | None:
    """As `Backend.watch`.

    All views of a storage share one counter, so for a view of a part, such as one bucket of a flat
    buffer, it cannot tell a write to that part from one beside it.
    """
    storage = tensor.untyped_storage()
    if tensor.is_inference() or not 0 < storage.nbytes() <= tensor.nbytes:
        return None
    count = _watched.setdefault(storage._cdata, _Count())

    def other_writes() -> int:
        with _lock:
            return tensor._version - count.own_writes

    before = other_writes()
    return lambda: other_writes() > before
