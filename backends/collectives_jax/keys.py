"""PRNG keys. On the host, each is one element of a structure that names its algorithm."""

from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np

from collectives import UnsupportedError

_PREFIX = "prng_key<"
_host_dtypes: dict[object, np.dtype] = {}


def is_key(dtype: object) -> bool:
    return not isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jax.dtypes.prng_key)  # type: ignore[arg-type]


def host_dtype(keys: jax.Array) -> np.dtype:
    if keys.dtype not in _host_dtypes:
        words = jax.eval_shape(jax.random.key_data, keys).shape[keys.ndim :]
        name = f"{_PREFIX}{jax.random.key_impl(keys)}>"
        _host_dtypes[keys.dtype] = np.dtype([(name, np.uint32, words)])
    return _host_dtypes[keys.dtype]


@lru_cache(maxsize=64)
def algorithm_of(dtype: np.dtype) -> str | None:
    """That of a dtype from `host_dtype`; None for any other."""
    name = dtype.names[0] if dtype.names else ""
    if not name.startswith(_PREFIX):
        return None
    try:
        spec = jax.ShapeDtypeStruct(dtype[0].shape, dtype[0].base)
        algorithm = name.removeprefix(_PREFIX).removesuffix(">")
        jax.eval_shape(lambda words: jax.random.wrap_key_data(words, impl=algorithm), spec)
    except (TypeError, ValueError) as error:
        raise UnsupportedError(f"JAX has no {name} here. Receive it on 'numpy'.") from error
    return algorithm


def to_host(keys: jax.Array) -> np.ndarray:
    with jax.core.eval_context():
        words = np.ascontiguousarray(jax.random.key_data(keys))
    return np.ndarray(keys.shape, host_dtype(keys), words)
