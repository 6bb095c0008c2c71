"""A simulated accelerator: a plugin whose tensors have memory of their own, and that counts bytes.

with Accelerator("sim") as sim:                  # registered within the block
    x = sim.tensor(np.ones(4), 2)                # on "sim:chip:2"; not counted
    dispatch.all_reduce([x, np.ones(4)])
    sim.downloads, sim.uploads, sim.peer_copies  # the bytes of each transfer; sim.reset()
    sim.values(x)                                # not counted
"""

import functools
import operator

import numpy as np

import collectives
from collectives import Backend, Device, Local, Memory, TensorSpec

_FOLDS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _compute(function, *operands):
    """As on real devices, tensors that meet in one kernel must be on one device."""
    first, *others = tensors = [each for each in operands if isinstance(each, ChipTensor)]
    if any(other.device is not first.device for other in others):
        raise RuntimeError(f"tensors on several devices: {[str(x.device) for x in tensors]}")
    arrays = [each._memory if isinstance(each, ChipTensor) else each for each in operands]
    with np.errstate(all="ignore"):
        return type(first)(function(*arrays), first.device)


class ChipTensor:
    """NumPy cannot see into it, so its values reach the host only by a download."""

    def __init__(self, memory, device):
        self._memory, self.device = np.asarray(memory), device
        self.shape, self.dtype = self._memory.shape, self._memory.dtype

    def __array__(self, *args, **kwargs):
        raise RuntimeError(f"the host cannot read memory on {self.device}")

    def __repr__(self):
        return f"<{self.dtype}{list(self.shape)} on {self.device}>"


for _name in ("add", "mul", "truediv", "floordiv", "mod", "lt", "ne", "and", "getitem"):
    _method = functools.partial(_compute, getattr(operator, f"__{_name}__"))
    setattr(ChipTensor, f"__{_name}__", lambda self, other, method=_method: method(self, other))


class ChipLocal(Local):
    def __init__(self, accelerator):
        self._accelerator = accelerator

    def copy(self, tensor, device):
        if device is not tensor.device:
            self._accelerator.peer_copies.append(tensor._memory.nbytes)
        return type(tensor)(tensor._memory.copy(), device)

    def move(self, tensor, device):
        return tensor if device is tensor.device else self.copy(tensor, device)

    def slice(self, tensor, dim, start, stop):
        return tensor[(slice(None),) * dim + (slice(start, stop),)]

    def concat(self, tensors, dim):
        return _compute(lambda *arrays: np.concatenate(arrays, dim).copy(), *tensors)

    def reshape(self, tensor, shape):
        return _compute(lambda array: array.reshape(shape), tensor)

    def cast(self, tensor, dtype):
        return _compute(lambda array: array.astype(dtype, copy=False), tensor)

    def bitcast(self, flat, dtype):
        return _compute(lambda array: array.copy().view(dtype), flat)

    def zeros(self, spec):
        return self._accelerator.tensor(np.zeros(spec.shape, spec.dtype), spec.device.index)

    def fold(self, op, tensors):
        return _compute(lambda *arrays: functools.reduce(_FOLDS[op], arrays), *tensors)


class Accelerator(Backend):
    """Both the plugin and its backend. Without `local`, every call goes through the host."""

    def __init__(self, name="sim", chips=4, local=True):
        self.name, self._chips = name, chips
        self.local = ChipLocal(self) if local else None
        self._type = type(f"{name}_tensor", (ChipTensor,), {})
        self.reset()

    def reset(self):
        self.downloads, self.uploads, self.peer_copies = [], [], []
        self.events = []  # "start" and "wait", for each download

    @property
    def host_bytes(self):
        return sum(self.downloads) + sum(self.uploads)

    def tensor(self, values, chip=0):
        return self._type(np.array(values, order="C"), self.devices()[chip])

    @staticmethod
    def values(tensor):
        return tensor._memory.copy()

    def __enter__(self):
        collectives.register(self, self.name)
        return self

    def __exit__(self, *exception):
        collectives.unregister(self)

    @collectives.hookimpl
    def collectives_backends(self):
        return [self]

    def devices(self):
        return [Device(self.name, "chip", index) for index in range(self._chips)]

    def owns(self, value):
        return isinstance(value, self._type)

    def describe(self, tensor):
        return TensorSpec(tensor.shape, tensor.dtype, tensor.device)

    def to_host(self, tensor):
        self.downloads.append(tensor._memory.nbytes)
        return self.values(tensor)

    def start_download(self, tensor):
        self.events.append("start")

        def wait():
            self.events.append("wait")
            return self.to_host(tensor)

        return wait

    def from_host(self, array, device):
        self.uploads.append(array.nbytes)
        return self.tensor(array, device.index)

    def check_writable(self, tensor):
        pass

    def write(self, out, value):
        _compute(lambda target, source: np.copyto(target, source), out, value)

    def memory(self, tensor):
        return Memory(tensor._memory.ctypes.data, tensor._memory.strides)
