"""The frame that opens every call: one from each rank, which every rank reads.

    stamp (24 bytes) | three lengths | header, if short | payload, if small | note, if it fits

The stamp names the format and the plan that the rank is ready for. Equal stamps say that all ranks
agree, so a repeated call reads no header. Text that does not fit follows in further exchanges.
"""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np

from collectives.core.dtypes import Array
from collectives.core.errors import ArgumentError, PeerError
from collectives.plugins.transport import Link
from collectives.transports.wire import MAGIC, aligned

STAMP_BYTES = 24
NO_PLAN = MAGIC.ljust(STAMP_BYTES, b"\0")
MOST_TEXT = 64 << 20
_LENGTHS = struct.Struct("<III")  # of the header and the note; where the note is, or 0
_PREFIX_BYTES = STAMP_BYTES + _LENGTHS.size


def stamp_for(headers: Sequence[bytes], native: bool) -> bytes:
    digest = hashlib.blake2b(b"\n".join(headers), digest_size=16).digest()
    return MAGIC + (b"n" if native else b"h") + digest


def check_length(header: bytes, note: bytes) -> None:
    if len(header) + len(note) > MOST_TEXT:
        raise ArgumentError(
            f"the keys, shapes and Python numbers of x take more than {MOST_TEXT >> 20} MiB to "
            "describe. Put the numbers in an array, or make several calls."
        )


def payload_start(link: Link, header: bytes) -> int:
    return aligned(_PREFIX_BYTES + len(header) * _is_short(link, len(header)))


def _is_short(link: Link, length: int) -> bool:
    return length <= link.frame_bytes // 4


def opening(link: Link, stamp: bytes, header: bytes, note: int = 0, note_at: int = 0) -> bytes:
    lengths = _LENGTHS.pack(len(header), note, note_at)
    return stamp + lengths + header * _is_short(link, len(header))


def write(link: Link, stamp: bytes, header: bytes, note: bytes, end: int) -> int:
    """Fill in the link's frame around a payload that stops at `end`. Returns the bytes used."""
    frame, fits = link.frame().data, end + len(note) <= link.frame_bytes
    start = opening(link, stamp, header, len(note), end * fits)
    frame[: len(start)] = start
    if not fits:
        return end
    frame[end : end + len(note)] = note
    return end + len(note)


def _lengths(link: Link, rank: int, frame: Array) -> tuple[int, int, int]:
    if frame[: len(MAGIC)].tobytes() != MAGIC:
        raise PeerError(
            f"rank {rank} speaks another format. Run the same version of collectives on all ranks.",
            [rank],
        )
    header, note, note_at = _LENGTHS.unpack_from(frame.data, STAMP_BYTES)
    if header + note > MOST_TEXT or (note_at and note_at + note > link.frame_bytes):
        raise PeerError(f"rank {rank} sent a frame whose lengths are out of range.", [rank])
    return header, note, note_at


def read_notes(link: Link, frames: Sequence[Array]) -> list[bytes]:
    """For frames with the stamp of a plan, which always hold their notes."""
    spans = (_lengths(link, rank, frame)[1:] for rank, frame in enumerate(frames))
    return [frame[at : at + length].tobytes() for frame, (length, at) in zip(frames, spans)]


def read_texts(
    link: Link, frames: Sequence[Array], header: bytes, note: bytes, timeout: float | None
) -> tuple[list[bytes], list[bytes]]:
    """Every rank's header and note. All ranks must call this, and the frames are then spent."""
    texts, lengths, splits = [], [], []
    for rank, frame in enumerate(frames):
        header_bytes, note_bytes, at = _lengths(link, rank, frame)
        whole = _is_short(link, header_bytes) and (at or not note_bytes)
        parts = frame[_PREFIX_BYTES:][:header_bytes], frame[at : at + note_bytes]
        texts.append(b"".join(part.tobytes() for part in parts) if whole else b"")
        lengths.append(0 if whole else header_bytes + note_bytes)
        splits.append(header_bytes)
    if any(lengths):
        rest = _gather(link, header + note, lengths, timeout)
        texts = [text or other for text, other in zip(texts, rest)]
    pairs = list(zip(texts, splits))
    return [text[:split] for text, split in pairs], [text[split:] for text, split in pairs]


def _gather(link: Link, own: bytes, lengths: list[int], timeout: float | None) -> list[bytes]:
    arrays = [np.empty(length, np.uint8) for length in lengths]
    arrays[link.rank] = np.frombuffer(own, np.uint8, lengths[link.rank])
    peers = [peer for peer in range(link.size) if peer != link.rank]
    for start in range(0, max(lengths), link.round_bytes):
        parts = [array[start : start + link.round_bytes] for array in arrays]
        sends = [(peer, parts[link.rank]) for peer in peers if parts[link.rank].size]
        link.exchange(sends, [(peer, parts[peer]) for peer in peers if parts[peer].size], timeout)
    return [array.tobytes() for array in arrays]
