"""Asks ranks for their status over a link's side channel, and answers those who ask."""

import contextlib
import itertools
import os
import struct
import threading
import time
from collections.abc import Callable, Iterable

from collectives.core.errors import PeerError
from collectives.groups.hangs.status import MOST_BYTES, Status, read_status, write_status
from collectives.plugins.transport import Link, SideChannel
from collectives.transports.wire import reading

_PREFIX = struct.Struct("<II")  # the sender and the survey's number. A question has no more.
_FINAL = 2**32 - 1  # the number of a rank's last status, which answers every later survey
_SECONDS, _SECONDS_A_RANK = 1.0, 0.02
_FIRST_RETRY_SECONDS = 0.2


class Survey:
    """One rank's end. On a link with no side channel, nobody can be asked."""

    def __init__(self, link: Link, status: Callable[[], Status], timeout: float | None) -> None:
        self._rank, self._size, self._status = link.rank, link.size, status
        self._answers: dict[int, tuple[int, bytes]] = {}
        self._numbers, self._news = itertools.count(1), threading.Condition()
        self._process = os.getpid()
        self._channel: SideChannel | None = None  # a question may come before it is set
        if link.size > 1:
            self._channel = link.open_side_channel(self._deliver, timeout)

    @property
    def is_open(self) -> bool:
        return self._channel is not None and self._process == os.getpid()

    def ask(self, ranks: Iterable[int]) -> dict[int, Status]:
        """The status of this rank, and of those of `ranks` that give a sound one in time."""
        number, asked = next(self._numbers), set(ranks) - {self._rank}
        silent = set(asked)

        def all_answered() -> bool:
            answers = self._answers
            silent.difference_update([r for r in silent if answers.get(r, (0,))[0] >= number])
            return not silent

        deadline = time.monotonic() + _SECONDS + _SECONDS_A_RANK * len(asked)
        pause = _FIRST_RETRY_SECONDS + _SECONDS_A_RANK * len(asked) / 2
        while not all_answered() and self.is_open and (left := deadline - time.monotonic()) > 0:
            self._send(sorted(silent), number, b"")
            with self._news:
                self._news.wait_for(all_answered, min(pause, left))
            pause *= 2
        found = {self._rank: self._status()}
        for rank in asked - silent:
            with contextlib.suppress(PeerError), reading(rank):
                found[rank] = read_status(self._answers[rank][1], self._size)
        return found

    def close(self) -> None:
        """Leave this rank's last status with the others, and stop answering."""
        if self.is_open:
            self._answer(set(range(self._size)) - {self._rank}, _FINAL)
            channel, self._channel = self._channel, None
            if channel:
                channel.close()

    def _deliver(self, datagram: bytes) -> None:
        if len(datagram) < _PREFIX.size:
            return
        (sender, number), text = _PREFIX.unpack_from(datagram), datagram[_PREFIX.size :]
        if sender >= self._size or sender == self._rank:
            return
        if not text:
            self._answer([sender], number)
            return
        with self._news:
            self._answers[sender] = max(self._answers.get(sender, (0, b"")), (number, text))
            self._news.notify_all()

    def _answer(self, ranks: Iterable[int], number: int) -> None:
        if len(text := write_status(self._status())) <= MOST_BYTES:
            self._send(ranks, number, text)

    def _send(self, ranks: Iterable[int], number: int, text: bytes) -> None:
        datagram = _PREFIX.pack(self._rank, number) + text
        if channel := self._channel:
            for rank in ranks:
                channel.send(rank, datagram)
