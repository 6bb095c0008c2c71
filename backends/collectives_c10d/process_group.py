"""The process group that torch gets: how it is made, what it tells of itself, and its end."""

import contextlib
import logging
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

import collectives
from collectives import CollectiveError, Group, PeerError, UnsupportedError
from collectives_c10d import NAME
from collectives_c10d.errors import called_by_torch
from collectives_c10d.operations import Operations, open_groups
from collectives_c10d.options import seconds


@called_by_torch
def create(options: Any, pg_options: object) -> "ProcessGroup":
    """Only the members of a new group call this. `pg_options` may name a transport or a group."""
    timeout, default = seconds(options.timeout), dist.group.WORLD
    rank, size = options.group_rank, options.group_size
    if isinstance(pg_options, Group):
        if (pg_options.rank, pg_options.size) != (rank, size):
            raise UnsupportedError(f"pg_options is {pg_options}, not rank {rank} of {size}.")
        return ProcessGroup(pg_options, options.store, borrowed=True)
    if isinstance(default, ProcessGroup) and not isinstance(pg_options, str):
        group = default.group.new_group(options.global_ranks_in_group, members_only=True)
        assert group
        group.timeout = timeout
    else:
        transport = pg_options if isinstance(pg_options, str) else "auto"
        group = collectives.connect(options.store, rank, size, timeout, transport)
    return ProcessGroup(group, options.store)


class ProcessGroup(Operations):
    """It stands for its own backend on every device.

    None is registered in C++, so a method that torch does not pass on to Python raises.
    """

    supports_splitting = supports_coalescing = supports_shrinking = supports_time_estimate = False
    group_name = group_desc = ""  # type: ignore[assignment]

    def __init__(self, group: Group, store: object, borrowed: bool = False) -> None:
        super().__init__(group)
        self._store, self._borrowed = store, borrowed

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *[torch.device("cuda")] * torch.cuda.is_available()]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    _get_backend_name = getBackendName

    def getGroupName(self) -> str:
        return self.group_name

    def setGroupName(self, name: str) -> None:
        self.group_name = name

    def getGroupDesc(self) -> str:
        return self.group_desc

    def setGroupDesc(self, description: str) -> None:
        self.group_desc = description

    def set_timeout(self, timeout: timedelta) -> None:
        self.group.timeout = seconds(timeout)

    @called_by_torch
    def monitored_barrier(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError("monitored_barrier is gloo's. Use barrier, which names who is late.")

    def shutdown(self) -> None:
        """torch does not expect this to raise, and would be left half destroyed."""
        open_groups.discard(self)
        try:
            if self._borrowed:
                self.group.synchronize()
            else:
                self.group.close()
        except CollectiveError as error:
            logging.getLogger(NAME).warning("a call that nobody waited for failed: %s", error)

    def abort(self) -> None:
        """Leave at once. Calls in flight fail, here and on the other ranks."""
        open_groups.discard(self)
        with contextlib.suppress(PeerError), self.group:
            raise PeerError("the process group was aborted.")
