"""Containers whose tensors share their leading dims, as a `TensorDict` or a tensorclass."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from collectives import UnsupportedError


def batch_container(kind: type) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """As `Backend.container`. A result's batch size is that of its own tensors."""
    return (_take_apart, partial(_build, kind)) if hasattr(kind, "auto_batch_size_") else None


def _take_apart(node: Any) -> tuple[list[object], object, tuple[str, ...]]:
    keys = tuple(node.keys())
    get = node.__getitem__ if isinstance(node, Mapping) else partial(getattr, node)
    children = list(map(get, keys))
    for key, child in zip(keys, children):
        if isinstance(child, torch.Tensor) and child is not get(key):
            raise UnsupportedError(
                f"a {type(node).__name__} hands out copies of its tensors. Pass `x.contiguous()`."
            )
        if isinstance(child, list):
            raise UnsupportedError(
                f"a {type(node).__name__} has an object for each row at {key!r}. Pass "
                f"`x.exclude({key!r})`, and send those apart, as with all_gather_object."
            )
    return children, (keys, tuple(node.batch_size)), keys


def _build(kind: Any, metadata: Any, children: Sequence[Any]) -> object:
    import tensordict  # the program has, since it made the node

    keys, batch_size = metadata
    children = [{} if isinstance(x, Mapping) and not list(x.keys()) else x for x in children]
    items = dict(zip(keys, children))
    shaped = [x for x in children if hasattr(x, "shape")]
    if not all(isinstance(x, torch.Tensor) or hasattr(x, "batch_size") for x in shaped):
        return items  # they have landed in another framework
    shapes = [x.shape for x in shaped]
    for dim, lengths in enumerate(zip(*shapes)):
        if len(set(lengths)) > 1:
            shapes = [shape[:dim] for shape in shapes]
    shape = min(shapes, key=len)[: len(batch_size)] if shapes else batch_size
    made = tensordict.TensorDict(items, batch_size=shape)
    return kind.from_tensordict(made) if hasattr(kind, "from_tensordict") else made
