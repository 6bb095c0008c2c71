"""How a failure's ranks cross a link, which knows only the positions of its own group."""

import re
from collections.abc import Sequence

from collectives.core.errors import PeerError

# Those at fault may be outside the group, so their world ranks travel in the text.
_AT_FAULT = re.compile(r"World ranks at fault: \[([\d, ]{0,1000})\]\. ")
_MOST_RANKS = 128


def for_peers(failure: PeerError, ranks: Sequence[int], position: int) -> PeerError:
    """What this rank tells the others of the group of these world `ranks`."""
    positions = [ranks.index(rank) for rank in failure.ranks if rank in ranks]
    if _is_in_world_order(ranks) and len(positions) == len(failure.ranks):
        return PeerError(str(failure), positions)
    text = f"World ranks at fault: {list(failure.ranks[:_MOST_RANKS])}. {failure}"
    return PeerError(text, positions or [position])


def in_world_ranks(error: PeerError, ranks: Sequence[int]) -> PeerError:
    """A link's error, as the program gets it."""
    text = str(error)
    if relayed := _AT_FAULT.search(text):
        return PeerError(text.replace(relayed[0], "", 1), map(int, re.findall(r"\d+", relayed[1])))
    if _is_in_world_order(ranks):
        return PeerError(text, error.ranks)
    blamed = [ranks[position] for position in error.ranks if 0 <= position < len(ranks)]
    return PeerError(f"{text} This group holds world ranks {list(ranks)}.", blamed)


def _is_in_world_order(ranks: Sequence[int]) -> bool:
    return tuple(ranks) == tuple(range(len(ranks)))
