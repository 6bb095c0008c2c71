"""The `gloo` and `nccl` transports. torch is imported only when one of them is asked to link."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from collectives import ArgumentError, Link, Meeting, Transport, UnsupportedError

if TYPE_CHECKING:
    from collectives_torch.gloo import GlooLink
    from collectives_torch.rendezvous import RollCall

_LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Gloo(Transport):
    name = "gloo"
    priority = -10

    def open(self, meeting: Meeting) -> Link:
        if reason := self._unavailable():
            raise UnsupportedError(f"the transport '{self.name}' cannot be used: {reason}.")
        if meeting.port is None:
            return self._meet_in_file(meeting)
        from collectives_torch.rendezvous import RollCall, dial, serve

        where = meeting.address, meeting.port
        reach = partial(dial if meeting.rank else serve, *where, meeting.timeout)
        roll = RollCall(reach, meeting.rank, meeting.size, meeting.timeout)
        if meeting.rank == 0:
            return self._meet(roll, partial(_device, hostname=meeting.address))
        return self._meet(roll, partial(_device_towards, *where))

    def from_environment(self, timeout: float | None) -> Link | None:
        if not all(map(os.environ.get, _LAUNCH_VARIABLES)):
            return None
        rank, size, port = map(_integer, ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        if not 0 <= rank < size:
            raise ArgumentError(f"RANK is {rank}, but WORLD_SIZE is {size}.")
        if not 0 < port < 1 << 16:
            raise ArgumentError(f"MASTER_PORT is {port}, but must be from 1 to 65535.")
        local_rank = _integer("LOCAL_RANK") if os.environ.get("LOCAL_RANK") else None
        if size == 1 or self._unavailable():
            return None
        from collectives_torch.rendezvous import RollCall, dial, serve_as_torch_does

        where = os.environ["MASTER_ADDR"], port
        serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        reach = partial(serve_as_torch_does if serves else dial, *where, timeout)
        roll = RollCall(reach, rank, size, timeout)
        link = self._meet(roll, _named_device() or partial(_device_towards, *where))
        if local_rank is not None:
            link.local_rank = local_rank
        return link

    def wrap(self, handle: object, timeout: float | None) -> Link | None:
        dist = sys.modules.get("torch.distributed")
        if not isinstance(handle, getattr(dist, "ProcessGroup", ())) or not self._suits(handle):
            return None
        group: Any = handle
        if any(group._get_backend(kind).name() == "fake" for kind in group._device_types):
            raise UnsupportedError(
                "torch's process group has the backend 'fake', which joins no processes. Use "
                "'gloo' or 'nccl', or to run alone on purpose, collectives.launch(fn, 1)."
            )
        return self.meet_in_store(group.get_group_store(), group.rank(), group.size(), timeout)

    def meet_in_store(self, store: Any, rank: int, size: int, timeout: float | None) -> Link | None:
        dist = sys.modules.get("torch.distributed")
        is_store = isinstance(store, getattr(dist, "Store", ()))
        if not is_store or self._unavailable():
            return None
        from torch.distributed import ProcessGroupGloo

        from collectives_torch.rendezvous import RollCall

        roll = RollCall(lambda: store, rank, size, timeout)
        device = _named_device() or partial(ProcessGroupGloo.create_default_device, lazy_init=False)
        return self._meet(roll, device)

    def _meet_in_file(self, meeting: Meeting) -> Link:
        from torch.distributed import FileStore  # type: ignore[attr-defined]

        from collectives_torch.rendezvous import RollCall

        path = f"{meeting.address}.store"
        if os.path.isdir(meeting.address):
            path = os.path.join(meeting.address, ".store")
        try:  # the store would wait for minutes for a folder that is missing
            os.close(os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600))
        except OSError as error:
            raise ArgumentError(f"the ranks cannot meet at {meeting.address}: {error}.") from None
        roll = RollCall(partial(FileStore, path, -1), meeting.rank, meeting.size, meeting.timeout)
        link = self._meet(roll, partial(_device, hostname="127.0.0.1"))
        if link.store is None:  # only now, since a store writes to its file as it is dropped
            if meeting.rank == 0:
                with contextlib.suppress(OSError):
                    os.remove(path)
            with link.starting():
                link.share(1, meeting.timeout)
        return link

    def _meet(self, roll: "RollCall", device: Callable[[], Any]) -> "GlooLink":
        with roll:
            link = self._link_type()(roll.rank, roll.size, roll, device, roll.timeout)
            if any(link.gpus):
                link.store = roll.store
                return link
        with link.starting():  # a rank must not start its next meeting in a store that is going
            link.share(1, roll.timeout)
        return link

    def _link_type(self) -> "type[GlooLink]":
        from collectives_torch.gloo import GlooLink

        return GlooLink

    def _unavailable(self) -> str | None:
        if not importlib.util.find_spec("torch"):
            return "it needs torch, which is not installed"
        import torch.distributed as dist

        usable = dist.is_available() and dist.is_gloo_available()
        return None if usable else "this build of torch has no gloo"

    def _suits(self, process_group: Any) -> bool:
        return True


class Nccl(Gloo):
    name = "nccl"
    priority = 10  # above `shm`, which would take CUDA tensors through the host
    on_devices = True
    launch_environment = MappingProxyType({"NCCL_SOCKET_IFNAME": "lo"})  # it opens its own sockets

    def _link_type(self) -> "type[GlooLink]":
        from collectives_torch.nccl_link import NcclLink

        return NcclLink

    def _unavailable(self) -> str | None:
        if reason := super()._unavailable():
            return reason
        import torch

        if not torch.distributed.is_nccl_available():
            return "this build of torch has no NCCL"
        return None if torch.cuda.is_available() else "torch finds no CUDA device"

    def _suits(self, process_group: Any) -> bool:
        return not self._unavailable() and process_group.name() != "gloo"


def _device(**where: str) -> Any:
    from torch.distributed import ProcessGroupGloo

    return ProcessGroupGloo.create_device(**where, lazy_init=False)


def _device_towards(host: str, port: int) -> Any:
    from collectives_torch.rendezvous import address_towards

    return _device(hostname=address_towards(host, port))


def _named_device() -> Callable[[], Any] | None:
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    return partial(_device, interface=interface) if interface else None


def _integer(variable: str) -> int:
    try:
        return int(os.environ[variable])
    except ValueError:
        raise ArgumentError(f"{variable} is {os.environ[variable]!r}, not an integer.") from None
