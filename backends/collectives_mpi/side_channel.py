"""The side channel for hang reports: a communicator of its own, which a thread polls."""

import contextlib
import threading
from collections.abc import Callable
from functools import cache

from mpi4py import MPI

from collectives import SideChannel

_DATAGRAM, _LAST = 0, 1  # MPI's tags
_MOST_BYTES, _MOST_UNSENT = 64 << 10, 4096
_POLL_SECONDS = 0.05
_polling: set["MpiChannel"] = set()


class MpiChannel(SideChannel):
    """`retire` takes it once it is closed, and calls `try_to_free` until that succeeds."""

    def __init__(
        self,
        comm: MPI.Intracomm,
        deliver: Callable[[bytes], None],
        retire: Callable[["MpiChannel"], None],
    ) -> None:
        self._comm, self._retire = comm, retire
        self._peers = [peer for peer in range(comm.size) if peer != comm.rank]
        self._talking = set(self._peers)  # those whose last datagram has not come
        self._unsent: list[MPI.Request] = []  # each keeps its bytes alive
        self._lock, self._stopped = threading.RLock(), threading.Event()
        _stop_before_finalizing()
        _polling.add(self)
        name = "collectives-status"
        self._thread = threading.Thread(None, self._poll, name, [deliver], daemon=True)
        self._thread.start()

    def send(self, peer: int, datagram: bytes) -> None:
        with self._lock, contextlib.suppress(MPI.Exception):
            if not self._stopped.is_set() and len(self._unsent) < _MOST_UNSENT:
                self._unsent.append(self._comm.Isend(datagram, peer, _DATAGRAM))

    def close(self) -> None:
        if not self._stopped.is_set():
            self.stop()
            self._unsent += [self._comm.Isend(b"", peer, _LAST) for peer in self._peers]
            self._retire(self)

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
        _polling.discard(self)
        self._thread.join()

    def try_to_free(self) -> bool:
        """MPI reuses a freed communicator's id, so a late datagram would reach its successor."""
        with self._lock:
            self._receive()
            if self._talking or self._unsent:
                return False
            self._comm.Free()
            return True

    def _poll(self, deliver: Callable[[bytes], None]) -> None:
        with contextlib.suppress(MPI.Exception):  # the link will meet that too
            while not self._stopped.wait(_POLL_SECONDS):
                for datagram in self._receive():
                    deliver(datagram)

    def _receive(self) -> list[bytes]:
        datagrams, status = [], MPI.Status()
        with self._lock:
            while self._comm.Iprobe(status=status):
                datagram = bytearray(min(status.count, _MOST_BYTES))
                self._comm.Recv(datagram, status.source, status.tag)
                datagrams.append(bytes(datagram))
                if status.tag == _LAST:
                    self._talking.discard(status.source)
            self._unsent = [request for request in self._unsent if not request.Test()]
        return datagrams


@cache
def _stop_before_finalizing() -> None:
    """`MPI_Finalize` first deletes the attributes of `COMM_SELF`. No thread may poll after that."""

    def stop_all(*_: object) -> None:
        for channel in list(_polling):
            channel.stop()

    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=stop_all), True)
