"""The element types. Every framework's dtypes are written as NumPy's."""

import inspect
import warnings
from enum import Enum
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from collectives.core.errors import UnsupportedError
from collectives.core.interrupts import raise_if_interrupt

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, DType]


class Kind(Enum):
    BOOL = "bool"
    INT = "int"
    FLOAT = "float"
    COMPLEX = "complex"
    RAW = "raw"  # any other with a fixed item size: it is moved, and never computed with


_ML_FLOATS = (
    "bfloat16",
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
)
_KINDS = {
    "bool": Kind.BOOL,
    **{f"{sign}int{bits}": Kind.INT for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("float16", "float32", "float64", *_ML_FLOATS), Kind.FLOAT),
    "complex64": Kind.COMPLEX,
    "complex128": Kind.COMPLEX,
}
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_SHORT_NAMES |= {"f16": "float16", "f32": "float32", "f64": "float64"}
_SHORT_NAMES |= {f"i{bits}": f"int{bits}" for bits in (16, 32, 64)}
_SHORT_NAMES |= {f"u{bits}": f"uint{bits}" for bits in (16, 32, 64)}
# NumPy counts bytes where the short names count bits. Each with what may have been meant.
_IN_BYTES = {"i8": "int8", "u8": "uint8", "f8": "float8_e4m3fn"}


@cache
def _named(name: str) -> DType:
    if name in _ML_FLOATS:
        import ml_dtypes  # only when needed: some releases take two seconds to import

        scalar_type: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar_type)
    return np.dtype(name)


def as_dtype(value: object) -> DType:
    """The NumPy dtype, in native byte order, for a name or for any framework's dtype.

    >>> collectives.as_dtype("bf16"), collectives.as_dtype(torch.int8)
    (dtype(bfloat16), dtype('int8'))
    """
    name = _name_of(value)
    name = _SHORT_NAMES.get(name, name)
    if name not in _KINDS and isinstance(value, str):
        # Only now, since NumPy's codes "B" and "b" are different dtypes.
        lower = _name_of(value.strip().lower())
        name = lower if lower in _KINDS else name
    if name not in _KINDS:
        raise UnsupportedError(
            f"the dtype {name} is not supported. Use bool, an 8- to 64-bit integer, "
            "a float8, bfloat16, float16, float32, float64, complex64 or complex128."
        )
    if isinstance(value, str) and (narrow := _IN_BYTES.get(value.strip().lower())):
        _warn(
            f"the dtype {value!r} means {name}, as in NumPy. Write {name}, or {narrow} for 8 bits."
        )
    return _named(name)


def _warn(message: str) -> None:
    """At the line that called the library."""
    frame, level = inspect.currentframe(), 1
    ours = "collectives.", "torch._dynamo."  # the second may wrap a public operation
    while frame and frame.f_globals.get("__name__", "").startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _name_of(value: Any) -> str:
    if isinstance(value, np.dtype):
        return value.name
    # Frameworks print a dtype as their module's name and NumPy's name: torch.float32.
    name = str(value).rpartition(".")[2].strip().lower()
    if name in _KINDS or name in _SHORT_NAMES:
        return name
    try:
        return "None" if value is None else str(np.dtype(value).name)
    except (TypeError, ValueError, SyntaxError) as error:
        raise_if_interrupt(error)
        return str(value)


@cache
def kind_of(dtype: DType) -> Kind:
    return _KINDS.get(dtype.name, Kind.RAW)


def dtype_text(dtype: DType) -> str:
    """Its name. A backend names a dtype that NumPy lacks by the one field of a structure."""
    return dtype.names[0] if dtype.names and len(dtype.names) == 1 else str(dtype)


def is_prng_key(dtype: DType) -> bool:
    return dtype.names is not None and dtype_text(dtype).startswith("prng_key<")


def holds_numbers(dtype: DType) -> bool:
    """False for text, and for what JAX calls the gradient of an integer."""
    return dtype.kind not in "US" and dtype.itemsize > 0


def accumulator(dtype: DType) -> DType:
    """The dtype that a fold computes in: float32 for narrower floats, otherwise their own."""
    return np.dtype(np.float32) if kind_of(dtype) is Kind.FLOAT and dtype.itemsize < 4 else dtype
