"""torch's dtypes and devices, to and from the library's."""

from functools import cache

import numpy as np
import torch

from collectives import Device, UnsupportedError, as_dtype


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """One that NumPy lacks, such as float4_e2m1fn_x2, is a structure that is named after it."""
    try:
        return as_dtype(dtype)
    except UnsupportedError:
        return np.dtype([(str(dtype), f"u{dtype.itemsize}")])


@cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    found = vars(torch).get(dtype.names[0].removeprefix("torch.") if dtype.names else dtype.name)
    if (
        not isinstance(found, torch.dtype)
        or numpy_dtype(found) != dtype
        or str(found).startswith("torch.q")
    ):
        raise UnsupportedError(
            f"torch has no {dtype}. Cast first to one that it has, or give a collective dtype=."
        )
    return found


@cache
def our_device(device: torch.device) -> Device:
    return Device("torch", device.type, None if device.type == "cpu" else device.index or 0)


@cache
def torch_device(device: Device) -> torch.device:
    return torch.device(str(device).removeprefix("torch:"))
