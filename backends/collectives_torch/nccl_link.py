"""The `nccl` transport's link: gloo carries agreement and host data, and NCCL carries CUDA tensors.

NCCL cannot survive ranks that disagree, so it only sees calls that all have entered and agreed on.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from collectives import Call, Declined, Device, LinkRunner, PeerError
from collectives_torch.gloo import DEVICE_TAGS, GlooLink
from collectives_torch.local import reinterpreted
from collectives_torch.names import torch_device
from collectives_torch.nccl_calls import run_leaf, why_not
from collectives_torch.nccl_communicator import NcclCommunicator
from collectives_torch.streams import SideStreams

_NO_GPU = -1


class NcclLink(GlooLink):
    """To a `GlooLink` it is one too, so a rank with no GPU can be in the same world."""

    @cached_property
    def _communicators(self) -> dict[Hashable, NcclCommunicator]:
        return {}

    @cached_property
    def _side_streams(self) -> SideStreams:
        return SideStreams()

    def _own_gpus(self) -> list[str]:
        indices = range(torch.cuda.device_count())
        return [str(torch.cuda.get_device_properties(index).uuid) for index in indices]

    def prepare(self, call: Call) -> LinkRunner | Declined:
        devices = _device_of_each_rank(call)
        if all(device.on_host for leaf in call.leaves for device in leaf.devices):
            return super().prepare(call)
        if devices is None:
            return Declined("not every rank has its tensors on one CUDA device")
        if reason := self._why_apart({rank: each.index or 0 for rank, each in enumerate(devices)}):
            return Declined(reason)
        if reason := next(filter(None, map(why_not, call.leaves)), None):
            return Declined(reason)
        return partial(self._run, call, devices)

    def _why_apart(self, indices: dict[int, int]) -> str | None:
        """Why NCCL cannot join these ranks on the GPUs of these indices."""
        for rank, index in indices.items():
            if not 0 <= index < len(self.gpus[rank]):
                return f"rank {rank} has no NCCL"
        gpus = {self.gpus[rank][index] for rank, index in indices.items()}
        return "two ranks share a GPU" if len(gpus) < len(indices) else None

    def _run(
        self,
        call: Call,
        devices: tuple[Device, ...],
        tensors: Sequence[Tensor],
        outs: Sequence[Tensor | None],
        timeout: float | None,
    ) -> list[Tensor]:
        inputs: Sequence[Tensor | None] = tensors or [None] * len(call.leaves)
        with _blaming(self._peers), torch.no_grad():
            nccl = self._communicators.get(devices) or self._start(
                {rank: each.index or 0 for rank, each in enumerate(devices)}, devices, timeout
            )
            results = [
                run_leaf(nccl, call, leaf, x, out)
                for leaf, x, out in zip(call.leaves, inputs, outs or [None] * len(inputs))
            ]
        return [result for result in results if result is not None]

    def _start(
        self, indices: dict[int, int], key: Hashable, timeout: float | None
    ) -> NcclCommunicator:
        """One for each set of devices, so that all ranks make a new one when any rank must."""
        assert self.store
        # A store's client serves one thread at a time, and a communicator's start waits in it.
        store = PrefixStore(f"nccl/{key}", self.store.clone())  # type: ignore[attr-defined]
        device, rank = torch.device("cuda", indices[self.rank]), list(indices).index(self.rank)
        made = self._communicators[key] = NcclCommunicator(
            store, rank, len(indices), device, timeout
        )
        return made

    def accelerator(self) -> Device:
        return Device("torch", "cuda", torch.cuda.current_device())

    def overlap(
        self, tensors: Sequence[object], devices: Collection[Device]
    ) -> AbstractContextManager[Callable[[], bool]] | None:
        gpus = [torch_device(device) for device in devices if _is_cuda(device)]
        on_gpus = [x for x in tensors if isinstance(x, Tensor) and x.is_cuda]
        return self._side_streams.overlap(on_gpus, gpus) if gpus else None

    def device_channel(
        self, src: int, dst: int, device: Device | None, timeout: float | None
    ) -> Callable[[Tensor], None] | None:
        """Each direction has a communicator of its own, so its order is that of its messages.

        NCCL's kernel starts only once both hosts are here, and no stream of the program waits for
        it until it has run. So no order of streams makes it deadlock with collectives.
        """
        peer = dst if self.rank == src else src
        own = (device.index or 0) if device and _is_cuda(device) else _NO_GPU
        ours, theirs = np.array([own], "<i8"), np.empty(1, "<i8")
        sends, receives = [(peer, ours.view(np.uint8))], [(peer, theirs.view(np.uint8))]
        self.exchange(sends, receives, timeout, DEVICE_TAGS[src < dst])
        indices = {rank: own if rank == self.rank else int(theirs[0]) for rank in (src, dst)}
        if self._why_apart(indices):
            return None
        key = tuple(indices.items())
        with _blaming([peer]):
            nccl = self._communicators.get(key) or self._start(indices, key, timeout)

        def move(tensor: Tensor) -> None:
            with _blaming([peer]):
                flat = reinterpreted(tensor.detach(), torch.uint8)
                work = nccl.start(("send", "recv")[nccl.rank], [flat], 1 - nccl.rank, 0)
                if not nccl.finishes(timeout, self._usable):
                    raise self.missing([peer], timeout)
                work.wait()

        return move

    def disown(self) -> None:
        super().disown()
        vars(self).pop("_communicators", None)

    def close(self, failure: PeerError | None = None) -> None:
        super().close(failure)
        while self._communicators:
            self._communicators.popitem()[1].close(failed=failure is not None)


@contextmanager
def _blaming(peers: Sequence[int]) -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise PeerError(f"NCCL failed: {error}", peers) from error


def _is_cuda(device: Device) -> bool:
    return (device.backend, device.kind) == ("torch", "cuda")


def _device_of_each_rank(call: Call) -> tuple[Device, ...] | None:
    used: list[set[Device]] = [set() for _ in range(call.members)]
    for leaf in call.leaves:
        senders = range(call.members) if len(leaf.sources) == call.members else [call.root]
        for rank, spec in (*zip(senders, leaf.sources), *zip(call.receivers, leaf.targets)):
            used[rank].add(spec.device)
    if not all(len(devices) == 1 and _is_cuda(*devices) for devices in used):
        return None
    return tuple(devices.pop() for devices in used)
