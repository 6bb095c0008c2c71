"""Between a call's flat results and what the caller sees: a list, or one value, perhaps `out`."""

from collections.abc import Mapping, MutableMapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

from collectives.core.call import Call, row_of
from collectives.core.errors import ArgumentError, UnsupportedError
from collectives.core.numbers import NUMBER_DTYPES, PYTHON
from collectives.core.specs import Tensor

if TYPE_CHECKING:
    from collectives.runtime.trees import Forest


def assemble(call: Call, forest: "Forest | None", results: Sequence[Tensor]) -> Any:
    receivers = call.receivers
    if forest is not None:
        step = len(receivers)
        results = [forest.build(member, results[i::step]) for i, member in enumerate(receivers)]
    if row_of(call).rooted:
        return results[0]
    received = dict(zip(receivers, results))
    return [received.get(member) for member in range(call.members)]


class Destination:
    """The caller's `out`, as `entries`: a tensor or None for each result, leaf by leaf."""

    def __init__(self, call: Call, forest: "Forest | None", out: Any) -> None:
        self._call, self._forest, self._out = call, forest, out
        self._receivers, self._rooted = call.receivers, row_of(call).rooted
        if not self._rooted:
            _check_list(out, call.members)
        self._given = [out] if self._rooted else [out[member] for member in self._receivers]
        self.entries = list(self._given)
        if forest is not None:
            columns = (forest.entries(each, self._name(i)) for i, each in enumerate(self._given))
            self.entries = list(chain.from_iterable(zip(*columns)))
        step = len(self._receivers)
        self._complete = [
            all(entry is not None for entry in [given, *self.entries[position::step]])
            for position, given in enumerate(self._given)
        ]
        self._numbers: list[tuple[int, Any, Any]] = []
        if not NUMBER_DTYPES.keys().isdisjoint(map(type, self.entries)):
            self._set_numbers_aside()

    def _set_numbers_aside(self) -> None:
        step = len(self._receivers)
        first_in: dict[int, int] = {}
        for index, entry in enumerate(self.entries):
            target = self._call.leaves[index // step].targets[index % step]
            if type(entry) in NUMBER_DTYPES and target.device is PYTHON:
                container, key = self._place_of_number(index)
                first = first_in.setdefault(id(container), index)
                if first % step != index % step and container is not self._out:
                    raise ArgumentError(
                        f"{self.name_of(first)} and {self.name_of(index)} are in one "
                        f"{type(container).__name__}. Give each member's results their own."
                    )
                self._numbers.append((index, container, key))
                self.entries[index] = None

    def _name(self, position: int) -> str:
        return "out" if self._rooted else f"out[{self._receivers[position]}]"

    def name_of(self, index: int) -> str:
        leaf, position = divmod(index, len(self._receivers))
        return self._name(position) + (self._forest.path_text(leaf) if self._forest else "")

    def _place_of_number(self, index: int) -> tuple[Any, Any]:
        """A number cannot be written, so its container is: that container, and the key."""
        leaf, position = divmod(index, len(self._receivers))
        path = self._forest.paths[leaf] if self._forest else ()
        path = path if self._rooted else (self._receivers[position], *path)
        container = self._out
        for key in path[:-1]:
            if isinstance(container, tuple) and isinstance(key, str):
                container = getattr(container, key)
            else:  # what another kind of container hands out may be a copy
                container = container[key] if isinstance(container, Mapping | Sequence) else None
        if not isinstance(container, MutableMapping | list):
            raise UnsupportedError(
                f"{self.name_of(index)} is a Python number that no dict or list holds, so it "
                "cannot be written. Put None in its place."
            )
        return container, path[-1]

    def returned(self, results: Sequence[Tensor]) -> Any:
        """`out` itself if it held a place for everything, and otherwise a filled-in copy."""
        for index, container, key in self._numbers:
            container[key] = results[index]
        if all(self._complete):
            if self._rooted or (type(self._out) is list and len(self._given) == len(self._out)):
                return self._out
        assembled = assemble(self._call, self._forest, results)
        if self._forest is not None and not self._rooted:
            for member, given, complete in zip(self._receivers, self._given, self._complete):
                if complete:
                    assembled[member] = given
        return assembled


def _check_list(out: object, members: int) -> None:
    if not isinstance(out, list | tuple):
        raise UnsupportedError(
            f"out must be a list with an entry for each member, but is a {type(out).__name__}."
        )
    if len(out) != members:
        raise ArgumentError(f"out has {len(out)} entries for {members} members.")
