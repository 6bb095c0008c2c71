"""Locks for the library's process-wide state."""

import os
import threading


def fork_safe_lock() -> "threading.RLock":
    """A lock that a forked child never inherits in the hands of a thread that it does not have."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock
