"""`LocalExchange`: one rank's part in some exchanges, sorted into sends, receives and copies."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from operator import is_

import numpy as np

from collectives.core.dtypes import Array, DType
from collectives.core.exchange import Exchange, Piece, Transfer, extents, volume, whole
from collectives.core.specs import Shape
from collectives.engines.host.program import Program


class LocalExchange:
    """Its pieces index one list of host arrays: this rank's sources, its targets, then scratch.

    Sources and targets are listed exchange by exchange. Scratch arrays take the terms that other
    ranks send for a reduction; any other piece is received straight into a target, if that may be
    done `in_place`. Two ranks list the pieces between them in the same order.
    """

    def __init__(self, exchanges: Sequence[Exchange], rank: int, in_place: bool = True) -> None:
        self.arrays: list[tuple[Shape, DType]] = []
        self.sends: dict[int, list[Piece]] = defaultdict(list)
        self.receives: dict[int, list[Piece]] = defaultdict(list)
        self.copies: list[Exchange] = []
        """What is left to do once all has arrived: copies and reductions within this rank."""
        self._rank, self._in_place = rank, in_place
        sources = [self._number(each.sources, each.source_ranks, each.dtype) for each in exchanges]
        targets = [self._number(each.targets, each.target_ranks, each.dtype) for each in exchanges]
        self._scratch = len(self.arrays)
        for exchange, held, wanted in zip(exchanges, sources, targets):
            rest = [self._sort(exchange, each, held, wanted) for each in exchange.transfers]
            if transfers := tuple(each for each in rest if each.targets):
                self.copies.append(Exchange(exchange.dtype, exchange.op, (), (), transfers))

    def _number(
        self, shapes: Sequence[Shape], ranks: Sequence[int], dtype: DType
    ) -> dict[int, int]:
        """Add the arrays that this rank holds, and give the number of each by its position."""
        held, first = [i for i, rank in enumerate(ranks) if rank == self._rank], len(self.arrays)
        self.arrays += [(shapes[position], dtype) for position in held]
        return {position: first + k for k, position in enumerate(held)}

    def _sort(
        self, exchange: Exchange, transfer: Transfer, held: dict[int, int], wanted: dict[int, int]
    ) -> Transfer:
        """Note what a transfer sends and receives, and return what is left of it."""
        peers = {exchange.target_ranks[piece.array] for piece in transfer.targets} - {self._rank}
        targets = [Piece(wanted[at], box) for at, box in transfer.targets if at in wanted]
        sources, receiving = [], bool(targets)
        for position, box in transfer.sources:
            if position in held:
                sources.append(Piece(held[position], box))
                for peer in peers:
                    self.sends[peer].append(sources[-1])
            elif receiving:
                if len(transfer.sources) == 1 and self._in_place:
                    sources.append(targets.pop())
                else:
                    sources.append(Piece(len(self.arrays), whole(extents(box))))
                    self.arrays.append((extents(box), exchange.dtype))
                self.receives[exchange.source_ranks[position]].append(sources[-1])
        return Transfer(tuple(sources), tuple(targets))

    def nbytes(self, piece: Piece) -> int:
        return volume(piece.box) * self.arrays[piece.array][1].itemsize

    def multicasts(self) -> list[tuple[list[int], Sequence[Piece]]]:
        """The sends, with peers that get the same pieces together, to pack these once."""
        peers = defaultdict(list)
        for peer, pieces in self.sends.items():
            peers[tuple(pieces)].append(peer)
        return [(to, pieces) for pieces, to in peers.items()]

    def scratch(self) -> list[Array]:
        return [np.empty(shape, dtype) for shape, dtype in self.arrays[self._scratch :]]

    def copy(self, arrays: Sequence[Array]) -> None:
        """Carry out `copies`."""
        if self.copies:
            program, inputs, outputs = self._program
            sources, targets = [arrays[i] for i in inputs], [arrays[i] for i in outputs]
            # One array under two numbers is a call in place, as on the root of a broadcast.
            if inputs[0] == outputs[0] or not all(map(is_, sources, targets)):
                program.run(sources, targets)

    @cached_property
    def _program(self) -> tuple[Program, list[int], list[int]]:
        """A program takes its arrays exchange by exchange, so each numbers its own from 0."""
        exchanges, distinct = [], dict[Exchange, Exchange]()
        inputs: list[int] = []
        outputs: list[int] = []
        for dtype, op, _, _, transfers, *_ in self.copies:
            reads, writes = dict[int, int](), dict[int, int]()
            transfers = tuple(
                Transfer(_renumbered(each.sources, reads), _renumbered(each.targets, writes))
                for each in transfers
            )
            sources, targets = (tuple(self.arrays[i][0] for i in side) for side in (reads, writes))
            exchange = Exchange(dtype, op, sources, targets, transfers)
            exchanges.append(distinct.setdefault(exchange, exchange))
            inputs += reads
            outputs += writes
        return Program(exchanges), inputs, outputs


def _renumbered(pieces: Sequence[Piece], numbers: dict[int, int]) -> tuple[Piece, ...]:
    return tuple(Piece(numbers.setdefault(array, len(numbers)), box) for array, box in pieces)
