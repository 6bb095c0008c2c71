"""Runs the conformance kit, for tests that care about its verdict as a whole."""

from collectives.core.operations import OPERATIONS
from collectives.testing import checks


def outcomes(devices, ops=None, only=""):
    """`only` is a prefix of the checks' names, or several."""
    return {c.name: c.outcome() for c in checks(devices, ops) if c.name.startswith(only)}


# For members whose dtypes another test covers.
OPERATIONS_ONLY = tuple(
    f"members/{name}" for name in (*OPERATIONS, "ownership", "trees", "outputs", "weights")
)


def having(status, found):
    return {name: outcome.detail for name, outcome in found.items() if outcome.status == status}


def assert_conforms(devices, ops=None, only="", skipping=()):
    """No check fails, and each that is skipped has one of the words `skipping` in its name."""
    found = outcomes(devices, ops, only)
    assert having("failed", found) == {}
    skipped = having("skipped", found).items()
    assert {name: why for name, why in skipped if not any(w in name for w in skipping)} == {}
    assert having("passed", found)
