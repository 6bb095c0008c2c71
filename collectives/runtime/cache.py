"""A cache that is bounded by what its entries weigh, and whose hits take no lock."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from collectives.core.locks import fork_safe_lock

T = TypeVar("T")
_lock = fork_safe_lock()


class BoundedCache(Generic[T]):
    """Forgets the oldest entries first. The newest stays, whatever it weighs."""

    def __init__(self, entries: int = 512, weight: int = 1 << 18) -> None:
        self._most_entries, self._most_weight = entries, weight
        self._values: dict[Hashable, T] = {}
        self._weights: dict[Hashable, int] = {}
        self._weight = 0
        self.get = self._values.get

    def put(self, key: Hashable, value: T, weight: int = 1) -> None:
        with _lock:
            if key in self._weights:
                return
            while self._weights and (
                len(self._weights) >= self._most_entries
                or self._weight + weight > self._most_weight
            ):
                oldest = next(iter(self._weights))
                self._weight -= self._weights.pop(oldest)
                del self._values[oldest]
            self._values[key], self._weights[key] = value, weight
            self._weight += weight
