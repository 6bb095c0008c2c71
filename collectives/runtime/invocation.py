"""The first phase of every call: parse its arguments, and describe its tensors."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import call
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from collectives.core.dtypes import Array, as_dtype
from collectives.core.errors import ArgumentError, CollectiveError, UnsupportedError, add_context
from collectives.core.operations import OPERATIONS
from collectives.core.reductions import parse_op
from collectives.core.request import Request, parse_int, parse_route
from collectives.core.specs import Device, Specs, Tensor, Tree
from collectives.core.weights import Weights
from collectives.plugins.registry import registry

if TYPE_CHECKING:
    from collectives.runtime.outputs import OutputBuffers
    from collectives.runtime.trees import Forest


class CallOptions(NamedTuple):
    """The parsed arguments of a call, apart from its tensors and `out`."""

    request: Request
    weights: object = None  # as passed: all members' on a list, this rank's on a group
    grad: str = "sum"
    device: Device | None = None
    return_sizes: bool = False
    backward_of: int | None = None  # the number of the call whose backward pass this is
    integers: tuple[int | None, ...] = ()  # what `all_gather_ints` carries
    explain: bool = False


def parse_options(
    operation: str,
    dtype: object,
    route: object,
    op: object = None,
    weights: object = None,
    deterministic: object = False,
    grad: object = "sum",
    **fields: Any,
) -> CallOptions:
    """Check the arguments of an operation. `fields` are the other fields of its `Request`."""
    if (
        dtype is weights is None
        and not fields
        and type(route) is type(grad) is str
        and isinstance(op, str)
    ):
        return _usual_options(operation, None, route, op, None, bool(deterministic), grad)
    return _parse_options(operation, dtype, route, op, weights, deterministic, grad, **fields)


def _parse_options(
    operation: str,
    dtype: object,
    route: object,
    op: object,
    weights: object,
    deterministic: object,
    grad: object,
    **fields: Any,
) -> CallOptions:
    for name, value in fields.items():
        if type(value) is not int and name in ("root", "split_dim", "concat_dim", "offset"):
            one_dim = name.endswith("_dim") and operation != "all_to_all"
            fields[name] = parse_int(value, "dim" if one_dim else name)
    request = Request(
        operation,
        None if dtype is None else as_dtype(dtype),
        parse_route(route),
        parse_op(op) if OPERATIONS[operation].combine == "fold" else None,
        weights is not None,
        bool(deterministic),
        **fields,
    )
    if not (isinstance(grad, str) and grad in ("sum", "replicated")):
        raise ArgumentError(f"grad is {grad!r}, but must be 'sum' or 'replicated'.")
    return CallOptions(request, weights, grad)


_usual_options = lru_cache(maxsize=256)(_parse_options)

# The tensors, leaf by leaf; their specs; their trees, if they came in any; and the positions of
# those that are weakly typed.
Described: TypeAlias = tuple[Sequence[Tensor], Specs, "Forest | None", tuple[int, ...]]
NOTHING: Described = (), (), None, ()


def describe(
    values: Sequence[Tree], name_of: Callable[[int], str], trees: bool = True
) -> Described:
    """Flatten the values, and have each tensor's backend describe it.

    `name_of(i)` names value `i` in errors. Without `trees`, each value must be one tensor.
    """
    catalog, tensors, forest = registry.catalog, values, None
    describers = list(map(catalog.describers.get, map(type, values)))
    if None in describers:
        if trees:
            tensors, forest = _flatten(values, name_of)
        catalog = registry.catalog
        describers = [catalog.describers.get(type(x), registry.describe) for x in tensors]
    specs: list[Any] = []
    try:
        specs += map(call, describers, tensors)  # type: ignore[arg-type]
    except CollectiveError as error:
        leaf, value = divmod(len(specs), len(values))
        add_context(error, name_of(value) + (f" at {forest.path_text(leaf)}" if forest else ""))
        raise
    is_weak = registry.catalog.is_weak
    if not is_weak or is_weak.keys().isdisjoint(map(type, tensors)):
        return tensors, tuple(specs), forest, ()
    weak = [i for i, x in enumerate(tensors) if type(x) in is_weak and is_weak[type(x)](x)]
    return tensors, tuple(specs), forest, tuple(weak)


def _flatten(
    values: Sequence[Tree], name_of: Callable[[int], str]
) -> tuple[Sequence[Tensor], "Forest | None"]:
    if type(values[0]) not in (dict, list, tuple):
        owned = all(map(registry.wake().owner, values))
        if owned or all(value is None for value in values):
            return values, None
    from collectives.runtime.trees import Forest  # optree is slow to import

    forest = Forest(values, name_of)
    return forest.tensors, None if forest.plain else forest


def describe_one(value: Tree, name: str) -> Described:
    """As `describe`, for one argument, which may be None."""
    return NOTHING if value is None else describe((value,), name.format)


def refuse_traced(specs: Specs) -> None:
    if any(spec.traced for spec in specs):
        raise UnsupportedError(
            "a tensor is being traced, as inside jax.jit, grad or vmap, and has no values to send. "
            "Make the call outside the transformed function."
        )


class Invocation:
    """One call in flight. A plan is cached and shared, so all that changes with a call is here."""

    # Set by `Plan.bind`.
    sources: Sequence[Tensor] = ()
    """What the first instructions read: the tensors, or on ranks their host arrays."""
    buffers: "OutputBuffers | None" = None
    direct: Sequence[Tensor | None] | None = None
    """For each result, the entry of `out` that may be written as the call goes on."""
    view: Array | None = None
    """The memory of an `out` that is one dense host tensor. Such an `out` needs no `buffers`."""
    weights: Weights | None = None

    # Set on ranks.
    described_out: Described = NOTHING
    blocking = True
    sequence = 0
    """The number of the call, by which the ranks pair their backward passes."""
    timeout: float | None = None
    frames: Sequence[Array] = ()
    """Every rank's frame of the handshake, which holds the payload if that is small."""
    numbers: Sequence[Any] = ()
    """The results that the handshake worked out from the ranks' inline scalars."""

    ops: Any = None
    """On a mesh, the `CollectiveOps` that runs the collectives within one process."""
    title: tuple[str, str] = ("", "")
    """What the ranks of a ragged exchange compare: the moves, and the gradients that they need."""
    finished = False
    """Whether the instructions have run, after which an error leaves the ranks in step."""

    def __init__(self, options: CallOptions, described: Described, out: Tree = None) -> None:
        self.options, self.out, self.started = options, out, perf_counter()
        self.tensors, self.specs, self.forest, self.weak = described
