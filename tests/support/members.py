"""Making members of any framework and layout, and comparing results, without the library's help."""

import jax
import ml_dtypes
import numpy as np
import torch

INTS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
DTYPES = ["bool", *INTS, *FLOATS, *COMPLEX]

MIXES = {
    "numpy": ["numpy"] * 3,
    "torch": ["torch:cpu"] * 3,
    "jax-one": ["jax:cpu:1"] * 3,
    "jax-many": ["jax:cpu:2", "jax:cpu:0", "jax:cpu:3"],
    "mixed": ["torch:cpu", "jax:cpu:1", "numpy"],
}
LAYOUTS = ["dense", "transposed", "stepped", "reversed"]


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def reductions(dtype):
    if dtype == "bool":
        return ["min", "max", "any", "all", "and", "or", "xor"]
    if dtype in COMPLEX:
        return ["sum", "prod", "mean"]
    return ["sum", "prod", "mean", "min", "max"] + (["and", "or", "xor"] if dtype in INTS else [])


def random_bits(rng, shape, dtype):
    """Any bit pattern: NaNs with payloads, subnormals, and integers that overflow."""
    dtype = dtype_of(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    count = int(np.prod(shape)) * dtype.itemsize
    return rng.integers(0, 256, count, np.uint8).view(dtype).reshape(shape)


def random_values(rng, shape, dtype):
    """Floats whose sums and products are exact in any order; any bits for the other kinds."""
    if dtype not in FLOATS + COMPLEX:
        return random_bits(rng, shape, dtype)
    values = rng.choice([-6, -3, -2, -1, 0.5, 1, 2, 3, 5], (2, *shape))
    return np.asarray(values[0] + 1j * values[1] if dtype in COMPLEX else values[0]).astype(
        dtype_of(dtype)
    )


def _laid_out(array, layout, may_reverse):
    if layout == "dense" or array.ndim == 0:
        return array.copy()
    if layout == "transposed":
        return array.T.copy().T
    room = np.zeros([2 * length + 1 for length in array.shape], array.dtype)
    step = slice(-2, None, -2) if layout == "reversed" and may_reverse else slice(1, None, 2)
    view = room[(step,) * array.ndim][tuple(map(slice, array.shape))]
    view[...] = array
    return view


def member(array, device, layout="dense"):
    """A tensor of its own with these values, on a named device."""
    array = np.asarray(array)
    if device.startswith("jax"):
        return jax.device_put(array.copy(), jax.devices("cpu")[int(device[-1])])
    array = _laid_out(array, layout, may_reverse=device == "numpy")
    if device == "numpy":
        return array
    dtype = getattr(torch, array.dtype.name)
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype)
    if array.dtype.kind == "c":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def members(arrays, devices, layout="dense"):
    return [member(array, device, layout) for array, device in zip(arrays, devices, strict=True)]


def values(tensor):
    if not isinstance(tensor, torch.Tensor):
        return np.asarray(tensor)
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg().clone()
    if tensor.is_complex():
        return tensor.numpy()
    as_ints = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy()
    return as_ints.view(dtype_of(str(tensor.dtype).removeprefix("torch.")))


def where(tensor):
    if isinstance(tensor, torch.Tensor):
        return f"torch:{tensor.device}"
    if isinstance(tensor, jax.Array):
        (device,) = tensor.devices()
        return f"jax:{device.platform}:{device.id}"
    assert type(tensor) is np.ndarray
    return "numpy"


def assert_bits(tensor, expected, any_nan=False):
    """`any_nan` is for folds, which promise a NaN but not which one."""
    actual, expected = values(tensor), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if any_nan and actual.dtype.name in FLOATS + COMPLEX:
        with np.errstate(invalid="ignore"):
            both = np.isnan(actual) & np.isnan(expected)
        actual, expected = actual[~both], expected[~both]
    assert actual.tobytes() == expected.tobytes(), f"{actual!r} is not {expected!r}"


def assert_results(results, expected, devices, any_nan=False):
    assert type(results) is list
    for result, array, device in zip(results, expected, devices, strict=True):
        if array is None:
            assert result is None
        else:
            assert where(result) == device
            assert_bits(result, array, any_nan)
