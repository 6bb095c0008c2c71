"""Receives from any rank.

A link waits for one peer at a time, and cannot stop waiting. So a thread listens to each peer, with
no deadline, and stays until that peer's next message comes.
"""

import contextlib
import math
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from collectives.core.errors import CollectiveError
from collectives.groups.communicator import Communicator
from collectives.groups.receives import ReceiveQueue, Receives

T = TypeVar("T")

_LOOK_SECONDS = 0.02  # for a message that another receive's thread has read, or has let go of
_JOIN_SECONDS = 1.0


class AnySource:
    """`queue_from(peer, tag)` is the queue of the receives that name their source."""

    def __init__(
        self, communicator: Communicator, queue_from: Callable[[int, int], ReceiveQueue]
    ) -> None:
        self._communicator, self._queue_from = communicator, queue_from
        self._scheduler, link = communicator.queues.scheduler, communicator.link
        self._peers = [peer for peer in range(link.size) if peer != link.rank]
        self._changed = self._scheduler.condition()
        self._sought: set[int] = set()  # the tags that receives are waiting for
        self.listeners: dict[int, threading.Thread] = {}
        communicator.queues.closers.append(self._close)

    def queue(self, tag: int) -> Receives:
        make = partial(_AnySourceQueue, self._communicator, self._sought, tag)
        return self._communicator.queues.named((None, tag), make)

    def receive(self, tag: int, recv: Callable[[int], T], posted: bool) -> T:
        """`recv(peer)`, for a peer whose message has come, and which no other receive wants."""
        communicator = self._communicator
        queues = {peer: self._queue_from(peer, tag) for peer in self._peers}
        while True:
            peer = communicator.guarded(partial(self._await_message, tag, queues), False)
            if peer is None:
                if communicator.ended:
                    raise communicator.refusal()
                error = communicator.link.departed(sorted(queues))
                if posted:  # the program may have no more use for it, so the group goes on
                    raise communicator.explain(error, False)
                communicator.abort(error, False)
                raise error
            if queues[peer].turn.acquire(blocking=False):
                try:
                    if queues[peer].offers:
                        # Last in line from now on, so that a talkative peer starves no other.
                        self._peers = [*(each for each in queues if each != peer), peer]
                        return recv(peer)
                finally:
                    queues[peer].turn.release()

    def _await_message(self, tag: int, queues: dict[int, ReceiveQueue]) -> int | None:
        """A peer with a message to take, or None if none can come any more."""

        def offering() -> list[int]:
            return [peer for peer, its in queues.items() if its.offers and not its.turn.locked()]

        def silent() -> list[int]:
            return [peer for peer, its in queues.items() if not its.inbox.is_decided(tag)]

        def is_over() -> bool:
            return not silent() and not any(its.matched for its in queues.values())

        def has_news() -> bool:
            return bool(is_over() or offering() or set(silent()) - self.listeners.keys())

        timeout = self._communicator.timeout
        left = timeout or math.inf
        with self._changed:
            self._sought.add(tag)
            try:
                while not (found := offering()):
                    if is_over():
                        return None
                    for peer in set(silent()) - self.listeners.keys():
                        listen = partial(self._listen, peer, queues[peer])
                        self.listeners[peer] = self._scheduler.start(listen, "collectives")
                    pause = timeout if self._scheduler.takes_turns else _LOOK_SECONDS
                    if not self._changed.wait_for(has_news, pause):
                        if (left := left - (pause or math.inf)) <= 0 or pause is None:
                            raise self._communicator.link.missing(silent() or [*queues], timeout)
                return found[0]
            finally:
                self._sought.discard(tag)

    def _listen(self, peer: int, queue: ReceiveQueue) -> None:
        inbox = queue.inbox
        try:
            with contextlib.suppress(CollectiveError):  # it has ended the communicator
                inbox.listen(lambda: all(map(inbox.is_decided, self._sought.copy())))
        finally:
            with self._changed:
                del self.listeners[peer]
                self._changed.notify_all()

    def _close(self) -> None:
        for thread in list(self.listeners.values()):
            self._scheduler.join(thread, _JOIN_SECONDS)


class _AnySourceQueue(Receives):
    def __init__(self, communicator: Communicator, sought: set[int], tag: int) -> None:
        super().__init__(communicator.queues)
        self._sought, self._tag = sought, tag
        self._idle_seconds = min(self._idle_seconds, _LOOK_SECONDS)  # tags may never come again

    @property
    def matched(self) -> bool:
        return self._tag not in self._sought
