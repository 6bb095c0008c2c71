"""The example package, as `make test` installs it: found through its entry point alone."""

from pathlib import Path

import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch

import collectives
from collectives import UnsupportedError, dispatch
from tests.plugins.kit import assert_conforms
from tests.support.scripts import run_python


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


def test_without_the_plugin_its_arrays_take_the_array_api_fallback():
    source = """
        import collectives, mlx.core as mx, numpy as np
        collectives.unregister("mlx")
        total, _ = collectives.dispatch.all_reduce([mx.ones(2), np.ones(2, "f4")])
        print(collectives.device_of(total).backend, type(total) is mx.array, total.tolist())
    """
    assert run_python(source).stdout == "array_api True [2.0, 2.0]\n"


def test_ranks_may_hold_it_beside_torch():
    def work(world):
        mine = mx.ones(2, mx.bfloat16) if world.rank else torch.ones(2, dtype=torch.bfloat16)
        total = world.all_reduce(mine)
        return type(total), total.tolist()

    results = collectives.launch(work, 2, transport="threads", timeout=60)
    assert results == [(torch.Tensor, [2, 2]), (mx.array, [2, 2])]


def test_every_bfloat16_survives():
    bits = np.arange(1 << 16, dtype=np.uint16)
    on_mlx = collectives.to_device(bits.view(collectives.as_dtype("bf16")), "mlx")
    on_torch = collectives.to_device(on_mlx, "torch:cpu")
    np.testing.assert_array_equal(on_torch.view(torch.uint16).numpy(), bits)


@pytest.mark.parametrize("transform", [mx.grad, mx.vmap, mx.compile])
def test_a_transformation_is_refused_and_not_cut(transform):
    with pytest.raises(UnsupportedError, match=r"member 0: it is under mx\.grad"):
        transform(lambda x: dispatch.all_reduce([x, x])[0].sum())(mx.ones(2))


@pytest.mark.parametrize("module", ["__init__.py", "backend.py"])
def test_the_guide_shows_the_packages_own_code(module):
    root = Path(__file__).parents[2]
    source = (root / "examples/collectives-mlx/src/collectives_mlx" / module).read_text()
    _docstring, code = source.split("\n\n", 1)
    assert code in (root / "docs/plugins.md").read_text()
