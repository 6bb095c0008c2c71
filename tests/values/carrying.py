"""Every way in which a value moves between two ranks, and how to compare what arrives."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np
import torch

import collectives

MOVES = {
    "broadcast": lambda w, x: w.broadcast(x if w.is_main else None, device="sender"),
    "later": lambda w, x: w.broadcast(
        x if w.is_main else None, device="sender", async_op=True
    ).result(),
    "send": lambda w, x: w.send(x, 1) if w.is_main else w.recv(0, device="sender"),
    "shift": lambda w, x: w.shift(x),
    "all_gather_object": lambda w, x: w.all_gather_object(x if w.is_main else 1)[0],
    "gather_object": lambda w, x: (w.gather_object(x if w.is_main else [], 1) or [0])[0],
    "scatter_object": lambda w, x: w.scatter_object(["other", x] if w.is_main else None),
}


def on_ranks(fn, size=2):
    return collectives.launch(fn, size, "threads", timeout=30)


def arrivals(value):
    """What rank 1 gets in each way, each twice, since a repeated call takes other paths."""
    ways = [*MOVES.values()] * 2
    return on_ranks(lambda world: [move(world, value) for move in ways])[1]


def content(value):
    """Equal for values of the same classes, keys, dtypes and bits."""
    if isinstance(value, torch.Tensor):
        bits = value.contiguous().reshape(-1).view(torch.uint8).tolist()
        return "torch", value.dtype, value.shape, bits
    if isinstance(value, jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        data = jax.random.key_data(value) if is_key else value
        return "jax", value.dtype, value.shape, np.asarray(data).tobytes()
    if isinstance(value, np.ndarray | np.generic):
        return "numpy", value.dtype, value.shape, value.tobytes()
    if isinstance(value, Mapping):
        return type(value), [(key, content(child)) for key, child in value.items()]
    if dataclasses.is_dataclass(value):
        return type(value), [content(getattr(value, f.name)) for f in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        return type(value), list(map(content, value))
    return type(value), repr(value)
