"""The example package, as `make test` installs it: found through its entry point alone."""

import inspect
from pathlib import Path

import collectives_mlx.backend
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch

import collectives
from collectives import UnsupportedError, dispatch
from tests.plugins.kit import assert_conforms


def test_it_conforms():
    assert_conforms("mlx", skipping=("float8", "complex128", "outputs"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_it_reduces_with_torch_and_jax(dtype):
    members = [
        mx.array([256, 1], getattr(mx, dtype)),
        torch.tensor([1, 2], dtype=getattr(torch, dtype)),
        jnp.array([1, 3], dtype),
    ]
    results = dispatch.all_reduce(members)
    assert [(type(x), x.dtype) for x in results] == [(type(x), x.dtype) for x in members]
    assert [x.tolist() for x in results] == [[258, 6]] * 3  # adding in bfloat16 would give 256
    assert str(collectives.device_of(results[0])) == "mlx"


def test_every_bfloat16_survives():
    bits = np.arange(1 << 16, dtype=np.uint16)
    on_mlx = collectives.to_device(bits.view(collectives.as_dtype("bf16")), "mlx")
    on_torch = collectives.to_device(on_mlx, "torch:cpu")
    np.testing.assert_array_equal(on_torch.view(torch.uint16).numpy(), bits)


@pytest.mark.parametrize("transform", [mx.grad, mx.vmap, mx.compile])
def test_a_transformation_is_refused_and_not_cut(transform):
    with pytest.raises(UnsupportedError, match=r"member 0: it is under mx\.grad"):
        transform(lambda x: dispatch.all_reduce([x, x])[0].sum())(mx.ones(2))


@pytest.mark.parametrize("module", [collectives_mlx, collectives_mlx.backend])
def test_the_guide_shows_the_packages_own_code(module):
    guide = Path(__file__).parents[2] / "docs" / "plugins.md"
    _, code = inspect.getsource(module).split("\n\n", 1)  # the docstring is left out
    assert code in guide.read_text()
