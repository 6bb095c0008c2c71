"""Packing: small tensors travel together, so that a device or a link sees few calls.

`batches` says which go together, and `offsets` where each lies. `FlatBuffer` packs host arrays,
and `Bucket` tensors on a device.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from math import inf, prod
from typing import TypeVar

import numpy as np

from collectives.core.call import Call, Leaf, needs_cast, row_of
from collectives.core.dtypes import Array
from collectives.core.rules import piece_shape
from collectives.core.specs import Device, Tensor, TensorSpec
from collectives.engines.host.pool import array_maker
from collectives.engines.host.program import whole_arrays
from collectives.plugins.local import Local

T = TypeVar("T")

BYTE = np.dtype(np.uint8)
SMALL_ARRAY = 64 << 10  # from here on, a message of its own costs less than a copy
SMALL_LEAF = 256 << 10  # on a device, a larger one is not worth copying into a bucket
BUCKET_BYTES = 8 << 20
BUCKET_LEAVES = 256  # what a compiler takes in a reasonable time
ALIGNMENT = 16  # the widest element
_HOST = Device("numpy")


def batches(
    items: Iterable[T],
    nbytes: Callable[[T], int],
    *,
    most_bytes: float = inf,
    most_items: float = inf,
    alone_from: float = inf,
    key: Callable[[T], Hashable] = lambda item: None,
) -> list[list[T]]:
    """The items in groups of one `key` within the limits, in the order of each group's first."""
    found: list[list[T]] = []
    filling: dict[Hashable, tuple[list[T], int]] = {}
    for item in items:
        if (size := nbytes(item)) >= alone_from:
            found.append([item])
            continue
        batch, held = filling.get(kind := key(item), ([], 0))
        if not batch or held + size > most_bytes or len(batch) >= most_items:
            batch, held = [], 0
            found.append(batch)
        batch.append(item)
        filling[kind] = batch, held + size
    return found


def offsets(sizes: Iterable[int], start: int = 0, alignment: int = 1) -> list[int]:
    """Where each of these sizes starts if they lie end to end, and where the last one ends."""
    return list(accumulate((size + -size % alignment for size in sizes), initial=start))


def scratch(nbytes: int) -> Array:
    """Temporary bytes. Sizes are rounded up, so that the pool keeps few kinds of block."""
    return array_maker(TensorSpec((1 << (nbytes - 1).bit_length(),), BYTE, _HOST))()[:nbytes]


class FlatBuffer:
    """The bytes of some host arrays, end to end.

    They lie in `memory` if that is given. Otherwise a lone dense array is used with no copy.
    """

    __slots__ = ("_pairs", "bytes")

    def __init__(self, arrays: Sequence[Array], memory: Array | None = None) -> None:
        self._pairs: list[tuple[Array, Array]] = []
        if memory is None and len(arrays) == 1 and arrays[0].flags.c_contiguous:
            self.bytes: Array = arrays[0].reshape(-1).view(BYTE)
            return
        starts = offsets([array.nbytes for array in arrays])
        self.bytes = scratch(starts[-1]) if memory is None else memory
        for array, start in zip(arrays, starts):
            self._pairs.append((array, np.ndarray(array.shape, array.dtype, self.bytes, start)))

    def packed(self) -> Array:
        """Copy the arrays into `bytes`, and return these."""
        for array, flat in self._pairs:
            _copy(flat, array)
        return self.bytes

    def unpack(self) -> None:
        """Copy `bytes` into the arrays."""
        for array, flat in self._pairs:
            _copy(array, flat)


def _copy(target: Array, source: Array) -> None:
    if target.nbytes < SMALL_ARRAY:
        target[...] = source
    else:
        whole_arrays(target.dtype, target.shape, None, 1, False).run([source], [target])


def in_buckets(
    items: Sequence[T], leaf_of: Callable[[T], Leaf], local: Local | None = None
) -> list[list[T]]:
    """The items whose leaves may share a `Bucket`, in its order; and then each other one alone."""
    key, size = cache(partial(_bucket_key, local)), cache(_nbytes)
    small = sorted(
        (item for item in items if key(leaf_of(item))),
        key=lambda item: -leaf_of(item).dtype.itemsize,
    )
    shared = batches(
        small,
        lambda item: size(leaf_of(item)),
        most_bytes=BUCKET_BYTES,
        most_items=BUCKET_LEAVES,
        key=lambda item: key(leaf_of(item)),
    )
    return shared + [[item] for item in items if not key(leaf_of(item))]


def _nbytes(leaf: Leaf) -> int:
    return max(spec.nbytes for spec in leaf.sources + leaf.targets)


