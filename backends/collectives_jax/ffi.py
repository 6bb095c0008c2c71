"""XLA's foreign function interface on the CPU, through ctypes.

Unlike JAX's callbacks, a handler here copies no buffer, and may finish after it has returned. The
structures are those of `xla/ffi/api/c_api.h`, as far as they are used.
"""

import ctypes
import itertools
import re
from collections.abc import Callable, Sequence
from ctypes import POINTER, Structure, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import jax
import numpy as np

from collectives import TracedCall
from collectives_jax.order import Order

TARGET = "collectives_group_call"
_METADATA, _INTERNAL_ERROR = 1, 13


def _struct(**fields: Any) -> Any:
    """All start with their size, and a list of extensions."""
    layout = {"size": c_size_t, "extension": c_void_p, **fields}
    return type("Struct", (Structure,), {"_fields_": list(layout.items())})


class _Extension(Structure):
    _fields_ = (("size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", c_void_p))


class _Scalar(Structure):
    _fields_ = (("dtype", c_int), ("value", POINTER(c_int64)))


_Version = _struct(major=c_int, minor=c_int)
_Buffer = _struct(dtype=c_int, data=c_void_p)
_Buffers = _struct(count=c_int64, types=c_void_p, each=POINTER(POINTER(_Buffer)))
_Attributes = _struct(count=c_int64, types=c_void_p, names=c_void_p, each=POINTER(POINTER(_Scalar)))
_Api = _struct(version=_Version, internal=c_void_p, functions=c_void_p * 256)
_Frame = _struct(
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    operands=_Buffers,
    results=_Buffers,
    attributes=_Attributes,
    future=c_void_p,
)
_ErrorArguments = _struct(message=c_char_p, code=c_int)
_FutureArguments = _struct(future=c_void_p, error=c_void_p)
_Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)


class _Header(NamedTuple):
    """What changes from release to release, and so is read from the header that jaxlib ships."""

    version: tuple[int, int]
    functions: list[str]


@cache
def _header() -> _Header:
    text = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    major, minor = map(int, re.findall(r"^#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text, re.M))
    return _Header(
        (major, minor), re.findall(r"^ +_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)", text, re.M)
    )


class Target:
    """One call in a compiled program, which must keep this alive."""

    def __init__(self, call: TracedCall, order: Order, operands: Any, results: Any) -> None:
        self.call, self.order, self.operands, self.results = call, order, operands, results
        self.key = next(_keys)
        _targets[self.key] = self


_keys, _targets = itertools.count(), WeakValueDictionary[int, Target]()


@cache
def register() -> bool:
    """Whether this jaxlib has the layout above, which only a new major version may change."""
    if known := _header().version[0] == 0:
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(_handler), platform="cpu")
    return known


def _handle(address: int) -> int | None:
    frame = _Frame.from_address(address)
    if (
        frame.extension
        and (extension := _Extension.from_address(frame.extension)).type == _METADATA
    ):
        version = _Version.from_address(extension.metadata + ctypes.sizeof(c_size_t))
        version.size, (version.major, version.minor) = ctypes.sizeof(version), _header().version
        return None
    api = frame.api.contents
    try:  # ctypes would print an exception, and report success
        return _execute(frame, api)
    except BaseException as error:
        return _error(api, f"{type(error).__name__}: {error}")


_handler = _Function(_handle)


def _execute(frame: Any, api: Any) -> int | None:
    target = _targets[frame.attributes.each[0].contents.value[0]]
    operands, results = (
        _views(frame.operands, target.operands),
        _views(frame.results, target.results),
    )
    call = partial(target.call.run, operands, results)
    if target.order.serves:
        _invoke(api, "Future_Create", future := _FutureArguments())
        frame.future = future.future
        target.order.perform(call, partial(_finish, api, future))
        return None
    problems: list[str | None] = []
    target.order.perform(call, problems.append)
    return (problems[0] and _error(api, problems[0])) or None


def _finish(api: Any, future: Any, problem: str | None) -> None:
    if problem:
        future.error = _error(api, problem)
    _invoke(api, "Future_SetError" if problem else "Future_SetAvailable", future)


def _error(api: Any, text: str) -> int | None:
    message = text.encode(errors="replace")
    return _invoke(api, "Error_Create", _ErrorArguments(message=message, code=_INTERNAL_ERROR))


def _invoke(api: Any, name: str, arguments: Any) -> int | None:
    arguments.size = ctypes.sizeof(arguments)
    function: Callable[[int], int | None] = _Function(
        api.functions[_header().functions.index(name)]
    )
    return function(ctypes.addressof(arguments))


def _views(buffers: Any, avals: Sequence[Any]) -> list[np.ndarray]:
    views = []
    for index, aval in enumerate(avals, start=1):  # the token comes first
        nbytes = aval.size * aval.dtype.itemsize
        memory = (ctypes.c_char * nbytes).from_address(buffers.each[index].contents.data or 1)
        views.append(np.ndarray(aval.shape, aval.dtype, memory))
    return views
