"""Gives each rank of a simulation its own state of the process's global random generators."""

import random
from collections.abc import Callable

from collectives.plugins.backend import Backend
from collectives.plugins.registry import registry


class Generators:
    """Each rank starts from a seed of its own, which is the same on every run."""

    def __init__(self) -> None:
        self._restorers: dict[tuple[int | None, Backend | None], Callable[[], None]] = {}

    def switch(self, old: int | None, new: int | None) -> None:
        """Put away the state of one rank, and bring out another's. None is the launcher."""
        state = random.getstate()
        self._restorers[old, None] = lambda: random.setstate(state)
        self._restore(new, None, random.seed)
        for backend in registry.wake().backends.values():
            self._restorers[old, backend] = backend.save_generators()
            self._restore(new, backend, backend.seed_generators)

    def _restore(
        self, rank: int | None, owner: Backend | None, seed: Callable[[int], None]
    ) -> None:
        if restore := self._restorers.get((rank, owner)):
            restore()
        elif rank is not None:
            seed(rank)
