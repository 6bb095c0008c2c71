"""From the headers of all ranks to the one call that they describe, or to what they differ in."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from collectives.core.call import Call, row_of
from collectives.core.dtypes import Kind, kind_of
from collectives.core.errors import ArgumentError, GradientError, MismatchError, OutOfRangeError
from collectives.core.numbers import PYTHON
from collectives.core.operations import OPERATIONS
from collectives.core.request import Request
from collectives.core.rules import build_call
from collectives.core.specs import Device, TensorSpec
from collectives.core.statics import NONE
from collectives.groups.handshake.headers import Header
from collectives.plugins.transport import named
from collectives.runtime.padding import GATHERS, fitted

if TYPE_CHECKING:
    from collectives.groups.handshake.treespec import WireTreeSpec

T = TypeVar("T")

_WAY_OUT = "Every rank must make the same calls, in the same order."
_DETACH = (
    "Use x.detach() or torch.no_grad() if no gradient is wanted, or in JAX "
    "jax.lax.stop_gradient(x)."
)
_ARGUMENTS = ("op", "root", "stack", "padded", "offset", "wrap", "dtype", "deterministic", "route")


class Agreement(NamedTuple):
    """The call's leaves are in the order of `treespec`, which is that of the first sender."""

    headers: Sequence[Header]
    request: Request
    call: Call
    senders: Sequence[int]  # the rank behind each source of a leaf
    positions: list[list[int]]  # for each sender and leaf, where that rank has it
    treespec: "WireTreeSpec | None"
    differentiable: list[int]  # the leaves that a gradient flows through
    # In a gather that needs padding or has idle ranks: what each rank's leaves must first
    # become. The call then has no senders, and the ranks make it again.
    fitted: Sequence[Sequence[TensorSpec]] = ()

    @property
    def weak(self) -> list[int]:
        """The leaves whose results are weakly typed: all their tensors are, and none is cast."""
        senders = [self.headers[sender] for sender in self.senders]
        if self.request.dtype is not None or not any(header.weak for header in senders):
            return []
        found = []
        for leaf, positions in enumerate(zip(*self.positions)):
            pairs = zip(senders, positions)
            weak = [at in its.weak for its, at in pairs if its.specs[at].device is not PYTHON]
            found += [leaf] if weak and all(weak) else []
        return found

    @property
    def any_shape(self) -> bool:
        """Whether the ranks could go on at other shapes too, from each other's lengths alone."""
        first, request = self.headers[0], self.request
        unusual = request.weighted or request.dtype is not None or first.backward or first.explain
        unusual = unusual or bool(self.fitted)
        return not unusual and all(header.any_shape for header in self.headers)

    @property
    def outs_fit(self) -> bool:
        """Whether each `out` that is one tensor has the shape of its rank's result."""
        targets = self.call.leaves[0].targets if self.call.leaves else ()
        pairs = zip(self.call.receivers, targets)
        return all(self.headers[rank].out_shape in (None, spec.shape) for rank, spec in pairs)

    def where(self, leaf: int) -> str:
        """Words that place a leaf within its tree, or nothing for a plain tensor."""
        return f" at {_path_of(self.treespec)(leaf)}" if self.treespec else ""


def agree(headers: Sequence[Header]) -> Agreement:
    """Every rank gets the same result from the same headers, or raises the same error."""
    _compare_sites(headers)
    _compare_arguments(headers)
    request, size = headers[0].request, len(headers)
    row = OPERATIONS.get(request.operation)
    if row is None:  # no tensors, so the frames are all there is to it
        return Agreement(headers, request, Call("all_reduce", (), size), (), [], None, [])

    if not 0 <= request.root < size:
        raise OutOfRangeError(f"root is {request.root}, but the ranks are 0 to {size - 1}.")
    senders = (request.root,) if row.senders == "one" else range(size)
    givers = [rank for rank in senders if headers[rank].specs or headers[rank].treespec]
    if not givers:
        raise ArgumentError("x is None on every rank, but one must give a tensor or a tree.")
    if headers[request.root].specs == (NONE,) and any(header.holds for header in headers):
        raise ArgumentError(
            f"x is None on rank {request.root}, which is the root, but not on another. "
            "Pass the rank that has the value as root."
        )
    first = headers[givers[0]]
    positions = [_positions(headers, givers[0], s) if s in givers else [] for s in senders]
    given = {s: [headers[s].specs[i] for i in at] for s, at in zip(senders, positions) if at}
    leaves = list(zip(*given.values()))
    _compare_dims(headers, {len(sources[0].shape) for sources in leaves})
    if request.operation in GATHERS:
        wanted = fitted(request, list(map(given.get, senders)))
        if len(givers) < size or any(given.get(s, []) != its for s, its in enumerate(wanted)):
            call = Call(request.operation, (), size)
            return Agreement(headers, request, call, (), positions, first.treespec, [], wanted)
    request = first.request._replace(sizes=_sizes(headers, senders))
    if row.senders == "one":
        own = first.specs[0].device if first.specs else Device("numpy")
        request = request._replace(devices=tuple(header.device or own for header in headers))
    path_of = _path_of(first.treespec) if first.treespec else None
    call = build_call(request, size, leaves, path_of, "rank")
    agreement = Agreement(headers, request, call, senders, positions, first.treespec, [])
    return agreement._replace(differentiable=_differentiable(agreement, headers))


