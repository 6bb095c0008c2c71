"""What a non-blocking call keeps of its arguments, since callers reuse their lists and dicts."""

from collections.abc import Callable
from typing import Any

from collectives.core.numbers import NUMBER_DTYPES
from collectives.groups.handshake.offers import CallOptions
from collectives.plugins.registry import registry


def terms_now(terms: Callable[[], CallOptions]) -> Callable[[], CallOptions]:
    """Parsed at once. An error waits for the call's turn, so that all ranks hear of it."""
    try:
        parsed = terms()
    except Exception as error:
        mistake = error

        def fail() -> CallOptions:
            raise mistake

        return fail
    return lambda: parsed


def with_containers_now(work: Callable[[Any, Any], Any], x: Any, out: Any) -> Callable[[], Any]:
    """`work(x, out)` for later, on the leaves that the two hold now."""
    held_out, has_numbers = _copy(out)
    if has_numbers:  # these are replaced in the caller's own containers
        held_out = out
    held_x = held_out if x is out else _copy(x)[0]

    def later() -> Any:
        result = work(held_x, held_out)
        return out if result is held_out else result

    return later


def _copy(value: Any) -> tuple[Any, bool]:
    """New containers around the same leaves, and whether any of these is a Python number."""
    if value is None or type(value) in registry.catalog.describers:
        return value, False
    try:
        if registry.wake().owner(value):
            return value, False
        from collectives.runtime.trees import flatten, unflatten  # optree is slow to import

        leaves, structure = flatten(value, "x")
        numbers = any(type(leaf) in NUMBER_DTYPES for leaf in leaves)
        return unflatten(structure, leaves, like=value), numbers
    except Exception:  # the call itself will meet this, and tell the other ranks
        return value, False
