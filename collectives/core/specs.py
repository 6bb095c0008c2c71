"""What a tensor is, apart from its values: where it lives, its shape and its dtype."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from collectives.core.dtypes import DType
from collectives.core.locks import fork_safe_lock

Tensor: TypeAlias = Any  # of any framework
Tree: TypeAlias = Any  # a tensor, a Python number, or containers of them
Shape: TypeAlias = tuple[int, ...]


class Device:
    """Where a tensor lives, framework included. `str` gives its name, such as `torch:cuda:1`.

    `handle` is the backend's own, for what the name cannot say. A `spread` device stands for
    several, over which one tensor is laid out. It is `replicated` if each holds the whole, so that
    any shape fits. `on_host` says that NumPy can read the memory in place; by default it holds for
    the kinds `None` and `"cpu"`.
    """

    __slots__ = (
        "__weakref__",
        "backend",
        "handle",
        "index",
        "kind",
        "on_host",
        "replicated",
        "spread",
    )
    backend: str
    kind: str | None
    index: int | None
    handle: Hashable
    spread: bool
    on_host: bool
    replicated: bool

    # Equal devices are one object, so that the plan cache hashes and compares them for free.
    def __new__(
        cls,
        backend: str,
        kind: str | None = None,
        index: int | None = None,
        handle: Hashable = None,
        spread: bool = False,
        on_host: bool | None = None,
        replicated: bool = False,
    ) -> "Device":
        if on_host is None:
            on_host = kind in (None, "cpu") and not spread
        fields = (backend, kind, index, handle, spread, on_host, replicated)
        with _interning:
            device = _interned.get(fields)
            if device is None:
                device = _interned[fields] = super().__new__(cls)
                for name, value in zip(_FIELDS, fields):
                    object.__setattr__(device, name, value)
        return device

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Device cannot be changed")

    def __reduce__(self) -> tuple[type["Device"], tuple[object, ...]]:
        return Device, tuple(getattr(self, name) for name in _FIELDS)

    def __str__(self) -> str:
        parts = (self.backend, self.kind, "*" if self.spread else self.index)
        return ":".join(str(part) for part in parts if part is not None)

    def __repr__(self) -> str:
        return f"<Device {self}>"


_FIELDS = ("backend", "kind", "index", "handle", "spread", "on_host", "replicated")
_interned: WeakValueDictionary[Hashable, Device] = WeakValueDictionary()
_interning = fork_safe_lock()


SENDER = Device("sender")
"""As a receiver's device: each leaf lands in the sender's framework and kind of device."""


class TensorSpec(NamedTuple):
    """A tensor's shape, dtype and device, and the two states that change how a call runs.

    `needs_gradient`: the framework is recording operations on it for a backward pass.
    `traced`: it stands for values inside a transformation such as `jax.jit`.
    """

    shape: Shape
    dtype: DType
    device: Device
    needs_gradient: bool = False
    traced: bool = False

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of a dense copy."""
        return self.size * self.dtype.itemsize


Specs: TypeAlias = tuple[TensorSpec, ...]
