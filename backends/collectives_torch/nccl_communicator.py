"""One NCCL communicator: its start, the work that is queued on it, and its end."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from collectives_torch.waiting import FOREVER, supervised

_GRACE_SECONDS = 10.0  # for queued work once the group has failed, and for NCCL's own goodbye
_LONGEST_PAUSE = 1e-3


class NcclCommunicator:
    """A `ProcessGroupNCCL` on one device of this rank."""

    def __init__(
        self, store: Any, rank: int, size: int, device: torch.device, timeout: float | None
    ) -> None:
        kind: Any = dist.ProcessGroupNCCL
        options = kind.Options()
        options._timeout = timedelta(seconds=timeout) if timeout else FOREVER
        self.rank, self.size, self.device, self._timeout = rank, size, device, timeout
        with torch.cuda.device(device):
            self._group = kind(store, rank, size, options)
        self._last: Any = None

    def start(self, verb: str, *arguments: object) -> Any:
        """Queue one of torch's calls on NCCL's own stream, behind the current one."""
        with torch.cuda.device(self.device):
            work = getattr(self._group, verb)(*arguments)
            if not torch.cuda.is_current_stream_capturing():
                self._last = work
        return work

    def call(self, verb: str, *arguments: object) -> None:
        """As `start`, and order the current stream behind it. The host does not wait."""
        self.start(verb, *arguments).wait()

    def finishes(self, seconds: float | None, check: Callable[[], object] = lambda: None) -> bool:
        """Whether all that is queued has run within this time. `check` may raise meanwhile."""
        start = time.monotonic()
        with torch.cuda.device(self.device):
            while self._last and not self._last.is_completed():
                check()
                if (waited := time.monotonic() - start) > (seconds or math.inf):
                    return False
                time.sleep(min(waited / 10, _LONGEST_PAUSE))
        return True

    def close(self, failed: bool) -> None:
        """An abort would cut calls that have returned but not yet run, so those come first."""
        if not self.finishes(_GRACE_SECONDS if failed else self._timeout):
            logging.getLogger("collectives").error(
                "NCCL is aborted with calls still queued on %s. Their results are garbage.",
                self.device,
            )
        elif not failed:
            deadline = time.monotonic() + _GRACE_SECONDS

            def check() -> None:
                if time.monotonic() > deadline:
                    raise TimeoutError

            with contextlib.suppress(TimeoutError):  # a shutdown can wait for the peers
                return supervised(lambda: self._end("shutdown"), check, lambda: None)
        return self._end("abort")

    def _end(self, verb: str) -> None:
        with torch.cuda.device(self.device):
            getattr(self._group, verb)()
