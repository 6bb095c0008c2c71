"""What a rank tells the others about its call. Everything is checked when it is read.

A header holds what stays the same when a call is repeated, and inline scalars what may not. The
header has two parts, with a zero byte between them: the call's kind, in JSON; and its lengths, as
int64s. Those are the shape of each tensor given, any `sizes`, and the shape of `out`.
"""

import json
import math
import struct
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from collectives.core import errors
from collectives.core.dtypes import as_dtype
from collectives.core.errors import ArgumentError, CollectiveError, MismatchError, PeerError
from collectives.core.numbers import NUMBER_DTYPES
from collectives.core.reductions import ReduceOp
from collectives.core.request import Request, parse_route
from collectives.core.specs import Device, Shape, Specs, TensorSpec
from collectives.core.statics import is_static
from collectives.groups.handshake.dtypes import read_dtype, write_dtype
from collectives.transports.wire import expect

if TYPE_CHECKING:
    from collectives.groups.handshake.treespec import WireTreeSpec

_MOST_DIMS, _MOST_BYTES, _LONGEST_MESSAGE = 64, 1 << 62, 4000
_TAGS = {float: b"d", int: b"q", bool: b"?"}
_TAGGED = {b"d": struct.Struct("<cd"), b"q": struct.Struct("<cq"), b"?": struct.Struct("<c?7x")}
_dumps = json.JSONEncoder(separators=(",", ":")).encode


class Header(NamedTuple):
    request: Request  # `sizes` has this rank's row alone
    grad: str
    backward: bool
    explain: bool
    algorithm: str
    site: str  # the line of the call, if the rank checks call sites
    specs: Specs = ()  # of what it gives
    weak: tuple[int, ...] = ()  # which of those are weakly typed
    treespec: "WireTreeSpec | None" = None
    device: Device | None = None  # where it receives, if it gives nothing
    wants_gradient: bool | None = None  # if it gives nothing: whether its x needs a gradient
    out_shape: Shape | None = None  # if `out` is one tensor
    any_shape: bool = False  # whether this rank's checks need only the shapes in the frames
    holds: bool = False  # if it gives nothing: whether it has an x all the same


class Refusal(NamedTuple):
    """In place of a header: why a rank cannot make the call."""

    kind: str
    message: str

    def error(self, rank: int) -> CollectiveError:
        kind = getattr(errors, self.kind, None)
        if not (isinstance(kind, type) and issubclass(kind, CollectiveError)) or kind is PeerError:
            kind = MismatchError
        error: CollectiveError = kind(f"rank {rank} could not make the call: {self.message}")
        vars(error)["relayed"] = True
        return error


class InlineScalars(NamedTuple):
    """The values that travel in the frame itself, beside any payload."""

    weight: int | float | None = None
    backward_of: int | None = None  # in a backward pass, the number of the forward call
    numbers: tuple[Any, ...] = ()  # the leaves that are Python numbers, text, or digests of keys
    flags: tuple[str, ...] = ()  # a digest of each bool leaf under a mean
    integers: tuple[int | None, ...] = ()  # those of `all_gather_ints`


_NO_SCALARS = InlineScalars()


def write_header(header: Header, encoded: object) -> bytes:
    """`encoded` stands for the treespec, and comes from `encode_treespec`."""
    request, out = header.request, header.out_shape
    kinds = [(len(spec.shape), *spec[1:4]) for spec in header.specs]
    distinct = {kind: index for index, kind in enumerate(dict.fromkeys(kinds))}
    sizes = request.sizes[0] if request.sizes else None
    fields = [
        request._replace(dtype=request.dtype and request.dtype.name, sizes=None),  # type: ignore[arg-type]
        *header[1:6],
        [
            [dims, write_dtype(dtype), _device(device), needs]
            for dims, dtype, device, needs in distinct
        ],
        [distinct[kind] for kind in kinds],
        header.weak,
        encoded,
        header.device and _device(header.device),
        header.wants_gradient,
        [None if lengths is None else len(lengths) for lengths in (sizes, out)],
        header.any_shape,
        header.holds,
    ]
    lengths = [
        *chain.from_iterable(spec.shape for spec in header.specs),
        *(sizes or ()),
        *(out or ()),
    ]
    if max(lengths, default=0) >= 1 << 63:
        raise ArgumentError(f"sizes has {max(lengths)}, which is longer than any tensor.")
    return _dumps(fields).encode() + b"\0" + struct.pack(f"<{len(lengths)}q", *lengths)


