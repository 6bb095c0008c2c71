"""Pretend CUDA streams. Queued work runs as late as it may: only when something waits for it."""

import threading

import torch
from torch.utils._python_dispatch import _disable_current_modes

_running = threading.RLock()


class Stream:
    def __init__(self, device):
        self.device, self._queue, self._done = device, [], 0

    def enqueue(self, work):
        with _running:
            self._queue.append(work)

    def record_event(self):
        return Event(self, len(self._queue))

    def wait_event(self, event):
        self.enqueue(event.synchronize)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.record_event().synchronize()

    def run_until(self, position):
        unversioned = torch._C._AutoDispatchBelowADInplaceOrView  # writes were counted at the call
        with _running, _disable_current_modes(), torch.inference_mode(), unversioned():
            while self._done < position:
                work, self._queue[self._done] = self._queue[self._done], None
                self._done += 1
                work()


class Event:
    def __init__(self, stream, position):
        self._stream, self._position = stream, position

    def query(self):
        return self._stream._done >= self._position

    def synchronize(self):
        self._stream.run_until(self._position)


def enqueue_on_all(streams, work):
    """Work that starts when all these streams have got this far, and that they all wait for."""
    first, *others = streams
    for other in others:
        first.wait_stream(other)
    first.enqueue(work)
    for other in others:
        other.wait_stream(first)
