"""`Dispatcher`: checks the arguments of each operation, and hands it to the planner."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Literal, Unpack, overload

from collectives.core.annotations import Op, Options, PaddedOptions, Route, T
from collectives.core.dtypes import Array
from collectives.core.errors import ArgumentError
from collectives.core.operations import OPERATIONS
from collectives.core.request import parse_list
from collectives.core.specs import Tree
from collectives.lists.protocol import CollectiveOps
from collectives.runtime.runner import entry_point

if TYPE_CHECKING:
    from collectives.lists.planner import ListPlanner
    from collectives.runtime.plan import Explanation


class Dispatcher(CollectiveOps):
    """The operations of `CollectiveOps`, each run by the best of the named `engines` that takes it.

    `collectives.dispatch` has every engine, and `collectives.emulated` only `host`.
    """

    def __init__(self, engines: Iterable[str] | None = None) -> None:
        self._engines = None if engines is None else tuple(parse_list(engines, "engines"))
        if self._engines == () or not all(isinstance(name, str) for name in self._engines or ()):
            raise ArgumentError(f"engines must name at least one engine, but is {engines!r}.")

    @cached_property
    def _planner(self) -> "ListPlanner":
        # Imported by the first call, which keeps importing the library quick.
        from collectives.lists.planner import ListPlanner

        return ListPlanner(self._engines)

    @cached_property
    def _call(self) -> Callable[..., list[Tree]]:
        return self._planner.entry

    def __repr__(self) -> str:
        return f"Dispatcher(engines={self._engines and list(self._engines)})"

    def __reduce__(self) -> tuple[type["Dispatcher"], tuple[object]]:
        return Dispatcher, (self._engines,)

    def explain(self, operation: str, /, *args: object, **kwargs: object) -> "Explanation":
        """How a call with these arguments would run, and why. It checks them, and runs nothing.

        >>> print(dispatch.explain("all_reduce", [torch.ones(2), np.ones(2, "f4")], op="mean"))
        all_reduce: emulated, on the host engine: the members mix torch and numpy
          1. all_reduce (host): mean float32[2] on torch:cpu, numpy
        """
        if not isinstance(operation, str) or operation not in OPERATIONS:
            raise ArgumentError(f"explain: {operation!r} is none of {', '.join(OPERATIONS)}.")
        dry = Dispatcher.__new__(Dispatcher)
        dry._call = partial(self._planner.call, None, explain=True)
        explanation: Explanation = getattr(dry, operation)(*args, **kwargs)
        return explanation

    @entry_point
    def all_reduce(
        self,
        tensors: Sequence[T],
        op: Op = "sum",
        *,
        weights: object = None,
        deterministic: bool = False,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
    ) -> list[T]:
        return self._call(
            "all_reduce",
            tensors,
            out,
            op=op,
            weights=weights,
            deterministic=deterministic,
            dtype=dtype,
            route=route,
        )

    @entry_point
    def reduce(
        self,
        tensors: Sequence[T],
        op: Op = "sum",
        *,
        root: int = 0,
        weights: object = None,
        deterministic: bool = False,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
    ) -> T:
        return self._call(  # type: ignore[return-value]  # the root's, in no list
            "reduce",
            tensors,
            out,
            op=op,
            weights=weights,
            deterministic=deterministic,
            root=root,
            dtype=dtype,
            route=route,
        )

    @entry_point
    def reduce_scatter(
        self,
        tensors: Sequence[T],
        dim: int = 0,
        op: Op = "sum",
        *,
        sizes: object = None,
        weights: object = None,
        deterministic: bool = False,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
    ) -> list[T]:
        return self._call(
            "reduce_scatter",
            tensors,
            out,
            op=op,
            weights=weights,
            deterministic=deterministic,
            split_dim=dim,
            sizes=sizes,
            dtype=dtype,
            route=route,
        )

    @overload
    def all_gather(
        self,
        tensors: Sequence[complex],
        dim: int = ...,
        *,
        stack: bool = ...,
        pad: Tree = ...,
        **kw: Unpack[Options],
    ) -> list[Array]: ...
    @overload
    def all_gather(
        self,
        tensors: Sequence[T],
        dim: int = ...,
        *,
        stack: bool = ...,
        pad: Tree = ...,
        **kw: Unpack[Options],
    ) -> list[T]: ...
    @entry_point
    def all_gather(
        self,
        tensors: Sequence[Tree],
        dim: int = 0,
        *,
        stack: bool = False,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
        pad: Tree = None,
    ) -> list[Tree]:
        return self._call(
            "all_gather",
            tensors,
            out,
            concat_dim=dim,
            stack=stack,
            dtype=dtype,
            route=route,
            pad=pad,
        )

    @overload
    def gather(
        self, tensors: Sequence[complex], dim: int = ..., **kw: Unpack[PaddedOptions]
    ) -> Array: ...
    @overload
    def gather(self, tensors: Sequence[T], dim: int = ..., **kw: Unpack[PaddedOptions]) -> T: ...
    @entry_point
    def gather(
        self,
        tensors: Sequence[Tree],
        dim: int = 0,
        *,
        root: int = 0,
        stack: bool = False,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
        pad: Tree = None,
    ) -> Tree:
        return self._call(
            "gather",
            tensors,
            out,
            concat_dim=dim,
            root=root,
            stack=stack,
            dtype=dtype,
            route=route,
            pad=pad,
        )

    @entry_point
    def all_to_all(
        self,
        tensors: Sequence[T],
        split_dim: int = 0,
        concat_dim: int = 0,
        *,
        sizes: object = None,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
    ) -> list[T]:
        return self._call(
            "all_to_all",
            tensors,
            out,
            split_dim=split_dim,
            concat_dim=concat_dim,
            size_table=sizes,
            dtype=dtype,
            route=route,
        )

    @entry_point
    def broadcast(
        self,
        tensor: Tree,
        devices: Sequence[object],
        *,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
    ) -> list[Tree]:
        return self._call("broadcast", [tensor], out, devices=devices, dtype=dtype, route=route)

    @entry_point
    def scatter(
        self,
        tensor: Tree,
        devices: Sequence[object],
        dim: int = 0,
        *,
        sizes: object = None,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
    ) -> list[Tree]:
        return self._call(
            "scatter",
            [tensor],
            out,
            devices=devices,
            split_dim=dim,
            sizes=sizes,
            dtype=dtype,
            route=route,
        )

    @overload
    def shift(
        self,
        tensors: Sequence[T],
        offset: int = ...,
        *,
        wrap: Literal[True] = ...,
        **kw: Unpack[Options],
    ) -> list[T]: ...
    @overload
    def shift(
        self,
        tensors: Sequence[T],
        offset: int = ...,
        *,
        wrap: bool,
        fill: complex,
        **kw: Unpack[Options],
    ) -> list[T]: ...
    @overload
    def shift(
        self, tensors: Sequence[T], offset: int = ..., *, wrap: bool, **kw: Unpack[Options]
    ) -> list[T | None]: ...
    @entry_point
    def shift(
        self,
        tensors: Sequence[Tree],
        offset: int = 1,
        *,
        wrap: bool = True,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
        fill: complex | None = None,
    ) -> list[Tree]:
        """Give member `i` of `tensors` the value of member `i - offset`. All have one shape.

        With `wrap` the members form a ring. Without it, one that has no sender gets None; or with
        a `fill`, a value like its own with that number in every element.
        See `CollectiveOps` for `out`, `dtype` and `route`.

        >>> dispatch.shift([np.array([1]), np.array([2]), np.array([3])], wrap=False, fill=0)
        [array([0]), array([1]), array([2])]
        """
        if fill is not None:
            from collectives.lists.planner import listed_members  # slow to import, as is the next
            from collectives.runtime.fill import ring_with_fill

            tensors, wrap = ring_with_fill(listed_members(tensors), offset, wrap, fill, dtype), True
        return self._call("shift", tensors, out, offset=offset, wrap=wrap, dtype=dtype, route=route)


_PAD = """A member that is None, or has no elements, adds nothing. With `pad`, the other dims are
        filled at their ends with that number, up to the longest; it may be a tree of numbers.
        See `CollectiveOps`"""
for _name in OPERATIONS.keys() - {"shift"}:
    getattr(Dispatcher, _name).__doc__ = getattr(CollectiveOps, _name).__doc__
for _method in Dispatcher.all_gather, Dispatcher.gather:
    _method.__doc__ = str(_method.__doc__).replace("See `CollectiveOps`", _PAD, 1)

dispatch = Dispatcher()
emulated = Dispatcher(engines=["host"])
