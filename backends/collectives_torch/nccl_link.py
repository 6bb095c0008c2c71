"""The `nccl` transport's link: gloo carries agreement and host data, and NCCL carries CUDA tensors.

NCCL cannot survive ranks that disagree, so it only sees calls that all have entered and agreed on.
"""

from collections.abc import Sequence
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from collectives import Call, Declined, Device, LinkRunner, PeerError
from collectives_torch.gloo import GlooLink
from collectives_torch.names import torch_device
from collectives_torch.nccl_calls import run_leaf, why_not
from collectives_torch.waiting import FOREVER


class NcclLink(GlooLink):
    """To a `GlooLink` it is one too, so a rank with no GPU can be in the same world."""

    @cached_property
    def _communicators(self) -> dict[tuple[Device, ...], Any]:
        return {}

    def _own_gpus(self) -> list[str]:
        indices = range(torch.cuda.device_count())
        return [str(torch.cuda.get_device_properties(index).uuid) for index in indices]

    def prepare(self, call: Call) -> LinkRunner | Declined:
        devices = _device_of_each_rank(call)
        if all(device.on_host for leaf in call.leaves for device in leaf.devices):
            return super().prepare(call)
        if devices is None:
            return Declined("not every rank has its tensors on one CUDA device")
        gpus = [dict(enumerate(own)).get(d.index or 0) for own, d in zip(self.gpus, devices)]
        if None in gpus:
            return Declined(f"rank {gpus.index(None)} has no NCCL")
        if len(set(gpus)) < len(gpus):
            return Declined("two ranks share a GPU")
        if reason := next(filter(None, map(why_not, call.leaves)), None):
            return Declined(reason)
        return partial(self._run, call, devices)

    def _run(
        self,
        call: Call,
        devices: tuple[Device, ...],
        tensors: Sequence[Tensor],
        outs: Sequence[Tensor | None],
        timeout: float | None,
    ) -> list[Tensor]:
        device = torch_device(devices[self.rank])
        inputs: Sequence[Tensor | None] = tensors or [None] * len(call.leaves)
        try:
            with torch.cuda.device(device), torch.no_grad():
                group = self._communicator(devices, timeout)
                results = [
                    run_leaf(group, call, leaf, device, x, out)
                    for leaf, x, out in zip(call.leaves, inputs, outs or [None] * len(inputs))
                ]
        except dist.DistError as error:
            raise PeerError(f"NCCL failed: {error}", self._peers) from error
        return [result for result in results if result is not None]

    def _communicator(self, devices: tuple[Device, ...], timeout: float | None) -> Any:
        """One for each set of devices, so that all ranks make a new one when any rank must."""
        if devices not in self._communicators:
            kind: Any = dist.ProcessGroupNCCL
            options = kind.Options()
            options._timeout = timedelta(seconds=timeout) if timeout else FOREVER
            assert self.store
            store = PrefixStore(f"nccl/{len(self._communicators)}", self.store)
            self._communicators[devices] = kind(store, self.rank, self.size, options)
        return self._communicators[devices]

    def disown(self) -> None:
        super().disown()
        vars(self).pop("_communicators", None)

    def close(self, failure: PeerError | None = None) -> None:
        super().close(failure)
        while self._communicators:
            _, group = self._communicators.popitem()
            if failure:
                group.abort()
            else:
                group.shutdown()


def _device_of_each_rank(call: Call) -> tuple[Device, ...] | None:
    used: list[set[Device]] = [set() for _ in range(call.members)]
    for leaf in call.leaves:
        senders = range(call.members) if len(leaf.sources) == call.members else [call.root]
        for rank, spec in (*zip(senders, leaf.sources), *zip(call.receivers, leaf.targets)):
            used[rank].add(spec.device)
    kinds = {(device.backend, device.kind) for devices in used for device in devices}
    if kinds != {("torch", "cuda")} or any(len(devices) != 1 for devices in used):
        return None
    return tuple(devices.pop() for devices in used)
