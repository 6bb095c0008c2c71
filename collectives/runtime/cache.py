"""A cache that is bounded by what its entries weigh, and whose hits take no lock."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from collectives.core.locks import fork_safe_lock

T = TypeVar("T")
_HEAVIEST_KEPT = 8
_lock = fork_safe_lock()


class BoundedCache(Generic[T]):
    """Forgets the oldest entries first.

    No entry counts for more than an eighth of the limit, so that a very large plan is not pushed
    out by whatever call comes next.
    """

    def __init__(self, entries: int = 512, weight: int = 1 << 18) -> None:
        self._most_entries, self._most_weight = entries, weight
        self._values: dict[Hashable, T] = {}
        self._weights: dict[Hashable, int] = {}
        self.get = self._values.get

    def put(self, key: Hashable, value: T, weight: int = 1) -> None:
        """An interrupt at any point leaves at worst a weight with no value, which ages out."""
        with _lock:
            if key in self._values:
                return
            self._weights.pop(key, None)
            weight = min(weight, self._most_weight // _HEAVIEST_KEPT) or weight
            total = sum(self._weights.values()) + weight
            for oldest in list(self._weights):
                if len(self._weights) < self._most_entries and total <= self._most_weight:
                    break
                self._values.pop(oldest, None)
                total -= self._weights.pop(oldest, 0)
            self._weights[key] = weight
            self._values[key] = value
