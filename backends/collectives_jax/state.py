"""What a JAX array has besides its values and its place: a weak type, and commitment."""

from functools import lru_cache
from typing import Any

import jax
from jax.core import ShapedArray, Tracer
from jax.extend.core.primitives import convert_element_type_p


@lru_cache(maxsize=4096)
def _with_weakness(aval: ShapedArray, weak: bool) -> ShapedArray:
    changed: ShapedArray = aval.update(weak_type=weak)
    return changed


def restated(array: Any, weak: bool, committed: bool | None = None) -> jax.Array:
    """`array` in this state, on the same buffers. None keeps the commitment; a tracer has none."""
    aval = array.aval
    if isinstance(array, Tracer):
        if aval.weak_type != weak:
            array = convert_element_type_p.bind(
                array, new_dtype=aval.dtype, weak_type=weak, sharding=None
            )
    elif aval.weak_type != weak or committed not in (None, array._committed):
        aval = aval if aval.weak_type == weak else _with_weakness(aval, weak)
        committed = array._committed if committed is None else committed
        # No public function takes commitment away.
        array = type(array)(aval, array._sharding, array._arrays, committed, True)
    return array  # type: ignore[no-any-return]
