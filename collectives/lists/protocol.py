"""`CollectiveOps`: the operations on a list of members."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from collectives.core.reductions import ReduceOp


@runtime_checkable
class CollectiveOps(Protocol):
    """The collective operations, on members that one process holds.

    A member is a tensor, a Python number, or a tree of them. Result `i` has member `i`'s framework,
    device and dtype, and memory of its own; inputs are never changed. These arguments recur:

    - `out` receives the results and is returned. It may be the inputs; None in it is allocated.
    - `dtype` casts every member first.
    - `route` is `"auto"`, `"native"` (raise rather than emulate) or `"emulated"`.
    - `weights` goes with `op="mean"`. A member of weight 0 is ignored.
    - `deterministic` gives the bits of a left fold in member order, on any device.
    """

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
        """Every member gets the elementwise reduction of all members.

        >>> dispatch.all_reduce([torch.tensor([1.0, 2.0]), np.float32([3, 4])])
        [tensor([4., 6.]), array([4., 6.], dtype=float32)]
        """
        ...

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
        """The elementwise reduction, on the device of member `root`.

        >>> dispatch.reduce([np.array([1, 5]), torch.tensor([3, 4])], "max", root=1)
        tensor([3, 5])
        """
        ...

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
        """Member `i` gets share `i` of the reduction, cut along `dim`.

        Shares follow `numpy.array_split`, unless `sizes` gives their lengths.

        >>> dispatch.reduce_scatter([np.array([1, 2, 3]), np.array([10, 20, 30])])
        [array([11, 22]), array([33])]
        """
        ...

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
        """Every member gets all members joined along `dim`, in which they may differ in length.

        With `stack`, they are joined along a new dim.

        >>> dispatch.all_gather([np.array([1, 2]), torch.tensor([3])])
        [array([1, 2, 3]), tensor([1, 2, 3])]
        """
        ...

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
        """What `all_gather` gives, on the device of member `root` alone.

        >>> dispatch.gather([np.array([1, 2]), np.array([3, 4])], stack=True).tolist()
        [[1, 2], [3, 4]]
        """
        ...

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
        """Member `j` gets share `j` of every member, cut along one dim and joined along the other.

        `sizes[i][j]` is the length of what member `i` gives member `j`.

        >>> dispatch.all_to_all([np.array([1, 2]), np.array([3, 4])])
        [array([1, 3]), array([2, 4])]
        """
        ...

    def broadcast(
        self,
        tensor: Any,
        devices: Sequence[Any],
        *,
        out: Any = None,
        dtype: Any = None,
        route: str = "auto",
    ) -> list[Any]:
        """A copy of `tensor` on each of `devices`.

        >>> dispatch.broadcast(np.array([1, 2]), ["torch:cpu", "numpy"])
        [tensor([1, 2]), array([1, 2])]
        """
        ...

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
        """Share `i` of `tensor`, cut along `dim` as in `reduce_scatter`, on `devices[i]`.

        >>> dispatch.scatter(np.array([1, 2, 3]), ["torch:cpu", "numpy"], sizes=[1, 2])
        [tensor([1]), array([2, 3])]
        """
        ...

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
        """Member `i`'s value goes to member `i + offset`. Without `wrap`, some get None.

        >>> dispatch.shift([np.array([1]), np.array([2]), np.array([3])], wrap=False)
        [None, array([1]), array([2])]
        """
        ...
