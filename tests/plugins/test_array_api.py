import array_api_strict as xp
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import collectives
from collectives import ArgumentError, UnsupportedError, dispatch
from tests.plugins.kit import assert_conforms

NAME = "array_api:array_api_strict"


def test_it_conforms():
    assert_conforms(
        NAME, only=("backend/", "members/", "alone/"), skipping=("float8", "float16", "half_mean")
    )


def test_it_reduces_with_every_other_framework():
    members = [xp.asarray([1, 2], dtype=xp.float32), torch.ones(2), jnp.ones(2), np.ones(2, "f4")]
    first, *others = dispatch.all_reduce(members)
    assert type(first) is type(members[0])
    assert [np.from_dlpack(x).tolist() for x in (first, *others)] == [[4, 5]] * 4
    owners = [collectives.device_of(member).backend for member in members]
    assert owners == ["array_api", "torch", "jax", "numpy"]


def test_ranks_may_hold_it_beside_numpy():
    def work(world):
        total = world.all_reduce(xp.ones(2) if world.rank else np.ones(2))
        return collectives.device_of(total).backend, np.from_dlpack(total).tolist()

    results = collectives.launch(work, 2, transport="threads", timeout=60)
    assert results == [("numpy", [2, 2]), ("array_api", [2, 2])]


def test_results_keep_their_devices():
    members = [xp.ones(2), xp.ones(2, device=xp.Device("device1"))]
    assert [x.device for x in dispatch.all_gather(members)] == [x.device for x in members]
    name = str(collectives.device_of(members[1]))
    assert name == f"{NAME}:1"
    assert collectives.to_device(np.ones(2), name).device == members[1].device


def test_a_dtype_that_the_library_lacks_is_refused_before_any_write():
    out = [np.zeros(2, np.float16), None]
    with pytest.raises(UnsupportedError, match=f"member 1: {NAME}:0 cannot take float16"):
        dispatch.broadcast(np.ones(2, np.float16), ["numpy", NAME], out=out)
    assert not out[0].any()


def test_a_device_without_float64_does_not_narrow():
    device = collectives.device_of(xp.ones(1, dtype=xp.float32, device=xp.Device("no_float64")))
    with pytest.raises(UnsupportedError, match="cannot take float64"):
        collectives.to_device(np.ones(1), device)


def test_an_array_off_the_host_is_refused():
    class Remote:
        __dlpack__ = __array_namespace__ = None

        def __dlpack_device__(self):
            return 2, 0

    with pytest.raises(UnsupportedError, match=r"member 0: it is not in host memory.*Remote"):
        dispatch.all_reduce([Remote()])


@pytest.mark.parametrize("name", ["array_api", "array_api:os", "array_api:wave", f"{NAME}:99"])
def test_a_bad_name_is_refused(name):
    with pytest.raises(ArgumentError, match=name):
        collectives.to_device(np.ones(1), name)