def kind_part(header: bytes) -> bytes:
    """The start of a header, which is the same whatever the call's shapes and sizes."""
    return header[: header.index(0) + 1]


def write_refusal(error: Exception) -> bytes:
    kind = type(error).__name__
    message = str(error) if isinstance(error, CollectiveError) else f"{kind}: {error}"
    return _dumps({"kind": kind, "message": message[:_LONGEST_MESSAGE]}).encode()


def write_scalars(scalars: InlineScalars) -> bytes:
    """Numbers alone are a tag and eight bytes each, as the replay writes them. Else it is JSON."""
    weight, backward_of, numbers, flags, integers = scalars
    if weight is backward_of is None and not (flags or integers):
        tags = [_TAGS.get(type(number)) for number in numbers]
        if None not in tags and all(abs(n) < 1 << 63 for n in numbers if type(n) is int):
            return b"".join([_TAGGED[tag].pack(tag, n) for tag, n in zip(tags, numbers)])  # type: ignore[index]
    return _dumps(scalars._replace(numbers=tuple(map(_write_number, numbers)))).encode()


def read_header(text: bytes) -> Header | Refusal:
    return _read_short_header(text) if len(text) < 1024 else _read_header(text)


def _read_header(text: bytes) -> Header | Refusal:
    kind, _, packed = text.partition(b"\0")
    header, sizes, out = _read_short_kind(kind) if len(kind) < 1024 else _read_kind(kind)
    if isinstance(header, Refusal):
        return header
    expected = sum(len(spec.shape) for spec in header.specs) + (sizes or 0) + (out or 0)
    values = memoryview(packed).cast("q").tolist()
    if len(values) != expected or min(values, default=0) < 0:
        raise ValueError("its lengths do not fit its tensors")
    lengths = iter(values)
    specs = tuple([_fitted(spec, tuple(islice(lengths, len(spec.shape)))) for spec in header.specs])
    request = header.request
    if sizes is not None:
        request = request._replace(sizes=(tuple(islice(lengths, sizes)),))
    return header._replace(
        request=request, specs=specs, out_shape=None if out is None else tuple(lengths)
    )


@lru_cache(maxsize=4096)  # so that the many like leaves of a model share one spec
def _fitted(spec: TensorSpec, shape: Shape) -> TensorSpec:
    if math.prod(filter(None, shape)) * max(16, spec.dtype.itemsize) > _MOST_BYTES:
        raise ValueError(f"no tensor has the shape {shape}")
    return TensorSpec(shape, *spec[1:])


def _read_kind(text: bytes) -> tuple[Header | Refusal, int | None, int | None]:
    """The header with every length at zero; the number of sizes; and the dims of `out`."""
    fields = json.loads(text)
    if isinstance(fields, dict):
        return Refusal(expect(str, fields["kind"]), expect(str, fields["message"])), None, None
    request, grad, backward, explain, algorithm, site, distinct, indices, *rest = fields
    weak, encoded, device, wants, counts, any_shape, holds = rest
    table = [_read_spec(*spec) for spec in distinct]
    specs = tuple(table[_count(index)] for index in indices)
    treespec = None
    if encoded is not None:
        from collectives.groups.handshake.treespec import WireTreeSpec  # optree is slow to import

        treespec = WireTreeSpec(encoded)
    if len(specs) not in ((len(treespec.positions),) if treespec else (0, 1)):
        raise ValueError("its tree does not match its tensors")
    header = Header(
        _read_request(Request(*request)),
        expect(str, grad),
        expect(bool, backward),
        expect(bool, explain),
        expect(str, algorithm),
        expect(str, site),
        specs,
        tuple(map(_count, weak)),
        treespec,
        None if device is None else _read_device(*device),
        None if wants is None else expect(bool, wants),
        None,
        expect(bool, any_shape),
        expect(bool, holds),
    )
    sizes, out = (None if count is None else _count(count) for count in counts)
    return header, sizes, out


