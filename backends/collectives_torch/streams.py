"""CUDA streams, used so that no GPU gets a context which the program has not asked for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor

from collectives import UnsupportedError

Stream: TypeAlias = Any  # those of torch.cuda, whose methods have no types
Event: TypeAlias = Any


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
        # For each of the caller's streams, the end of its last call, until it has waited for that.
        self._ends: dict[Stream, Event] = {}

    @contextmanager
    def overlap(
        self, tensors: Sequence[Tensor], devices: Sequence[torch.device]
    ) -> Iterator[Callable[[], bool]]:
        """As `Link.overlap`."""
        ends, owns = dict[Stream, Event](), list(map(torch.cuda.current_stream, devices))
        with ExitStack() as stack:
            for own in owns:
                if own not in self._beside:
                    self._beside[own] = torch.cuda.Stream(own.device)
                self._beside[own].wait_stream(own)
                for end in list(self._ends.values()):  # calls run in the order of issue
                    self._beside[own].wait_event(end)
                stack.enter_context(on_stream(self._beside[own]))
            for tensor in tensors:  # which the caller may drop before the call has run
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
            yield lambda: self._join(ends)
        self._ends |= {own: self._beside[own].record_event() for own in owns}
        ends |= self._ends

    def _join(self, ends: dict[Stream, Event]) -> bool:
        for own, end in ends.items():
            (current := torch.cuda.current_stream(own.device)).wait_event(end)
            if current == own and self._ends.get(own) is end:
                self._ends.pop(own, None)
        return not self._ends
