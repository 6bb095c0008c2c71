"""The operations of torch's process group, each as one call of a `Group`."""

# One method here serves all of the overloads in torch's stubs.
# mypy: disable-error-code="override, assignment"

import inspect
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType, FrameType
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from collectives import Group, UnsupportedError
from collectives_c10d.buffers import (
    Outputs,
    SparseSum,
    flat,
    joined,
    lengths,
    one_each,
    only,
    split_lengths,
)
from collectives_c10d.errors import called_by_torch
from collectives_c10d.options import options_of, reduction, seconds
from collectives_c10d.work import Work, Works, in_callback

Tensors = Sequence[Tensor]

_SEND, _RECV = (inspect.unwrap(function).__code__ for function in (dist.send, dist.recv))
open_groups: "WeakSet[Operations]" = WeakSet()
_DONE = Work(Outputs(()))  # for blocking calls, whose callers only wait
_MOST_FRAMES = 7  # from there to here


class Operations(dist.ProcessGroup):
    """The names and the order of arguments are torch's. Options may follow in any of its forms."""

    def __init__(self, group: Group) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        self.group = group
        open_groups.add(self)
        self._with_futures: deque[Work] = deque()
        self._copying: deque[Work] = deque()  # whose outputs are copied after their call
        self._coalesced: list[Work] | None = None

    def _issue(
        self, opts: Any, outputs: Outputs, call: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Work:
        """Make a collective call.

        A future's callbacks may make calls too, as DDP's hooks do. Those block, since they are on
        the queue's own thread. Later calls and futures wait for them, so that all ranks
        keep one order.
        """
        nested, timeout = in_callback.get(), seconds(opts.timeout)
        if self._with_futures and not nested:
            self._await_callbacks()
        if (asynchronous := opts.asyncOp) and not (nested or self._overlap_would_lose()):
            future = call(*args, async_op=True, **kwargs)
            work = Work(outputs, future, timeout, self._on_future)
            while self._copying and self._copying[0].is_finished:
                self._copying.popleft()
            self._copying += [work] * (not outputs.in_place)
            return self._noted(work)
        while self._copying and not nested:
            self._copying.popleft().await_call()
        if timeout is None:
            returned = call(*args, **kwargs)
        else:
            usual, self.group.timeout = self.group.timeout, timeout
            try:
                returned = call(*args, **kwargs)
            finally:
                self.group.timeout = usual
        if asynchronous:
            return Work.done(outputs, returned)
        outputs.finish(returned)
        return _DONE

    def _overlap_would_lose(self) -> bool:
        """In a backward pass with no core to spare, a second thread only slows the first.

        To block is safe in a process's only group, whose calls all ranks make in one order.
        """
        in_backward = torch._C._current_graph_task_id() != -1
        if not (in_backward and self.group.transport == "shm" and len(open_groups) == 1):
            return False
        return self.group.size * torch.get_num_threads() >= len(os.sched_getaffinity(0))

    def _on_future(self, work: Work) -> None:
        # A wait in torch's C++ would keep the queue's thread, or on "simulated" the turn.
        if in_callback.get() or self.group.transport == "simulated":
            work.await_call()
        else:
            self._await_callbacks()
            self._with_futures.append(work)

    def _await_callbacks(self) -> None:
        while self._with_futures:
            self._with_futures.popleft().await_callbacks()

    def _noted(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _start_coalescing(self, device: object) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: object) -> Works:
        works, self._coalesced = self._coalesced or [], None
        return Works(works)

    @called_by_torch
    def barrier(self, *args: Any, **kwargs: Any) -> Work:
        return self._issue(options_of(args, kwargs), Outputs(()), self.group.barrier)

    @called_by_torch
    def broadcast(self, tensors: Any, *args: Any, **kwargs: Any) -> Work:
        opts, outputs = options_of(args, kwargs), Outputs([tensor := only(tensors)])
        x = outputs.flat(tensor)
        return self._issue(opts, outputs, self.group.broadcast, x, opts.rootRank, out=x)

    @called_by_torch
    def allreduce(self, tensors: Any, *args: Any, **kwargs: Any) -> Work:
        opts, outputs = options_of(args, kwargs), Outputs([tensor := only(tensors)])
        if tensor.is_sparse:
            if opts.reduceOp != dist.ReduceOp.SUM:
                raise UnsupportedError("all_reduce can only sum sparse tensors. Use .to_dense().")
            return self._issue(
                opts, total := SparseSum(tensor), self.group.all_gather, total.entries
            )
        x = outputs.flat(tensor)
        return self._issue(opts, outputs, self.group.all_reduce, *reduction(opts, x), out=x)

    @called_by_torch
    def allreduce_coalesced(self, tensors: Tensors, *args: Any, **kwargs: Any) -> Work:
        opts, outputs = options_of(args, kwargs), Outputs(tensors)
        out = list(map(outputs.flat, tensors))
        terms, ops = zip(*(reduction(opts, x) for x in out))
        return self._issue(opts, outputs, self.group.all_reduce, list(terms), _one(ops), out=out)

    @called_by_torch
    def reduce(self, tensors: Any, *args: Any, **kwargs: Any) -> Work:
        opts, outputs = options_of(args, kwargs), Outputs([tensor := only(tensors)])
        x, root = outputs.flat(tensor), opts.rootRank
        return self._issue(opts, outputs, self.group.reduce, *reduction(opts, x), root=root, out=x)

    @called_by_torch
    def allgather(self, targets: Any, tensors: Any, *args: Any, **kwargs: Any) -> Work:
        opts, targets = options_of(args, kwargs), one_each(targets, self.group.size)
        outputs = Outputs(targets, lengths(targets))
        x, out = flat(only(tensors)), outputs.joined(targets)
        return self._issue(opts, outputs, self.group.all_gather, x, out=out, return_sizes=True)

    @called_by_torch
    def all_gather_single(self, target: Tensor, tensor: Tensor, *args: Any, **kwargs: Any) -> Work:
        opts, outputs = options_of(args, kwargs), Outputs([target])
        out = outputs.flat(target)
        return self._issue(opts, outputs, self.group.all_gather, flat(tensor), out=out)

    @called_by_torch
    def all_gather_single_coalesced(
        self, targets: Tensors, tensors: Tensors, *args: Any, **kwargs: Any
    ) -> Work:
        if len(tensors) == len(targets) == 1:  # as functional collectives call it; a tree is slower
            return self.all_gather_single(targets[0], tensors[0], *args, **kwargs)
        opts, outputs = options_of(args, kwargs), Outputs(targets)
        x, out = list(map(flat, tensors)), list(map(outputs.flat, targets))
        return self._issue(opts, outputs, self.group.all_gather, x, out=out)

    @called_by_torch
    def allgather_coalesced(
        self, targets: Sequence[Tensors], tensors: Tensors, *args: Any, **kwargs: Any
    ) -> Work:
        """`targets` has a list like `tensors` for each rank."""
        opts, row = options_of(args, kwargs), [tensor for its in targets for tensor in its]
        outputs = Outputs(row, [sum(lengths(its)) for its in targets])
        x, out = joined(tensors)[0], outputs.joined(row)
        return self._issue(opts, outputs, self.group.all_gather, x, out=out, return_sizes=True)

    @called_by_torch
    def gather(self, targets: Any, tensors: Any, *args: Any, **kwargs: Any) -> Work:
        opts, x, size = options_of(args, kwargs), flat(only(tensors)), self.group.size
        targets = one_each(targets, size) if self.group.rank == opts.rootRank else []
        outputs = Outputs(targets)
        out = outputs.rows(targets) if targets else None
        gather = self.group.gather
        return self._issue(opts, outputs, gather, x, root=opts.rootRank, stack=True, out=out)

    @called_by_torch
    def scatter(self, targets: Any, tensors: Any, *args: Any, **kwargs: Any) -> Work:
        opts, outputs = options_of(args, kwargs), Outputs([target := only(targets)])
        root, out = opts.rootRank, outputs.flat(target)
        gives = self.group.rank == root
        x, sizes = joined(one_each(tensors, self.group.size)) if gives else (None, None)
        return self._issue(opts, outputs, self.group.scatter, x, root=root, sizes=sizes, out=out)

    @called_by_torch
    def reduce_scatter(self, targets: Any, tensors: Any, *args: Any, **kwargs: Any) -> Work:
        opts, outputs = options_of(args, kwargs), Outputs([target := only(targets)])
        x, sizes = joined(one_each(tensors, self.group.size))
        (x, op), out = reduction(opts, x), outputs.flat(target)
        return self._issue(opts, outputs, self.group.reduce_scatter, x, 0, op, sizes=sizes, out=out)

    @called_by_torch
    def reduce_scatter_single(
        self, target: Tensor, tensor: Tensor, *args: Any, **kwargs: Any
    ) -> Work:
        opts, outputs = options_of(args, kwargs), Outputs([target])
        (x, op), out = reduction(opts, flat(tensor)), outputs.flat(target)
        return self._issue(opts, outputs, self.group.reduce_scatter, x, 0, op, out=out)

    @called_by_torch
    def reduce_scatter_single_coalesced(
        self, targets: Tensors, tensors: Tensors, *args: Any, **kwargs: Any
    ) -> Work:
        if len(tensors) == len(targets) == 1:
            return self.reduce_scatter_single(targets[0], tensors[0], *args, **kwargs)
        opts, outputs = options_of(args, kwargs), Outputs(targets)
        terms, ops = zip(*(reduction(opts, flat(x)) for x in tensors))
        x, out = list(terms), list(map(outputs.flat, targets))
        return self._issue(opts, outputs, self.group.reduce_scatter, x, 0, _one(ops), out=out)

    @called_by_torch
    def alltoall(self, targets: Tensors, tensors: Tensors, *args: Any, **kwargs: Any) -> Work:
        outputs = Outputs(targets, lengths(one_each(targets, self.group.size)))
        x, sizes = joined(one_each(tensors, self.group.size))
        return self._all_to_all(
            options_of(args, kwargs), outputs, x, sizes, outputs.joined(targets)
        )

    @called_by_torch
    def all_to_all_single(
        self,
        target: Tensor,
        tensor: Tensor,
        target_rows: Sequence[int],
        rows: Sequence[int],
        *args: Any,
        **kwargs: Any,
    ) -> Work:
        outputs = Outputs([target], split_lengths(target, target_rows, self.group.size))
        x, sizes = flat(tensor), split_lengths(tensor, rows, self.group.size)
        return self._all_to_all(options_of(args, kwargs), outputs, x, sizes, outputs.flat(target))

    def _all_to_all(
        self, opts: Any, outputs: Outputs, x: Tensor, sizes: list[int], out: Tensor
    ) -> Work:
        call = self.group.all_to_all
        return self._issue(opts, outputs, call, x, sizes=sizes, out=out, return_sizes=True)

    # The names that torch used before 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    @called_by_torch
    def send(self, tensors: Tensors, dst: int, tag: int) -> Work:
        outputs, x = Outputs(tensors), flat(only(tensors))
        if _called_from(_SEND):
            return Work.done(outputs, self.group.send(x, dst, tag))
        return self._noted(Work(outputs, self.group.send(x, dst, tag, async_op=True)))

    @called_by_torch
    def recv(self, tensors: Tensors, src: int | None, tag: int) -> Work:
        outputs = Outputs(tensors)
        recv = partial(self.group.recv, src, tag, out=outputs.flat(only(tensors)))
        if _called_from(_RECV):
            return Work.done(outputs, recv(return_source=True))
        return self._noted(Work(outputs, recv(return_source=True, async_op=True)))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)


def _called_from(code: CodeType) -> bool:
    """torch's `send` is `isend` and a wait, and so is `recv`. To know that saves two threads."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_MOST_FRAMES):
        if frame is None or frame.f_code is code:
            return frame is not None
        frame = frame.f_back
    return False


def _one(ops: Sequence[str]) -> str:
    if len(set(ops)) > 1:
        raise UnsupportedError("bools cannot be coalesced with other dtypes. Make two calls.")
    return ops[0]
