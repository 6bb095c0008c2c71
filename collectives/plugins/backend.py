"""`Backend`: the adapter for one framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias

from collectives.core.dtypes import Array
from collectives.core.errors import UnsupportedError
from collectives.core.specs import Device, Shape, Tensor, TensorSpec
from collectives.plugins.local import Autograd, Local
from collectives.plugins.shards import HeldShards
from collectives.plugins.transforms import Transforms

# Makes room for one result: an array to fill, and a function that then gives the tensor.
Allocator: TypeAlias = Callable[[], tuple[Array, Callable[[], Tensor]]]
Container: TypeAlias = tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]


class Memory(NamedTuple):
    """Where a tensor lies on its device: its first element's address, and its strides in bytes.

    A device whose memory has no addresses names a `buffer`, within which `address` counts. A view
    that reads other values from the same bytes, as a lazy conjugate does, names its `encoding`.
    """

    address: int
    strides: tuple[int, ...]
    buffer: Hashable = None
    encoding: Hashable = None


class DirectAccess(NamedTuple):
    """A quick way to dense host tensors of one dtype and device, for the replay of small calls.

    `read` and `write` give a tensor's address, its shape and what keeps its memory alive;
    `NotImplemented` if it is of another dtype or device; or None wherever the backend's other
    methods might refuse or copy it. `empty(shape, dtype)` gives the address of a new tensor, and
    that tensor. `announce(tensor)` is called just before a write. For NumPy arrays, which need none
    of this, all four are None.
    """

    dtype: object
    read: Callable[[Tensor], object] | None = None
    write: Callable[[Tensor], object] | None = None
    empty: Callable[[Shape, Any], object] | None = None
    announce: Callable[[Tensor], object] | None = None


class Backend(ABC):
    """Adapts one framework. A `name` and the four abstract methods give it every operation.

    Methods say what is wrong by raising a `CollectiveError`; the caller adds where.
    """

    name: str
    """The first part of its devices' names, in lower case."""
    priority: int = 0
    """Of two backends that own a type, the higher gets it. The built-in ones are below zero."""
    raw_dtypes: bool = False
    """Whether `check_result` should be asked about dtypes that `as_dtype` refuses."""
    local: Local | None = None
    """Copies and arithmetic on the backend's devices, which give it the `device` engine."""
    autograd: Autograd | None = None
    """Needed if `describe` ever sets `needs_gradient`."""
    transforms: Transforms | None = None
    """Lets a group's calls take its tracers."""

    @abstractmethod
    def owns(self, value: object) -> bool:
        """Whether `value` is one of its tensors. Asked once for each type."""

    @abstractmethod
    def describe(self, tensor: Tensor) -> TensorSpec:
        """The tensor's spec. Runs on every call, and refuses tensors that cannot be read."""

    @abstractmethod
    def to_host(self, tensor: Tensor) -> Array:
        """The values in native byte order, with any strides: a view if possible. Never written."""

    @abstractmethod
    def from_host(self, array: Array, device: Device) -> Tensor:
        """A tensor with these values. The array is dense, and the backend's to keep."""

    def devices(self) -> Sequence[Device]:
        """The devices that this process can use."""
        return [Device(self.name)]

    def parse_device(self, value: object) -> Device | None:
        """The `Device` for a device object of the framework, or another spelling of a name."""
        return None

    def version(self) -> str | None:
        """The framework's version."""
        return None

    def container(self, kind: type) -> Container | None:
        """Two functions, if the framework's trees take `kind` for a container; it then stays one.

        The first gives a node's `(children, metadata, keys)`, where like nodes have equal metadata.
        The second makes a node from `(metadata, children)`.
        """
        return None

    def shards(self, tensor: Tensor) -> HeldShards | None:
        """What this process holds of a distributed tensor, such as a DTensor; else None."""
        return None

    def check_result(self, spec: TensorSpec) -> None:  # noqa: B027
        """Refuse a dtype that the device cannot hold, or a shape that a spread one cannot.

        Runs on every call.
        """

    def is_weak(self, tensor: Tensor) -> bool:
        """Whether its dtype yields to that of other operands, as a Python number's does."""
        return False

    def inherit(self, result: Tensor, like: Sequence[Tensor], weak: bool) -> Tensor:
        """A new result in the state that the framework's own operation would leave it in.

        `like` are its sources that lie on its device, and `weak` says whether it is weakly typed.
        """
        return result

    def watch(self, tensor: Tensor) -> Callable[[], bool] | None:
        """A function that says whether the program has written `tensor` since; None if unknown.

        Writes through `write` and `writable_view` are the library's own, and do not count.
        """
        return None

    def same_bits(self, a: Tensor, b: Tensor) -> bool:
        """Whether two tensors of one spec have the same bits."""
        return self.to_host(a).tobytes() == self.to_host(b).tobytes()

    def synchronize(self, device: Device) -> None:  # noqa: B027
        """Wait for the work that is queued on `device`."""

    def wait(self, tensor: Tensor) -> None:
        """Wait until the values of `tensor` have been computed."""
        self.synchronize(self.describe(tensor).device)

    def thread_state(self) -> Callable[[], AbstractContextManager[object]]:
        """Capture this thread's modes and streams, for a thread that carries on its work."""
        return nullcontext

    def save_generators(self) -> Callable[[], None]:
        """Capture the framework's global random generators, and return what restores them.

        On the `simulated` transport, this gives each rank a state of its own.
        """
        return lambda: None

    def seed_generators(self, seed: int) -> None:  # noqa: B027
        """Seed the generators that `save_generators` captures."""

    def start_download(self, tensor: Tensor) -> Callable[[], Array]:
        """Begin `to_host` for a tensor off the host, and return a function that waits for it."""
        return lambda: self.to_host(tensor)

    def allocator(self, spec: TensorSpec) -> Allocator | None:
        """Results in the backend's own host memory, in place of the pool's and `from_host`."""
        return None

    def check_writable(self, tensor: Tensor) -> None:
        """Refuse a tensor that cannot be an `out`. A backend that accepts any must `write`."""
        raise UnsupportedError(
            f"{self.name} tensors cannot be written. Put None in its place to get a new one."
        )

    def write(self, out: Tensor, value: Tensor) -> None:
        """Copy `value` into `out`, which has its shape, dtype and device."""
        raise NotImplementedError(f"{self.name} accepts an out, but does not implement write")

    def writable_view(self, out: Tensor) -> Array | None:
        """A view through which `out` is about to be written, which saves a copy; or None."""
        return None

    def direct_access(self, kind: type | None, spec: TensorSpec) -> DirectAccess | None:
        """For host tensors of this type, or new ones, that are like `spec` but for their shape."""
        return None

    def memory(self, tensor: Tensor) -> Memory | None:
        """Where `tensor` lies, so that overlaps are found. None if it shares with no other."""
        if not self.describe(tensor).device.on_host:
            return None
        view, again = self.to_host(tensor), self.to_host(tensor)
        copies = (address := view.ctypes.data) != again.ctypes.data
        return None if copies else Memory(address, view.strides)
