"""What differs on a TPU, which has no element wider than 32 bits.

Its compiler rewrites wider ones as pairs, but not in every collective. A float64 becomes two
float32, with neither its range nor its bits, and a complex128 crashes the compiler.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from collectives import UnsupportedError

MISSING_DTYPES = {np.dtype("float64"): "float32", np.dtype("complex128"): "complex64"}
"""Each with the nearest that a TPU has."""

Function = Callable[[Array], Array]


def by_platform(x: Array, on_tpu: Function, elsewhere: Function) -> Array:
    """Both are traced, since the platform is known only when the program is lowered."""
    result: Array = lax.platform_dependent(x, tpu=on_tpu, default=elsewhere)
    return result


def is_pair(dtype: np.dtype) -> bool:
    """Whether a TPU holds each element exactly, as two of 32 bits."""
    return dtype.itemsize == 8 and dtype.kind in "iuc"


def in_halves(move: Function, x: Array) -> Array:
    """`move(x)`, where a TPU moves the two halves of a 64-bit element apart."""

    def apart(x: Array) -> Array:
        if x.dtype.kind == "c":
            return lax.complex(move(x.real), move(x.imag))
        high, low = (move(half.astype(np.uint32)).astype(x.dtype) for half in (x >> 32, x))
        return high << 32 | low

    return by_platform(x, apart, move) if is_pair(x.dtype) else move(x)


def refused_on_tpu(x: Array) -> Array:
    """`x`. If a TPU lacks its dtype, lowering the program for one raises an error."""
    return _refuse_p.bind(x) if x.dtype in MISSING_DTYPES else x


def _refuse(dtype: np.dtype) -> NoReturn:
    raise UnsupportedError(
        f"a TPU has no {dtype}, so an axis_group there cannot keep its range and bits. "
        f"Use {MISSING_DTYPES[dtype]}."
    )


def _refuse_eagerly(x: Any) -> Any:
    on_tpu = isinstance(x, Array) and any(device.platform == "tpu" for device in x.devices())
    return _refuse(x.dtype) if on_tpu else x


_refuse_p = Primitive("refused_on_tpu")
_refuse_p.def_impl(_refuse_eagerly)
_refuse_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_refuse_p, lambda context, x: [x])
mlir.register_lowering(_refuse_p, lambda context, x: _refuse(context.avals_in[0].dtype), "tpu")
ad.deflinear2(_refuse_p, lambda cotangent, _: [cotangent])
batching.defvectorized(_refuse_p)