def _path_of(treespec: "WireTreeSpec") -> Callable[[int], str]:
    from collectives.runtime.trees import path_text

    return lambda leaf: path_text(treespec.paths[leaf])


def who_has_what(values: Sequence[str], verb: str = "passed") -> str:
    """For example, "ranks 0 and 2 passed op='sum', but rank 1 passed op='max'"."""
    ranks: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(value, []).append(rank)
    first, *others = (f"{named(group)} {verb} {value}" for value, group in ranks.items())
    return f"{first}, but {'; '.join(others)}"


def require_equal(values: Sequence[T], say: Callable[[T], str], verb: str = "passed") -> None:
    # NumPy holds None equal to float64, so `==` on dtypes will not do.
    if len(set(map(repr, values))) > 1:
        raise MismatchError(f"{who_has_what([say(value) for value in values], verb)}. {_WAY_OUT}")


def _compare_sites(headers: Sequence[Header]) -> None:
    if len({header.site for header in headers} - {""}) > 1:
        calls = [f"{h.request.operation} at {h.site or 'a line not told'}" for h in headers]
        raise MismatchError(
            f"{who_has_what(calls, 'called')}. {_WAY_OUT} If these lines are meant to pair, unset "
            "COLLECTIVES_CHECK_CALL_SITES."
        )


def _compare_arguments(headers: Sequence[Header]) -> None:
    if len({(h.request._replace(sizes=None), *h[1:5]) for h in headers}) == 1:
        return
    names = [
        "explain on " * h.explain
        + h.request.operation
        + "_object" * h.request.objects
        + " in a backward pass" * h.backward
        for h in headers
    ]
    require_equal(names, str, "called")
    for name in _ARGUMENTS:
        values = [f"{name}={getattr(header.request, name)}" for header in headers]
        require_equal(values, str)
    weighted = [header.request.weighted for header in headers]
    require_equal(weighted, lambda given: "a weight" if given else "no weight")
    require_equal([header.grad for header in headers], "grad={!r}".format)
    require_equal([header.algorithm for header in headers], "algorithm={!r}".format, "set")


def _compare_dims(headers: Sequence[Header], ndims: set[int]) -> None:
    """A dim that is counted from the end on some ranks only may still be the same dim."""
    request = headers[0].request
    for name in ("split_dim", "concat_dim"):
        dims = [getattr(header.request, name) for header in headers]
        for ndim in ndims if len(set(dims)) > 1 else ():
            if len({dim + (ndim + request.stack) * (dim < 0) for dim in dims}) > 1:
                label = name if request.operation == "all_to_all" else "dim"
                require_equal([f"{label}={dim}" for dim in dims], str)


def _positions(headers: Sequence[Header], first: int, sender: int) -> list[int]:
    ours, theirs = headers[first].treespec, headers[sender].treespec
    if ours and theirs:
        return ours.positions_in(theirs, (f"rank {first}", f"rank {sender}"))
    if ours or theirs:
        require_equal(["a tree" if header.treespec else "one tensor" for header in headers], str)
    return [0]


def _sizes(headers: Sequence[Header], senders: Sequence[int]) -> Any:
    rows = [header.request.sizes and header.request.sizes[0] for header in headers]
    if headers[0].request.operation == "all_to_all":
        require_equal([row is None for row in rows], lambda none: "no sizes" if none else "sizes")
        return None if rows[0] is None else tuple(rows)
    if len(senders) == 1:  # those who receive need not know them
        rows = [rows[senders[0]] if row is None else row for row in rows]
    require_equal(rows, lambda row: f"sizes={row and list(row)}")
    return None if rows[0] is None else (rows[0],)


def _differentiable(agreement: Agreement, headers: Sequence[Header]) -> list[int]:
    call, leaves = agreement.call, []
    for index, leaf in enumerate(call.leaves):
        needs = [source.needs_gradient for source in leaf.sources]
        if any(needs) and kind_of(leaf.dtype) in (Kind.FLOAT, Kind.COMPLEX):
            _require_same_need(needs, agreement.where(index))
            leaves.append(index)
    if row_of(call).senders == "one" and call.leaves:
        needed = any(leaf.sources[0].needs_gradient for leaf in call.leaves)
        wants = [header.wants_gradient for header in headers]
        _require_same_need([needed if each is None else each for each in wants], "")
    if leaves and len(call.receivers) < call.members:
        raise GradientError(
            f"x{agreement.where(leaves[0])} needs a gradient, but the call returns None on some "
            "ranks, which could then take no part in backward. Use a call that gives every rank "
            f"a result. {_DETACH}"
        )
    return leaves


def _require_same_need(needs: Sequence[bool], where: str) -> None:
    if len(set(needs)) > 1:
        kinds = [f"a tensor that needs {'a' if each else 'no'} gradient" for each in needs]
        raise GradientError(
            f"{who_has_what(kinds)}{where}. Every rank must take part in backward, or none. "
            + _DETACH
        )
