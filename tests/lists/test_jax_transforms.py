"""All-JAX lists under `jit`, `grad` and `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from collectives import CollectiveError, dispatch
from tests.support.calls import OPERATIONS, arguments, as_list, expected_results
from tests.support.members import MIXES, assert_bits, members, random_values

DEVICES = MIXES["jax-many"]


def call(operation, tensors, devices=DEVICES, **options):
    results = getattr(dispatch, operation)(*arguments(operation, tensors, devices), **options)
    return as_list(operation, results)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_jit_and_vmap(rng, operation):
    batches = [random_values(rng, (2, 4, 3), "bfloat16") for _ in range(3)]

    def function(tensors):
        assert (
            dispatch.explain(operation, *arguments(operation, tensors, DEVICES)).engine == "device"
        )
        return call(operation, tensors)

    mapped = jax.vmap(function)(members(batches, DEVICES))
    for row in range(2):
        arrays = [batch[row] for batch in batches]
        expected = expected_results(operation, arrays, DEVICES, {})
        for jitted, batch, array in zip(jax.jit(function)(arrays), mapped, expected, strict=True):
            assert_bits(jitted, array)
            assert_bits(batch[row], array)


@pytest.mark.parametrize(
    ("operation", "options"),
    [
        *[(operation, {}) for operation in OPERATIONS],
        *[("all_reduce", {"op": op}) for op in ("mean", "prod", "max")],
        ("reduce_scatter", {"op": "mean", "weights": [1, 0, 3]}),
        ("reduce_scatter", {"op": "prod", "deterministic": True}),
    ],
)
@pytest.mark.parametrize("jit", [False, True])
def test_gradients_equal_torchs(rng, operation, options, jit):
    arrays = [random_values(rng, (4, 3), "float32") for _ in range(3)]
    for array in arrays:
        array[0] = 2  # a three-way tie

    def loss(tensors, devices=DEVICES):
        results = call(operation, tensors, devices, **options)
        return sum((i + 1) * (result**2).sum() for i, result in enumerate(results))

    twins = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = torch.autograd.grad(loss(twins, MIXES["torch"]), twins, materialize_grads=True)
    if jit:
        gradients = jax.jit(jax.grad(loss))(arrays)
    else:  # JAX will not add the results of a shift that lie on different devices
        gradients = jax.grad(loss)(
            members(arrays, MIXES["jax-one"] if operation == "shift" else DEVICES)
        )
    np.testing.assert_allclose(gradients, np.stack(expected), rtol=1e-5)


def test_tracers_beside_concrete_members_and_in_trees():
    constants = members([np.float32([10]), np.float32([100])], DEVICES[:2])

    def function(x):
        return dispatch.all_reduce(
            [{"a": y, "b": y, "step": 1} for y in (constants[0], x, constants[1])]
        )

    assert jax.jit(function)(jnp.ones(1)) == [{"a": 111, "b": 111, "step": 3}] * 3
    assert jax.grad(lambda x: function(x)[2]["b"].sum())(jnp.ones(1)) == 1


def test_exact_folds_under_jit_call_back_to_the_host():
    rows = jnp.float32([[1e8, 1e-45], [1, 1e-45], [-1e8, 0], [1, 0]])
    exact = jax.jit(lambda *xs: dispatch.reduce(xs, deterministic=True))
    assert_bits(exact(*np.asarray(rows)), np.float32([1, 3e-45]))
    weighted = jax.jit(jax.vmap(lambda *xs: dispatch.reduce(xs, "mean", weights=[0.1, 0.2])))
    assert weighted(np.int32([2**31 - 1, 0]), np.int32([2**31 - 1, -4])).tolist() == [2**31 - 1, -2]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: dispatch.all_reduce([torch.ones(2), x]),
        lambda x: dispatch.broadcast(x, ["numpy"]),
        lambda x: dispatch.all_reduce([x, x], route="emulated"),
    ],
)
def test_a_tracer_cannot_cross_the_host(function):
    with pytest.raises(CollectiveError, match=r"member \d is a tracer.*no values"):
        jax.jit(function)(jnp.ones(2))


def test_traced_weights_are_refused():
    with pytest.raises(CollectiveError, match=r"weights.*traced"):
        jax.jit(lambda w: dispatch.reduce([w, w], "mean", weights=w))(jnp.ones(2))


@pytest.mark.parametrize("other", [np.nan, np.inf])
@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd])
def test_the_gradient_of_a_mean_does_not_depend_on_the_values(other, transform):
    def mean(x, **options):
        return dispatch.reduce([x, jnp.float32(other)], "mean", **options)

    assert transform(mean)(1.0) == 0.5
    assert transform(lambda x: mean(x, weights=[1, 3]))(1.0) == 0.25
