"""The format of the frame that opens every call: one from each rank, which every rank reads.

    digest (24 bytes) | three byte counts | header, if short | payload, if small | scalars

The digest names the format and the plan that the rank is ready for. Equal digests say that all
ranks agree, so a repeated call reads no header. Text that does not fit follows in more exchanges.

A small call has the digest of its kind, whatever its shapes. The ranks then read each other's
shapes, and all see whether these fit together, so a call with new shapes needs no second frame.
"""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np

from collectives.core.dtypes import Array
from collectives.core.errors import ArgumentError, PeerError
from collectives.groups.handshake.headers import kind_part
from collectives.plugins.transport import Link
from collectives.transports.wire import MAGIC, aligned

DIGEST_BYTES = 24
NO_PLAN = MAGIC.ljust(DIGEST_BYTES, b"\0")
ON_LINK, ON_HOST, BY_KIND = b"n", b"h", b"k"
MOST_TEXT = 64 << 20
_LENGTHS = struct.Struct("<III")  # of the header and the scalars; where those are, or 0
_SCALAR_ROOM = 64  # enough for a weight and the number of a call
_PREFIX_BYTES = DIGEST_BYTES + _LENGTHS.size


def digest_of(headers: Sequence[bytes], way: bytes) -> bytes:
    """`way` is one of the three flags. `BY_KIND` leaves the lengths out."""
    texts = map(kind_part, headers) if way == BY_KIND else headers
    return MAGIC + way + hashlib.blake2b(b"\n".join(texts), digest_size=16).digest()


def all_by_kind(frames: Sequence[Array]) -> bool:
    """Whether all frames have one digest, and that of a kind."""
    digest, *others = {frame[:DIGEST_BYTES].tobytes() for frame in frames}
    return not others and digest.startswith(MAGIC + BY_KIND)


def lengths_span(header: bytes) -> slice:
    """Where the lengths of a short header lie in its frame."""
    return slice(_PREFIX_BYTES + len(kind_part(header)), _PREFIX_BYTES + len(header))


def check_length(header: bytes, scalars: bytes) -> None:
    if len(header) + len(scalars) > MOST_TEXT:
        raise ArgumentError(
            f"the keys, shapes and Python numbers of x take more than {MOST_TEXT >> 20} MiB to "
            "describe. Put the numbers in an array, or make several calls."
        )


def payload_span(link: Link, header: bytes) -> range:
    """The bytes of a frame with this header that a payload may take."""
    start = aligned(_PREFIX_BYTES + len(header) * is_short(link, len(header)))
    return range(start, link.frame_bytes - _SCALAR_ROOM)


def is_short(link: Link, length: int) -> bool:
    return length <= link.frame_bytes // 4


def opening(
    link: Link, digest: bytes, header: bytes, scalars: int = 0, scalars_at: int = 0
) -> bytes:
    lengths = _LENGTHS.pack(len(header), scalars, scalars_at)
    return digest + lengths + header * is_short(link, len(header))


def write(link: Link, digest: bytes, header: bytes, scalars: bytes, end: int) -> int:
    """Fill in the link's frame around a payload that stops at `end`. Returns the bytes used."""
    frame, fits = link.frame().data, end + len(scalars) <= link.frame_bytes
    start = opening(link, digest, header, len(scalars), end * fits)
    frame[: len(start)] = start
    if not fits:
        return end
    frame[end : end + len(scalars)] = scalars
    return end + len(scalars)


def _lengths(link: Link, rank: int, frame: Array) -> tuple[int, int, int]:
    if frame[: len(MAGIC)].tobytes() != MAGIC:
        raise PeerError(
            f"rank {rank} speaks another format. Run the same version of collectives on all ranks.",
            [rank],
        )
    header, scalars, scalars_at = _LENGTHS.unpack_from(frame.data, DIGEST_BYTES)
    if header + scalars > MOST_TEXT or (scalars_at and scalars_at + scalars > link.frame_bytes):
        raise PeerError(f"rank {rank} sent a frame whose lengths are out of range.", [rank])
    return header, scalars, scalars_at


def read_scalars(link: Link, frames: Sequence[Array]) -> list[bytes]:
    """For frames with the digest of a plan, which always hold their scalars."""
    spans = (_lengths(link, rank, frame)[1:] for rank, frame in enumerate(frames))
    return [frame[at : at + length].tobytes() for frame, (length, at) in zip(frames, spans)]


def read_texts(
    link: Link, frames: Sequence[Array], header: bytes, scalars: bytes, timeout: float | None
) -> tuple[list[bytes], list[bytes]]:
    """Every rank's header and scalars. All ranks must call this. It may overwrite the frames."""
    texts, lengths, splits = [], [], []
    for rank, frame in enumerate(frames):
        header_bytes, scalar_bytes, at = _lengths(link, rank, frame)
        whole = is_short(link, header_bytes) and (at or not scalar_bytes)
        parts = frame[_PREFIX_BYTES:][:header_bytes], frame[at : at + scalar_bytes]
        texts.append(b"".join(part.tobytes() for part in parts) if whole else b"")
        lengths.append(0 if whole else header_bytes + scalar_bytes)
        splits.append(header_bytes)
    if any(lengths):
        rest = _gather(link, header + scalars, lengths, timeout)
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
