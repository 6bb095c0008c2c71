"""The collective operations as one rank calls them. `Group` adds who the ranks are."""

from collections.abc import Callable
from functools import partial
from typing import Any

from collectives.core.reductions import ReduceOp
from collectives.core.request import parse_size_row
from collectives.core.specs import Tree
from collectives.groups.communicator import Communicator
from collectives.groups.snapshots import Snapshot
from collectives.plugins.devices import parse_device
from collectives.runtime.invocation import CallOptions, parse_options
from collectives.runtime.runner import entry_point


class Operations:
    """Each takes this rank's tensor, tree or Python number, and means what it does on a list.

    All take `out`, `dtype` and `route` as the list operations do. With `async_op=True` they return
    a `concurrent.futures.Future` at once; leave the tensors alone until it is done.
    """

    _communicator: Communicator

    def _call(
        self, name: str, parse: Callable[[], CallOptions], x: Tree, out: Tree, async_op: bool
    ) -> Tree:
        queue, call = self._communicator.queues.collectives, self._communicator.call_in_turn
        if not async_op:
            return queue.run(call, parse, x, out, True)
        held = Snapshot(x, out)
        parse = held.parsed(parse)
        return queue.submit(name, lambda: held.finish(call(parse, held.x, held.out, False)))

    @entry_point
    def all_reduce(
        self,
        x: Any,
        op: ReduceOp | str = "sum",
        *,
        weight: Any = None,
        deterministic: bool = False,
        grad: str = "sum",
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """The fold of all ranks' `x`, with the same bits on each. `weight` goes with a mean.

        `grad="replicated"` is for ranks that all compute the same loss from the result.

        >>> collectives.launch(lambda world: world.all_reduce(world.rank + 1), 3)
        [6, 6, 6]
        """

        parse = partial(parse_options, "all_reduce", dtype, route, op, weight, deterministic, grad)
        return self._call("all_reduce", parse, x, out, async_op)

    @entry_point
    def reduce(
        self,
        x: Any,
        op: ReduceOp | str = "sum",
        *,
        root: int = 0,
        weight: Any = None,
        deterministic: bool = False,
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """The fold of all ranks' `x` on `root`, and None on the others, which ignore `out`."""

        parse = partial(parse_options, "reduce", dtype, route, op, weight, deterministic, root=root)
        return self._call("reduce", parse, x, out, async_op)

    @entry_point
    def reduce_scatter(
        self,
        x: Any,
        dim: int = 0,
        op: ReduceOp | str = "sum",
        *,
        sizes: Any = None,
        weight: Any = None,
        deterministic: bool = False,
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """This rank's share, along `dim`, of the fold of all ranks' `x`."""

        def parse() -> CallOptions:
            row = parse_size_row(sizes)
            return parse_options(
                "reduce_scatter", dtype, route, op, weight, deterministic, split_dim=dim, sizes=row
            )

        return self._call("reduce_scatter", parse, x, out, async_op)

    @entry_point
    def all_gather(
        self,
        x: Any,
        dim: int = 0,
        *,
        stack: bool = False,
        return_sizes: bool = False,
        grad: str = "sum",
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """All ranks' `x` joined along `dim`, where their lengths may differ.

        `return_sizes` adds a list of those lengths; for a tree, a tree of such lists.

        >>> gather = lambda world: world.all_gather(np.arange(world.rank + 1), return_sizes=True)
        >>> collectives.launch(gather, 2)[0]
        (array([0, 0, 1]), [1, 2])
        """

        def parse() -> CallOptions:
            options = parse_options(
                "all_gather", dtype, route, grad=grad, concat_dim=dim, stack=bool(stack)
            )
            return options._replace(return_sizes=True) if return_sizes else options

        return self._call("all_gather", parse, x, out, async_op)

    @entry_point
    def gather(
        self,
        x: Any,
        dim: int = 0,
        *,
        root: int = 0,
        stack: bool = False,
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """All ranks' `x` joined along `dim` on `root`, and None on the others."""

        parse = partial(
            parse_options, "gather", dtype, route, concat_dim=dim, root=root, stack=bool(stack)
        )
        return self._call("gather", parse, x, out, async_op)

    @entry_point
    def all_to_all(
        self,
        x: Any,
        split_dim: int = 0,
        concat_dim: int = 0,
        *,
        sizes: Any = None,
        return_sizes: bool = False,
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """Cut `x` along `split_dim`, with `sizes[j]` for rank `j`, and join the pieces that come.

        `return_sizes` adds the length of each along `concat_dim`, as in `all_gather`.
        """

        def parse() -> CallOptions:
            row = parse_size_row(sizes)
            options = parse_options(
                "all_to_all", dtype, route, split_dim=split_dim, concat_dim=concat_dim, sizes=row
            )
            return options._replace(return_sizes=True) if return_sizes else options

        return self._call("all_to_all", parse, x, out, async_op)

    @entry_point
    def broadcast(
        self,
        x: Any = None,
        root: int = 0,
        *,
        device: Any = None,
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """The `x` of `root`. On other ranks `x` may be None, or only says where the value lands.

        >>> collectives.launch(lambda w: w.broadcast({"step": 7} if w.is_main else None), 2)
        [{'step': 7}, {'step': 7}]
        """

        def parse() -> CallOptions:
            return _onto(device, parse_options("broadcast", dtype, route, root=root))

        return self._call("broadcast", parse, x, out, async_op)

    @entry_point
    def scatter(
        self,
        x: Any = None,
        dim: int = 0,
        *,
        root: int = 0,
        sizes: Any = None,
        device: Any = None,
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """This rank's share, along `dim`, of the `x` of `root`. Only `root` needs `sizes`."""

        def parse() -> CallOptions:
            row = parse_size_row(sizes)
            return _onto(
                device, parse_options("scatter", dtype, route, split_dim=dim, root=root, sizes=row)
            )

        return self._call("scatter", parse, x, out, async_op)

    @entry_point
    def shift(
        self,
        x: Any,
        offset: int = 1,
        *,
        wrap: bool = True,
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """The `x` of rank `rank - offset`. Without `wrap`, None where there is no such rank."""

        parse = partial(parse_options, "shift", dtype, route, offset=offset, wrap=bool(wrap))
        return self._call("shift", parse, x, out, async_op)


def _onto(device: object, options: CallOptions) -> CallOptions:
    return options if device is None else options._replace(device=parse_device(device))


class Explaining(Operations):
    """The same operations, which stop once their plan is bound, and return its explanation."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator

    def _call(
        self, name: str, parse: Callable[[], CallOptions], x: Tree, out: Tree, async_op: bool
    ) -> Tree:
        def explained() -> CallOptions:
            return parse()._replace(explain=True)

        queue, call = self._communicator.queues.collectives, self._communicator.call_in_turn
        return queue.run(call, explained, x, out, not async_op)
