"""The first phase of every call: parse its arguments, and describe its tensors."""

from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from operator import call
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from collectives.core.dtypes import Array, as_dtype
from collectives.core.errors import ArgumentError, CollectiveError, UnsupportedError, add_context
from collectives.core.reductions import ReduceOp, parse_op
from collectives.core.request import (
    Request,
    parse_int,
    parse_route,
    parse_size_row,
    parse_size_table,
)
from collectives.core.specs import SENDER, Device, Specs, Tensor, TensorSpec, Tree
from collectives.core.statics import static_spec
from collectives.core.weights import Weights
from collectives.plugins.devices import parse_device, parse_devices
from collectives.plugins.registry import registry
from collectives.runtime.cache import BoundedCache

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
    site: str = ""  # the file and line of the call, if ranks compare those
    recorded: tuple[int, ...] | None = None  # of a traced call: the leaves that it differentiates
    pad: Tree = None


def parse_options(operation: str, arguments: Mapping[str, Any]) -> CallOptions:
    """Check the arguments of an operation, which go by the names of `Request` and `CallOptions`."""
    values = arguments.values()
    types = tuple(map(type, values))  # in the key, since True equals 1 but is no dim
    if not _PLAIN.issuperset(types):
        return _parse(operation, **arguments)
    if (options := _parsed.get(key := (operation, types, *values))) is None:
        options = _parse(operation, **arguments)
        if options.device is None and options.request.dtype is None:  # these may change, or warn
            _parsed.put(key, options)
    return options


def _parse(
    operation: str,
    dtype: object = None,
    route: object = "auto",
    weights: object = None,
    grad: object = "sum",
    device: object = None,
    return_sizes: object = False,
    size_table: object = None,
    explain: bool = False,
    pad: Tree = None,
    **fields: Any,
) -> CallOptions:
    for name, value in fields.items():
        if name in _PARSERS:
            fields[name] = _PARSERS[name](value)
        elif type(value) is not int:
            one_dim = name.endswith("_dim") and operation != "all_to_all"
            fields[name] = parse_int(value, "dim" if one_dim else name)
    if size_table is not None:
        fields["sizes"] = parse_size_table(size_table)
    fields["padded"] = pad is not None
    cast = None if dtype is None else as_dtype(dtype)
    request = Request(operation, cast, parse_route(route), weighted=weights is not None, **fields)
    if not (isinstance(grad, str) and grad in ("sum", "replicated")):
        raise ArgumentError(f"grad is {grad!r}, but must be 'sum' or 'replicated'.")
    onto = parse_landing(device)
    return CallOptions(request, weights, grad, onto, bool(return_sizes), explain=explain, pad=pad)


def parse_landing(device: object) -> Device | None:
    """The `device` argument of a call that receives."""
    if isinstance(device, str) and device.strip().lower() == SENDER.backend:
        return SENDER
    return None if device is None else parse_device(device)


_PLAIN = {type(None), bool, int, str, ReduceOp}
_PARSERS: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(("deterministic", "stack", "wrap", "objects"), bool),
    "op": parse_op,
    "sizes": parse_size_row,
    "devices": parse_devices,
}
_parsed: BoundedCache[CallOptions] = BoundedCache()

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
    types = list(map(type, values))
    describers = list(map(catalog.describers.get, types))
    if not all(describers):
        if trees:
            tensors, forest = _flatten(values, name_of)
        catalog = registry.catalog
        types = list(map(type, tensors))
        otherwise = describe_leaf if trees else registry.describe
        describers = list(map(catalog.describers.get, types, repeat(otherwise)))
    specs: list[Any] = []
    try:
        specs += map(call, describers, tensors)  # type: ignore[arg-type]
    except CollectiveError as error:
        leaf, value = divmod(len(specs), len(values))
        add_context(error, name_of(value) + (f" at {forest.path_text(leaf)}" if forest else ""))
        raise
    is_weak = registry.catalog.is_weak
    if not is_weak or is_weak.keys().isdisjoint(types):
        return tensors, tuple(specs), forest, ()
    weak = [i for i, x in enumerate(tensors) if type(x) in is_weak and is_weak[type(x)](x)]
    return tensors, tuple(specs), forest, tuple(weak)


def describe_leaf(value: object) -> TensorSpec:
    """The spec of a tensor, a Python number or a static leaf."""
    unowned = type(value) in (str, bytes) or not registry.wake().owner(value)
    return (unowned and static_spec(value)) or registry.describe(value)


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
    staged = 0
    """Of a message: the bytes that crossed between a device and the host."""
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
