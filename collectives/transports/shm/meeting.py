"""How ranks find each other: rank 0 listens on a Unix socket, and hands out the descriptors."""

import contextlib
import json
import os
import selectors
import socket
import time
from contextlib import ExitStack
from typing import Any

from collectives.core.errors import CollectiveError, MismatchError, PeerError
from collectives.plugins.transport import Link, Meeting
from collectives.transports.shm.neighbours import Neighbours, has_hung_up, mailbox, receive
from collectives.transports.shm.segment import Segment, create
from collectives.transports.shm.sockets import UnixAddress, is_ours
from collectives.transports.wire import MAGIC, reading

_FORMAT = MAGIC.hex()
_RETRY_SECONDS = 0.01


def meet(meeting: Meeting) -> tuple[Segment, Neighbours]:
    inbox, outside = mailbox()
    try:
        with outside, ExitStack() as stack:
            party = _Party(meeting, outside, stack)
            memory, *mailboxes = party.host() if meeting.rank == 0 else party.join()
    except BaseException:
        inbox.close()
        raise
    neighbours = Neighbours(inbox, mailboxes)
    return Segment(memory, meeting.rank, meeting.size), neighbours


class _Party:
    def __init__(self, meeting: Meeting, outside: socket.socket, stack: ExitStack) -> None:
        self._meeting, self._outside, self._stack = meeting, outside, stack
        self._start = time.monotonic()
        self._guests: dict[int, socket.socket] = {}
        self._mailboxes = {0: outside.fileno()}
        self._address = UnixAddress(meeting.address, stack, socket.SOCK_SEQPACKET)

    def _left(self) -> float | None:
        timeout = self._meeting.timeout
        return timeout and max(1e-3, self._start + timeout - time.monotonic())

    def _is_late(self) -> bool:
        timeout = self._meeting.timeout
        return timeout is not None and time.monotonic() > self._start + timeout

    def _absent(self) -> list[int]:
        return [rank for rank in range(self._meeting.size) if rank not in self._mailboxes]

    def host(self) -> list[int]:
        """The descriptors of the segment and of each rank's mailbox, as `join` gives them too."""
        size = self._meeting.size
        try:
            if size > 1:
                with (
                    self._address.listening(size) as listener,
                    selectors.DefaultSelector() as callers,
                ):
                    callers.register(listener, selectors.EVENT_READ)
                    while self._absent():
                        self._admit(listener, callers)
            memory = create(size)
        except CollectiveError as error:
            ranks = error.ranks if isinstance(error, PeerError) else [0]
            self._tell_all(error=str(error), ranks=ranks, mismatch=isinstance(error, MismatchError))
            raise
        self._stack.callback(os.close, memory)
        descriptors = [memory, *(self._mailboxes[rank] for rank in range(size))]
        for guest in self._guests.values():
            with contextlib.suppress(ConnectionError, TimeoutError):  # the first call will tell
                socket.send_fds(guest, [b"{}"], descriptors)
                guest.recv(1)  # one at a time, since few descriptors may be under way
        return [os.dup(descriptor) for descriptor in descriptors]

    def _admit(self, listener: socket.socket, callers: selectors.BaseSelector) -> None:
        """Accept one caller or hear its greeting, so that a silent one holds up no other."""
        if self._is_late():
            raise Link.missing(self._absent(), self._meeting.timeout)
        if not (ready := callers.select(min(self._left() or 60, 60))):
            return None
        guest: Any = ready[0][0].fileobj
        if guest is listener:
            guest = self._stack.enter_context(listener.accept()[0])
            if not is_ours(guest):
                return guest.close()  # type: ignore[no-any-return]
            callers.register(guest, selectors.EVENT_READ)
            return None
        callers.unregister(guest)
        try:
            guest.settimeout(self._left())
            message, descriptors = receive(guest, 1)
            for descriptor in descriptors:
                self._stack.callback(os.close, descriptor)
            version, rank, size = json.loads(message)
            (descriptor,) = descriptors
        except (TimeoutError, ConnectionError, ValueError, TypeError):
            return None  # whoever that was, it was no rank
        self._forget_those_who_left()
        if complaint := self._complaint(version, rank, size):
            self._guests[-1] = guest
            raise MismatchError(complaint)
        self._guests[rank], self._mailboxes[rank] = guest, descriptor
        return self._tell_all(absent=self._absent())

    def _forget_those_who_left(self) -> None:
        """So that a rank that was stopped while it waited can be started again."""
        for rank in [rank for rank, guest in self._guests.items() if has_hung_up(guest)]:
            del self._guests[rank], self._mailboxes[rank]

    def _complaint(self, version: Any, rank: Any, size: Any) -> str | None:
        if version != _FORMAT:
            return f"rank {rank} speaks another format. Run one version of collectives on all."
        if size != self._meeting.size:
            return f"rank {rank} passed size={size}, but rank 0 passed size={self._meeting.size}."
        if type(rank) is not int or rank not in self._absent():
            return f"two processes passed rank={rank}. Give each a rank of its own."
        return None

    def _tell_all(self, **news: object) -> None:
        for guest in self._guests.values():
            with contextlib.suppress(OSError):
                guest.send(json.dumps(news).encode())

    def join(self) -> list[int]:
        rank, size, timeout = self._meeting[:3]
        host, absent = self._reach_host(), [0]
        greeting = json.dumps([_FORMAT, rank, size]).encode()
        try:
            socket.send_fds(host, [greeting], [self._outside.fileno()])
            while True:
                host.settimeout(self._left())
                message, descriptors = receive(host, size + 1)
                if not message:
                    raise ConnectionResetError
                if len(descriptors) == size + 1:
                    return descriptors
                with reading(0):
                    news = json.loads(message)
                    absent = [int(each) for each in news.get("ranks") or news["absent"]] or [0]
                    complaint, mismatch = news.get("error"), news.get("mismatch")
                if complaint:
                    raise MismatchError(complaint) if mismatch else PeerError(complaint, absent)
        except TimeoutError:
            raise Link.missing(absent, timeout) from None
        except ConnectionError:
            raise PeerError("rank 0 left while the ranks were meeting.", [0]) from None

    def _reach_host(self) -> socket.socket:
        while not self._is_late():
            if host := self._address.reach(self._left()):
                return self._stack.enter_context(host)
            time.sleep(_RETRY_SECONDS)
        raise Link.missing([0], self._meeting.timeout)
