"""The `gloo` and `nccl` transports. torch is imported only when one of them is asked to link."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from collectives import ArgumentError, Link, Meeting, Transport, UnsupportedError

if TYPE_CHECKING:
    from collectives_torch.rendezvous import RollCall

_LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Gloo(Transport):
    name = "gloo"
    priority = -10
    _keeps_store = False

    def open(self, meeting: Meeting) -> Link:
        if reason := self._unavailable():
            raise UnsupportedError(f"the transport '{self.name}' cannot be used: {reason}.")
        if meeting.port is None:
            return self._meet_in_file(meeting)
        from collectives_torch.rendezvous import RollCall, address_towards, dial, serve

        rank, size, timeout, host, port = meeting
        roll = RollCall(partial(dial if rank else serve, host, port), rank, size, timeout)
        own = address_towards(host, port) if rank else host
        return self._link(roll, rank, size, partial(_device, hostname=own), timeout)

    def from_environment(self, timeout: float | None) -> Link | None:
        if not all(map(os.environ.get, _LAUNCH_VARIABLES)) or self._unavailable():
            return None
        import torch.distributed as dist

        from collectives_torch.rendezvous import RollCall, address_towards, dial

        rank, size, port = map(_integer, ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        if not 0 <= rank < size:
            raise ArgumentError(f"RANK is {rank}, but WORLD_SIZE is {size}.")
        host = os.environ["MASTER_ADDR"]
        reach: Callable[[], dist.Store | None] = partial(dial, host, port)
        if rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            # As `init_process_group` does it, so that the two share one server, in either order.
            reach = partial(
                dist.TCPStore, host, port, is_master=True, wait_for_workers=False, multi_tenant=True
            )
        roll = RollCall(reach, rank, size, timeout)
        device = _named_device() or partial(_device, hostname=address_towards(host, port))
        link = self._link(roll, rank, size, device, timeout)
        if "LOCAL_RANK" in os.environ:
            link.local_rank = _integer("LOCAL_RANK")
        return link

    def wrap(self, handle: object, timeout: float | None) -> Link | None:
        dist = sys.modules.get("torch.distributed")
        if not isinstance(handle, getattr(dist, "ProcessGroup", ())) or not self._suits(handle):
            return None
        from torch.distributed import ProcessGroupGloo

        from collectives_torch.rendezvous import RollCall

        group: Any = handle
        rank, size = group.rank(), group.size()
        roll = RollCall(group.get_group_store, rank, size, timeout)
        device = _named_device() or partial(ProcessGroupGloo.create_default_device, lazy_init=False)
        return self._link(roll, rank, size, device, timeout)

    def _meet_in_file(self, meeting: Meeting) -> Link:
        from torch.distributed import FileStore

        from collectives_torch.rendezvous import RollCall

        rank, size, timeout, address, _ = meeting
        path = f"{address}.store"
        try:  # the store would wait for minutes for a folder that is missing
            os.close(os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600))
        except OSError as error:
            raise ArgumentError(f"the ranks cannot meet at {address}: {error}.") from None
        roll = RollCall(partial(FileStore, path, -1), rank, size, timeout)
        link = self._link(roll, rank, size, partial(_device, hostname="127.0.0.1"), timeout)
        if rank == 0 and not self._keeps_store:
            with contextlib.suppress(OSError):
                os.remove(path)
        return link

    def _unavailable(self) -> str | None:
        if not importlib.util.find_spec("torch"):
            return "it needs torch, which is not installed"
        import torch.distributed as dist

        usable = dist.is_available() and dist.is_gloo_available()
        return None if usable else "this build of torch has no gloo"

    def _suits(self, process_group: Any) -> bool:
        return True

    def _link(
        self,
        roll: "RollCall",
        rank: int,
        size: int,
        device: Callable[[], Any],
        timeout: float | None,
    ) -> Link:
        from collectives_torch.gloo import GlooLink

        return GlooLink(rank, size, roll, device, timeout)


class Nccl(Gloo):
    name = "nccl"
    priority = 10  # above `shm`, which would take CUDA tensors through the host
    _keeps_store = True  # for the communicators, which are made when first needed

    def _unavailable(self) -> str | None:
        if reason := super()._unavailable():
            return reason
        import torch

        if not torch.distributed.is_nccl_available():
            return "this build of torch has no NCCL"
        return None if torch.cuda.is_available() else "torch finds no CUDA device"

    def _suits(self, process_group: Any) -> bool:
        from torch.distributed import get_backend

        return not self._unavailable() and get_backend(process_group) != "gloo"

    def _link(
        self,
        roll: "RollCall",
        rank: int,
        size: int,
        device: Callable[[], Any],
        timeout: float | None,
    ) -> Link:
        from torch.distributed import PrefixStore

        from collectives_torch.nccl_link import NcclLink

        store = PrefixStore(f"collectives/{roll.token}", roll.store)
        return NcclLink(rank, size, roll, device, timeout, store)


def _device(**where: str) -> Any:
    from torch.distributed import ProcessGroupGloo

    return ProcessGroupGloo.create_device(**where, lazy_init=False)


def _named_device() -> Callable[[], Any] | None:
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    return partial(_device, interface=interface) if interface else None


def _integer(variable: str) -> int:
    try:
        return int(os.environ[variable])
    except ValueError:
        raise ArgumentError(f"{variable} is {os.environ[variable]!r}, not an integer.") from None
