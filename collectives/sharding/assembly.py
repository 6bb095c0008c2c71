"""Builds a shard from pieces with a backend's own copies, so that nothing visits the host."""

from collections.abc import Sequence
from itertools import groupby

from collectives.core.dtypes import Array, accumulator
from collectives.core.exchange import Box, Piece
from collectives.core.reductions import ReduceOp
from collectives.core.specs import Shape, Tensor, TensorSpec
from collectives.plugins.local import Local
from collectives.runtime.fill import full

Part = tuple[Box, tuple[Piece, ...]]  # a box of the shard, and the pieces whose sum it is


class Assembly:
    """The parts are cells of one grid. `fill` goes in the cells that are left."""

    def __init__(
        self, local: Local, spec: TensorSpec, parts: Sequence[Part], fill: Array | None
    ) -> None:
        self._local, self._spec, self._parts, self._fill = local, spec, sorted(parts), fill

    def build(self, sources: Sequence[Tensor]) -> Tensor:
        parts, whole = self._parts, tuple((0, length) for length in self._spec.shape)
        if not parts:
            return self._filler(self._spec.shape)
        if parts[0][0] == whole and len(parts[0][1]) == 1:
            return self._local.copy(cut(self._local, sources, parts[0][1][0]), self._spec.device)
        return self._joined(sources, parts, ())

    def _joined(self, sources: Sequence[Tensor], parts: Sequence[Part], outer: Shape) -> Tensor:
        """The block of parts that share their first dims, whose lengths are `outer`."""
        dim, shape = len(outer), self._spec.shape
        if dim == len(shape):
            return self._sum(sources, parts[0][1])
        blocks, reached = [], 0
        for (start, stop), slab in groupby(parts, lambda part: part[0][dim]):
            if reached < start:
                blocks.append(self._filler((*outer, start - reached, *shape[dim + 1 :])))
            blocks.append(self._joined(sources, list(slab), (*outer, stop - start)))
            reached = stop
        if reached < shape[dim]:
            blocks.append(self._filler((*outer, shape[dim] - reached, *shape[dim + 1 :])))
        return blocks[0] if len(blocks) == 1 else self._local.concat(blocks, dim)

    def _sum(self, sources: Sequence[Tensor], pieces: Sequence[Piece]) -> Tensor:
        local, dtype = self._local, self._spec.dtype
        terms = [local.move(cut(local, sources, piece), self._spec.device) for piece in pieces]
        if len(terms) == 1:
            return terms[0]
        wide = [local.cast(term, accumulator(dtype)) for term in terms]
        return local.cast(local.fold(ReduceOp.SUM, wide), dtype)

    def _filler(self, shape: Shape) -> Tensor:
        return full(self._local, self._spec._replace(shape=shape), self._fill)


def cut(local: Local, tensors: Sequence[Tensor], piece: Piece) -> Tensor:
    tensor = tensors[piece.array]
    for dim, (start, stop) in enumerate(piece.box):
        if stop - start != tensor.shape[dim]:
            tensor = local.slice(tensor, dim, start, stop)
    return tensor
