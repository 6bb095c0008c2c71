"""The collective operations as one rank calls them. `Group` adds who the ranks are."""

from collections.abc import Callable
from functools import partial
from typing import Any

from collectives.core.dtypes import as_dtype
from collectives.core.errors import ArgumentError
from collectives.core.reductions import ReduceOp
from collectives.core.request import Request, parse_int, parse_reduction, parse_route, parse_sizes
from collectives.core.specs import Device
from collectives.groups.handshake.offers import CallOptions
from collectives.groups.session import Session
from collectives.groups.snapshots import terms_now, with_containers_now
from collectives.plugins.devices import parse_device
from collectives.runtime.entry import entry_point


class Operations:
    """Each takes this rank's tensor, tree or Python number, and means what it does on a list.

    All take `out`, `dtype` and `route` as the list operations do. With `async_op=True` they return
    a `concurrent.futures.Future` at once; leave the tensors alone until it is done.
    """

    _session: Session

    def _call(
        self, name: str, terms: Callable[[], CallOptions], x: Any, out: Any, async_op: bool
    ) -> Any:
        session = self._session
        if async_op:
            run = partial(session.run, terms_now(terms), blocking=False)
            return session.lane.submit(name, with_containers_now(run, x, out))
        return session.lane.run(session.run, terms, x, out, True)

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

        def terms() -> CallOptions:
            request = parse_reduction("all_reduce", op, weight, deterministic, dtype, route)
            return CallOptions(request, weight, _grad(grad))

        return self._call("all_reduce", terms, x, out, async_op)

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

        def terms() -> CallOptions:
            request = parse_reduction("reduce", op, weight, deterministic, dtype, route)
            return CallOptions(request._replace(root=parse_int(root, "root")), weight)

        return self._call("reduce", terms, x, out, async_op)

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

        def terms() -> CallOptions:
            request = parse_reduction("reduce_scatter", op, weight, deterministic, dtype, route)
            request = request._replace(split_dim=parse_int(dim, "dim"), sizes=_row(sizes))
            return CallOptions(request, weight)

        return self._call("reduce_scatter", terms, x, out, async_op)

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

        def terms() -> CallOptions:
            request = _move("all_gather", dtype, route, bool(stack), concat_dim=dim)
            return CallOptions(request, None, _grad(grad), None, bool(return_sizes))

        return self._call("all_gather", terms, x, out, async_op)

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

        def terms() -> CallOptions:
            return CallOptions(
                _move("gather", dtype, route, bool(stack), concat_dim=dim, root=root)
            )

        return self._call("gather", terms, x, out, async_op)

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

        def terms() -> CallOptions:
            dims = {"split_dim": split_dim, "concat_dim": concat_dim}
            request = _move("all_to_all", dtype, route, False, sizes, **dims)
            return CallOptions(request, return_sizes=bool(return_sizes))

        return self._call("all_to_all", terms, x, out, async_op)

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

        def terms() -> CallOptions:
            return CallOptions(
                _move("broadcast", dtype, route, root=root), device=optional_device(device)
            )

        return self._call("broadcast", terms, x, out, async_op)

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

        def terms() -> CallOptions:
            request = _move("scatter", dtype, route, False, sizes, split_dim=dim, root=root)
            return CallOptions(request, device=optional_device(device))

        return self._call("scatter", terms, x, out, async_op)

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

        def terms() -> CallOptions:
            return CallOptions(
                _move("shift", dtype, route, offset=offset)._replace(wrap=bool(wrap))
            )

        return self._call("shift", terms, x, out, async_op)


def optional_device(device: Any) -> Device | None:
    return None if device is None else parse_device(device)


def _grad(grad: object) -> str:
    if isinstance(grad, str) and grad in ("sum", "replicated"):
        return grad
    raise ArgumentError(f"grad is {grad!r}, but must be 'sum' or 'replicated'.")


def _move(
    operation: str, dtype: Any, route: str, stack: bool = False, sizes: Any = None, **ints: Any
) -> Request:
    for name, value in ints.items():
        if type(value) is not int:
            one_dim = name.endswith("_dim") and operation != "all_to_all"
            ints[name] = parse_int(value, "dim" if one_dim else name)
    dtype = None if dtype is None else as_dtype(dtype)
    return Request(operation, dtype, parse_route(route), stack=stack, sizes=_row(sizes), **ints)


def _row(sizes: Any) -> Any:
    return None if sizes is None else (parse_sizes(sizes),)
