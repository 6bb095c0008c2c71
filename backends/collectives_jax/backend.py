"""JAX arrays, on any platform, and JAX's tracers."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.sharding import Sharding
from jax.tree_util import PyTreeDef

from collectives import (
    ArgumentError,
    Backend,
    Device,
    HeldShards,
    TensorSpec,
    UnsupportedError,
)
from collectives_jax import keys
from collectives_jax.local import WIDE_DTYPES, JaxLocal
from collectives_jax.names import TRACED, device_for, jax_device, our_device, sharding_for
from collectives_jax.shards import held_shards
from collectives_jax.state import restated
from collectives_jax.transforms import JaxTransforms

Upload = Callable[[np.ndarray], jax.Array]


@lru_cache(maxsize=4096)
def _spec(shape: tuple[int, ...], dtype: np.dtype, sharding: Sharding | None) -> TensorSpec:
    if not isinstance(dtype, np.dtype):
        raise UnsupportedError(f"its dtype {dtype} has no form in host memory.")
    if sharding is None:
        return TensorSpec(shape, dtype, TRACED, traced=True)
    if not sharding.is_fully_addressable:
        raise UnsupportedError(
            "it is spread over other processes' devices. Its shards are parts of one array: call "
            "jax.experimental.multihost_utils.process_allgather(x, tiled=True) in every process, "
            "and pass that. To move the shards themselves, use collectives_jax.interop.from_jax."
        )
    return TensorSpec(shape, dtype, device_for(sharding))


def _direct_upload(shape: tuple[int, ...], dtype: np.dtype, device: Device) -> Upload:
    """What JAX's public functions end in, without their checks: a quarter of their time."""
    from jaxlib.xla_client import batched_device_put

    aval, sharding, devices = ShapedArray(shape, dtype), sharding_for(device), [jax_device(device)]
    return lambda array: batched_device_put(aval, sharding, [array], devices, True)


@cache
def _direct_upload_works(device: Device) -> bool:
    probe = np.arange(3, dtype=np.float32)
    try:
        result = _direct_upload(probe.shape, probe.dtype, device)(probe)
    except (ImportError, TypeError):  # it is private, so another jaxlib may differ
        return False
    placed = result.committed and result.sharding == sharding_for(device)
    return placed and np.array_equal(result, probe)


@lru_cache(maxsize=4096)
def _upload(shape: tuple[int, ...], dtype: np.dtype, device: Device) -> Upload:
    if not device.spread and _direct_upload_works(device):
        return _direct_upload(shape, dtype, device)
    sharding = sharding_for(device)

    def upload(array: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(shape, sharding, lambda at: array[at], dtype)

    return upload


@lru_cache(maxsize=256)
def _holds(dtype: np.dtype) -> bool:
    if dtype.names:
        return keys.algorithm_of(dtype) is not None
    return getattr(getattr(jnp, dtype.name, None), "dtype", None) is not None


def _check_fits(shape: tuple[int, ...], sharding: Sharding) -> None:
    try:
        sharding.shard_shape(shape)
    except (ValueError, IndexError, AssertionError) as error:  # it depends on the release
        raise ArgumentError(
            f"a result of shape {shape} cannot be laid out as {sharding}. Name a sharding that "
            "divides it evenly, or one device."
        ) from error


def _take_apart(node: object) -> tuple[list[object], PyTreeDef, list[object]]:
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=_below_the_top())
    return [child for _, child in pairs], structure, [_plain(key) for (key,), _ in pairs]


def _below_the_top() -> Callable[[object], bool]:
    seen = itertools.count()
    return lambda _: next(seen) > 0


def _plain(key: object) -> object:
    """JAX's key as a dict or a named tuple would have it, so that those match it."""
    return next((getattr(key, name) for name in ("key", "name", "idx") if hasattr(key, name)), key)


