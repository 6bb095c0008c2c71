"""Connects ranks that have met, as a process group that torch's globals never see."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch.distributed import ProcessGroupGloo, Store  # type: ignore[attr-defined]

from collectives import CollectiveError, PeerError
from collectives_torch.rendezvous import Gather
from collectives_torch.waiting import LONGEST, supervised

_LEAST_SECONDS = 10.0


class NotConnected(PeerError):
    """Its ranks are positions in the new group, unlike those of `gather`'s and `check`'s errors."""


def seconds_to_connect(timeout: float | None) -> float:
    return min(max(timeout or math.inf, _LEAST_SECONDS), LONGEST.total_seconds())


def connected(
    rank: int,
    size: int,
    gather: Gather,
    device: Callable[[], Any],
    timeout: float | None,
    check: Callable[[], None],
) -> Any:
    """`device` makes gloo's end of the network. `check` raises once a rank has failed."""
    seconds = seconds_to_connect(timeout)
    deadline, store = time.monotonic() + seconds, GatheringStore(gather)

    def connect() -> Any:  # if a peer is out of reach, this takes several times its timeout
        options = ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._timeout, options._threads = timedelta(seconds=seconds), 1
        _never_preempt()
        options._devices = [device()]
        return ProcessGroupGloo(store, rank, size, options)

    def check_all() -> None:
        check()
        if time.monotonic() > deadline:
            raise TimeoutError(f"{seconds:g} s passed")

    try:
        return supervised(connect, check_all, store.release)
    except CollectiveError:
        raise
    except (RuntimeError, OSError) as error:
        raise NotConnected(
            f"the ranks met, but gloo could not connect them: {error}. Each must reach the others "
            "on any port. Under a launcher, GLOO_SOCKET_IFNAME names the interface to use.",
            [peer for peer in range(size) if peer != rank],
        ) from None
    finally:
        store.release()


def _never_preempt() -> None:
    """Have the threads that this one starts wait for a free core, or for their turn.

    gloo's socket thread spins while a thread that sends has the connection locked. If it takes that
    thread's core, it spins for a whole time slice, which is several times a small call's time.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class GatheringStore(Store):
    """What gloo needs of a store, where each rank sets its address and then reads the others'.

    With it, a subgroup meets over its parent's connections, and no server need outlive a meeting.
    """

    def __init__(self, gather: Gather) -> None:
        super().__init__()
        self._gather: Gather | None = gather
        self._values: dict[str, bytes] = {}

    def release(self) -> None:
        self._gather = None

    def set(self, key: str, value: Any) -> None:
        assert self._gather
        for entry in self._gather(key.encode() + b"\0" + value):
            name, _, content = entry.partition(b"\0")
            self._values[name.decode()] = content

    def get(self, key: str) -> bytes:
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """Every rank's keys came with this rank's `set`."""
