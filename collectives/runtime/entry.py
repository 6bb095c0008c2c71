"""What every public operation does on the way in and on the way out."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from collectives.core.errors import CollectiveError, add_context

P = ParamSpec("P")
T = TypeVar("T")


def entry_point(operation: Callable[P, T]) -> Callable[P, T]:
    """Name the operation in its errors, and keep `torch.compile` from tracing into it."""
    untraced = None

    @functools.wraps(operation)
    def enter(*args: P.args, **kwargs: P.kwargs) -> T:
        nonlocal untraced
        try:
            # torch.compile rewrites NumPy code too, so this cannot wait for the torch backend.
            if "torch._dynamo.decorators" not in sys.modules:
                return operation(*args, **kwargs)
            if untraced is None:
                untraced = sys.modules["torch"].compiler.disable(operation)
            return untraced(*args, **kwargs)  # type: ignore[no-any-return]
        except CollectiveError as error:
            add_context(error, operation.__name__)
            raise

    return enter
