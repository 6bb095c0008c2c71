"""The checks and shape rules: from a request and the members' specs to a `Call`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from collectives.core.call import Call, Leaf, needs_cast
from collectives.core.dtypes import (
    DType,
    Kind,
    accumulator,
    dtype_text,
    holds_numbers,
    is_prng_key,
    kind_of,
)
from collectives.core.errors import (
    ArgumentError,
    CollectiveError,
    MismatchError,
    OutOfRangeError,
    UnsupportedError,
    add_context,
)
from collectives.core.numbers import PYTHON, dtype_of_numbers, stays_in_python
from collectives.core.operations import OPERATIONS
from collectives.core.reductions import ReduceOp, fold_for
from collectives.core.request import Request, Sizes
from collectives.core.specs import SENDER, Device, Shape, TensorSpec
from collectives.core.statics import is_static

Specs = tuple[TensorSpec, ...]
_MAX_DIMS = 64  # NumPy's
_HALVED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}


def split_sizes(length: int, parts: int) -> Sizes:
    """The default shares: the first `length % parts` get one more, as in `numpy.array_split`.

    >>> collectives.split_sizes(7, 3)
    (3, 2, 2)
    """
    if length < 0 or parts < 1:
        raise ArgumentError(f"a length of {length} cannot be split into {parts} parts.")
    share, extra = divmod(length, parts)
    return (share + 1,) * extra + (share,) * (parts - extra)


def build_call(
    request: Request,
    members: int,
    leaves: Sequence[Specs],
    path_of: Callable[[int], str] | None = None,
    noun: str = "member",
) -> Call:
    """Check a request against each leaf's sources. `path_of` is None for plain tensors."""
    if not 0 <= request.root < members:
        raise OutOfRangeError(f"root is {request.root}, but the {noun}s are 0 to {members - 1}.")
    call = Call(
        request.operation,
        (),
        members,
        request.root,
        request.offset,
        request.wrap,
        request.weighted,
        request.deterministic,
    )
    rules = _Rules(request, call, in_tree=path_of is not None, noun=noun)
    built: dict[Specs, Leaf] = {}  # a model repeats a few signatures many times
    for position, sources in enumerate(leaves):
        if sources not in built:
            try:
                built[sources] = rules.leaf(sources)
            except CollectiveError as error:
                if path_of:
                    add_context(error, f"at {path_of(position)}")
                raise
    return replace(call, leaves=tuple(built[sources] for sources in leaves))


@contextmanager
def scatter_advice(operation: str, x: object) -> Iterator[None]:
    """Add to an error that `scatter([a, b])` is not what it is in torch and MPI."""
    try:
        yield
    except CollectiveError as error:
        if operation == "scatter" and type(x) in (list, tuple) and "_object" not in str(error):
            error.args = (
                f"{error} scatter reads a list as a tree, and splits every tensor in it. To give "
                "each rank one entry, a Group has scatter_object.",
            )
        raise


def must_agree(request: Request, leaf: Leaf) -> bool:
    """Whether this is a bool leaf under a mean, which passes through only if all members agree."""
    return request.op is ReduceOp.MEAN and leaf.op not in (ReduceOp.MEAN, None)


