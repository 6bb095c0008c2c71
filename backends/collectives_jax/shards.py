"""The shards that this process holds of a `jax.Array` that lies on several devices."""

import jax

from collectives import HeldShards, UnsupportedError, as_dtype


def held_shards(array: jax.Array) -> HeldShards | None:
    """Each part once, from the first device that has a replica of it."""
    if isinstance(array, jax.core.Tracer) or array.is_deleted():
        return None  # `describe` says what is wrong
    if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise UnsupportedError("it is a PRNG key. Pass jax.random.key_data(key).")
    sharding = array.sharding
    if len(sharding.device_set) == 1 and sharding.is_fully_addressable:
        return None
    if isinstance(sharding, jax.NamedSharding) and sharding.spec.unreduced:
        raise UnsupportedError("it is unreduced, so no device holds its values. Reshard it first.")
    parts: dict[tuple[int, ...], jax.Array] = {}
    for shard in array.addressable_shards:
        parts.setdefault(tuple(each.start or 0 for each in shard.index), shard.data)
    return HeldShards(array.shape, as_dtype(array.dtype), list(parts.items()))
