"""torch's `Work`, over the future of a group's call."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from collectives import CollectiveError
from collectives_c10d.buffers import Outputs
from collectives_c10d.errors import called_by_torch, torch_error
from collectives_c10d.options import seconds

in_callback = contextvars.ContextVar("in_callback", default=False)


class Work(dist.Work):
    """A call that is under way; with no `future`, one that is done.

    `on_future` hears when the program asks for torch's future, to which it may add callbacks.
    """

    _returned: Any

    def __init__(
        self,
        outputs: Outputs,
        future: Future[Any] | None = None,
        timeout: float | None = None,
        on_future: Callable[["Work"], None] = lambda work: None,
    ) -> None:
        super().__init__()
        self._outputs, self._future, self._timeout = outputs, future, timeout
        self._on_future, self._unfinished, self._lock = on_future, bool(future), threading.Lock()
        self._torch_future: torch.futures.Future[Any] | None = None
        on_gpu = future and outputs.results and outputs.results[0].is_cuda
        self._stream = torch.cuda.current_stream(outputs.results[0].device) if on_gpu else None
        if future and not outputs.in_place:  # a program need never wait for this very call
            future.add_done_callback(lambda _: self.exception())

    @classmethod
    def done(cls, outputs: Outputs, returned: object) -> "Work":
        """For a blocking call, which has `returned` this."""
        outputs.finish(returned)
        work = cls(outputs)
        work._returned = returned
        return work

    @called_by_torch
    def wait(self, timeout: timedelta | None = None) -> bool:
        self._finish(seconds(timeout) or self._timeout)
        return True

    def _finish(self, timeout: float | None = None) -> None:
        if self._future is None:
            return
        try:
            returned = self._future.result(timeout)
        except TimeoutError:
            if not self._future.done():
                message = f"the call has not finished within its timeout of {timeout:g} s."
                raise dist.DistBackendError(message) from None
            returned = self._future.result()
        with self._lock:
            if self._unfinished and self._stream:
                with self._stream:
                    self._outputs.finish(returned)
            elif self._unfinished:
                self._outputs.finish(returned)
            self._unfinished, self._returned = False, returned
        if self._stream:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)

    def is_completed(self) -> bool:
        """Programs poll this, and then read the outputs with no `wait`."""
        if self._future and not self._future.done():
            return False
        self.exception()
        return True

    @property
    def is_finished(self) -> bool:
        return not self._unfinished

    def exception(self) -> Exception | None:
        try:
            if self._future and self._future.done():
                self._finish()
        except CollectiveError as error:
            return torch_error(error)
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self._outputs.results)

    def source_rank(self) -> int:
        """Of a receive."""
        self.wait()
        return int(self._returned[1])

    _source_rank = source_rank

    @called_by_torch
    def get_future(self) -> "torch.futures.Future[Any]":
        if self._torch_future is None:
            devices: Any = self._stream and [self._stream.device]
            ended: torch.futures.Future[None] = torch.futures.Future(devices=devices)
            # To C++, `set_exception` sets a value. Only a callback that raises makes an error.
            self._torch_future = ended.then(lambda _: self.result())
            self._called_back, context = threading.Event(), contextvars.copy_context()
            self._on_future(self)
            if self._future:
                self._future.add_done_callback(lambda _: context.run(self._call_back, ended))
            else:
                context.run(self._call_back, ended)
        return self._torch_future

    def _call_back(self, ended: "torch.futures.Future[None]") -> None:
        in_callback.set(True)
        try:
            ended.set_result(None)
        finally:
            self._called_back.set()

    def await_call(self) -> None:
        if self._future:
            self._future.exception()
            self.exception()

    def await_callbacks(self) -> None:
        self.await_call()
        self._called_back.wait()


class Works(dist.Work):
    """Several calls as one."""

    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> "torch.futures.Future[Any]":
        return torch.futures.collect_all([work.get_future() for work in self._works])
