"""Checks of a backend's own methods, with no operation in between."""

from collections.abc import Callable, Iterator

import numpy as np

from collectives.core.dtypes import Array
from collectives.core.specs import Device, Tensor, TensorSpec
from collectives.plugins.devices import parse_device
from collectives.testing.subject import Subject, backend_of, expect, make, read, require

# Each means the same on a NumPy array and on any tensor that takes it.
_VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "x.T": lambda x: x.T,
    "x[::2, :]": lambda x: x[::2, :],
    "x[1:, 2:]": lambda x: x[1:, 2:],
    "x[:, 1]": lambda x: x[:, 1],
    "x[::-1, ::-1]": lambda x: x[::-1, ::-1],
}


def views(
    arrays: list[Array], devices: list[Device]
) -> Iterator[tuple[str, list[Array], list[Tensor]]]:
    """Each view that all of these devices' tensors take: its name, its values, and the tensors."""
    tensors = list(map(make, arrays, devices))
    for name, view in _VIEWS.items():
        try:
            viewed = list(map(view, tensors))
        except Exception:  # a framework need not have the view, and may say so in any way
            continue
        yield name, list(map(view, arrays)), viewed


def describes(subject: Subject) -> None:
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    for device in subject.devices:
        backend, tensor = backend_of(device), make(values, device)
        require(backend.owns(tensor), f"{backend.name} does not own what its from_host gives.")
        for stranger in object(), [1.0], {}:
            require(not backend.owns(stranger), f"{backend.name} claims to own {stranger!r}.")
        spec = backend.describe(tensor)
        require(
            isinstance(spec, TensorSpec) and type(spec.shape) is tuple,
            f"describe must give a TensorSpec whose shape is a tuple, but gave {spec!r}.",
        )
        require(isinstance(spec.dtype, np.dtype), f"{spec.dtype!r} is not a NumPy dtype.")
        require(parse_device(str(device)) is device, f"the name '{device}' means another device.")
        expect("from_host's tensor", tensor, device, values)
        if hasattr(tensor, "tolist"):  # a fault that from_host makes and to_host undoes
            require(tensor.tolist() == values.tolist(), f"from_host gave {tensor.tolist()}.")


def round_trip(subject: Subject, name: str) -> None:
    dtype = subject.dtype(name)
    for shape in (), (0, 3), (1,), (37, 5, 3):
        for array, device in zip(subject.bits(shape, dtype), subject.devices):
            tensor, what = make(array, device), f"from_host of {dtype}{list(shape)}"
            expect(what, tensor, device, array)
            downloaded = backend_of(device).start_download(tensor)()
            require(downloaded.tobytes() == array.tobytes(), f"start_download changed {what}.")


def strides(subject: Subject) -> None:
    for name, arrays, tensors in views(subject.bits((6, 5)), subject.devices):
        for array, tensor, device in zip(arrays, tensors, subject.devices):
            expect(f"the view {name}", tensor, device, array)


def overwrite(tensor: Tensor, device: Device) -> bool:
    """Put other values in `tensor`, as its holder could. False if it is immutable."""
    values, backend = read(tensor), backend_of(device)
    other = make(np.full_like(values, 7), device)
    try:
        backend.check_writable(tensor)
    except ValueError:
        try:
            tensor[...] = other
        except Exception:  # each framework has its own way to say "immutable"
            return False
    else:
        backend.write(tensor, other)
    expect("a tensor that was written", tensor, device, np.full_like(values, 7))
    return True
