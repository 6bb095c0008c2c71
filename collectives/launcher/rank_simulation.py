"""Ranks as threads of this process that take turns."""

import sys
from collections.abc import Callable
from types import FrameType

from collectives.core.errors import PeerError
from collectives.groups.hangs.sites import site_text, users_frame
from collectives.launcher.generators import Generators
from collectives.launcher.outcomes import Outcome
from collectives.launcher.rank_threads import RankThreads
from collectives.transports.simulated import RoundRobin, simulated_links

_LOOK_SECONDS = 0.1
_WAITING_MODULES = ("threading", "selectors")


class RankSimulation(RankThreads):
    def __init__(self, size: int, timeout: float | None) -> None:
        self._turns, self._timeout = RoundRobin(Generators().switch), timeout
        super().__init__(simulated_links(self._turns, size), "simulated", timeout)

    def next_outcome(self, timeout: float | None) -> Outcome:
        """All come at once, so that a rank's failure does not end one that is in a debugger."""
        if self._outcomes.empty():
            self._simulate(lambda: self._outcomes.qsize() == len(self._busy))
        return super().next_outcome(timeout)

    def _simulate(self, finished: Callable[[], bool]) -> None:
        last, seconds = None, 0.0
        while not self._turns.run(finished, _LOOK_SECONDS):
            rank, thread = self._turns.running
            frame = sys._current_frames().get(thread.ident or 0) if thread else None
            seconds = seconds + _LOOK_SECONDS if frame is last else 0
            last = frame
            if frame and seconds > (self._timeout or float("inf")) and _is_waiting(frame):
                site = users_frame(frame)
                raise PeerError(
                    f"rank {rank} has waited outside the library for {self._timeout:g} s, at "
                    f"{site_text(site.f_code, site.f_lasti)}. On 'simulated' no other rank runs "
                    "meanwhile: wait with a call or a future, or use the transport 'threads'.",
                    [] if rank is None else [rank],
                )

    def stop(self, patience: float) -> None:
        self._turns.release()
        super().stop(patience)


def _is_waiting(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in _WAITING_MODULES
