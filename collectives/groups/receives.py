"""Posted receives. Those from one peer share a thread, whatever their tags."""

import contextlib
import queue
import threading

from collectives.groups.communicator import Communicator
from collectives.groups.inbox import Inbox
from collectives.groups.work_queue import WorkQueue

_IDLE_SECONDS, _JOIN_SECONDS = 0.01, 1.0


class Matcher:
    """The thread that waits for a peer's messages, and runs the receive that each one matches."""

    def __init__(self, communicator: Communicator, inbox: Inbox) -> None:
        self.inbox, self._scheduler = inbox, communicator.queues.scheduler
        self._parked: dict[int, ReceiveQueue] = {}
        self._thread: threading.Thread | None = None
        inbox.posted = self._parked
        communicator.queues.closers.append(self.close)

    def park(self, receives: "ReceiveQueue") -> None:
        with self.inbox.changed:
            stuck = self.inbox.holds(receives.tag) and self.inbox.reader is self._thread
            if stuck or self._thread is None:
                self._start()
            self._parked[receives.tag] = receives
            self.inbox.changed.notify_all()

    def unpark(self, receives: "ReceiveQueue") -> bool:
        with self.inbox.changed:
            return self._parked.pop(receives.tag, None) is not None

    def step_down(self) -> None:
        """Before this thread runs code of the program, which may wait for another receive."""
        with self.inbox.changed:
            if self._thread is threading.current_thread():
                self._thread = None
                if self._parked:
                    self._start()

    def close(self) -> None:
        if (thread := self._thread) and thread is not threading.current_thread():
            self._scheduler.join(thread, _JOIN_SECONDS)

    def _start(self) -> None:
        self._thread = self._scheduler.start(self._serve, "collectives")

    def _serve(self) -> None:
        while self._has_work():
            tag = self.inbox.await_posted()
            if tag is not None and (receives := self._parked.get(tag)):
                receives.serve_one()

    def _has_work(self) -> bool:
        with self.inbox.changed:
            if not (self._parked or self._scheduler.takes_turns):
                self.inbox.changed.wait(_IDLE_SECONDS)
            if self._thread is threading.current_thread() and not self._parked:
                self._thread = None
            return self._thread is threading.current_thread()


class Receives(WorkQueue):
    """A queue whose calls may never end, since no message need come."""

    @property
    def matched(self) -> bool:
        """Whether the message of its oldest receive has come."""
        raise NotImplementedError


class ReceiveQueue(Receives):
    """The receives from one peer with one tag. It borrows the matcher's thread for each."""

    def __init__(self, communicator: Communicator, matcher: Matcher, tag: int) -> None:
        super().__init__(communicator.queues)
        self._matcher, self.inbox, self.tag = matcher, matcher.inbox, tag

    @property
    def matched(self) -> bool:
        return self.inbox.holds(self.tag)

    @property
    def offers(self) -> bool:
        """Whether a message has come for which no receive is posted here."""
        return self.matched and ((last := self.last) is None or last.finished())

    def serve_one(self) -> None:
        with self._free_turn(), self._lock:  # a blocking receive may have been first
            if not (self.inbox.is_decided(self.tag) and self._matcher.unpark(self)):
                return
            self._thread = threading.current_thread()
        with contextlib.suppress(queue.Empty):
            self._run_next(0)
        with self._lock:
            self._thread = None
            if not self._jobs.empty():
                self._find_thread()

    def before_callback(self) -> None:
        self._matcher.step_down()

    def _find_thread(self) -> None:
        self._matcher.park(self)
