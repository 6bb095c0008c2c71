"""Which cases of a slow test wait for `make soak`."""

import pytest


def always(kept, cases):
    """Parameters, of which all but the `kept` ones are marked."""
    cases = list(cases)
    assert set(kept) <= set(cases)
    return [
        pytest.param(
            *case if type(case) is tuple else [case], marks=[pytest.mark.soak] * (case not in kept)
        )
        for case in cases
    ]