class JaxBackend(Backend):
    name = "jax"
    priority = -10
    raw_dtypes = True
    local = JaxLocal()
    transforms = JaxTransforms()

    def version(self) -> str:
        return jax.__version__

    def owns(self, value: object) -> bool:
        return isinstance(value, jax.Array | Tracer)

    def describe(self, tensor: Any) -> TensorSpec:
        if keys.is_key(dtype := tensor.dtype):
            dtype = keys.host_dtype(tensor)
        if isinstance(tensor, Tracer):
            return _spec(tensor.shape, dtype, None)
        if tensor.is_deleted():
            raise UnsupportedError("it has been deleted, or donated to a jitted function.")
        return _spec(tensor.shape, dtype, tensor.sharding)

    def is_weak(self, tensor: jax.Array) -> bool:
        return getattr(tensor, "weak_type", False)

    def inherit(self, result: jax.Array, like: Sequence[jax.Array], weak: bool) -> jax.Array:
        if keys.is_key(result.dtype):
            return result
        commitments = [each.committed for each in like if not isinstance(each, Tracer)]
        return restated(result, weak, any(commitments) if commitments else None)

    def devices(self) -> list[Device]:
        found = list(jax.local_devices())
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
            found += jax.local_devices(backend="cpu")
        return list(dict.fromkeys(map(our_device, found)))

    def parse_device(self, value: object) -> Device | None:
        if isinstance(value, Sharding):
            return device_for(value)
        if isinstance(value, str):  # JAX's name for CUDA devices is "gpu"
            name = value.replace("jax:cuda", "jax:gpu")
            return next((d for d in self.devices() if name in (str(d), f"jax:{d.kind}")), None)
        return our_device(value) if isinstance(value, jax.Device) else None

    def container(self, kind: type) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
        # A sparse array is a tree to JAX, but its indices must not be added up.
        sparse = any(base.__module__.startswith("jax.experimental.sparse") for base in kind.__mro__)
        if sparse or not jax.tree_util.is_tree_node(kind):
            return None
        return _take_apart, jax.tree.unflatten

    def shards(self, tensor: jax.Array) -> HeldShards | None:
        return held_shards(tensor)

    def check_result(self, spec: TensorSpec) -> None:
        if spec.device.spread:
            _check_fits(spec.shape, sharding_for(spec.device))
        if not _holds(spec.dtype):
            raise UnsupportedError(f"JAX has no {spec.dtype}. Receive it on 'numpy'.")
        if spec.dtype in WIDE_DTYPES and not jax.enable_x64.value:
            raise UnsupportedError(
                f"JAX would narrow {spec.dtype} to 32 bits. Turn on jax_enable_x64. If narrowing "
                "is the aim, cast first, or give a collective "
                f'dtype="{jax.dtypes.canonicalize_dtype(spec.dtype)}".'
            )

    def synchronize(self, device: Device) -> None:
        # JAX waits for arrays, not devices.
        held = sharding_for(device).device_set
        for array in jax.live_arrays(device.kind):
            if not array.is_deleted() and array.sharding.device_set & held:
                array.block_until_ready()

    def wait(self, tensor: jax.Array) -> None:
        tensor.block_until_ready()

    def thread_state(self) -> Callable[[], contextlib.AbstractContextManager[object]]:
        return partial(jax.enable_x64, jax.enable_x64.value)

    def to_host(self, tensor: jax.Array) -> np.ndarray:
        return keys.to_host(tensor) if keys.is_key(tensor.dtype) else np.asarray(tensor)

    def start_download(self, tensor: jax.Array) -> Callable[[], np.ndarray]:
        if keys.is_key(tensor.dtype):
            return super().start_download(tensor)
        # JAX keeps a downloaded copy for as long as the array lives, so download a twin of it.
        shards = [shard.data for shard in tensor.addressable_shards]
        twin = jax.make_array_from_single_device_arrays(tensor.shape, tensor.sharding, shards)
        twin.copy_to_host_async()
        return lambda: np.asarray(twin)

    def from_host(self, array: np.ndarray, device: Device) -> jax.Array:
        if array.dtype.names:
            words = self.from_host(array[array.dtype.names[0]].copy(), device)
            with jax.core.eval_context():
                return jax.random.wrap_key_data(words, impl=keys.algorithm_of(array.dtype))  # type: ignore[no-any-return]
        return _upload(array.shape, array.dtype, device)(array)
