"""`Transfer`: one side's part in moving some reads from a trainer rank to a subscriber."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from collectives.core.dtypes import Array, DType, accumulator
from collectives.core.errors import PeerError
from collectives.core.exchange import Exchange, Index, Piece, whole
from collectives.core.exchange import Transfer as Copy
from collectives.core.specs import Tensor
from collectives.engines.host.program import kernel, whole_arrays  # type: ignore[attr-defined]
from collectives.groups.algorithms.all_to_all_v import OneWay, round_share
from collectives.groups.group import Group, communicator_of
from collectives.plugins.registry import registry
from collectives.runtime.buckets import batches
from collectives.runtime.local_exchange import LocalExchange
from collectives.sync.blocks import Window
from collectives.sync.manifest import Shard
from collectives.sync.reads import BATCH_BYTES, Read

PUBLISHER, SUBSCRIBER = 0, 1  # the ranks of a pair
_ROUND_BYTES = 2 << 20  # a trainer holds this much for each subscriber
_KERNEL_BYTES = 8 << 10  # from here on, the kernel is worth its call
_narrow: Any = getattr(kernel, "narrow", None)  # None where there is no kernel


class Transfer:
    """Made once for a list of reads, and run at each update on that side's tensors."""

    def __init__(self, group: Group, reads: Sequence[Read]) -> None:
        self._group, link = group, communicator_of(group).link
        self._on_host = [read for read in reads if not read.direct]
        direct = (read for read in reads if read.direct)
        self._batches = batches(direct, lambda read: read.nbytes, most_bytes=BATCH_BYTES)
        exchange = LocalExchange(list(map(_exchange_for, self._on_host)), link.rank)
        self._one_way = OneWay(link, exchange, min(round_share(link, False), _ROUND_BYTES))

    def run(self, shards: Sequence[Shard], check: Callable[[], None] = lambda: None) -> None:
        """Send the reads of `shards`, or receive into them. `check` may stop it."""
        arrays = [
            (_OnDevice if shards[read.tensor].array is None else _OnHost)(shards[read.tensor], read)
            for read in self._on_host
        ]
        with np.errstate(all="ignore"):  # a cast may overflow, as the frameworks' do
            self._one_way.run(arrays, self._group.timeout, check)
        for batch in self._batches:
            check()
            windows = [_OnDevice(shards[read.tensor], read) for read in batch]
            if self._group.rank == PUBLISHER:
                self._group.send([each.dense(each.window) for each in windows], SUBSCRIBER)
                continue
            arrived = self._group.recv(PUBLISHER, device=windows[0].shard.spec.device)
            expected = [(read.window.shape, read.dtype) for read in batch]
            if [registry.describe(each)[:2] for each in arrived] != expected:
                raise PeerError("the publisher sent other boxes than were asked for.", [PUBLISHER])
            for each, tensor in zip(windows, arrived):
                each.put(each.window, tensor)


def _exchange_for(read: Read) -> Exchange:
    shapes, pieces = (read.window.shape,), (Piece(0, whole(read.window.shape)),)
    ranks = (PUBLISHER,), (SUBSCRIBER,)
    return Exchange(read.dtype, None, shapes, shapes, (Copy(pieces, pieces),), *ranks)


def _assign(target: Array, values: Array) -> None:
    """A copy or a cast: in the kernel, where that is quicker than NumPy."""
    large = target.nbytes >= _KERNEL_BYTES
    if large and target.dtype == values.dtype:
        whole_arrays(target.dtype, target.shape, None, 1, False).run([values], [target])
    elif target.dtype == values.dtype:
        target[...] = values
    elif not (large and _narrows(values.dtype, target.dtype) and _narrow([values], [target])):
        # Widening is exact, and NumPy lacks some casts from one narrow float to another.
        target[...] = values.astype(accumulator(values.dtype), copy=False)


@cache
def _narrows(source: DType, target: DType) -> bool:
    return _narrow is not None and (source.name, target.name) == ("float32", "bfloat16")


class _OnHost:
    """A window of a tensor in host memory."""

    def __init__(self, shard: Shard, read: Read) -> None:
        assert shard.array is not None
        self._view = read.window.view_of(shard.array)

    def read(self, index: Index, into: Array) -> None:
        _assign(into, self._view[index])

    def write(self, index: Index, values: Array) -> None:
        _assign(self._view[index], values)


class _OnDevice:
    """A window of a tensor that NumPy cannot view. It is sliced and cast where it lies."""

    def __init__(self, shard: Shard, read: Read) -> None:
        self.shard, self.window, self._dtype = shard, read.window, read.dtype
        self._backend = shard.backend
        self._whole: Array | None = None
        self._local: Any = shard.backend.local

    def read(self, index: Index, into: Array) -> None:
        _assign(into, self._downloaded(self._part(index)))

    def _downloaded(self, window: Window) -> Array:
        backend, local = self._backend, self._local
        if local is None:
            if self._whole is None:
                self._whole = backend.start_download(self.shard.tensor)()
            return window.view_of(self._whole)
        if (tensor := self.dense(window)) is not None:
            return backend.start_download(tensor)()
        tensor, bounds = self.shard.tensor, window.bounds()
        for dim, span in enumerate(bounds):
            tensor = local.slice(tensor, dim, *span)
        around = backend.start_download(tensor)()
        return window.relative_to([start for start, _ in bounds]).view_of(around)

    def write(self, index: Index, values: Array) -> None:
        window = self._part(index)
        for axis, (_, _, step) in enumerate(window.axes):
            if step < 0:
                window, values = window.reversed(axis), np.flip(values, axis)
        self.put(window, self._backend.from_host(values.copy(), self.shard.spec.device))

    def dense(self, window: Window) -> Tensor | None:
        """A copy on the device, in the dtype that travels; None if the backend has no views."""
        if (view := self._local.view(self.shard.tensor, *window)) is None:
            return None
        return self._local.copy(self._local.cast(view, self._dtype), self.shard.spec.device)

    def put(self, window: Window, tensor: Tensor) -> None:
        local, (_, dtype, device, *_) = self._local, self.shard.spec
        values = local.cast(local.move(tensor, device), dtype)
        self._backend.write(local.view(self.shard.tensor, *window), values)

    def _part(self, index: Index) -> Window:
        window = self.window
        for axis, span in enumerate(index):
            if isinstance(span, slice):
                window = window.part(axis, span.start, span.stop)
        return window
