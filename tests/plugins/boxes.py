"""The smallest plugin: a framework of boxed arrays, and an engine."""

import numpy as np

from collectives import Backend, Declined, Device, Engine, TensorSpec, hookimpl


class Box:
    def __init__(self, array):
        self.array = np.asarray(array)

    def __getitem__(self, index):
        return Box(self.array[index])

    def __setitem__(self, index, value):
        self.array[index] = value.array


class BoxBackend(Backend):
    """It has the required methods and no more."""

    name = "box"

    def owns(self, value):
        return isinstance(value, Box)

    def describe(self, tensor):
        return TensorSpec(tensor.array.shape, tensor.array.dtype, Device(self.name))

    def to_host(self, tensor):
        return tensor.array

    def from_host(self, array, device):
        return Box(array)


class Stacker(Engine):
    """A stranger's engine for another backend's tensors."""

    name = "stacker"
    backends = ("numpy",)
    operations = ("all_gather", "all_reduce")
    reductions = ("max",)

    def __init__(self):
        self.offers, self.runs = [], 0

    def prepare(self, call):
        self.offers.append(call)
        if call.leaf.dtype != np.float32:
            return Declined("it only likes float32")
        return lambda tensors: self.run(call.leaf, tensors)

    def run(self, leaf, tensors):
        self.runs += 1
        if leaf.op:
            return [np.array(np.max(tensors, 0)) for _ in tensors]
        join = np.stack if leaf.stack else np.concatenate
        return [join(tensors, leaf.concat_dim) for _ in tensors]


class Offer:
    def __init__(self, *parts):
        self._parts = parts

    @hookimpl
    def collectives_backends(self):
        return [part for part in self._parts if not isinstance(part, Engine)]

    @hookimpl
    def collectives_engines(self):
        return [part for part in self._parts if isinstance(part, Engine)]


def variant(base, **members):
    """An instance of a subclass with these members replaced."""
    return type(f"Odd{base.__name__}", (base,), members)()
