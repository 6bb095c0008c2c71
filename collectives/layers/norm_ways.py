"""The two ways from the terms of a sum to a member's results: on the host, or in its framework."""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from operator import add

from collectives.core.dtypes import Array, DType, accumulator
from collectives.core.errors import UnsupportedError
from collectives.core.specs import Tensor, TensorSpec
from collectives.engines.host.staging import Allocation, Reader
from collectives.layers.norm_checks import Member, Specs
from collectives.layers.norm_host import Receiver, normalise
from collectives.plugins.catalog import Catalog
from collectives.plugins.local import Local
from collectives.plugins.registry import registry

Results = tuple[Tensor, Tensor]  # normed, and the new residual

ON_HOST, IN_FRAMEWORK = "one pass on the host", "the framework's own operations"


def suits_host(specs: Specs) -> bool:
    return specs.tensor.device.on_host and not specs.recorded


def to_host(tensor: Tensor, specs: Specs) -> Array:
    return registry.catalog.backends[specs.tensor.device.backend].to_host(tensor)


def finish(
    total: Tensor, member: Member, specs: Specs, eps: float, stacked: bool = False
) -> tuple[Results, str]:
    """One member's results from the sum, or from its `stacked` terms; and how they were made."""
    local = registry.catalog.backends[specs.tensor.device.backend].local
    recorded = specs._replace(tensor=registry.describe(total)).recorded
    if recorded or not specs.tensor.device.on_host:
        if local and hasattr(total, "mean") and hasattr(total, "__pow__"):
            dtypes = specs.normed.dtype, specs.new_residual.dtype
            unfused = _in_framework(local, stacked, member.residual is not None, *dtypes)
            tensors = [total, *(each for each in member[1:] if each is not None)]
            return unfused(tensors, eps), IN_FRAMEWORK
        if recorded:
            raise UnsupportedError(
                f"{specs.tensor.device.backend} tensors lack .mean or **, so the norm cannot be "
                "differentiated or traced. Call all_reduce, then a norm of that framework."
            )
    array = to_host(total, specs)
    (results,) = on_host(list(array) if stacked else [array], [member], (specs,), eps)
    return results, ON_HOST


def on_host(
    terms: Sequence[Array], members: Sequence[Member], specs: tuple[Specs, ...], eps: float
) -> list[Results]:
    reader, allocation = _staging(registry.catalog, specs)
    arrays = iter(reader.read([x for member in members for x in member[1:] if x is not None]))
    slots = allocation.slots()
    receivers = [
        Receiver(next(arrays) if each.residual else None, next(arrays), normed[0], added[0])
        for each, normed, added in zip(specs, slots[::2], slots[1::2])
    ]
    normalise(terms, receivers, eps)
    results = [deliver() for _, deliver in slots]
    return list(zip(results[::2], results[1::2]))


@lru_cache(maxsize=256)
def _staging(catalog: Catalog, specs: tuple[Specs, ...]) -> tuple[Reader, Allocation]:
    sources = [(spec, spec.dtype) for each in specs for spec in each[1:] if spec]
    targets: list[TensorSpec] = [x for each in specs for x in (each.normed, each.new_residual)]
    return Reader(catalog.backends, sources), Allocation(catalog.backends, targets)


@lru_cache(maxsize=64)
def _in_framework(
    local: Local, stacked: bool, has_residual: bool, dtype: DType, residual_dtype: DType
) -> Callable[[list[Tensor], float], Results]:
    wide = accumulator(dtype)

    def unfused(tensors: list[Tensor], eps: float) -> Results:
        total, *residual, scale = (local.cast(tensor, wide) for tensor in tensors)
        added = reduce(add, [*(total if stacked else [total]), *residual])
        factor = ((added * added).mean(-1, keepdims=True) + eps) ** -0.5
        if not has_residual:  # else the new residual could be the caller's own tensor
            added = added * 1
        return local.cast(added * factor * scale, dtype), local.cast(added, residual_dtype)

    return local.compile(unfused)
