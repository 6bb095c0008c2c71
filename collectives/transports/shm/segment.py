"""The memory that a group shares. It has no name, so it is gone with the last process to map it."""

import ctypes
import errno
import fcntl
import mmap
import os
from collections.abc import Sequence

import _collectives_shm as native
import numpy as np

from collectives.core.dtypes import Array
from collectives.core.errors import PeerError, UnsupportedError
from collectives.transports.shm.neighbours import TOO_MANY_FILES
from collectives.transports.wire import Mailboxes, aligned

ALARM, ARRIVALS = native.ALARM, native.ARRIVALS
GOODBYE_BYTES = 4096  # with room for a hang report
# Linux's numbers. conda's Pythons are built for an old glibc, and lack these and `os.memfd_create`.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 1034, 2, 4
_MESSAGE_BYTES = 1792 << 10  # of each rank, shared among its peers
_MOST_RING_BYTES = 512 << 10
_MOST_BOX_BYTES = 16 << 10  # so that a sender and its receiver soon copy side by side
_SLOT_BYTES = 1 << 20  # Python drives most rounds, so they had better be few


class Layout:
    """Counters, then for each rank a goodbye, two slots, and a ring of boxes for each peer."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.counters = native.ROUNDS + 2 * size + 2 * size * size
        self.directory = aligned(8 * size, 128)  # a slot's offset and length for each peer
        self.slot = _SLOT_BYTES + 64 * size if size > 1 else 64 << 10
        ring = min(_MOST_RING_BYTES, _MESSAGE_BYTES // max(1, size - 1))
        self.box = min(_MOST_BOX_BYTES, ring // 2 // 64 * 64)
        self.box_count = ring // self.box
        self.start = aligned(self.counters * native.STRIDE, mmap.PAGESIZE)
        own = (
            GOODBYE_BYTES
            + 2 * (self.directory + self.slot)
            + (size - 1) * self.box_count * self.box
        )
        self.stride = aligned(own, mmap.PAGESIZE)
        self.nbytes = self.start + size * self.stride

    def rounds(self, rank: int) -> int:
        """The counter of the rounds that a rank has come to."""
        return int(native.ROUNDS + rank)

    def closed(self, rank: int) -> int:
        return self.rounds(self.size + rank)

    def boxes(self, sender: int, receiver: int) -> tuple[int, int]:
        """The counters of the boxes that have been filled, and of those that have been emptied."""
        first = self.closed(self.size) + 2 * (sender * self.size + receiver)
        return first, first + 1


def create(size: int) -> int:
    """A descriptor for a new segment. Every page exists and must stay, so no access can fault."""
    nbytes, descriptor = Layout(size).nbytes, -1
    try:
        libc = ctypes.CDLL(None, use_errno=True)
        descriptor = int(libc.memfd_create(b"collectives", _MFD_CLOEXEC | _MFD_ALLOW_SEALING))
        if descriptor < 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, nbytes)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
    except OSError as error:
        if descriptor >= 0:
            os.close(descriptor)
        raise _lack_of_room(error, nbytes) from error
    return descriptor


def _lack_of_room(error: OSError, nbytes: int) -> UnsupportedError:
    if error.errno == errno.EMFILE:
        return UnsupportedError(TOO_MANY_FILES)
    return UnsupportedError(
        f"there is no space for {nbytes:,} bytes of shared memory: {error}. Free some memory, "
        "raise the process's limits, or use the transport 'gloo'."
    )


class Segment:
    """Takes over the descriptor. `maker` is the rank that it came from."""

    def __init__(self, descriptor: int, rank: int, size: int, maker: int = 0) -> None:
        self.layout = layout = Layout(size)
        self._rank = rank
        try:
            sealed = fcntl.fcntl(descriptor, _F_GET_SEALS) & _F_SEAL_SHRINK
            if not sealed or os.fstat(descriptor).st_size != layout.nbytes:
                raise PeerError(f"rank {maker} made a segment of another layout.", [maker])
            memory = mmap.mmap(descriptor, layout.nbytes)
        except OSError as error:
            raise _lack_of_room(error, layout.nbytes) from error
        finally:
            os.close(descriptor)
        self.counters = native.Counters(memory, layout.counters, rank, size)
        areas = np.frombuffer(memory, np.uint8)[layout.start :].reshape(size, layout.stride)
        lengths = [GOODBYE_BYTES, *[layout.directory, layout.slot] * 2]
        self.goodbyes, *halves, self._boxes = np.split(areas, np.cumsum(lengths), axis=1)
        # Rounds take turns between two of each, so that one is filled while the other is read.
        self.directories = [[row.data.cast("I") for row in half] for half in halves[::2]]
        self.slots: list[list[Array]] = [list(half) for half in halves[1::2]]

    def mailboxes(self, sockets: Sequence[int]) -> tuple[Mailboxes, Mailboxes]:
        """This rank's ends of the rings to its peers, and of those from them."""
        layout, rank = self.layout, self._rank

        def ring(peer: int, sending: bool) -> tuple[list[Array], int, int, int, int]:
            sender, receiver = (rank, peer) if sending else (peer, rank)
            first = layout.box_count * (receiver - (receiver > sender)) * layout.box
            boxes = np.split(
                self._boxes[sender, first : first + layout.box_count * layout.box], layout.box_count
            )
            filled, emptied = layout.boxes(sender, receiver)
            ours, theirs = (filled, emptied) if sending else (emptied, filled)
            return boxes, ours, theirs, layout.closed(peer), sockets[peer]

        def end(sending: bool) -> Mailboxes:
            rings = [None if peer == rank else ring(peer, sending) for peer in range(layout.size)]
            made: Mailboxes = native.Mailboxes(self.counters, rings, sending)
            return made

        return end(sending=True), end(sending=False)