_read_short_header = lru_cache(maxsize=256)(_read_header)
_read_short_kind = lru_cache(maxsize=256)(_read_kind)


def read_scalars(text: bytes) -> InlineScalars:
    if not text:
        return _NO_SCALARS
    if text[:1] in _TAGGED:
        starts = range(0, len(text), 9)
        return InlineScalars(
            None, None, tuple([_TAGGED[text[i : i + 1]].unpack_from(text, i)[1] for i in starts])
        )
    weight, backward_of, numbers, flags, integers = json.loads(text)
    return InlineScalars(
        weight if weight is None or isinstance(weight, int) else expect(float, weight),
        None if backward_of is None else expect(int, backward_of),
        tuple([n if type(n) in (float, int, bool) else _read_number(n) for n in numbers]),
        tuple(expect(str, flag) for flag in flags),
        tuple(None if value is None else expect(int, value) for value in integers),
    )


def _read_request(raw: Request) -> Request:
    return Request(
        expect(str, raw.operation),
        None if raw.dtype is None else as_dtype(expect(str, raw.dtype)),
        parse_route(raw.route),
        None if raw.op is None else ReduceOp(raw.op),
        expect(bool, raw.weighted),
        expect(bool, raw.deterministic),
        expect(int, raw.root),
        expect(int, raw.split_dim),
        expect(int, raw.concat_dim),
        expect(bool, raw.stack),
        None,
        (),
        expect(int, raw.offset),
        expect(bool, raw.wrap),
        expect(bool, raw.padded),
        expect(bool, raw.objects),
    )


def _read_spec(dims: object, dtype: object, device: Iterable[object], needs: object) -> TensorSpec:
    if _count(dims) > _MOST_DIMS:
        raise ValueError(f"no tensor has {dims} dims")
    shape = (0,) * _count(dims)
    return TensorSpec(
        shape, read_dtype(expect(str, dtype)), _read_device(*device), expect(bool, needs)
    )


def _device(device: Device) -> list[object]:
    flags = device.spread, device.on_host, device.replicated
    return [device.backend, device.kind, device.index, *flags]


def _read_device(backend: object, kind: Any, index: Any, *flags: object) -> Device:
    kind, index = kind and expect(str, kind), index and expect(int, index)
    return Device(expect(str, backend), kind, index, None, *(expect(bool, flag) for flag in flags))


def _write_number(number: object) -> Any:
    if isinstance(number, complex):
        return [number.real, number.imag]
    if isinstance(number, str):
        return {"text": str.__str__(number)}
    if isinstance(number, bytes):
        return {"bytes": b64encode(number).decode()}
    # Python refuses to print or parse a very long int in decimal.
    return hex(number) if isinstance(number, int) and number.bit_length() > 64 else number


def _read_number(value: Any) -> Any:
    if isinstance(value, dict):
        return expect(str, value["text"]) if "text" in value else b64decode(value["bytes"])
    if isinstance(value, list):
        return complex(*(expect(float, part) for part in value))
    return None if value is None else int(value, 16)


def fits_specs(numbers: Sequence[object], specs: Sequence[TensorSpec]) -> bool:
    """Whether a peer's inline scalars are of the types that its header gives."""
    return len(numbers) == len(specs) and all(
        isinstance(value, str | bytes | None)
        if is_static(spec)
        else NUMBER_DTYPES.get(type(value), "O") == spec.dtype
        for value, spec in zip(numbers, specs)
    )


def _count(value: object) -> int:
    if (count := expect(int, value)) < 0:
        raise ValueError(f"{value} is negative")
    return count
