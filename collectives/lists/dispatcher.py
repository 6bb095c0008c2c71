"""`Dispatcher`: checks the arguments of each operation, and hands it to the pipeline."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from collectives.core.dtypes import as_dtype
from collectives.core.errors import ArgumentError, UnsupportedError
from collectives.core.operations import OPERATIONS
from collectives.core.reductions import ReduceOp
from collectives.core.request import (
    Request,
    Sizes,
    parse_int,
    parse_list,
    parse_reduction,
    parse_route,
    parse_size_table,
    parse_sizes,
)
from collectives.lists.protocol import CollectiveOps
from collectives.plugins.devices import parse_devices
from collectives.runtime.entry import entry_point

if TYPE_CHECKING:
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
    def _run(self) -> Callable[..., list[Any]]:
        # Imported by the first call, which keeps importing the library quick.
        from collectives.lists.planner import plan_call
        from collectives.runtime.pipeline import Pipeline

        return Pipeline(partial(plan_call, self._engines)).run

    def __repr__(self) -> str:
        return f"Dispatcher(engines={self._engines and list(self._engines)})"

    def __reduce__(self) -> tuple[type["Dispatcher"], tuple[object]]:
        return Dispatcher, (self._engines,)

    def explain(self, operation: str, /, *args: Any, **kwargs: Any) -> "Explanation":
        """How a call with these arguments would run, and why. It checks them, and runs nothing.

        >>> print(dispatch.explain("all_reduce", [torch.ones(2), np.ones(2, "f4")], op="mean"))
        all_reduce: emulated, on the host engine: the members mix torch and numpy
          1. all_reduce (host): mean float32[2] on torch:cpu, numpy
        """
        if not isinstance(operation, str) or operation not in OPERATIONS:
            raise ArgumentError(f"explain: {operation!r} is none of {', '.join(OPERATIONS)}.")
        dry = Dispatcher.__new__(Dispatcher)
        dry._run = partial(self._run, dry=True)
        explanation: Explanation = getattr(dry, operation)(*args, **kwargs)
        return explanation

    @entry_point
    def all_reduce(
        self,
        tensors: Sequence[Any],
        op: ReduceOp | str = "sum",
        *,
        weights: Any = None,
        deterministic: bool = False,
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
    ) -> list[Any]:
        request = parse_reduction("all_reduce", op, weights, deterministic, dtype, route)
        return self._run(request, _members(tensors), out, weights)

    @entry_point
    def reduce(
        self,
        tensors: Sequence[Any],
        op: ReduceOp | str = "sum",
        *,
        root: int = 0,
        weights: Any = None,
        deterministic: bool = False,
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
    ) -> Any:
        request = parse_reduction("reduce", op, weights, deterministic, dtype, route)
        request = request._replace(root=parse_int(root, "root"))
        return self._run(request, _members(tensors), out, weights)

    @entry_point
    def reduce_scatter(
        self,
        tensors: Sequence[Any],
        dim: int = 0,
        op: ReduceOp | str = "sum",
        *,
        sizes: Any = None,
        weights: Any = None,
        deterministic: bool = False,
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
    ) -> list[Any]:
        request = parse_reduction("reduce_scatter", op, weights, deterministic, dtype, route)
        request = request._replace(split_dim=parse_int(dim, "dim"), sizes=_one_row(sizes))
        return self._run(request, _members(tensors), out, weights)

    @entry_point
    def all_gather(
        self,
        tensors: Sequence[Any],
        dim: int = 0,
        *,
        stack: bool = False,
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
    ) -> list[Any]:
        request = _request(
            "all_gather", dtype, route, concat_dim=parse_int(dim, "dim"), stack=bool(stack)
        )
        return self._run(request, _members(tensors), out, None)

    @entry_point
    def gather(
        self,
        tensors: Sequence[Any],
        dim: int = 0,
        *,
        root: int = 0,
        stack: bool = False,
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
    ) -> Any:
        dim, root = parse_int(dim, "dim"), parse_int(root, "root")
        request = _request("gather", dtype, route, concat_dim=dim, root=root, stack=bool(stack))
        return self._run(request, _members(tensors), out, None)

    @entry_point
    def all_to_all(
        self,
        tensors: Sequence[Any],
        split_dim: int = 0,
        concat_dim: int = 0,
        *,
        sizes: Any = None,
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
    ) -> list[Any]:
        request = _request(
            "all_to_all",
            dtype,
            route,
            split_dim=parse_int(split_dim, "split_dim"),
            concat_dim=parse_int(concat_dim, "concat_dim"),
            sizes=None if sizes is None else parse_size_table(sizes),
        )
        return self._run(request, _members(tensors), out, None)

    @entry_point
    def broadcast(
        self,
        tensor: Any,
        devices: Sequence[Any],
        *,
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
    ) -> list[Any]:
        request = _request("broadcast", dtype, route, devices=parse_devices(devices))
        return self._run(request, [tensor], out, None)

    @entry_point
    def scatter(
        self,
        tensor: Any,
        devices: Sequence[Any],
        dim: int = 0,
        *,
        sizes: Any = None,
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
    ) -> list[Any]:
        request = _request(
            "scatter",
            dtype,
            route,
            devices=parse_devices(devices),
            split_dim=parse_int(dim, "dim"),
            sizes=_one_row(sizes),
        )
        return self._run(request, [tensor], out, None)

    @entry_point
    def shift(
        self,
        tensors: Sequence[Any],
        offset: int = 1,
        *,
        wrap: bool = True,
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
    ) -> list[Any]:
        request = _request(
            "shift", dtype, route, offset=parse_int(offset, "offset"), wrap=bool(wrap)
        )
        return self._run(request, _members(tensors), out, None)


def _request(operation: str, dtype: Any, route: str, **arguments: Any) -> Request:
    return Request(operation, _dtype(dtype), parse_route(route), **arguments)


def _dtype(dtype: Any) -> Any:
    return None if dtype is None else as_dtype(dtype)


def _one_row(sizes: Any) -> tuple[Sizes] | None:
    return None if sizes is None else (parse_sizes(sizes),)


def _members(tensors: Any) -> Sequence[Any]:
    if type(tensors) is not list:
        lone = hasattr(tensors, "shape") or isinstance(tensors, str | bytes | Mapping | Set)
        if lone or not isinstance(tensors, Iterable):
            raise UnsupportedError(
                f"the members must come in a list, but this is one {type(tensors).__name__}. "
                "Pass [a, b, ...], with a tensor or a tree for each member."
            )
        tensors = list(tensors)
    if not tensors:
        raise ArgumentError("the list of members is empty. Pass at least one.")
    members: Sequence[Any] = tensors
    return members


dispatch = Dispatcher()
emulated = Dispatcher(engines=["host"])