class _Rules:
    def __init__(self, request: Request, call: Call, in_tree: bool, noun: str) -> None:
        self.request, self.call, self.in_tree, self.noun = request, call, in_tree, noun
        self.row = OPERATIONS[request.operation]
        self.receivers = call.receivers

    def leaf(self, sources: Specs) -> Leaf:
        request, row = self.request, self.row
        if any(map(is_static, sources)):
            return self._static(sources)
        dtype = self._dtype(sources)
        self._check_spread(sources)
        split_dim = concat_dim = None
        if row.splits:
            split_dim = self._dim(request.split_dim, sources[0], "split")
        if row.combine == "join":
            concat_dim = self._dim(request.concat_dim, sources[0], "concat")
        self._check_shapes(sources, free_dim=None if request.stack else concat_dim)
        sizes = () if split_dim is None else self._sizes(sources, split_dim, concat_dim)
        leaf = Leaf(
            sources, (), dtype, self._op(dtype), split_dim, sizes, concat_dim, request.stack
        )
        devices = request.devices or [source.device for source in sources]
        devices = [sources[0].device if device is SENDER else device for device in devices]
        traced = any(source.traced for source in sources)
        targets = tuple(
            TensorSpec(shape, dtype, devices[member], False, traced)
            for member, shape in zip(self.receivers, _result_shapes(self.call, leaf))
        )
        if sources[0].device is PYTHON and row.senders == "one" and self.in_tree:
            targets = tuple(target._replace(device=PYTHON) for target in targets)
        return leaf._replace(targets=targets)

    def _static(self, sources: Specs) -> Leaf:
        first = next(member for member, spec in enumerate(sources) if is_static(spec))
        for member, spec in enumerate(sources):
            if spec != sources[first]:
                what = "a number" if spec.device is PYTHON and not is_static(spec) else "a tensor"
                raise MismatchError(
                    f"{self.noun} {first} is {dtype_text(sources[first].dtype)}, but {self.noun} "
                    f"{member} is {dtype_text(spec.dtype) if is_static(spec) else what}."
                )
        splits = self.row.splits and self.row.combine != "fold"
        if splits or (self.row.combine and not self.in_tree):
            other = "scatter_object" if self.row.senders == "one" else "all_gather_object"
            raise UnsupportedError(
                f"{self.noun} 0 is {dtype_text(sources[0].dtype)}, which cannot be "
                f"{'split' if splits else 'reduced or joined'}. For a whole value of any kind on "
                f"each rank, a Group has {other}."
            )
        return Leaf(sources, sources[:1] * len(self.receivers), sources[0].dtype)

    def _name(self, sources: Specs, member: int) -> str:
        return f"{self.noun} {member} ({sources[member].device})"

    def _dtype(self, sources: Specs) -> DType:
        dtype, own = self.request.dtype, sources[0].dtype
        if dtype is not None and holds_numbers(own) and not is_prng_key(own):
            for member, source in enumerate(sources):
                if source.dtype.names or source.dtype.kind in "USMm":
                    raise UnsupportedError(
                        f"{self._name(sources, member)} is {dtype_text(source.dtype)}, which has "
                        "no casts. Leave dtype= out."
                    )
                if kind_of(source.dtype) is Kind.COMPLEX and kind_of(dtype) is not Kind.COMPLEX:
                    raise UnsupportedError(
                        f"{self._name(sources, member)} is {source.dtype}, and dtype={dtype} would "
                        "drop its imaginary part. Take the real part first, if that is the aim."
                    )
            return dtype
        if all(source.device is PYTHON for source in sources):
            return dtype_of_numbers([source.dtype for source in sources], self.request.op)
        tensor = next(member for member, spec in enumerate(sources) if spec.device is not PYTHON)
        first = sources[tensor].dtype
        for member, source in enumerate(sources):
            if source.dtype != first and not _yields(source, first):
                raise MismatchError(
                    f"{self._name(sources, member)} is {dtype_text(source.dtype)}, but "
                    f"{self._name(sources, tensor)} is {dtype_text(first)}. {self.noun.title()}s "
                    f"must share a dtype; cast one{_cast_advice(sources)}"
                )
        return first

    def _op(self, dtype: DType) -> ReduceOp | None:
        op = self.request.op
        if op is ReduceOp.MEAN and self.in_tree and kind_of(dtype) is Kind.BOOL:
            return ReduceOp.OR  # see must_agree
        return op and fold_for(op, dtype)

    def _dim(self, dim: int, source: TensorSpec, role: str) -> int:
        ndim = len(source.shape) + self.request.stack
        name = f"{role}_dim" if self.row.name == "all_to_all" else "dim"
        if ndim == 0:
            way_out = "Reshape it to 1-d" if self.row.splits else "Pass stack=True"
            raise OutOfRangeError(f"{self.noun} 0 is 0-d, so it has no {name} {dim}. {way_out}.")
        if not -ndim <= dim < ndim:
            raise OutOfRangeError(
                f"{name} is {dim}, but {self.noun} 0 has shape {source.shape}, so it must be "
                f"from {-ndim} to {ndim - 1}."
            )
        return dim % ndim

    def _check_spread(self, sources: Specs) -> None:
        if not self.row.splits and self.row.combine != "join":
            return
        for devices in ([source.device for source in sources], self.request.devices):
            for member, device in enumerate(devices):
                if device.spread and not device.replicated:
                    raise UnsupportedError(
                        f"{self.noun} {member} ({device}) is spread over several devices, and this "
                        "operation changes its shape, so the result has no layout to keep. Move it "
                        f"to one device first, or pass its shards as the {self.noun}s."
                    )

    def _check_shapes(self, sources: Specs, free_dim: int | None) -> None:
        def fixed(shape: Shape) -> list[int | None]:
            return [None if dim == free_dim else length for dim, length in enumerate(shape)]

        first = sources[0].shape
        if len(first) + self.request.stack > _MAX_DIMS:
            raise UnsupportedError(f"the result would have more than {_MAX_DIMS} dims.")
        for member, source in enumerate(sources):
            if source.shape != first and fixed(source.shape) != fixed(first):
                rule = "be equal" if free_dim is None else f"be equal except along dim {free_dim}"
                gathers = self.row.combine == "join" and not self.row.splits
                pad = " To pad the shorter ones, pass pad=0, or another value."
                raise MismatchError(
                    f"{self._name(sources, member)} has shape {source.shape}, but "
                    f"{self._name(sources, 0)} has shape {first}. Shapes must {rule}; nothing is "
                    "broadcast." + pad * (gathers and len(first) == len(source.shape))
                )

    def _sizes(self, sources: Specs, dim: int, concat_dim: int | None) -> tuple[Sizes, ...]:
        members, table = self.call.members, self.request.sizes
        if table is None:
            return tuple(split_sizes(source.shape[dim], members) for source in sources)
        per_source = self.row.combine == "join"
        if not per_source:
            table *= len(sources)
        elif len(table) != members:
            raise ArgumentError(f"sizes has {len(table)} rows for {members} {self.noun}s.")
        for member, (row, source) in enumerate(zip(table, sources)):
            name = f"sizes[{member}]" if per_source else "sizes"
            if len(row) != members:
                raise ArgumentError(f"{name} has {len(row)} entries for {members} {self.noun}s.")
            if sum(row) != source.shape[dim]:
                raise ArgumentError(
                    f"{name} is {list(row)}, which adds up to {sum(row)}, but "
                    f"{self._name(sources, member)} has length {source.shape[dim]} along dim {dim}."
                )
            if row != table[0] and dim != concat_dim:
                raise MismatchError(
                    f"{name} is {list(row)}, but sizes[0] is {list(table[0])}. Shares cut along "
                    f"dim {dim} can be joined along dim {concat_dim} only if all rows are equal."
                )
        return table


