"""CUDA streams, used so that no GPU gets a context which the program has not asked for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from collectives import UnsupportedError

Stream = Any  # torch.cuda.Stream, whose methods have no types


def current_streams() -> list[Stream]:
    """This thread's, on each GPU that the process uses. That of the current device comes last."""
    if not torch.cuda.is_initialized():
        return []
    indices = range(torch.cuda.device_count())
    used = list(filter(torch._C._cuda_hasPrimaryContext, indices))  # type: ignore[attr-defined]
    used.sort(key=lambda index: index == torch.cuda.current_device())
    return [torch.cuda.current_stream(index) for index in used]


def adopt(streams: Sequence[Stream]) -> None:
    """On a thread of the library's: make these current, and the last one's device too.

    Nothing is restored, since a new thread's device is GPU 0, and to select it creates a context.
    """
    for stream in streams:
        torch.cuda.set_stream(stream)


@contextmanager
def on_stream(stream: Stream) -> Iterator[None]:
    """As `torch.cuda.stream`, but the current device stays as it is, and is not touched."""

    def select(chosen: Stream) -> None:
        with torch.cuda.device(chosen.device):
            torch.cuda.set_stream(chosen)

    before = torch.cuda.current_stream(stream.device)
    select(stream)
    try:
        yield
    finally:
        select(before)


def refuse_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            "a CUDA graph is being captured, and this call goes through the host, which a graph "
            "cannot replay. Make the call outside the capture."
        )


class SideStreams:
    """A stream beside each of the caller's, on which calls overlap with the caller's own work.

    A result's memory belongs to the side stream. That is safe to reuse, because each call there
    first waits for the one stream that it stands beside.
    """

    def __init__(self) -> None:
        self._beside: dict[Stream, Stream] = {}
        self._ends: dict[Stream, Any] = {}  # the event after the last call on each

    @contextmanager
    def overlap(
        self, tensors: Sequence[Tensor], devices: Sequence[torch.device]
    ) -> Iterator[Callable[[], None]]:
        """As `Link.overlap`."""
        ends, sides = dict[Stream, Any](), {}
        with ExitStack() as stack:
            for device in devices:
                own = torch.cuda.current_stream(device)
                if own not in self._beside:
                    self._beside[own] = torch.cuda.Stream(device)
                side = sides[device] = self._beside[own]
                side.wait_stream(own)
                stack.enter_context(on_stream(side))
            for tensor in tensors:  # which the caller may drop before the call has run
                tensor.record_stream(sides[tensor.device])
            yield lambda: _await(ends)
        self._ends |= {side: side.record_event() for side in sides.values()}
        ends |= self._ends


def _await(ends: dict[Stream, Any]) -> None:
    for side, end in ends.items():
        torch.cuda.current_stream(side.device).wait_event(end)
