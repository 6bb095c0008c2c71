"""The collective operations as one rank calls them. `Group` adds who the ranks are."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, Unpack, overload

from collectives.core.annotations import Grad, Op, Options, PaddedOptions, Route, T
from collectives.core.dtypes import Array
from collectives.core.specs import Tree
from collectives.groups.communicator import Communicator
from collectives.groups.filling import shift_with_fill
from collectives.plugins.backend import Backend
from collectives.runtime.invocation import CallOptions, parse_options
from collectives.runtime.runner import traceable

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Sent = TypeVar("Sent", default=Tree)  # the default is for a rank that passes None
    Yes: TypeAlias = Literal[True]
    No: TypeAlias = Literal[False]

    class _Fold(Options, total=False):
        weight: object
        deterministic: bool

    class _Split(Options, total=False):
        sizes: object

    class _AllReduce(_Fold, total=False):
        grad: Grad

    class _Reduce(_Fold, total=False):
        root: int

    class _ReduceScatter(_Fold, _Split): ...

    class _AllGather(Options, total=False):
        stack: bool
        pad: Tree
        grad: Grad

    class _Scatter(_Split, total=False):
        root: int


class Operations:
    """The nine collectives. The last overload of each is for flags known only at run time.

    Its `x` is typed as in the others, or mypy would find a call on a NumPy array ambiguous.
    """

    _communicator: Communicator
    _call: Callable[..., Tree]
    """`(operation, x, out, async_op, **arguments)`; see `Communicator.entry`."""

    @overload
    def all_reduce(
        self, x: T, op: Op = ..., *, async_op: No = ..., **kw: Unpack[_AllReduce]
    ) -> T: ...
    @overload
    def all_reduce(
        self, x: T, op: Op = ..., *, async_op: Yes, **kw: Unpack[_AllReduce]
    ) -> Future[T]: ...
    @overload
    def all_reduce(
        self, x: T, op: Op = ..., *, async_op: bool = ..., **kw: Unpack[_AllReduce]
    ) -> Any: ...
    @traceable
    def all_reduce(
        self,
        x: Tree,
        op: Op = "sum",
        *,
        weight: object = None,
        deterministic: bool = False,
        grad: Grad = "sum",
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
        async_op: bool = False,
    ) -> object:
        """Reduce `x` elementwise across ranks with `op`. Every rank gets the same bits.

        All ranks pass one shape, which the result has too.
        See `Group` for `weight`, `deterministic`, `grad`, `out`, `dtype`, `route` and `async_op`.

        >>> collectives.launch(lambda world: world.all_reduce(world.rank + 1), 3)
        [6, 6, 6]
        """
        return self._call(
            "all_reduce",
            x,
            out,
            async_op,
            op=op,
            weights=weight,
            deterministic=deterministic,
            grad=grad,
            dtype=dtype,
            route=route,
        )

    @overload
    def reduce(
        self, x: T, op: Op = ..., *, async_op: No = ..., **kw: Unpack[_Reduce]
    ) -> T | None: ...
    @overload
    def reduce(
        self, x: T, op: Op = ..., *, async_op: Yes, **kw: Unpack[_Reduce]
    ) -> Future[T | None]: ...
    @overload
    def reduce(self, x: T, op: Op = ..., *, async_op: bool = ..., **kw: Unpack[_Reduce]) -> Any: ...
    @traceable
    def reduce(
        self,
        x: Tree,
        op: Op = "sum",
        *,
        root: int = 0,
        weight: object = None,
        deterministic: bool = False,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
        async_op: bool = False,
    ) -> object:
        """Reduce `x` elementwise across ranks with `op`, and return the result on `root`.

        All ranks pass one shape, which the result has too. The others get None, and ignore `out`.
        See `Group` for `weight`, `deterministic`, `out`, `dtype`, `route` and `async_op`.

        >>> collectives.launch(lambda world: world.reduce(world.rank, "max", root=1), 3)
        [None, 2, None]
        """
        return self._call(
            "reduce",
            x,
            out,
            async_op,
            op=op,
            weights=weight,
            deterministic=deterministic,
            root=root,
            dtype=dtype,
            route=route,
        )

    @overload
    def reduce_scatter(
        self,
        x: T,
        dim: int = ...,
        op: Op = ...,
        *,
        async_op: No = ...,
        **kw: Unpack[_ReduceScatter],
    ) -> T: ...
    @overload
    def reduce_scatter(
        self, x: T, dim: int = ..., op: Op = ..., *, async_op: Yes, **kw: Unpack[_ReduceScatter]
    ) -> Future[T]: ...
    @overload
    def reduce_scatter(
        self,
        x: T,
        dim: int = ...,
        op: Op = ...,
        *,
        async_op: bool = ...,
        **kw: Unpack[_ReduceScatter],
    ) -> Any: ...
    @traceable
    def reduce_scatter(
        self,
        x: Tree,
        dim: int = 0,
        op: Op = "sum",
        *,
        sizes: object = None,
        weight: object = None,
        deterministic: bool = False,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
        async_op: bool = False,
    ) -> object:
        """Reduce `x` across ranks with `op`, split the result along `dim`, and return one part.

        All ranks pass one shape. Rank `i`'s part has that shape, with length `sizes[i]` along
        `dim`. By default the first ranks get one more, if the split is uneven.
        See `Group` for `weight`, `deterministic`, `out`, `dtype`, `route` and `async_op`.

        >>> collectives.launch(lambda world: world.reduce_scatter(np.arange(4)), 2)
        [array([0, 2]), array([4, 6])]
        """
        return self._call(
            "reduce_scatter",
            x,
            out,
            async_op,
            op=op,
            weights=weight,
            deterministic=deterministic,
            split_dim=dim,
            sizes=sizes,
            dtype=dtype,
            route=route,
        )

    @overload
    def all_gather(
        self, x: complex, dim: int = ..., *, async_op: No = ..., **kw: Unpack[_AllGather]
    ) -> Array: ...
    @overload
    def all_gather(
        self, x: complex, dim: int = ..., *, async_op: Yes, **kw: Unpack[_AllGather]
    ) -> Future[Array]: ...
    @overload
    def all_gather(
        self,
        x: T,
        dim: int = ...,
        *,
        return_sizes: No = ...,
        async_op: No = ...,
        **kw: Unpack[_AllGather],
    ) -> T: ...
    @overload
    def all_gather(
        self,
        x: T,
        dim: int = ...,
        *,
        return_sizes: No = ...,
        async_op: Yes,
        **kw: Unpack[_AllGather],
    ) -> Future[T]: ...
    @overload
    def all_gather(
        self,
        x: T,
        dim: int = ...,
        *,
        return_sizes: Yes,
        async_op: No = ...,
        **kw: Unpack[_AllGather],
    ) -> tuple[T, Tree]: ...
    @overload
    def all_gather(
        self, x: T, dim: int = ..., *, return_sizes: Yes, async_op: Yes, **kw: Unpack[_AllGather]
    ) -> Future[tuple[T, Tree]]: ...
    @overload
    def all_gather(
        self,
        x: T,
        dim: int = ...,
        *,
        return_sizes: bool = ...,
        async_op: bool = ...,
        **kw: Unpack[_AllGather],
    ) -> Any: ...
    @traceable
    def all_gather(
        self,
        x: Tree,
        dim: int = 0,
        *,
        stack: bool = False,
        return_sizes: bool = False,
        grad: Grad = "sum",
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
        async_op: bool = False,
        pad: Tree = None,
    ) -> object:
        """Concatenate all ranks' `x` along `dim`, in rank order, and return that on every rank.

        Their lengths along `dim` may differ, and add up; their other dims match. With `stack`, they
        have one shape, and the result has a new dim at `dim`, with an entry for each rank.
        With `pad`, the other dims are filled at their ends with that number, up to the longest; for
        a tree, it may be a tree of numbers. An idle rank passes None, or a tensor with no elements.
        `return_sizes` adds a list of the lengths; for a tree, a tree of such lists.
        See `Group` for `grad`, `out`, `dtype`, `route` and `async_op`.

        >>> gather = lambda world: world.all_gather(np.arange(world.rank + 1), return_sizes=True)
        >>> collectives.launch(gather, 2)[0]
        (array([0, 0, 1]), [1, 2])
        """
        return self._call(
            "all_gather",
            x,
            out,
            async_op,
            concat_dim=dim,
            stack=stack,
            pad=pad,
            return_sizes=return_sizes,
            grad=grad,
            dtype=dtype,
            route=route,
        )

    @overload
    def gather(
        self, x: complex, dim: int = ..., *, async_op: No = ..., **kw: Unpack[PaddedOptions]
    ) -> Array | None: ...
    @overload
    def gather(
        self, x: complex, dim: int = ..., *, async_op: Yes, **kw: Unpack[PaddedOptions]
    ) -> Future[Array | None]: ...
    @overload
    def gather(
        self, x: T, dim: int = ..., *, async_op: No = ..., **kw: Unpack[PaddedOptions]
    ) -> T | None: ...
    @overload
    def gather(
        self, x: T, dim: int = ..., *, async_op: Yes, **kw: Unpack[PaddedOptions]
    ) -> Future[T | None]: ...
    @overload
    def gather(
        self, x: T, dim: int = ..., *, async_op: bool = ..., **kw: Unpack[PaddedOptions]
    ) -> Any: ...
    @traceable
    def gather(
        self,
        x: Tree,
        dim: int = 0,
        *,
        root: int = 0,
        stack: bool = False,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
        async_op: bool = False,
        pad: Tree = None,
    ) -> object:
        """Concatenate all ranks' `x` along `dim`, and return that on `root`. The others get None.

        Their lengths along `dim` may differ, and add up; their other dims match. With `stack`, they
        have one shape, and the result has a new dim at `dim`, with an entry for each rank.
        `pad` and idle ranks are as in `all_gather`.
        See `Group` for `out`, `dtype`, `route` and `async_op`.

        >>> collectives.launch(lambda world: world.gather(world.rank, stack=True), 2)
        [array([0, 1]), None]
        """
        return self._call(
            "gather",
            x,
            out,
            async_op,
            concat_dim=dim,
            root=root,
            stack=stack,
            pad=pad,
            dtype=dtype,
            route=route,
        )

    @overload
    def all_to_all(
        self,
        x: T,
        split_dim: int = ...,
        concat_dim: int = ...,
        *,
        return_sizes: No = ...,
        async_op: No = ...,
        **kw: Unpack[_Split],
    ) -> T: ...
    @overload
    def all_to_all(
        self,
        x: T,
        split_dim: int = ...,
        concat_dim: int = ...,
        *,
        return_sizes: No = ...,
        async_op: Yes,
        **kw: Unpack[_Split],
    ) -> Future[T]: ...
    @overload
    def all_to_all(
        self,
        x: T,
        split_dim: int = ...,
        concat_dim: int = ...,
        *,
        return_sizes: Yes,
        async_op: No = ...,
        **kw: Unpack[_Split],
    ) -> tuple[T, Tree]: ...
    @overload
    def all_to_all(
        self,
        x: T,
        split_dim: int = ...,
        concat_dim: int = ...,
        *,
        return_sizes: Yes,
        async_op: Yes,
        **kw: Unpack[_Split],
    ) -> Future[tuple[T, Tree]]: ...
    @overload
    def all_to_all(
        self,
        x: T,
        split_dim: int = ...,
        concat_dim: int = ...,
        *,
        return_sizes: bool = ...,
        async_op: bool = ...,
        **kw: Unpack[_Split],
    ) -> Any: ...
    @traceable
    def all_to_all(
        self,
        x: Tree,
        split_dim: int = 0,
        concat_dim: int = 0,
        *,
        sizes: object = None,
        return_sizes: bool = False,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
        async_op: bool = False,
    ) -> object:
        """Split `x` along `split_dim`, send part `j` to rank `j`, and join the parts that arrive.

        `sizes[j]` is the length of this rank's part `j`; by default as in `reduce_scatter`. The
        parts are concatenated along `concat_dim`, so they must match in all other dims.
        `return_sizes` adds their lengths along `concat_dim`, as in `all_gather`.
        See `Group` for `out`, `dtype`, `route` and `async_op`.

        >>> collectives.launch(lambda world: world.all_to_all(np.arange(2) + 2 * world.rank), 2)
        [array([0, 2]), array([1, 3])]
        """
        return self._call(
            "all_to_all",
            x,
            out,
            async_op,
            split_dim=split_dim,
            concat_dim=concat_dim,
            sizes=sizes,
            return_sizes=return_sizes,
            dtype=dtype,
            route=route,
        )

    @overload
    def broadcast(
        self, x: Sent | None = ..., root: int = ..., *, async_op: No = ..., **kw: Unpack[Options]
    ) -> Sent: ...
    @overload
    def broadcast(
        self, x: Sent | None = ..., root: int = ..., *, async_op: Yes, **kw: Unpack[Options]
    ) -> Future[Sent]: ...
    @overload
    def broadcast(
        self,
        x: Sent | None = ...,
        root: int = ...,
        *,
        device: object,
        async_op: Yes,
        **kw: Unpack[Options],
    ) -> Future[Tree]: ...
    @overload
    def broadcast(
        self,
        x: Sent | None = ...,
        root: int = ...,
        *,
        device: object = ...,
        async_op: bool = ...,
        **kw: Unpack[Options],
    ) -> Any: ...
    @traceable
    def broadcast(
        self,
        x: Tree = None,
        root: int = 0,
        *,
        device: object = None,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
        async_op: bool = False,
    ) -> object:
        """Return a copy of the `x` of `root`, with its shape, on every rank.

        Other ranks may pass None. The value lands in `out`, else on `device`, else where this
        rank's `x` lives, else on the group's device. With `device="sender"`, each leaf lands in the
        root's framework and kind of device.
        See `Group` for `out`, `dtype`, `route` and `async_op`.

        >>> collectives.launch(lambda w: w.broadcast({"step": 7} if w.is_main else None), 2)
        [{'step': 7}, {'step': 7}]
        """
        return self._call(
            "broadcast", x, out, async_op, root=root, device=device, dtype=dtype, route=route
        )

    @overload
    def scatter(
        self, x: Sent | None = ..., dim: int = ..., *, async_op: No = ..., **kw: Unpack[_Scatter]
    ) -> Sent: ...
    @overload
    def scatter(
        self, x: Sent | None = ..., dim: int = ..., *, async_op: Yes, **kw: Unpack[_Scatter]
    ) -> Future[Sent]: ...
    @overload
    def scatter(
        self,
        x: Sent | None = ...,
        dim: int = ...,
        *,
        device: object,
        async_op: Yes,
        **kw: Unpack[_Scatter],
    ) -> Future[Tree]: ...
    @overload
    def scatter(
        self,
        x: Sent | None = ...,
        dim: int = ...,
        *,
        device: object = ...,
        async_op: bool = ...,
        **kw: Unpack[_Scatter],
    ) -> Any: ...
    @traceable
    def scatter(
        self,
        x: Tree = None,
        dim: int = 0,
        *,
        root: int = 0,
        sizes: object = None,
        device: object = None,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
        async_op: bool = False,
    ) -> object:
        """Split the `x` of `root` along `dim`, and return this rank's part.

        Rank `i`'s part has length `sizes[i]` along `dim`; by default as in `reduce_scatter`. Only
        `root` needs `x` and `sizes`, and `device` is as in `broadcast`. A list is read as a tree,
        so every tensor in it is split. To give each rank one entry, use `scatter_object`.
        See `Group` for `out`, `dtype`, `route` and `async_op`.

        >>> collectives.launch(lambda w: w.scatter(np.arange(3) if w.is_main else None), 2)
        [array([0, 1]), array([2])]
        """
        return self._call(
            "scatter",
            x,
            out,
            async_op,
            split_dim=dim,
            root=root,
            sizes=sizes,
            device=device,
            dtype=dtype,
            route=route,
        )

    @overload
    def shift(
        self, x: T, offset: int = ..., *, wrap: Yes = ..., async_op: No = ..., **kw: Unpack[Options]
    ) -> T: ...
    @overload
    def shift(
        self, x: T, offset: int = ..., *, wrap: Yes = ..., async_op: Yes, **kw: Unpack[Options]
    ) -> Future[T]: ...
    @overload
    def shift(
        self,
        x: T,
        offset: int = ...,
        *,
        wrap: bool,
        fill: complex,
        async_op: No = ...,
        **kw: Unpack[Options],
    ) -> T: ...
    @overload
    def shift(
        self, x: T, offset: int = ..., *, wrap: bool, async_op: No = ..., **kw: Unpack[Options]
    ) -> T | None: ...
    @overload
    def shift(
        self, x: T, offset: int = ..., *, wrap: bool, async_op: Yes, **kw: Unpack[Options]
    ) -> Future[T | None]: ...
    @overload
    def shift(
        self,
        x: T,
        offset: int = ...,
        *,
        wrap: bool = ...,
        async_op: bool = ...,
        fill: complex | None = ...,
        **kw: Unpack[Options],
    ) -> Any: ...
    @traceable
    def shift(
        self,
        x: Tree,
        offset: int = 1,
        *,
        wrap: bool = True,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
        async_op: bool = False,
        fill: complex | None = None,
    ) -> object:
        """Return the `x` of rank `rank - offset`. All ranks pass one shape.

        With `wrap` the ranks form a ring. Without it, one that has no sender gets None; or if
        all pass a `fill`, a value like its own `x` with that number in every element.
        See `Group` for `out`, `dtype`, `route` and `async_op`.

        >>> collectives.launch(lambda world: world.shift(world.rank, wrap=False), 3)
        [None, 0, 1]
        """
        if fill is not None:
            ring = partial(self._call, "shift", offset=offset, wrap=True, dtype=dtype, route=route)
            return shift_with_fill(
                self._communicator, ring, x, offset, wrap, fill, out, dtype, async_op
            )
        return self._call(
            "shift", x, out, async_op, offset=offset, wrap=wrap, dtype=dtype, route=route
        )

    def _trace(
        self,
        backend: Backend,
        method: Callable[..., T],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> T:
        """Call `method` from inside one of the backend's transformations."""
        return method(self, *args, **kwargs)


class Untraced(Operations):
    """The same operations, which take no tracer, and run at once even inside a transformation."""

    def __init__(self, communicator: Communicator, call: Callable[..., Tree]) -> None:
        self._communicator, self._call = communicator, call


class Explaining(Operations):
    """The same operations, which stop once their plan is bound, and return its explanation."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator, self._call = communicator, self._explain

    def _explain(
        self, operation: str, x: Tree, out: Tree, async_op: bool, **arguments: object
    ) -> Tree:
        def parse() -> CallOptions:
            return parse_options(operation, arguments)._replace(explain=True)

        return self._communicator.call("explain", parse, x, out, not async_op)
