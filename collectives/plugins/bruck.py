"""Bruck's all-gather of the ranks' frames, which takes log2(n) exchanges with one peer each way."""

from collections.abc import Callable, Sequence

import numpy as np

from collectives.core.dtypes import Array
from collectives.core.errors import PeerError

_HEAD_BYTES = 256  # enough for the frame of a barrier


def share_in_log_rounds(
    exchange: Callable[
        [Sequence[tuple[int, Array]], Sequence[tuple[int, Array]], float | None], None
    ],
    rank: int,
    frames: Sequence[Array],
    nbytes: int,
    round_bytes: int,
    timeout: float | None,
) -> None:
    """Fill all ranks' `frames`: their lengths and heads, then the rest of any longer ones."""
    size, head = len(frames), min(_HEAD_BYTES, frames[rank].size)
    order = [(rank + k) % size for k in range(size)]  # in which this rank comes to hold them

    def all_gather(own: Array, lengths: Sequence[int]) -> list[Array]:
        """`lengths` and the result are in `order`."""
        ends = np.cumsum([0, *lengths]).tolist()
        held = np.empty(ends[-1], np.uint8)
        held[: own.size] = own
        # A peer may have more to pass on than this rank, but all must make the same exchanges.
        for distance in (1 << k for k in range((size - 1).bit_length())):
            count = min(distance, size - distance)
            sent, received = held[: ends[count]], held[ends[distance] : ends[distance + count]]
            for start in range(0, count * max(lengths), round_bytes):
                sides = (order[-distance], sent), (order[distance], received)
                sends, receives = (
                    [(peer, part[start : start + round_bytes])] if start < part.size else []
                    for peer, part in sides
                )
                exchange(sends, receives, timeout)
        return np.split(held, ends[1:-1])

    own = np.concatenate([np.array([nbytes], "<u4").view(np.uint8), frames[rank][:head]])
    tails = []
    for peer, block in zip(order, all_gather(own, [own.size] * size)):
        frames[peer][:head], used = block[4:], int.from_bytes(block[:4].tobytes(), "little")
        if used > frames[peer].size:
            raise PeerError(f"rank {peer} sent a frame whose lengths are out of range.", [peer])
        tails.append(max(0, used - head))
    if any(tails):
        for peer, tail in zip(order, all_gather(frames[rank][head:nbytes], tails)):
            frames[peer][head : head + tail.size] = tail
