"""The `device` engine: any operation, from a backend's own copies and arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from math import prod

import numpy as np

from collectives.core.call import Call, Leaf
from collectives.core.dtypes import DType, Kind, accumulator, kind_of
from collectives.core.operations import OPERATIONS
from collectives.core.reductions import ReduceOp
from collectives.core.rules import piece_shape
from collectives.core.specs import Tensor
from collectives.core.weights import Weights
from collectives.plugins.backend import Backend
from collectives.plugins.engine import Declined, Engine, Runner
from collectives.plugins.local import Local

_MOST_MEMBERS_IN_INT_MEAN = 46340  # whose square fits in an int32


class DeviceEngine(Engine):
    name = "device"
    priority = -30
    operations = frozenset(OPERATIONS)
    reductions = frozenset(ReduceOp)
    options = frozenset({"ragged", "spread", "traced", "weights"})

    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self._backends = backends

    def prepare(self, call: Call) -> Runner | Declined:
        leaf = call.leaf
        backend = self._backends[leaf.sources[0].device.backend]
        if backend.local is None:
            return Declined(f"the {backend.name} backend has no local operations")
        if reason := why_not_fold(backend.local, call, leaf):
            return Declined(reason)
        return _Runner(backend.local, call, leaf)


def why_not_fold(local: Local, call: Call, leaf: Leaf) -> str | None:
    if leaf.op is not None and not local.computes(leaf.dtype):
        return f"{leaf.devices[0].backend} does not compute in {leaf.dtype}"
    if leaf.op is ReduceOp.MEAN and kind_of(leaf.dtype) is Kind.INT:
        if call.weighted or call.members > _MOST_MEMBERS_IN_INT_MEAN:
            return "this mean of integers is exact only with the host's big integers"
    return None


def bytes_to_and_from_host(call: Call, leaf: Leaf) -> int:
    """What crosses where some members are in host memory and others are not."""
    if len({device.on_host for device in leaf.devices}) == 1 or leaf.targets[0].traced:
        return 0
    receiving, total = list(zip(call.receivers, leaf.targets)), 0
    if leaf.op and leaf.split_dim is None:  # folded on the first receiver, and copied out
        first = leaf.targets[0].device
        total = sum(spec.nbytes for spec in leaf.targets if spec.device.on_host != first.on_host)
        del receiving[1:]
    for receiver, target in receiving:
        for sender in call.senders_to(receiver):
            if leaf.sources[sender].device.on_host != target.device.on_host:
                total += prod(piece_shape(leaf, sender, receiver)) * leaf.dtype.itemsize
    return total


class _Runner:
    def __init__(self, local: Local, call: Call, leaf: Leaf) -> None:
        self._local, self._call, self._leaf = local, call, leaf
        self._receivers = call.receivers
        self._starts = [(0, *accumulate(row)) for row in leaf.sizes]
        self._fold: Callable[..., Tensor] | None = None
        if leaf.op is not None:
            self._fold = local.compile(partial(fold_terms, local, leaf.op, leaf.dtype))

    def __call__(self, tensors: Sequence[Tensor], weights: Weights | None = None) -> list[Tensor]:
        local, targets = self._local, self._leaf.targets
        if self._fold and self._leaf.split_dim is None:
            # One fold, copied out, so that all members get the same bits.
            total = local.move(self._result(tensors, 0, weights), targets[0].device)
            return [total, *(local.copy(total, target.device) for target in targets[1:])]
        return [self._result(tensors, position, weights) for position in range(len(targets))]

    def _result(self, tensors: Sequence[Tensor], position: int, weights: Weights | None) -> Tensor:
        local, leaf = self._local, self._leaf
        receiver, device = self._receivers[position], leaf.targets[position].device
        senders: Sequence[int] = self._call.senders_to(receiver)
        if weights and leaf.op is ReduceOp.MEAN:
            senders = weights.counted(senders)
        pieces = [self._piece(tensors[sender], sender, receiver) for sender in senders]
        place = local.move if len(pieces) > 1 else local.copy
        pieces = [place(piece, device) for piece in pieces]
        if self._fold is None:
            return pieces[0] if leaf.concat_dim is None else local.concat(pieces, leaf.concat_dim)
        if weights:
            return self._fold(pieces, weights.counted(weights.factors), weights.total)
        return self._fold(pieces, None, float(len(pieces)))

    def _piece(self, tensor: Tensor, sender: int, receiver: int) -> Tensor:
        leaf = self._leaf
        if leaf.split_dim is not None:
            start, stop = self._starts[sender][receiver : receiver + 2]
            return self._local.slice(tensor, leaf.split_dim, start, stop)
        if leaf.stack:
            return self._local.reshape(tensor, piece_shape(leaf, sender, receiver))
        return tensor


def fold_terms(
    local: Local,
    op: ReduceOp,
    dtype: DType,
    terms: Sequence[Tensor],
    factors: Sequence[float] | None,
    divisor: float,
) -> Tensor:
    """The left fold. A float mean multiplies by any `factors` first, and divides by `divisor`."""
    if op is ReduceOp.MEAN and kind_of(dtype) is Kind.INT:
        return _integer_mean(local, dtype, terms)
    terms = [local.cast(term, accumulator(dtype)) for term in terms]
    if op is not ReduceOp.MEAN:
        return local.cast(local.fold(op, terms), dtype)
    if factors:
        terms = [term * factor for term, factor in zip(terms, factors)]
    return local.cast(local.divide(local.fold(ReduceOp.SUM, terms), divisor), dtype)


def _integer_mean(local: Local, dtype: DType, terms: Sequence[Tensor]) -> Tensor:
    """Exact with no wider type, since quotients and remainders are added up apart."""
    count, wide = len(terms), dtype if dtype.itemsize >= 4 else np.dtype(np.int32)
    terms = [local.cast(term, wide) for term in terms]
    remainders = local.fold(ReduceOp.SUM, [term % count for term in terms])
    floor = local.fold(ReduceOp.SUM, [term // count for term in terms]) + remainders // count
    return local.cast(floor + local.cast((floor < 0) & (remainders % count != 0), wide), dtype)
