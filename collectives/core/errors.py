"""The error family. Each error is a `CollectiveError`, and also the built-in that fits."""

from collections.abc import Iterable


class CollectiveError(Exception):
    """The base of every error that this library raises."""


class ArgumentError(CollectiveError, ValueError):
    """An argument has a value that the operation cannot use."""


class OutOfRangeError(ArgumentError, IndexError):
    """A dim, root or rank lies outside its range."""


class UnsupportedError(CollectiveError, TypeError, ValueError):
    """A value is of a type, dtype or state that the operation does not take."""


class MismatchError(CollectiveError, ValueError):
    """Members or ranks disagree."""


class RouteError(CollectiveError, RuntimeError):
    """No engine that the call may use will run it."""


class GradientError(CollectiveError, RuntimeError):
    """The call would lose or corrupt a gradient."""


class PluginError(CollectiveError, ValueError):
    """A plugin is malformed, clashes with another, or broke its contract."""


class PeerError(CollectiveError, RuntimeError):
    """A rank died, failed or did not come. `ranks` names it."""

    _kind = ""  # "late" or "left", if those ranks may only be passing on another's fault

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


def add_context(error: CollectiveError, context: str) -> None:
    """Put `context` before the message. Inner code states a fact; its callers say where."""
    error.args = (f"{context}: {error}",)
