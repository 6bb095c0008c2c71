"""What the ranks' notes add up to: the weights, the Python numbers, and some checks."""

from collections.abc import Sequence

from collectives.core.call import Leaf
from collectives.core.errors import MismatchError, PeerError
from collectives.core.numbers import PYTHON, Number, dtype_of_numbers, fold_numbers
from collectives.core.rules import must_agree
from collectives.core.weights import Weights, parse_weights
from collectives.groups.handshake.compare import Agreement, who_has_what
from collectives.groups.handshake.headers import Header, Note
from collectives.groups.handshake.offers import flags_among, notes_arguments, numbers_among


def stays_in_python(leaf: Leaf) -> bool:
    """Whether a leaf is worked out from the notes, where ints are of any size."""
    if leaf.stack or any(source.device is not PYTHON for source in leaf.sources):
        return False
    return leaf.dtype == dtype_of_numbers([source.dtype for source in leaf.sources], leaf.op)


class Tally:
    """Every rank reads the same notes, so what this raises, it raises on all of them."""

    def __init__(self, agreement: Agreement, headers: Sequence[Header], rank: int) -> None:
        self._agreement, request, call = agreement, agreement.request, agreement.call
        numbers = [numbers_among(header.specs) for header in headers]
        flags = [flags_among(request, h.specs) if h.outline else [] for h in headers]
        self._counts = [(len(some), len(others)) for some, others in zip(numbers, flags)]
        self._backward = headers[0].backward
        self.needed = notes_arguments(headers[0]) or any(numbers) or any(flags)

        self.numbers = [index for index, leaf in enumerate(call.leaves) if stays_in_python(leaf)]
        self._number_places = self._places(self.numbers, numbers)
        self._flags = [i for i, leaf in enumerate(call.leaves) if must_agree(request, leaf)]
        self._flag_places = self._places(self._flags, flags)
        self._source = next(iter(call.senders_to(rank)), 0)

    def _places(self, leaves: list[int], listed: list[list[int]]) -> list[list[tuple[int, int]]]:
        """For each of these leaves, each sender's rank and the leaf's place in its note."""
        senders, positions = self._agreement.senders, self._agreement.positions
        places = [{position: i for i, position in enumerate(listed[s])} for s in senders]
        rows = list(zip(senders, places, positions))
        return [[(sender, place[at[leaf]]) for sender, place, at in rows] for leaf in leaves]

    def add_up(self, notes: Sequence[Note]) -> tuple[Weights | None, list[Number]]:
        """The weights, and the results of the leaves in `numbers`."""
        request, call = self._agreement.request, self._agreement.call
        for rank, (note, counts) in enumerate(zip(notes, self._counts)):
            if (len(note.numbers), len(note.flags)) != counts:
                raise PeerError(f"rank {rank} sent a note that does not fit its header.", [rank])
        if self._backward and len({note.follows for note in notes}) > 1:
            _refuse_backward([note.follows or 0 for note in notes])
        weights = None
        if request.weighted:
            weights = parse_weights([note.weight for note in notes], request.op, len(notes))
        for index, places in zip(self._flags, self._flag_places):
            self._check_flag(index, weights.counted(places) if weights else places, notes)
        results = []
        for index, places in zip(self.numbers, self._number_places):
            leaf, values = call.leaves[index], [notes[rank].numbers[at] for rank, at in places]
            if leaf.op:
                results.append(fold_numbers(leaf.op, values, leaf.dtype, weights))
            else:
                results.append(values[self._source])
        return weights, results

    def _check_flag(self, leaf: int, places: list[tuple[int, int]], notes: Sequence[Note]) -> None:
        (first, first_place), *others = places
        for rank, place in others:
            if notes[rank].flags[place] != notes[first].flags[first_place]:
                raise MismatchError(
                    f"rank {rank} differs from rank {first} in the bool leaf"
                    f"{self._agreement.where(leaf)}, and bools have no mean. Reduce it apart, with "
                    "op='all' or op='any'."
                )


def _refuse_backward(numbers: list[int]) -> None:
    calls = [f"call {number}" if number > 0 else f"replicate {-number}" for number in numbers]
    raise MismatchError(
        f"{who_has_what(calls, 'ran the backward of')}. Every rank must backpropagate through the "
        "same calls, in the same order; a result that no loss uses is skipped, so add 0 * y.sum()."
    )
