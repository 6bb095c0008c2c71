"""The collectives on whole values, which need not look alike from rank to rank."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from collectives.core.annotations import T
from collectives.core.dtypes import Array
from collectives.core.errors import ArgumentError
from collectives.core.request import parse_int
from collectives.core.specs import SENDER, Device, Tree
from collectives.groups.communicator import Communicator
from collectives.runtime.invocation import parse_landing
from collectives.runtime.runner import traceable

if TYPE_CHECKING:
    from collectives.groups.encoding import Codec


class ObjectOperations:
    """Each value is encoded as bytes, which travel in an ordinary collective."""

    _communicator: Communicator
    _call: Callable[..., Tree]

    @cached_property
    def _codec(self) -> "Codec":
        from collectives.groups.encoding import Codec

        return Codec(self._communicator)

    def _encoded(
        self, values: Callable[[], Sequence[Tree]], device: object
    ) -> tuple[list[Array], Device]:
        try:
            return list(map(self._codec.encode, values())), parse_landing(device) or SENDER
        except Exception as error:
            self._communicator.fail_call(error)

    @traceable
    def all_gather_object(self, x: T, *, device: object = "sender") -> list[T]:
        """Return a list of all ranks' `x`, in rank order, on every rank.

        `x` is anything that `broadcast` carries. Nothing is pickled. Tensors land on `device`; by
        default in their sender's framework and kind of device.

        >>> collectives.launch(lambda w: w.all_gather_object({"seen": ["cat"] * w.rank}), 2)[0]
        [{'seen': []}, {'seen': ['cat']}]
        """
        (own,), onto = self._encoded(lambda: [x], device)
        joined = self._call("all_gather", own, None, False, objects=True)
        return self._codec.decode(joined, range(self._communicator.link.size), onto)

    @traceable
    def gather_object(self, x: T, root: int = 0, *, device: object = "sender") -> list[T] | None:
        """Return a list of all ranks' `x` on `root`. The others get None.

        `x` and `device` are as in `all_gather_object`.

        >>> collectives.launch(lambda world: world.gather_object("ab"[: world.rank] or None), 3)
        [[None, 'a', 'ab'], None, None]
        """
        (own,), onto = self._encoded(lambda: [x], device)
        joined = self._call("gather", own, None, False, root=root, objects=True)
        senders = range(self._communicator.link.size)
        return None if joined is None else self._codec.decode(joined, senders, onto)

    @traceable
    def scatter_object(
        self, values: Sequence[Tree] | None = None, root: int = 0, *, device: object = "sender"
    ) -> Tree:
        """Return this rank's entry of the `values` of `root`, which has one for each rank.

        The other ranks' `values` are ignored. Entries and `device` are as in `all_gather_object`.

        >>> deal = lambda world: world.scatter_object(["a", [1, 2]] if world.is_main else None)
        >>> collectives.launch(deal, 2)
        ['a', [1, 2]]
        """
        link = self._communicator.link

        def entries() -> Sequence[Tree]:
            if parse_int(root, "root") != link.rank:
                return ()
            if not isinstance(values, list | tuple) or len(values) != link.size:
                what = f"{len(values)} entries" if isinstance(values, list | tuple) else "no list"
                raise ArgumentError(
                    f"the root gave {what}. Pass a list with a value for each of {link.size} ranks."
                )
            return values

        parts, onto = self._encoded(entries, device)
        x, sizes = (np.concatenate(parts), list(map(len, parts))) if parts else (None, None)
        own = self._call(
            "scatter", x, None, False, root=root, sizes=sizes, device="numpy", objects=True
        )
        return self._codec.decode(own, range(root, root + 1), onto)[0]
