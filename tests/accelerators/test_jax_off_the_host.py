"""JAX's CPU devices, taken for accelerators: the downloads and two-level plans of GPUs and TPUs."""

import functools

import jax
import numpy as np
import pytest

from collectives import Device, dispatch, to_device
from collectives_jax import backend, names
from tests.plugins.kit import assert_conforms
from tests.support.accelerator import Accelerator

CHIPS = ["jax:cpu:2", "jax:cpu:0", "jax:cpu:1"]


@pytest.fixture(autouse=True)
def off_the_host(monkeypatch):
    monkeypatch.setattr(names, "Device", functools.partial(Device, on_host=False))
    backend._spec.cache_clear()
    with Accelerator("passing"):  # which drops the cached plans and device names
        yield
    backend._spec.cache_clear()


def test_beside_numpy():
    checks = ("all_reduce", "reduce_scatter", "broadcast", "ownership", "half_mean", "weights")
    assert_conforms(CHIPS, dispatch, only=tuple(f"mixed/{name}" for name in checks))


def test_two_levels_on_concrete_members_inside_jit():
    members = [to_device(np.float16([4, 40000]), device) for device in [*CHIPS, "numpy"]]
    options = {"op": "mean", "weights": [1, 0, 3, 4]}
    steps = dispatch.explain("all_reduce", members, **options).steps
    assert [step.engine for step in steps] == ["device", "lax", "host", "host", "device"]
    results = []
    jax.jit(lambda: results.extend(dispatch.all_reduce(members, **options)))()
    assert [result.tolist() for result in results] == [[4, 40000]] * 4
