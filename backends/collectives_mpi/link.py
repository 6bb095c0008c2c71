"""A link on a communicator of its own. MPI's waits have no deadline, so it polls requests."""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from mpi4py import MPI
from mpi4py.run import set_abort_status
from numpy.typing import NDArray

from collectives import (
    Call,
    Declined,
    Link,
    LinkRunner,
    Parcels,
    PeerError,
    SideChannel,
    UnsupportedError,
)
from collectives_mpi import calls
from collectives_mpi.side_channel import MpiChannel

# MPI's tags. 0 and 1 are the library's channels.
_ROLL_CALL, _GOODBYE = 2, 3
_GOODBYE_BYTES = 3072  # small enough to leave without waiting for its receiver
_FRAMES_BYTES, _LEAST_FRAME_BYTES = 512 << 10, 32 << 10  # of all ranks, and of each
_PIECE_BYTES = 1 << 20  # so that a piece is still in the cache when it is copied
_SPIN_SECONDS, _LONGEST_NAP = 0.005, 0.001
_SETTLE_SECONDS = 1.0  # a goodbye may overtake the end of a long message

# Links and channels that are closed, but that MPI may still deliver to.
_closed: set["MpiLink | MpiChannel"] = set()
_forked = False


class MpiLink(Link):
    def __init__(self, comm: MPI.Intracomm, local_rank: int | None = None) -> None:
        super().__init__(comm.rank, comm.size, local_rank)
        # Only the part of a frame that is used travels. mpi4py reads a memoryview the quickest.
        self.frame_bytes = max(_FRAMES_BYTES // self.size // 64 * 64, _LEAST_FRAME_BYTES)
        self._views = [frame.data for frame in self._frames]
        comm.Set_errhandler(MPI.ERRORS_RETURN)
        self._comm, self._open, self._failed = comm, True, False
        self._peers = [peer for peer in range(self.size) if peer != self.rank]
        self._exits: dict[int, tuple[float, PeerError | None]] = {}
        self._unfinished: list[MPI.Request] = []  # each keeps its array alive
        self._lock = threading.RLock()

    def exchange(
        self, sends: Parcels, receives: Parcels, timeout: float | None, channel: int = 0
    ) -> None:
        """Receives through buffers: MPI finishes a receive that has begun, even after an error."""
        comm = self._usable()
        buffers = {peer: np.empty(min(a.size, _PIECE_BYTES), np.uint8) for peer, a in receives}
        longest = max([array.size for _, array in (*sends, *receives)], default=0)
        for start in range(0, longest, _PIECE_BYTES):
            pieces = _pieces(receives, start)
            staged = [(peer, buffers[peer][: piece.size]) for peer, piece in pieces]
            self._swap(comm, _pieces(sends, start), staged, timeout, channel)
            for (_, piece), (_, arrived) in zip(pieces, staged):
                piece[:] = arrived

    def borrow(
        self, sends: Parcels, receives: Parcels, timeout: float | None
    ) -> list[NDArray[np.uint8]]:
        """These receives are the library's scratch arrays, which a late write cannot harm."""
        comm = self._usable()
        longest = max([array.size for _, array in (*sends, *receives)], default=0)
        for start in range(0, longest, _PIECE_BYTES):
            self._swap(comm, _pieces(sends, start), _pieces(receives, start), timeout, 0)
        return [array for _, array in receives]

    def _swap(
        self,
        comm: MPI.Intracomm,
        sends: Parcels,
        receives: Parcels,
        timeout: float | None,
        tag: int,
    ) -> None:
        requests = [comm.Irecv(array, peer, tag) for peer, array in receives]
        requests += [comm.Isend(array, peer, tag) for peer, array in sends]
        self._wait(requests, [peer for peer, _ in (*receives, *sends)], len(receives), timeout)

    def share(self, nbytes: int, timeout: float | None) -> Sequence[NDArray[np.uint8]]:
        comm, views, peers = self._usable(), self._views, self._peers
        used = views[self.rank][:nbytes]
        sends = [comm.Isend(used, peer, 0) for peer in peers]
        receives = [comm.Irecv(views[peer], peer, 0) for peer in peers]
        self._wait(receives + sends, peers + peers, len(peers), timeout)
        return self._frames

    def prepare(self, call: Call) -> LinkRunner | Declined:
        if reason := calls.why_not(call):
            return Declined(reason)
        return partial(calls.run, self._comm, self._wait_for_all, call)

    def _wait_for_all(self, request: MPI.Request, timeout: float | None) -> None:
        self._wait([request], None, 0, timeout)

    def subgroup(self, ranks: Sequence[int], name: str, timeout: float | None) -> Link:
        # Making a communicator blocks, so first see that every member has come.
        parcels = [(peer, np.zeros(1, np.uint8)) for peer in ranks if peer != self.rank]
        self.exchange(parcels, [(p, a.copy()) for p, a in parcels], timeout, _ROLL_CALL)
        _free_finished()
        everyone = self._comm.Get_group()
        members = everyone.Incl(list(ranks))
        try:
            return MpiLink(self._comm.Create_group(members))
        finally:
            members.Free()
            everyone.Free()

    def open_side_channel(
        self, deliver: Callable[[bytes], None], timeout: float | None
    ) -> SideChannel:
        duplicate, request = self._usable().Idup()
        self._wait_for_all(request, timeout)
        return MpiChannel(duplicate, deliver, _closed.add)

    def close(self, failure: PeerError | None = None) -> None:
        with self._lock:
            if not self._open or _forked or MPI.Is_finalized():
                return
            self._open, self._failed = False, failure is not None
            text = self.write_goodbye(failure, _GOODBYE_BYTES)
            self._unfinished += [self._comm.Isend(text, p, _GOODBYE) for p in self._peers]
        _closed.add(self)

    def _usable(self) -> MPI.Intracomm:
        if _forked:
            raise PeerError("the group belongs to the parent of this forked process.")
        if not self._open:
            raise self.departed([self.rank])
        if MPI.Is_finalized():  # any other call would abort the process
            raise UnsupportedError("MPI has been finalized. Do that after the group's last call.")
        return self._comm

    def _wait(
        self,
        requests: list[MPI.Request],
        peers: list[int] | None,
        receives: int,
        timeout: float | None,
    ) -> None:
        """`peers` has each request's, or is None for a collective. The receives come first."""
        try:
            start = time.monotonic()
            while not MPI.Request.Testall(requests):
                waited = time.monotonic() - start
                if waited < _SPIN_SECONDS:
                    os.sched_yield()
                    continue
                awaited = {peer for peer, each in zip(peers or (), requests) if not each.Test()}
                if peers and not awaited:
                    return
                self._check(sorted(awaited))
                if waited > (timeout or math.inf):
                    raise self.missing(sorted(awaited) or self._peers, timeout)
                # All ranks are in a collective by now, and it only advances while they poll.
                time.sleep(min(waited / 100, _LONGEST_NAP) if peers else 0)
        except BaseException as error:
            for request in filter(None, requests[:receives]):
                request.Cancel()
            self._unfinished += filter(None, requests)
            if isinstance(error, MPI.Exception):
                raise PeerError(f"MPI failed: {error}", self._peers) from error
            raise

    def _check(self, awaited: list[int]) -> None:
        with self._lock:
            self._usable()
            self._read_goodbyes()
            exits = self._exits.copy()
        for _, failure in exits.values():
            if failure:
                raise PeerError(str(failure), failure.ranks)
        settled = time.monotonic() - _SETTLE_SECONDS
        if gone := [peer for peer in awaited if peer in exits and exits[peer][0] < settled]:
            raise self.departed(gone)

    def _read_goodbyes(self) -> None:
        status = MPI.Status()
        while self._comm.Iprobe(MPI.ANY_SOURCE, _GOODBYE, status):
            text = bytearray(_GOODBYE_BYTES)
            self._comm.Recv(text, status.source, _GOODBYE)
            self._exits[status.source] = time.monotonic(), self.read_goodbye(bytes(text))

    def try_to_free(self) -> bool:
        """MPI reuses a freed communicator's id, so a late message would reach its successor."""
        with self._lock:
            if not self._comm or self._failed:
                return False
            self._read_goodbyes()
            clean = [peer for peer, (_, failure) in self._exits.items() if not failure]
            if len(clean) < len(self._peers) or not MPI.Request.Testall(self._unfinished):
                return False
            if self._comm.Iprobe():
                return False
            self._comm.Free()
            return True


def join(comm: MPI.Intracomm, timeout: float | None) -> MpiLink:
    """A link on a duplicate of `comm`, so that the program's own messages never mix with ours."""
    _free_finished()
    duplicate, request = comm.Idup()
    deadline = time.monotonic() + (timeout or math.inf)
    while not request.Test():
        if time.monotonic() > deadline:
            raise PeerError(
                f"not all ranks of the communicator came within {timeout:g} s.",
                [peer for peer in range(comm.size) if peer != comm.rank],
            )
        time.sleep(_LONGEST_NAP)
    hosts = np.zeros((comm.size, MPI.MAX_PROCESSOR_NAME), np.uint8)
    duplicate.Allgather(MPI.Get_processor_name().encode().ljust(hosts.shape[1]), hosts)
    return MpiLink(duplicate, int((hosts[: comm.rank] == hosts[comm.rank]).all(axis=1).sum()))


def _pieces(parcels: Parcels, start: int) -> Parcels:
    stop = start + _PIECE_BYTES
    return [(peer, array[start:stop]) for peer, array in parcels if start < array.size]


def _free_finished() -> None:
    _closed.difference_update([link for link in _closed.copy() if link.try_to_free()])


def abort_at_exit() -> None:
    """`MPI_Finalize` waits for every rank, and so for ever for one that hangs."""
    if not _forked:
        time.sleep(_SETTLE_SECONDS)  # for the peers to hear of the error, and report it
        set_abort_status(1)


def _disown() -> None:
    """A forked child is no rank. It must not speak on its parent's communicators."""
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_disown)
