"""What each position must hold, found by slicing the full array and not by the planner."""

import itertools

import numpy as np

import collectives
from collectives import Partial, Replicate, Shard

TIMEOUT = 60
FOLDS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def counting(shape, dtype="int32"):
    return (np.arange(int(np.prod(shape))) + 1).reshape(shape).astype(collectives.as_dtype(dtype))


def values(tensor):
    return collectives.to_device(tensor, "numpy")


def all_placements(axes, ndim, partial=True):
    choices = [Replicate(), *map(Shard, range(ndim)), *[Partial()] * partial]
    return list(itertools.product(choices, repeat=axes))


def part_of(whole, mesh_shape, placements, position):
    """Partial axes count as replicated."""
    outer = [0] * whole.ndim  # which block of each dim we are in so far
    for index, parts, placement in zip(
        np.unravel_index(position, mesh_shape), mesh_shape, placements
    ):
        if isinstance(placement, Shard):
            dim, sizes = placement.dim, placement.sizes
            if sizes is not None and len(sizes) > parts:
                sizes = sizes[outer[dim] * parts :][:parts]
            cuts = parts if sizes is None else np.cumsum(sizes)[:-1]
            whole = np.array_split(whole, cuts, dim)[index]
            outer[dim] = outer[dim] * parts + index
    return whole


def _terms(mesh_shape, placements):
    """For each position, which term of the Partial it holds."""
    axes = [axis for axis, each in enumerate(placements) if isinstance(each, Partial)]
    kinds = [tuple(index[axis] for axis in axes) for index in np.ndindex(*mesh_shape)]
    return [sorted(set(kinds)).index(kind) for kind in kinds]


def shards_of(whole, mesh_shape, placements):
    """A shard for every position. The terms of a Partial sum all differ, and none is zero."""
    terms = _terms(mesh_shape, placements)
    noise = [
        ((counting(whole.shape) * (k + 2)) % 7 + k + 1).astype(whole.dtype)
        for k in range(max(terms))
    ]
    wholes = [np.asarray(whole - sum(noise), whole.dtype), *noise]
    return [
        np.array(part_of(np.asarray(wholes[term]), mesh_shape, placements, position))
        for position, term in enumerate(terms)
    ]


def sharded(whole, mesh, placements, device="numpy"):
    placements = collectives.Placements(placements)
    every = shards_of(whole, mesh.shape, placements)
    shards = [
        collectives.to_device(every[i], mesh.devices[i] if mesh.devices else device)
        for i in mesh.positions
    ]
    return collectives.from_shards(shards, mesh, placements, shape=whole.shape, dtype=whole.dtype)


def assert_holds(shards, whole, mesh_shape, placements):
    """`shards` has an array for every position."""
    placements = collectives.Placements(placements)
    assert len(shards) == np.prod(mesh_shape)
    axes = [axis for axis, each in enumerate(placements) if isinstance(each, Partial)]
    totals = {}
    for position, index in enumerate(np.ndindex(*mesh_shape)):
        rest = tuple(i for axis, i in enumerate(index) if axis not in axes)
        totals.setdefault(rest, (position, []))[1].append(shards[position])
    for position, terms in totals.values():
        total = terms[0]
        for term in terms[1:]:
            assert term.shape == total.shape
            total = FOLDS[placements[axes[0]].op](total, term)
        expected = part_of(whole, mesh_shape, placements, position)
        np.testing.assert_array_equal(total, expected, strict=True, err_msg=f"at {position}")


def lacking(shape, source, target, twins=None):
    """The elements that targets lack. Each side is a mesh's shape and placements."""
    whole, total = counting(shape), 0
    for position in range(int(np.prod(target[0]))):
        twin = position if twins is None else twins[position]
        held = [] if twin is None else part_of(whole, *source, twin)
        total += np.setdiff1d(part_of(whole, *target, position), held).size
    return total


def on_ranks(fn, size):
    return collectives.launch(fn, size, transport="threads", timeout=TIMEOUT)


def in_mesh_order(shards_by_rank, ranks):
    held = [iter(shards) for shards in shards_by_rank]
    shards = [next(held[rank]) for rank in ranks]
    assert not any(list(rest) for rest in held)
    return shards
