"""What a rank tells the others about its call. It travels as JSON, and is checked when read.

A header holds what stays the same when a call is repeated, and inline scalars what may not.
"""

import json
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from collectives.core import errors
from collectives.core.dtypes import as_dtype
from collectives.core.errors import CollectiveError, MismatchError, PeerError
from collectives.core.numbers import Number
from collectives.core.reductions import ReduceOp
from collectives.core.request import Request, parse_route
from collectives.core.specs import Device, Specs, TensorSpec

if TYPE_CHECKING:
    from collectives.groups.handshake.treespec import WireTreeSpec

T = TypeVar("T")

_MOST_DIMS, _MOST_BYTES, _LONGEST_MESSAGE = 64, 1 << 62, 4000
_dumps = json.JSONEncoder(separators=(",", ":")).encode


class Header(NamedTuple):
    request: Request  # `sizes` has this rank's row alone
    grad: str
    backward: bool
    explain: bool
    algorithm: str
    specs: Specs = ()  # of what it gives
    weak: tuple[int, ...] = ()  # which of those are weakly typed
    treespec: "WireTreeSpec | None" = None
    device: Device | None = None  # where it receives, if it gives nothing
    wants_gradient: bool | None = (
        None  # if it gives nothing: whether the x that it passed needs one
    )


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
    """The values that travel in the frame as text, beside any payload."""

    weight: int | float | None = None
    backward_of: int | None = None  # in a backward pass, the number of the forward call
    numbers: tuple[Number, ...] = ()  # the leaves that are Python numbers
    flags: tuple[str, ...] = ()  # a digest of each bool leaf under a mean
    integers: tuple[int | None, ...] = ()  # those of `all_gather_ints`


_NO_SCALARS = InlineScalars()


def write_header(header: Header, encoded: object) -> bytes:
    """`encoded` stands for the treespec, and comes from `encode_treespec`."""
    request = header.request
    distinct = {spec: index for index, spec in enumerate(dict.fromkeys(header.specs))}
    fields = [
        request._replace(dtype=request.dtype and request.dtype.name),  # type: ignore[arg-type]
        header.grad,
        header.backward,
        header.explain,
        header.algorithm,
        [[s.shape, _name_of(s.dtype), _device(s.device), s.needs_gradient] for s in distinct],
        [distinct[spec] for spec in header.specs],
        header.weak,
        encoded,
        header.device and _device(header.device),
        header.wants_gradient,
    ]
    return _dumps(fields).encode()


def write_refusal(error: Exception) -> bytes:
    kind = type(error).__name__
    message = str(error) if isinstance(error, CollectiveError) else f"{kind}: {error}"
    return _dumps({"kind": kind, "message": message[:_LONGEST_MESSAGE]}).encode()


def write_scalars(scalars: InlineScalars) -> bytes:
    return _dumps(scalars._replace(numbers=tuple(map(_write_number, scalars.numbers)))).encode()


def read_header(text: bytes) -> Header | Refusal:
    return _read_short_header(text) if len(text) < 1024 else _read_header(text)


def _read_header(text: bytes) -> Header | Refusal:
    fields = json.loads(text)
    if isinstance(fields, dict):
        return Refusal(_of(str, fields["kind"]), _of(str, fields["message"]))
    request, grad, backward, explain, algorithm, distinct, indices, weak, encoded, device, wants = (
        fields
    )
    table = [_read_spec(*spec) for spec in distinct]
    specs = tuple(table[_count(index)] for index in indices)
    treespec = None
    if encoded is not None:
        from collectives.groups.handshake.treespec import WireTreeSpec  # optree is slow to import

        treespec = WireTreeSpec(encoded)
    if len(specs) not in ((len(treespec.positions),) if treespec else (0, 1)):
        raise ValueError("its tree does not match its tensors")
    return Header(
        _read_request(Request(*request)),
        _of(str, grad),
        _of(bool, backward),
        _of(bool, explain),
        _of(str, algorithm),
        specs,
        tuple(map(_count, weak)),
        treespec,
        None if device is None else _read_device(*device),
        None if wants is None else _of(bool, wants),
    )


_read_short_header = lru_cache(maxsize=256)(_read_header)


def read_scalars(text: bytes) -> InlineScalars:
    if not text:
        return _NO_SCALARS
    weight, backward_of, numbers, flags, integers = json.loads(text)
    return InlineScalars(
        weight if weight is None or isinstance(weight, int) else _of(float, weight),
        None if backward_of is None else _of(int, backward_of),
        tuple([n if type(n) in (float, int, bool) else _read_number(n) for n in numbers]),
        tuple(_of(str, flag) for flag in flags),
        tuple(None if value is None else _of(int, value) for value in integers),
    )


def _read_request(raw: Request) -> Request:
    return Request(
        _of(str, raw.operation),
        None if raw.dtype is None else as_dtype(_of(str, raw.dtype)),
        parse_route(raw.route),
        None if raw.op is None else ReduceOp(raw.op),
        _of(bool, raw.weighted),
        _of(bool, raw.deterministic),
        _of(int, raw.root),
        _of(int, raw.split_dim),
        _of(int, raw.concat_dim),
        _of(bool, raw.stack),
        None if raw.sizes is None else (tuple(map(_count, raw.sizes[0])),),
        (),
        _of(int, raw.offset),
        _of(bool, raw.wrap),
    )


def _read_spec(
    lengths: Iterable[object], dtype: object, device: Iterable[object], needs_gradient: object
) -> TensorSpec:
    shape = tuple(map(_count, lengths))
    if len(shape) > _MOST_DIMS or math.prod(filter(None, shape)) * 16 > _MOST_BYTES:
        raise ValueError(f"no tensor has the shape {shape}")
    return TensorSpec(
        shape, _dtype_named(_of(str, dtype)), _read_device(*device), _of(bool, needs_gradient)
    )


_dtype_named = lru_cache(maxsize=64)(as_dtype)
_name_of = lru_cache(maxsize=64)(lambda dtype: dtype.name)  # NumPy works it out anew each time


def _device(device: Device) -> list[object]:
    return [device.backend, device.kind, device.index, device.spread, device.on_host]


def _read_device(backend: object, kind: Any, index: Any, spread: object, on_host: object) -> Device:
    kind, index = kind and _of(str, kind), index and _of(int, index)
    return Device(_of(str, backend), kind, index, None, _of(bool, spread), _of(bool, on_host))


def _write_number(number: Number) -> Any:
    if isinstance(number, complex):
        return [number.real, number.imag]
    # Python refuses to print or parse a very long int in decimal.
    return hex(number) if isinstance(number, int) and number.bit_length() > 64 else number


def _read_number(value: str | list[object]) -> Number:
    return int(value, 16) if isinstance(value, str) else complex(*(_of(float, x) for x in value))


def _of(kind: type[T], value: object) -> T:
    if type(value) is not kind:
        raise TypeError(f"{value!r:.40} is no {kind.__name__}")
    return value


def _count(value: object) -> int:
    if (count := _of(int, value)) < 0:
        raise ValueError(f"{value} is negative")
    return count
