"""`CollectiveOps`: the operations on a list of members."""

from collections.abc import Sequence
from typing import Literal, Protocol, Unpack, overload, runtime_checkable

from collectives.core.annotations import GatherOptions, Op, Options, Route, T
from collectives.core.dtypes import Array
from collectives.core.specs import Tree


@runtime_checkable
class CollectiveOps(Protocol):
    """The collective operations, on members that one process holds.

    A member is a tensor, a Python number, or a tree of them. Result `i` has member `i`'s framework,
    device and dtype, and memory of its own; inputs are never changed. These arguments recur:

    - `op` is a `ReduceOp`, its name, or torch's `ReduceOp`.
    - `out` receives the results and is returned. It may be the inputs; None in it is allocated.
    - `dtype` casts every member first.
    - `route` is `"auto"`, `"native"` (raise rather than emulate) or `"emulated"`.
    - `weights` goes with `op="mean"`. A member of weight 0 is ignored.
    - `deterministic` gives the bits of a left fold in member order, on any device.
    """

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
        """Reduce the members of `tensors` elementwise with `op`, and give each member the result.

        All members have one shape, which the results have too.
        See `CollectiveOps` for `weights`, `deterministic`, `out`, `dtype` and `route`.

        >>> dispatch.all_reduce([torch.tensor([1.0, 2.0]), np.float32([3, 4])])
        [tensor([4., 6.]), array([4., 6.], dtype=float32)]
        """
        ...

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
        """Reduce the members of `tensors` elementwise with `op`, on the device of member `root`.

        All members have one shape, which the result has too.
        See `CollectiveOps` for `weights`, `deterministic`, `out`, `dtype` and `route`.

        >>> dispatch.reduce([np.array([1, 5]), torch.tensor([3, 4])], "max", root=1)
        tensor([3, 5])
        """
        ...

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
        """Reduce `tensors` with `op`, split the result along `dim`, and give member `i` part `i`.

        All members have one shape. Part `i` has that shape, with length `sizes[i]` along `dim`. By
        default the first parts are one longer if the split is uneven, as in `numpy.array_split`.
        See `CollectiveOps` for `weights`, `deterministic`, `out`, `dtype` and `route`.

        >>> dispatch.reduce_scatter([np.array([1, 2, 3]), np.array([10, 20, 30])])
        [array([11, 22]), array([33])]
        """
        ...

    @overload
    def all_gather(
        self,
        tensors: Sequence[complex],
        dim: int = ...,
        *,
        stack: bool = ...,
        **kw: Unpack[Options],
    ) -> list[Array]: ...
    @overload
    def all_gather(
        self, tensors: Sequence[T], dim: int = ..., *, stack: bool = ..., **kw: Unpack[Options]
    ) -> list[T]: ...
    def all_gather(
        self,
        tensors: Sequence[Tree],
        dim: int = 0,
        *,
        stack: bool = False,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
    ) -> list[Tree]:
        """Concatenate the members of `tensors` along `dim`, and give each member the result.

        Their lengths along `dim` may differ, and add up; their other dims match. With `stack`, they
        have one shape, and the result has a new dim at `dim`, with an entry for each member.
        See `CollectiveOps` for `out`, `dtype` and `route`.

        >>> dispatch.all_gather([np.array([1, 2]), torch.tensor([3])])
        [array([1, 2, 3]), tensor([1, 2, 3])]
        """
        ...

    @overload
    def gather(
        self, tensors: Sequence[complex], dim: int = ..., **kw: Unpack[GatherOptions]
    ) -> Array: ...
    @overload
    def gather(self, tensors: Sequence[T], dim: int = ..., **kw: Unpack[GatherOptions]) -> T: ...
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
    ) -> Tree:
        """Concatenate the members of `tensors` along `dim`, on the device of member `root`.

        Their lengths along `dim` may differ, and add up; their other dims match. With `stack`, they
        have one shape, and the result has a new dim at `dim`, with an entry for each member.
        See `CollectiveOps` for `out`, `dtype` and `route`.

        >>> dispatch.gather([np.array([1, 2]), np.array([3, 4])], stack=True).tolist()
        [[1, 2], [3, 4]]
        """
        ...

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
        """Split each of `tensors` along `split_dim`, and give member `j` part `j` of every member.

        `sizes[i][j]` is the length of member `i`'s part `j`; by default as in `reduce_scatter`. A
        member's parts are concatenated along `concat_dim`, so they must match in all other dims.
        See `CollectiveOps` for `out`, `dtype` and `route`.

        >>> dispatch.all_to_all([np.array([1, 2]), np.array([3, 4])])
        [array([1, 3]), array([2, 4])]
        """
        ...

    def broadcast(
        self,
        tensor: Tree,
        devices: Sequence[object],
        *,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
    ) -> list[Tree]:
        """Copy `tensor` to each of `devices`. Each copy has its shape, and the device's framework.

        See `CollectiveOps` for `out`, `dtype` and `route`.

        >>> dispatch.broadcast(np.array([1, 2]), ["torch:cpu", "numpy"])
        [tensor([1, 2]), array([1, 2])]
        """
        ...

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
        """Split `tensor` along `dim`, and put part `i` on `devices[i]`.

        Part `i` has length `sizes[i]` along `dim`; by default as in `reduce_scatter`. A list is
        read as a tree, not as one value for each device: every tensor in it is split.
        See `CollectiveOps` for `out`, `dtype` and `route`.

        >>> dispatch.scatter(np.array([1, 2, 3]), ["torch:cpu", "numpy"], sizes=[1, 2])
        [tensor([1]), array([2, 3])]
        """
        ...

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
        self, tensors: Sequence[T], offset: int = ..., *, wrap: bool, **kw: Unpack[Options]
    ) -> list[T | None]: ...
    def shift(
        self,
        tensors: Sequence[Tree],
        offset: int = 1,
        *,
        wrap: bool = True,
        out: Tree = None,
        dtype: object = None,
        route: Route = "auto",
    ) -> list[Tree]:
        """Give member `i` of `tensors` the value of member `i - offset`. All have one shape.

        With `wrap` the members form a ring. Without it, one that has no sender gets None.
        See `CollectiveOps` for `out`, `dtype` and `route`.

        >>> dispatch.shift([np.array([1]), np.array([2]), np.array([3])], wrap=False)
        [None, array([1]), array([2])]
        """
        ...
