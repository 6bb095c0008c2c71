"""The boundary at which torch calls in: the library's errors become torch's."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.distributed import DistBackendError

from collectives import CollectiveError

P = ParamSpec("P")
T = TypeVar("T")


def torch_error(error: CollectiveError) -> Exception:
    text = f"{type(error).__name__}: {error}"
    if "raise the timeout" in text:
        text += "\nThe timeout is an argument of init_process_group and of new_group."
    return DistBackendError(text)


def called_by_torch(function: Callable[P, T]) -> Callable[P, T]:
    """Raise torch's exception type, and keep `torch.compile` from tracing into the function."""
    untraced = functools.cache(lambda: torch.compiler.disable(function))

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:  # to disable the compiler would import it, which takes seconds
            chosen = untraced() if "torch._dynamo.decorators" in sys.modules else function
            return chosen(*args, **kwargs)
        except CollectiveError as error:
            raise torch_error(error) from error

    return call
