"""Reduces the ranks' inline scalars: to the weights, the Python numbers, and some checks."""

from collections.abc import Sequence

import numpy as np

from collectives.core.errors import MismatchError, PeerError
from collectives.core.numbers import PYTHON, number_result, stays_in_python
from collectives.core.operations import OPERATIONS
from collectives.core.reductions import ReduceOp
from collectives.core.request import Request
from collectives.core.rules import must_agree
from collectives.core.specs import Specs
from collectives.core.statics import KEY, KEYS_DIFFER, is_static
from collectives.core.weights import Weights, parse_weights
from collectives.groups.handshake.compare import Agreement, who_has_what
from collectives.groups.handshake.headers import Header, InlineScalars, fits_specs


def has_arguments(header: Header) -> bool:
    """Whether the call has a weight, the number of a forward call, or integers to gather."""
    gathers = header.request.operation not in (*OPERATIONS, "barrier", "send", "recv")
    return gathers or header.request.weighted or header.backward


def numbers_among(specs: Specs) -> list[int]:
    """The leaves whose values travel as inline scalars."""
    return [index for index, spec in enumerate(specs) if spec.device is PYTHON]


def flags_among(request: Request, specs: Specs) -> list[int]:
    """The bool leaves of a tree under a mean, whose digests travel as inline scalars."""
    if request.op is not ReduceOp.MEAN:
        return []
    return [
        index
        for index, spec in enumerate(specs)
        if (request.dtype or spec.dtype) == np.bool_ and not is_static(spec)
    ]


class ScalarReducer:
    """Every rank reads the same scalars, so what this raises, it raises on all of them."""

    def __init__(self, agreement: Agreement, rank: int) -> None:
        self._agreement, (headers, request, call, *_) = agreement, agreement
        numbers = [numbers_among(header.specs) for header in headers]
        flags = [flags_among(request, h.specs) if h.treespec else [] for h in headers]
        self._expected = [
            ([header.specs[i] for i in some], len(others))
            for header, some, others in zip(headers, numbers, flags)
        ]
        self.needed = has_arguments(headers[0]) or any(numbers) or any(flags)

        self._numbers = [index for index, leaf in enumerate(call.leaves) if stays_in_python(leaf)]
        self._number_places = self._places(self._numbers, numbers)
        self._flags = [i for i, leaf in enumerate(call.leaves) if must_agree(request, leaf)]
        self._flag_places = self._places(self._flags, flags)
        self._source = next(iter(call.senders_to(rank)), 0)

    def _places(self, leaves: list[int], listed: list[list[int]]) -> list[list[tuple[int, int]]]:
        """For each of these leaves, each sender's rank and the leaf's place in its scalars."""
        senders, positions = self._agreement.senders, self._agreement.positions
        places = [{position: i for i, position in enumerate(listed[s])} for s in senders]
        rows = list(zip(senders, places, positions))
        return [[(sender, place[at[leaf]]) for sender, place, at in rows] for leaf in leaves]

    def reduce(self, scalars: Sequence[InlineScalars]) -> tuple[Weights | None, list[object]]:
        """The weights, and the results that are Python numbers, or else the ranks' integers."""
        headers, request, call, senders, *_ = self._agreement
        if not senders:
            return None, [each.integers for each in scalars]
        for rank, (each, (specs, flags)) in enumerate(zip(scalars, self._expected)):
            if not fits_specs(each.numbers, specs) or len(each.flags) != flags:
                raise PeerError(f"rank {rank} sent a note that does not fit its header.", [rank])
        if headers[0].backward and len({each.backward_of for each in scalars}) > 1:
            _refuse_backward([each.backward_of or 0 for each in scalars])
        weights = None
        if request.weighted:
            weights = parse_weights([each.weight for each in scalars], request.op, len(scalars))
        for index, places in zip(self._flags, self._flag_places):
            self._check_flag(index, weights.counted(places) if weights else places, scalars)
        results: list[object] = []
        for index, places in zip(self._numbers, self._number_places):
            leaf, values = call.leaves[index], [scalars[rank].numbers[at] for rank, at in places]
            if leaf.sources[0] == KEY and len(set(values)) > 1:
                other = next(rank for rank, digest in enumerate(values) if digest != values[0])
                where = self._agreement.where(index)
                raise MismatchError(KEYS_DIFFER.format(f"rank {other}", "rank 0", where))
            results.append(number_result(leaf, values, self._source, weights))
        return weights, results

    def _check_flag(
        self, leaf: int, places: list[tuple[int, int]], scalars: Sequence[InlineScalars]
    ) -> None:
        (first, first_place), *others = places
        for rank, place in others:
            if scalars[rank].flags[place] != scalars[first].flags[first_place]:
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
