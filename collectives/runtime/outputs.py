"""Tensors passed as `out`: checked before anything runs, and written safely whatever they alias."""

from collections.abc import Callable, Mapping, Sequence

from collectives.core.call import Call, row_of
from collectives.core.errors import (
    ArgumentError,
    CollectiveError,
    GradientError,
    MismatchError,
    add_context,
)
from collectives.core.specs import Tensor, TensorSpec
from collectives.plugins.backend import Backend
from collectives.plugins.registry import registry
from collectives.runtime.overlap import Region, overlapping, region_of


def check_out(backend: Backend, out: Tensor, target: TensorSpec) -> Region | None:
    """Refuse an `out` that cannot take this result, or give its region."""
    spec = registry.describe(out)
    if spec.needs_gradient:
        raise GradientError(
            "it needs a gradient, and out= does not support automatic differentiation. Use the "
            "returned value, or call under no_grad."
        )
    if spec[:3] != target[:3]:
        field = next(name for name in spec._fields if getattr(spec, name) != getattr(target, name))
        raise MismatchError(
            f"its {field} is {getattr(spec, field)}, but the result's is {getattr(target, field)}. "
            "Pass one that matches, or None to get a new one."
        )
    backend.check_writable(out)
    region = region_of(backend, out, spec)
    if region and region.overlaps_itself():
        raise ArgumentError("its elements overlap, as an expanded tensor's do. Pass a dense one.")
    return region


class Outputs:
    """An entry or None for each result of a call.

    `direct` has the entries that an engine may write as it goes. The results of the others are
    made in new memory, and `commit` copies them once every source has been read.
    """

    def __init__(
        self,
        backends: Mapping[str, Backend],
        call: Call,
        tensors: Sequence[Tensor],
        entries: Sequence[Tensor | None],
        name_of: Callable[[int], str],
    ) -> None:
        self._call, self._entries, self._name_of = call, entries, name_of
        targets = [spec for leaf in call.leaves for spec in leaf.targets]
        self._backends = [backends[spec.device.backend] for spec in targets]
        self._ties: list[tuple[int, int]] = []
        self.direct = list(entries)

        written: list[Region | None] = []
        try:
            for backend, entry, target in zip(self._backends, entries, targets):
                written.append(None if entry is None else check_out(backend, entry, target))
        except CollectiveError as error:
            add_context(error, name_of(len(written)))
            raise
        known = {id(entry): region for entry, region in zip(entries, written)}
        sources = (spec for leaf in call.leaves for spec in leaf.sources)
        read = [
            known.get(id(tensor)) or region_of(backends[spec.device.backend], tensor, spec)
            for tensor, spec in zip(tensors, sources)
        ]
        if targets:
            self._stage_overlaps(written, read)

    def _stage_overlaps(self, written: list[Region | None], read: list[Region | None]) -> None:
        row, receivers = row_of(self._call), self._call.receivers
        senders, endangered = len(self._call.leaves[0].sources), list(read)
        if row.combine == "fold" and not row.splits:  # each element is read before it is written
            owns = range(receivers[0], len(read), senders if row.rooted else 1)
            for region, own in zip(written, owns):
                if region == read[own]:
                    endangered[own] = None
        for i, j in overlapping(written + endangered, len(written)):
            if j >= len(written):
                self.direct[i] = None
                continue
            leaf, position = divmod(i, len(receivers))
            other_leaf, other_position = divmod(j, len(receivers))
            leaves = self._call.leaves
            alike = leaves[leaf].targets[position] == leaves[other_leaf].targets[other_position]
            if written[i] != written[j] or position != other_position or not alike:
                raise ArgumentError(
                    f"{self._name_of(i)} and {self._name_of(j)} share memory. Give each result "
                    "memory of its own."
                )
            # One tensor under two keys. Unless every member ties them, their results may differ.
            self.direct[i] = self.direct[j] = None
            first, second = (read[k * senders : (k + 1) * senders] for k in (leaf, other_leaf))
            if first != second:
                self._ties.append((i, j))
        if self._ties:
            self.direct = [None] * len(written)

    def commit(self, results: Sequence[Tensor]) -> list[Tensor]:
        for i, j in self._ties:
            first, second = (self._backends[k].to_host(results[k]).tobytes() for k in (i, j))
            if first != second:
                raise MismatchError(
                    f"{self._name_of(i)} and {self._name_of(j)} are one tensor, but their results "
                    "differ. Tie these leaves in every member, or in none."
                )
        final = []
        for backend, entry, result in zip(self._backends, self._entries, results):
            if entry is not None and entry is not result:
                backend.write(entry, result)
            final.append(result if entry is None else entry)
        return final
