"""Runs exchanges on arrays: in the compiled kernel where it can, otherwise in NumPy."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

from collectives.core.dtypes import Array, DType, Kind, kind_of
from collectives.core.exchange import Exchange, Piece, Transfer, whole
from collectives.core.reductions import ReduceOp
from collectives.core.specs import Shape
from collectives.core.weights import Weights
from collectives.engines.host import numpy_fold
from collectives.engines.host.cpus import cpu_quota

try:
    import _collectives_kernel as kernel
except ImportError:
    kernel = None
else:
    if _quota := cpu_quota():
        kernel.set_cpu_quota(_quota)


class Program:
    """A sequence of exchanges, made ready to run many times.

    A target may be the very memory of a source of its own transfer, and may overlap nothing else.
    """

    def __init__(self, exchanges: Sequence[Exchange], weighted: bool = False) -> None:
        if kernel is None:
            _say_once_that_it_is_slow()
        self._compiled: list[Any] = []
        # Where each exchange's arrays are, for calls that the kernel cannot take whole.
        self._in_numpy: list[tuple[Exchange, slice, slice]] = []
        self._kernel_sources: list[int] = []
        self._kernel_targets: list[int] = []
        compiled: dict[int, Any] = {}
        source = target = 0
        for exchange in exchanges:
            if id(exchange) not in compiled:
                compiled[id(exchange)] = _compile(exchange, weighted)
            sources = range(source, source := source + len(exchange.sources))
            targets = range(target, target := target + len(exchange.targets))
            if compiled[id(exchange)] is None:
                spans = slice(sources.start, source), slice(targets.start, target)
                self._in_numpy.append((exchange, *spans))
            else:
                self._compiled.append(compiled[id(exchange)])
                self._kernel_sources += sources
                self._kernel_targets += targets

    def run(
        self, sources: list[Array], targets: list[Array], weights: Weights | None = None
    ) -> None:
        """Arrays are listed exchange by exchange. Weights go with the sources of each mean."""
        if self._in_numpy:
            for exchange, its_sources, its_targets in self._in_numpy:
                numpy_fold.run_exchange(
                    exchange, sources[its_sources], targets[its_targets], weights
                )
            if not self._compiled:
                return
            sources = [sources[i] for i in self._kernel_sources]
            targets = [targets[i] for i in self._kernel_targets]
        factors, total = (weights.factors, weights.total) if weights else ((), 1.0)
        kernel.run(self._compiled, sources, targets, factors, total)


@functools.lru_cache(maxsize=256)
def whole_arrays(
    dtype: DType, shape: Shape, op: ReduceOp | None, count: int, weighted: bool
) -> Program:
    """The reduction of `count` arrays of this shape into one, or with no `op`, a copy."""
    pieces = tuple(Piece(i, whole(shape)) for i in range(count))
    transfer = Transfer(pieces, pieces[:1])
    return Program([Exchange(dtype, op, (shape,) * count, (shape,), (transfer,))], weighted)


def _compile(exchange: Exchange, weighted: bool) -> Any:
    """The kernel's form of an exchange, or None if it has no such fold."""
    dtype, op, sources, targets, transfers, *_ = exchange
    if kernel is None or dtype.itemsize not in (1, 2, 4, 8, 16):
        return None
    fold = op and kernel_fold(dtype, op, weighted)
    if op and not fold:
        return None
    return kernel.Exchange(dtype.itemsize, fold, sources, targets, transfers)


def kernel_fold(dtype: DType, op: ReduceOp, weighted: bool) -> Any:
    """The kernel's element type and op for a reduction, or None if it has no such loop."""
    kind, name = kind_of(dtype), dtype.name
    if kind is Kind.COMPLEX and op is not ReduceOp.PROD:
        name = f"float{dtype.itemsize * 4}"  # sums and means treat both parts alike
    needs_big_integers = weighted and op is ReduceOp.MEAN and kind is Kind.INT
    if kernel is None or needs_big_integers or name not in kernel.Element.__members__:
        return None
    return kernel.Element[name], kernel.Op[op.value]


@functools.cache
def _say_once_that_it_is_slow() -> None:
    warnings.warn(
        "collectives was installed without its compiled kernel, so the host engine runs on NumPy: "
        "the same bits, but slower. Reinstall it with a C++17 compiler to get the kernel.",
        RuntimeWarning,
        stacklevel=2,
    )
