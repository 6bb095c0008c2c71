"""Provoking an error, and doing what it says."""

import re

import numpy as np
import pytest

from collectives import CollectiveError, ShardedTensor, to_device


def message_of(call):
    with pytest.raises(CollectiveError) as caught:
        call()
    return str(caught.value)


def plain(value):
    if isinstance(value, ShardedTensor):
        return plain(value.full())
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return np.asarray(to_device(value, "numpy")).tolist() if hasattr(value, "shape") else value


def follow(wrong, advice, right, expected):
    """`wrong()` must give the advice. `right` takes what its groups match, and gives `expected`."""
    found = re.search(advice, message := message_of(wrong))
    assert found, message
    assert plain(right(*found.groups())) == expected


def table(*rows):
    """Each row holds the arguments of `follow`, and then any marks."""
    params = [pytest.param(row[:4], id=re.sub(r"\W+", "_", row[1]), marks=row[4:]) for row in rows]
    return pytest.mark.parametrize("row", params)
