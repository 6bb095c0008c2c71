"""Where the shard of a DTensor lies in the whole tensor."""

import itertools
import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from collectives import HeldShards, MismatchError, UnsupportedError
from collectives_torch.names import numpy_dtype

Runs = tuple[range, ...]  # the indices of one dim that a shard has, in its order


class Split(NamedTuple):
    """A mesh axis of `parts` that splits a dim, in each of `factor` chunks of it."""

    axis: int
    parts: int
    factor: int


def held_shards(tensor: Any) -> HeldShards | None:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import
    if module is None or not isinstance(tensor, module.DTensor):
        return None
    mesh, dtype = tensor.device_mesh, numpy_dtype(tensor.dtype)
    if any(each.is_partial() and n > 1 for each, n in zip(tensor.placements, mesh.shape)):
        raise UnsupportedError(
            "it is Partial, so no rank holds its values. Redistribute that axis to Replicate first."
        )
    if mesh.get_coordinate() is None:
        return HeldShards(tuple(tensor.shape), dtype, [])
    local = tensor._local_tensor
    local = (local.wait() if hasattr(local, "wait") else local).detach()
    parts: list[tuple[tuple[int, ...], torch.Tensor]] = [((), local)]
    for dim, runs in enumerate(runs_of(tensor)):
        starts = itertools.accumulate(map(len, runs), initial=0)
        places = list(zip(runs, starts))
        parts = [
            ((*start, run.start), part.narrow(dim, at, len(run)) if runs[1:] else part)
            for start, part in parts
            for run, at in places
        ]
    return HeldShards(tuple(tensor.shape), dtype, parts)


def runs_of(tensor: Any) -> list[Runs]:
    """For each dim, the indices of this process's shard."""
    here, found = tuple(tensor.device_mesh.get_coordinate()), []
    local = tuple(tensor._local_tensor.shape)
    for dim, length in enumerate(tensor.shape):
        splits = splits_of(tensor, dim)
        for axis, _, _ in splits:
            check_place(tensor.device_mesh, axis)
        held = local[dim] if len(local) == tensor.ndim else -1
        if (runs := _runs(length, splits, nested(tensor, dim), here, held)) is None:
            raise MismatchError(
                f"the shard has shape {local}, which is not that of a DTensor of shape "
                f"{tuple(tensor.shape)} here. For splits that are not torch.chunk's, use "
                "from_shards."
            )
        found.append(runs)
    return found


def check_place(mesh: Any, axis: int) -> None:
    """torch cuts by the place in the DeviceMesh, but scatters and gathers by a group's ranks."""
    if (index := mesh.get_coordinate()[axis]) != (rank := mesh.get_local_rank(axis)):
        raise MismatchError(
            f"along axis {axis} of the DeviceMesh this process is at {index}, but it has rank "
            f"{rank} in that axis's process group, so torch gives its shard two places. Make a "
            "DeviceMesh whose ranks rise along each axis."
        )


def splits_of(tensor: Any, dim: int) -> tuple[Split, ...]:
    splits = []
    for axis, (placement, parts) in enumerate(zip(tensor.placements, tensor.device_mesh.shape)):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            if placement.dim % tensor.ndim == dim:
                splits.append(Split(axis, parts, int(getattr(placement, "split_factor", 1))))
        elif not (placement.is_replicate() or placement.is_partial()):
            raise UnsupportedError(
                f"the placement {placement!r} has no counterpart. Redistribute the DTensor to "
                "plain Shard, Replicate or Partial first."
            )
    return tuple(splits)


def nested(tensor: Any, dim: int) -> tuple[Split, ...] | None:
    """The dim's splits as plain ones, from the outermost to the innermost; None if they are not.

    A strided shard stands for a split that is made after those of later axes, as FSDP's is made
    after that of tensor parallelism. Its factor is the number of their parts.
    """
    splits, order = splits_of(tensor, dim), list[Split]()
    if all(each.factor == 1 for each in splits):
        stated = dict(getattr(tensor._spec, "shard_order", None) or ()).get(dim)
        return tuple(sorted(splits, key=lambda each: stated.index(each.axis))) if stated else splits
    for split in reversed(splits):
        outer = [math.prod(each.parts for each in order[:at]) for at in range(len(order) + 1)]
        if split.factor not in outer:
            return None
        order.insert(outer.index(split.factor), split._replace(factor=1))
    return tuple(order)


@lru_cache(maxsize=4096)
def _runs(
    length: int,
    splits: tuple[Split, ...],
    order: tuple[Split, ...] | None,
    here: tuple[int, ...],
    held: int,
) -> Runs | None:
    """At some uneven sizes, FSDP's nested splits differ from those that `distribute_tensor` makes
    of the same placements. The shard's length then tells which this is, if it does on every rank.
    """
    if order is not None and _count(runs := _cut(length, order, here)) == held:
        return runs
    if (
        all(each.factor == 1 for each in splits)
        or _count(runs := _cut(length, splits, here)) != held
    ):
        return None
    for indices in itertools.product(*(range(each.parts) for each in splits)) if order else ():
        place = dict(zip((each.axis for each in splits), indices))
        ours, theirs = _cut(length, splits, place), _cut(length, order or (), place)
        if ours != theirs and _count(ours) == _count(theirs):
            return None
    return runs


def _cut(length: int, splits: Sequence[Split], place: Any) -> Runs:
    runs: Runs = (range(length),) if length else ()
    for axis, parts, factor in splits:
        chunks = (_chunk(_chunk(runs, factor, k), parts, place[axis]) for k in range(factor))
        merged: list[range] = []
        for run in itertools.chain(*chunks):
            joins = merged and merged[-1].stop == run.start
            merged.append(range(merged.pop().start, run.stop) if joins else run)
        runs = tuple(merged)
    return runs


def _chunk(runs: Runs, parts: int, index: int) -> Runs:
    """As `torch.chunk` cuts: full chunks first, then what is left, then nothing."""
    full = -(-_count(runs) // parts)
    skips = (index * full - at for at in itertools.accumulate(map(len, runs), initial=0))
    taken = (run[max(0, skip) : max(0, skip + full)] for run, skip in zip(runs, skips))
    return tuple(filter(None, taken))


def _count(runs: Runs) -> int:
    return sum(map(len, runs))
