"""Buckets: the small leaves of a tree packed into one tensor, so that a device sees one call.

Moves pack any dtypes together, as bytes. A fold computes in one dtype, so its buckets hold one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from math import prod

import numpy as np

from collectives.core.call import Call, Leaf, row_of
from collectives.core.rules import piece_shape
from collectives.core.specs import Tensor, TensorSpec
from collectives.plugins.local import Local
from collectives.runtime.plan import Wire

SMALL_LEAF = 256 << 10  # a larger one is not worth copying
BUCKET_BYTES = 8 << 20
BUCKET_LEAVES = 256  # what a compiler takes in a reasonable time
ALIGNMENT = 16  # the widest element


def _nbytes(leaf: Leaf) -> int:
    return max(spec.nbytes for spec in leaf.sources + leaf.targets)


def fits_in_bucket(leaf: Leaf) -> bool:
    plain = not any(spec.traced or spec.device.spread for spec in leaf.sources + leaf.targets)
    return plain and 0 < _nbytes(leaf) < SMALL_LEAF


def fill_buckets(wires: Sequence[Wire]) -> Iterator[list[Wire]]:
    """Wider dtypes come first, which keeps every piece aligned with no gaps between them."""
    bucket: list[Wire] = []
    held = 0
    for wire in sorted(wires, key=lambda wire: -wire.leaf.dtype.itemsize):
        if held + _nbytes(wire.leaf) > BUCKET_BYTES or len(bucket) == BUCKET_LEAVES:
            yield bucket
            bucket, held = [], 0
        bucket.append(wire)
        held += _nbytes(wire.leaf)
    yield bucket


class Bucket:
    """Leaves of the same devices. What one member gives another is a parcel of their pieces."""

    def __init__(self, local: Local, call: Call, leaves: Sequence[Leaf]) -> None:
        self._local, self._call, self._leaves = local, call, leaves
        first, self._row = leaves[0], row_of(call)
        self._dtype = first.dtype if first.op else np.dtype(np.uint8)
        parcels = call.receivers if self._row.splits else call.receivers[:1]
        sizes = tuple(
            tuple(self._offsets(sender, receiver)[-1] for receiver in parcels)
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
        self._packers = [local.compile(partial(self._pack, i, parcels)) for i in range(len(sizes))]
        self._unpackers: list[Callable[[Tensor], list[Tensor]]] = [
            local.compile(partial(self._unpack, receiver)) for receiver in call.receivers
        ]

    def pack(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [pack(tensors[i :: len(self._packers)]) for i, pack in enumerate(self._packers)]

    def unpack(self, buckets: Sequence[Tensor]) -> list[Tensor]:
        columns = [unpack(bucket) for unpack, bucket in zip(self._unpackers, buckets)]
        return [tensor for row in zip(*columns) for tensor in row]

    def _flat(self, like: TensorSpec, length: int) -> TensorSpec:
        return TensorSpec((length,), self._dtype, like.device)

    def _parts(self, receiver: int) -> range:
        """The senders whose parcels lie side by side in a result. Folded parcels are one."""
        senders = self._call.senders_to(receiver)
        return senders if self._row.combine == "join" else senders[:1]

    def _offsets(self, sender: int, receiver: int) -> list[int]:
        """Where each leaf's piece starts in a parcel, where the last ends, and the padded end."""
        unit = self._dtype.itemsize
        lengths = (
            prod(piece_shape(leaf, sender, receiver)) * leaf.dtype.itemsize // unit
            for leaf in self._leaves
        )
        offsets = [0, *accumulate(lengths)]
        return [*offsets, offsets[-1] + -offsets[-1] % (ALIGNMENT // unit)]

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
            offsets = self._offsets(sender, receiver)
            for k, leaf in enumerate(self._leaves):
                flat = local.slice(bucket, 0, start + offsets[k], start + offsets[k + 1])
                flat = flat if leaf.dtype == self._dtype else local.bitcast(flat, leaf.dtype)
                if leaf.concat_dim is None:
                    flat = local.concat([flat], 0)  # a result must not be a view of the bucket
                pieces[k].append(local.reshape(flat, piece_shape(leaf, sender, receiver)))
            start += offsets[-1]
        return [
            parts[0] if leaf.concat_dim is None else local.concat(parts, leaf.concat_dim)
            for leaf, parts in zip(self._leaves, pieces)
        ]