def _bucket_key(local: Local | None, leaf: Leaf) -> Hashable:
    """Equal for leaves that may share a bucket, and None for one that travels alone."""
    unusual = any(spec.traced or spec.device.spread for spec in leaf.sources + leaf.targets)
    if unusual or needs_cast(leaf) or not 0 < _nbytes(leaf) < SMALL_LEAF:
        return None
    devices = tuple(spec.device for spec in leaf.sources + leaf.targets)
    as_bytes = not leaf.op and (local is None or all(map(local.bitcasts, devices)))
    return devices, leaf.op, None if as_bytes else leaf.dtype.name


class Bucket:
    """Leaves of the same devices, packed into one tensor for each member by the backend's copies.

    Several dtypes, which only a move may have, are packed as bytes. List the widest dtypes first,
    which keeps every piece aligned. What one member gives another is a segment of the bucket.
    """

    def __init__(self, local: Local, call: Call, leaves: Sequence[Leaf]) -> None:
        self._local, self._call, self._leaves = local, call, leaves
        first, self._row = leaves[0], row_of(call)
        self._dtype = first.dtype if all(leaf.dtype == first.dtype for leaf in leaves) else BYTE
        segments = call.receivers if self._row.splits else call.receivers[:1]
        sizes = tuple(
            tuple(self._offsets(sender, receiver)[-1] for receiver in segments)
            for sender in range(len(first.sources))
        )
        leaf = Leaf(
            sources=tuple(map(self._flat, first.sources, map(sum, sizes))),
            targets=tuple(
                self._flat(target, sum(self._offsets(i, j)[-1] for i in self._parts(j)))
                for j, target in zip(call.receivers, first.targets)
            ),
            dtype=self._dtype,
            op=first.op,
            split_dim=0 if self._row.splits else None,
            sizes=sizes if self._row.splits else (),
            concat_dim=0 if self._row.combine == "join" else None,
        )
        self.call = replace(call, leaves=(leaf,))
        self.packers = [local.compile(partial(self._pack, i, segments)) for i in range(len(sizes))]
        self.unpackers: list[Callable[[Tensor], list[Tensor]]] = [
            local.compile(partial(self._unpack, receiver)) for receiver in call.receivers
        ]

    def pack(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [pack(tensors[i :: len(self.packers)]) for i, pack in enumerate(self.packers)]

    def unpack(self, buckets: Sequence[Tensor]) -> list[Tensor]:
        columns = [unpack(bucket) for unpack, bucket in zip(self.unpackers, buckets)]
        return [tensor for row in zip(*columns) for tensor in row]

    def _flat(self, like: TensorSpec, length: int) -> TensorSpec:
        return TensorSpec((length,), self._dtype, like.device)

    def _parts(self, receiver: int) -> range:
        """The senders whose segments lie side by side in a result. Reduced segments are one."""
        senders = self._call.senders_to(receiver)
        return senders if self._row.combine == "join" else senders[:1]

    def _offsets(self, sender: int, receiver: int) -> list[int]:
        """Where each leaf's piece starts in a segment, where the last ends, and the padded end."""
        unit = self._dtype.itemsize
        lengths = (
            prod(piece_shape(leaf, sender, receiver)) * leaf.dtype.itemsize // unit
            for leaf in self._leaves
        )
        starts = offsets(lengths)
        return [*starts, starts[-1] + -starts[-1] % (ALIGNMENT // unit)]

    def _pack(self, sender: int, receivers: Sequence[int], tensors: Sequence[Tensor]) -> Tensor:
        local, flats = self._local, []
        for receiver in receivers:
            for leaf, tensor in zip(self._leaves, tensors):
                if leaf.split_dim is not None:
                    start = sum(leaf.sizes[sender][:receiver])
                    stop = start + leaf.sizes[sender][receiver]
                    tensor = local.slice(tensor, leaf.split_dim, start, stop)
                flat = local.reshape(tensor, (prod(piece_shape(leaf, sender, receiver)),))
                flats.append(
                    flat if leaf.dtype == self._dtype else local.bitcast(flat, self._dtype)
                )
            end, padded_end = self._offsets(sender, receiver)[-2:]
            flats.append(local.zeros(self._flat(self._leaves[0].sources[sender], padded_end - end)))
        return local.concat(flats, 0)

    def _unpack(self, receiver: int, bucket: Tensor) -> list[Tensor]:
        local, start = self._local, 0
        pieces: list[list[Tensor]] = [[] for _ in self._leaves]
        for sender in self._parts(receiver):
            starts = self._offsets(sender, receiver)
            for k, leaf in enumerate(self._leaves):
                flat = local.slice(bucket, 0, start + starts[k], start + starts[k + 1])
                flat = flat if leaf.dtype == self._dtype else local.bitcast(flat, leaf.dtype)
                if leaf.concat_dim is None:
                    flat = local.concat([flat], 0)  # a result must not be a view of the bucket
                pieces[k].append(local.reshape(flat, piece_shape(leaf, sender, receiver)))
            start += starts[-1]
        return [
            parts[0] if leaf.concat_dim is None else local.concat(parts, leaf.concat_dim)
            for leaf, parts in zip(self._leaves, pieces)
        ]
