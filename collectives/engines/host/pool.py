"""Reuses the memory of large results, since fresh pages cost more than the arithmetic."""

import os
import sys
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any, Protocol

import numpy as np

from collectives.core.dtypes import Array
from collectives.core.errors import ArgumentError
from collectives.core.locks import fork_safe_lock
from collectives.core.request import parse_int
from collectives.core.specs import TensorSpec

_ALIGNMENT = 64  # what JAX needs to take an array without a copy
_LOOKS = 16  # at blocks that are in use, before a new one is made
_LEAST_ALLOWANCE = 32 << 20
_SIZES_REMEMBERED = 256


class Block(Protocol):
    """Memory that the pool lends. A backend that must own its results' memory has its own kind."""

    def lend(self, spec: TensorSpec) -> Any:
        """Something that holds the block, for a result of this spec."""

    def idle(self) -> bool:
        """Whether it is certain that nothing but the pool holds the memory."""


_NONE: deque[Block] = deque()
Key = tuple[Callable[[int], Block], int]


class Pool:
    """The memory kept for results of `smallest` bytes and more. `collectives.pool` is the one.

    It tracks at most `limit` bytes, idle or lent, and forgets the least recently lent first. Within
    that, it grows only for sizes that recur, so ever-changing shapes do not fill it.
    """

    smallest = 128 << 10

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._blocks: _Blocks | None = None
        self._lock = fork_safe_lock()

    @property
    def size(self) -> int:
        """The bytes that the pool alone keeps alive, which `release` gives back."""
        with self._lock:
            blocks = list(self._blocks.by_age.items()) if self._blocks else []
            return sum(nbytes for block, (_, nbytes) in blocks if block.idle())

    @property
    def limit(self) -> int:
        """The most that `size` can be: 1 GiB, or an eighth of a smaller machine's memory.

        It can be set. Zero turns the pool off.
        """
        return self._limit

    @limit.setter
    def limit(self, nbytes: int) -> None:
        if parse_int(nbytes, "the pool's limit") < 0:
            raise ArgumentError(f"the pool's limit is {nbytes}, but cannot be negative.")
        with self._lock:
            self._limit = int(nbytes)
            blocks = self._take()
            blocks.shrink_to(self._limit)
            self._blocks = blocks

    def release(self) -> None:
        """Free all idle memory. Results in use stay valid, and are freed like any other tensor."""
        with self._lock:
            self._blocks = None

    def lend(self, make: Callable[[int], Block], spec: TensorSpec) -> Any:
        """For backends: `block.lend(spec)` of an idle block, or of a new `make(spec.nbytes)`."""
        with self._lock:
            blocks = self._take()
            lent = blocks.find((make, spec.nbytes), self._limit).lend(spec)
            self._blocks = blocks
            return lent

    def _take(self) -> "_Blocks":
        """The blocks, which the caller puts back once it has changed them.

        So an interrupt drops a half-made change with them, and a signal handler that makes a call
        meanwhile cannot be lent the same block.
        """
        blocks, self._blocks = self._blocks, None
        return blocks or _Blocks()

    def __repr__(self) -> str:
        return f"<Pool of {self.size:,} idle bytes, limit {self.limit:,}>"


class _Blocks:
    """The blocks that the pool tracks, by size and by when they were last lent."""

    def __init__(self) -> None:
        self.by_age: OrderedDict[Block, Key] = OrderedDict()
        self._by_size: dict[Key, deque[Block]] = {}
        self._tracked = 0
        self._allowance = _LEAST_ALLOWANCE  # beyond this, a new block pushes idle ones out
        self._pushed_out: deque[Key] = deque(maxlen=_SIZES_REMEMBERED)

    def find(self, key: Key, limit: int) -> Block:
        """An idle block, or else a new one."""
        blocks = self._by_size.get(key, _NONE)
        for _ in range(min(len(blocks), _LOOKS)):
            block = blocks[0]
            blocks.rotate(-1)
            if block.idle():
                self.by_age.move_to_end(block)
                return block
        make, nbytes = key
        if nbytes > limit:
            return make(nbytes)
        self._make_room(key, limit)
        block = make(nbytes)
        self._by_size.setdefault(key, deque()).append(block)
        self.by_age[block] = key
        self._tracked += nbytes
        return block

    def shrink_to(self, nbytes: int) -> None:
        while self._tracked > nbytes:
            self._forget(next(iter(self.by_age)))

    def _make_room(self, key: Key, limit: int) -> None:
        nbytes = key[1]
        change = nbytes if key in self._pushed_out else -nbytes // 8
        self._allowance = min(limit, max(_LEAST_ALLOWANCE, self._allowance + change))
        for block in list(islice(self.by_age, _LOOKS)):
            if self._tracked + nbytes <= self._allowance:
                break
            if block.idle():
                self._pushed_out.append(self._forget(block))
            else:
                self.by_age.move_to_end(block)
        self.shrink_to(limit - nbytes)

    def _forget(self, block: Block) -> Key:
        key = self.by_age.pop(block)
        self._by_size[key].remove(block)
        if not self._by_size[key]:
            del self._by_size[key]
        self._tracked -= key[1]
        return key


class _ArrayBlock:
    """Every view, export and JAX buffer of a result holds a reference to the array under it."""

    def __init__(self, nbytes: int) -> None:
        self._bytes = np.empty(nbytes + _ALIGNMENT, np.uint8)
        self._offset = -self._bytes.ctypes.data % _ALIGNMENT
        self._idle_count = sys.getrefcount(self._bytes)

    def lend(self, spec: TensorSpec) -> Array:
        return np.ndarray(spec.shape, spec.dtype, self._bytes, self._offset)

    def idle(self) -> bool:
        return sys.getrefcount(self._bytes) == self._idle_count


def _default_limit() -> int:
    if not hasattr(os, "sysconf"):
        return 1 << 30
    return min(1 << 30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8)


pool = Pool(_default_limit())


def array_maker(spec: TensorSpec) -> Callable[[], Array]:
    """A function that makes uninitialised arrays of this shape and dtype, pooled if large."""
    if spec.nbytes >= pool.smallest:
        return partial(pool.lend, _ArrayBlock, spec)
    return partial(np.empty, spec.shape, spec.dtype)
