"""Weighted means."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from collectives import CollectiveError, Dispatcher, dispatch
from tests.support.calls import FOLDS, check
from tests.support.members import (
    COMPLEX,
    FLOATS,
    INTS,
    MIXES,
    members,
    random_bits,
    random_values,
    values,
)

WAYS = {
    "host": (dispatch, MIXES["mixed"]),
    "lax": (Dispatcher(engines=["lax"]), MIXES["jax-many"]),
    "torch-device": (Dispatcher(engines=["device"]), MIXES["torch"]),
    "jax-device": (Dispatcher(engines=["device"]), MIXES["jax-one"]),
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", INTS + FLOATS + COMPLEX)
@pytest.mark.parametrize("weights", [[3, 0, 7], [0.1, 2.5, 1e-3]])
def test_the_host_gives_the_references_bits(rng, dtype, weights):
    make = random_bits if dtype in INTS else lambda *given: random_values(*given) / np.float32(7)
    arrays = [make(rng, (5, 67), dtype).astype(dtype) for _ in range(3)]
    for operation in FOLDS:
        check(dispatch, operation, arrays, MIXES["mixed"], op="mean", weights=weights)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("given", "weights", "expected"),
    [
        ([1.5, 6, np.inf], [2, 1, 0], 3),
        ([np.nan, 5, np.nan], [0, 1, 0], 5),
        ([40000, 40000, 40000], [1000, 3000, 4000], 40000),
        ([1, 3, 9], [2.0**1000, 2.0**1000, 0], 2),
        ([1, 3, 9], [2.0**-1000, 2.0**-1000, 0], 2),
    ],
)
def test_on_every_engine(way, dtype, given, weights, expected):
    ops, devices = WAYS[way]
    tensors = members([np.full(3, value, dtype) for value in given], devices)
    for operation in (ops.all_reduce, ops.reduce_scatter):
        for result in operation(tensors, op="mean", weights=weights):
            assert (values(result) == expected).all()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("weights", [[0.25, 0.25, 0.5], [0.75, 0, 0], [2.0**-9, 2.0**-10, 0]])
def test_weights_that_add_up_to_one_or_less_do_not_overflow(way, weights):
    """The lowest float is what attention masks hold."""
    ops, devices = WAYS[way]
    mask = np.full(3, jnp.finfo("bfloat16").min, jnp.bfloat16)
    total = ops.reduce(members([mask] * 3, devices), "mean", weights=weights)
    assert values(total).tolist() == mask.tolist()


def test_a_number_of_weight_zero_need_not_fit_in_a_float():
    assert dispatch.reduce([10**400, 3], "mean", weights=[0, 1]) == 3


@pytest.mark.parametrize("value", [2**63 - 1, -(2**63), 7, -7])
def test_equal_integers_give_that_value_back(value):
    assert dispatch.reduce([np.int64(value)] * 3, "mean", weights=[0.1, 0.7, 1 / 3]) == value


def test_forms_of_weights():
    for weights in (torch.tensor([2, 1]), np.float16([2, 1]), [jnp.array(2), np.True_], (2, 1.0)):
        assert dispatch.reduce([1.5, 6], "mean", weights=weights) == 3


@pytest.mark.parametrize(
    ("op", "weights", "message"),
    [
        ("mean", [1, -1], r"weights\[1\] is -1"),
        ("mean", [np.nan, 1], r"weights\[0\] is nan"),
        ("mean", [1, np.inf], r"weights\[1\] is inf"),
        ("mean", [0, 0.0], "all weights are zero"),
        ("mean", [1, 2, 3], "3 weights for 2 members"),
        ("mean", [1, "2"], "real number"),
        ("mean", [1, 1j], "real number"),
        ("mean", 1, "must be a list"),
        ("mean", torch.ones(2, requires_grad=True), "needs a gradient"),
        ("sum", [1, 1], "go with op='mean'"),
    ],
)
def test_bad_weights(op, weights, message):
    with pytest.raises(CollectiveError, match=message):
        dispatch.all_reduce([np.ones(2), np.ones(2)], op, weights=weights)
