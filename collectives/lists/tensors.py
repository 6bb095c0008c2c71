"""Single tensors on named devices."""

import numpy as np

from collectives.core.dtypes import as_dtype
from collectives.core.request import parse_sizes
from collectives.core.specs import Tensor, TensorSpec, Tree
from collectives.engines.host.staging import allocator
from collectives.lists.dispatcher import dispatch
from collectives.plugins.devices import parse_device
from collectives.plugins.registry import registry
from collectives.runtime.runner import entry_point


@entry_point
def to_device(tensor: Tree, device: object) -> Tree:
    """A copy of a tensor, or of a tree, on `device`, which may be of another framework.

    >>> collectives.to_device(np.array([1, 2]), "torch:cpu")
    tensor([1, 2])
    """
    return dispatch._call("broadcast", [tensor], None, devices=[device])[0]


@entry_point
def empty(shape: object, dtype: object, device: object) -> Tensor:
    """A tensor whose values are not set.

    >>> collectives.empty((2, 3), "bfloat16", "torch:cpu").shape
    torch.Size([2, 3])
    """
    lengths = parse_sizes([shape] if isinstance(shape, int | np.integer) else shape, "shape")
    spec = TensorSpec(lengths, as_dtype(dtype), parse_device(device))
    backend = registry.catalog.backends[spec.device.backend]
    backend.check_result(spec)
    _, finish = allocator(backend, spec)()
    return finish()
