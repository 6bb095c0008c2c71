"""The environment variables for finding hangs. They are read when a world is made."""

import math
import os

from collectives.core.errors import ArgumentError

_WARN_AFTER, _CHECK_CALL_SITES = "COLLECTIVES_WARN_AFTER", "COLLECTIVES_CHECK_CALL_SITES"
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off", "")


def warn_after() -> float | None:
    """The seconds after which a wait is logged, or None."""
    text = os.environ.get(_WARN_AFTER, "").strip()
    try:
        seconds = float(text or 0)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ArgumentError(f"{_WARN_AFTER} is {text!r}, but must be seconds, such as 30.")
    return seconds or None


def check_call_sites() -> bool:
    text = os.environ.get(_CHECK_CALL_SITES, "").strip()
    if text.lower() not in _ON + _OFF:
        raise ArgumentError(f"{_CHECK_CALL_SITES} is {text!r}, but must be 1 or 0.")
    return text.lower() in _ON
