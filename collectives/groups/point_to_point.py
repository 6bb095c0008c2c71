"""`send` and `recv` as one rank calls them. `Group` adds who the ranks are."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Literal, overload

from collectives.core.errors import ArgumentError, OutOfRangeError
from collectives.core.request import parse_int
from collectives.core.specs import Tree
from collectives.groups.communicator import Communicator
from collectives.groups.hangs.recorder import Entry
from collectives.groups.messages import Messages
from collectives.groups.snapshots import Snapshot
from collectives.runtime.invocation import parse_landing
from collectives.runtime.replay import Miss
from collectives.runtime.runner import traceable

if TYPE_CHECKING:
    from collectives.groups.traced.group import TracedGroup


class PointToPoint:
    _communicator: Communicator
    _messages: Messages
    _begin: Callable[[str, tuple[int, ...]], Entry]

    @overload
    def send(
        self, x: Tree, dst: int, tag: int = ..., *, async_op: Literal[False] = ...
    ) -> None: ...
    @overload
    def send(
        self, x: Tree, dst: int, tag: int = ..., *, async_op: Literal[True]
    ) -> Future[None]: ...
    @overload
    def send(self, x: Tree, dst: int, tag: int = ..., *, async_op: bool) -> Any: ...
    @traceable
    def send(self, x: Tree, dst: int, tag: int = 0, *, async_op: bool = False) -> object:
        """Send `x`, of any shape, to the `recv` of rank `dst` that has this `tag`.

        It may block until that `recv` is called. See `Group` for `async_op`.

        >>> collectives.launch(lambda w: w.send(np.arange(2), 1) if w.is_main else w.recv(0), 2)
        [None, array([0, 1])]
        """
        miss = None if async_op else self._messages.replay_send(x, dst, tag)
        if not async_op and type(miss) is not Miss:
            self._begin("send", (dst,))
            return None
        dst, tag = self._peer(dst, "dst"), _tag(tag)
        self._communicator.queues.collectives.join_launched()
        entry = self._begin("send", (dst,))
        queue, send = self._communicator.queues.to(dst), self._messages.send
        if not async_op:
            return queue.run(entry, send, x, dst, tag, None, miss is Miss.UNKNOWN)
        held = Snapshot(x, None)
        return queue.submit(entry, lambda: held.finish(send(held.x, dst, tag, held.check)))

    @overload
    def recv(
        self,
        src: int | None,
        tag: int = ...,
        device: object = ...,
        *,
        out: Tree = ...,
        async_op: Literal[True],
        return_source: bool = ...,
    ) -> Future[Tree]: ...
    @overload
    def recv(
        self,
        src: int | None,
        tag: int = ...,
        device: object = ...,
        *,
        out: Tree = ...,
        async_op: bool = ...,
        return_source: bool = ...,
    ) -> Tree: ...
    @traceable
    def recv(
        self,
        src: int | None,
        tag: int = 0,
        device: object = None,
        *,
        out: Tree = None,
        async_op: bool = False,
        return_source: bool = False,
    ) -> object:
        """Return the oldest value that rank `src` has sent with this `tag`; for None, any rank.

        It has the sender's shape and keys. It lands in `out`, else on `device`, else on the group's
        device; `device="sender"` is as in `broadcast`. `return_source` adds the sender's rank.
        See `Group` for `async_op`.

        >>> def talk(w):
        ...     return w.send(np.arange(2), 1) if w.is_main else w.recv(0, device="torch:cpu")
        >>> collectives.launch(talk, 2)
        [None, tensor([0, 1])]
        """
        miss = None if async_op or device is not None else self._messages.replay_recv(out, src, tag)
        if miss is not None and type(miss) is not Miss:
            self._begin("recv", (src,))  # type: ignore[arg-type]  # the replay takes no None
            return (miss, src) if return_source else miss
        src, tag = None if src is None else self._peer(src, "src"), _tag(tag)
        self._communicator.queues.collectives.join_launched()
        entry = self._begin("recv", self._all_peers() if src is None else (src,))
        queue, recv = self._messages.queue_from(src, tag), self._messages.recv
        onto = parse_landing(device)
        if not async_op:
            received = queue.run(entry, recv, src, tag, onto, out, False, miss is Miss.UNKNOWN)
            return received if return_source else received[0]
        held = Snapshot(None, out)

        def receive() -> Tree:
            value, source = recv(src, tag, onto, held.out, True)
            return (held.finish(value), source) if return_source else held.finish(value)

        return queue.submit(entry, receive)

    def _traced_send(
        self, traced: "TracedGroup", x: Tree, dst: int, tag: int = 0, *, async_op: bool = False
    ) -> Tree:
        return traced.send(x, self._peer(dst, "dst"), _tag(tag), async_op)

    def _traced_recv(
        self,
        traced: "TracedGroup",
        src: int | None,
        tag: int = 0,
        device: object = None,
        *,
        out: Tree = None,
        async_op: bool = False,
        return_source: bool = False,
    ) -> Tree:
        sources = self._all_peers() if src is None else (self._peer(src, "src"),)
        return traced.recv(sources, _tag(tag), out, async_op, return_source)

    def _peer(self, value: object, name: str) -> int:
        peer, link = parse_int(value, name), self._communicator.link
        if not 0 <= peer < link.size:
            raise OutOfRangeError(f"{name} is {peer}, but the ranks are 0 to {link.size - 1}.")
        if peer == link.rank:
            raise ArgumentError(f"{name} is {peer}, which is this rank itself.")
        return peer

    def _all_peers(self) -> tuple[int, ...]:
        link = self._communicator.link
        if link.size == 1:
            raise ArgumentError("src is None, but the group has no other rank.")
        return (*range(link.rank), *range(link.rank + 1, link.size))


def _tag(value: object) -> int:
    tag = parse_int(value, "tag")
    if not -(2**63) <= tag < 2**63:
        raise ArgumentError(f"tag is {tag}, but must fit in 64 bits.")
    return tag