def piece_shape(leaf: Leaf, sender: int, receiver: int) -> Shape:
    """The shape that what one member gives another has within the result."""
    shape = list(leaf.sources[sender].shape)
    if leaf.split_dim is not None:
        shape[leaf.split_dim] = leaf.sizes[sender][receiver]
    if leaf.stack and leaf.concat_dim is not None:
        shape.insert(leaf.concat_dim, 1)
    return tuple(shape)


def _result_shapes(call: Call, leaf: Leaf) -> list[Shape]:
    """For each receiver."""
    dim, receivers = leaf.concat_dim, call.receivers
    shapes = [piece_shape(leaf, call.senders_to(member)[0], member) for member in receivers]
    if dim is None:
        return shapes
    if dim == leaf.split_dim:
        lengths = list(map(sum, zip(*leaf.sizes)))
    else:
        total = len(leaf.sources) if leaf.stack else sum(spec.shape[dim] for spec in leaf.sources)
        lengths = [total] * len(receivers)
    return [(*shape[:dim], n, *shape[dim + 1 :]) for shape, n in zip(shapes, lengths)]


def _yields(source: TensorSpec, dtype: DType) -> bool:
    """Whether it is a Python number that takes the dtype of a tensor beside it, as in `x + 0.0`."""
    kinds = [Kind.BOOL, Kind.INT, Kind.FLOAT, Kind.COMPLEX]
    if source.device is not PYTHON or kind_of(dtype) is Kind.RAW:
        return False
    return kinds.index(kind_of(source.dtype)) <= kinds.index(kind_of(dtype))


def numbers_beside_tensors(request: Request, call: Call) -> list[tuple[int, int, DType]]:
    """The leaf and the source of each Python number that takes another dtype, and that dtype."""
    mixed = {leaf for leaf in set(call.leaves) if PYTHON in leaf.devices and needs_cast(leaf)}
    return [
        (index, member, leaf.dtype)
        for index, leaf in enumerate(call.leaves if mixed and request.dtype is None else ())
        for member, source in enumerate(leaf.sources)
        if leaf in mixed and source.device is PYTHON and not stays_in_python(leaf)
    ]


def _cast_advice(sources: Specs) -> str:
    """Names a dtype that every member's device is sure to hold, and says if values may change."""
    if any(kind_of(source.dtype) is Kind.RAW for source in sources):
        return "."
    # NumPy promotes bfloat16 and the float8s wrongly or not at all.
    dtypes = {s.dtype if s.dtype == np.float16 else accumulator(s.dtype) for s in sources}
    common = np.result_type(*dtypes)
    name, exact = common.name, True
    if kind_of(common) is Kind.FLOAT and Kind.FLOAT not in map(kind_of, dtypes):
        name, exact = "int64", False  # uint64 beside signed integers
    unsure = {source.device.backend for source in sources if not _has_64_bits(source.device)}
    unsure -= {source.device.backend for source in sources if source.dtype.name in _HALVED}
    if name in _HALVED and unsure:
        name, exact = _HALVED[name], False
    loss = "" if exact else f" That changes any value that {name} cannot hold."
    return f', or pass dtype="{name}" to cast all.{loss}'


def _has_64_bits(device: Device) -> bool:
    """Whether it is certain. JAX has them only by a setting, which may be another process's."""
    return device.backend in ("numpy", "python", "torch") and device.kind != "mps"
