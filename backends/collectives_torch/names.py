"""torch's dtypes and devices, to and from the library's."""

from functools import cache

import numpy as np
import torch

from collectives import Device, UnsupportedError, as_dtype

numpy_dtype = cache(as_dtype)


@cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype):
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
