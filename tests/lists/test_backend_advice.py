"""What the errors of the NumPy, torch and JAX backends advise gives the right value."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import collectives
from collectives import CollectiveError, dispatch

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.tensor([1.0, 0.0, 3.0])


def advises(text):
    return pytest.raises(CollectiveError, match=text)


@pytest.mark.parametrize(
    ("make", "advice", "follow"),
    [
        (X.to_sparse, r"Use \.to_dense\(\)", lambda x: x.to_dense()),
        (X.to_mkldnn, r"Use \.to_dense\(\)", lambda x: x.to_dense()),
        (
            lambda: torch.quantize_per_tensor(X, 0.5, 1, torch.qint8),
            r"Use \.dequantize\(\)",
            lambda x: x.dequantize(),
        ),
        (
            lambda: torch.masked.masked_tensor(torch.tensor([1.0, 7.0, 3.0]), X > 0),
            r"Pass \.to_tensor\(value\).* 0 in a sum",
            lambda x: x.to_tensor(0),
        ),
        (
            lambda: np.ma.masked_array([1.0, 7.0, 3.0], [False, True, False]),
            r"Pass \.filled\(value\).* 0 in a sum",
            lambda x: x.filled(0),
        ),
        (lambda: AsyncCollectiveTensor(X), r"Pass \.clone\(\)", lambda x: x.clone()),
        (lambda: FakeTensorMode().from_tensor(X), "made outside FakeTensorMode", lambda x: X),
    ],
)
def test_converting_a_member(make, advice, follow):
    x = make()
    with advises(advice):
        dispatch.reduce([x, x])
    assert dispatch.reduce([follow(x), follow(x)]).tolist() == [2, 0, 6]


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_the_parts_of_a_nested_tensor(layout):
    x = torch.nested.nested_tensor([X, X[:1]], layout=layout)
    with advises(r"parts, from \.unbind\(\)"):
        dispatch.reduce([x, x])
    assert [part.tolist() for part in dispatch.reduce([x.unbind()] * 2)] == [[2, 0, 6], [2]]


def test_modules_without_values():
    meta, lazy = torch.nn.Linear(3, 1, bias=False, device="meta"), torch.nn.LazyLinear(1)
    with advises(r"load_state_dict\(\.\.\., assign=True\)"):
        dispatch.reduce([meta.weight] * 2)
    meta.load_state_dict({"weight": X[None]}, assign=True)
    assert dispatch.reduce([meta.weight] * 2).tolist() == [[2, 0, 6]]
    with advises("Run its module once"):
        dispatch.reduce([lazy.weight] * 2)
    lazy(X)
    assert torch.equal(dispatch.reduce([lazy.weight] * 2), 2 * lazy.weight)


@pytest.mark.parametrize(
    "make", [torch.inference_mode()(lambda: torch.ones(3)), lambda: torch._efficientzerotensor(3)]
)
def test_a_clone_of_an_out_that_cannot_be_written(make):
    with advises("Pass a clone"):
        dispatch.reduce([X, X], out=make())
    dispatch.reduce([X, X], out=(clone := make().clone()))
    assert clone.tolist() == [2, 0, 6]


def test_an_inference_tensor_as_out():
    out = torch.inference_mode()(torch.ones)(3)
    with advises(r"under torch.inference_mode\(\)"):
        dispatch.reduce([X, X], out=out)
    with torch.inference_mode():
        dispatch.reduce([X, X], out=out)
    assert out.tolist() == [2, 0, 6]


def test_a_read_only_array_as_out():
    x = X.numpy().copy()
    x.flags.writeable = False
    with advises("Pass a writable array, or None"):
        dispatch.all_reduce([x, x], out=[x, None])
    assert np.array(dispatch.all_reduce([x, x], out=[x.copy(), None])).tolist() == [[2, 0, 6]] * 2


def test_backward_in_place_of_a_tangent():
    x = X.clone().requires_grad_()
    with forward_ad.dual_level(), advises("Use backward"):
        dispatch.reduce([forward_ad.make_dual(X, X), X])
    dispatch.reduce([x, X], "prod").sum().backward()
    assert torch.equal(x.grad, X)


def test_a_gradient_that_one_of_torchs_collectives_has_yet_to_finish():
    x = X.clone().requires_grad_()
    dispatch.reduce([x, x]).backward(AsyncCollectiveTensor(X))
    assert x.grad.tolist() == [2, 0, 6]


@pytest.mark.parametrize(
    ("dtype", "device", "advice"),
    [
        (ml_dtypes.float8_e3m4, "torch:cpu", "Cast first.*give a collective dtype="),
        (np.float64, "jax:cpu:0", 'cast first, or give a collective dtype="float32"'),
    ],
)
def test_a_dtype_that_the_framework_lacks(dtype, device, advice):
    x = X.numpy().astype(dtype)
    with advises(advice):
        collectives.to_device(x, device)
    assert collectives.to_device(x.astype("float32"), device).tolist() == [1, 0, 3]
    assert dispatch.broadcast(x, [device], dtype="float32")[0].tolist() == [1, 0, 3]


def test_a_sharding_that_does_not_divide_the_result():
    def over(count):
        return jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:count], "x"), jax.P("x"))

    with advises("a sharding that divides it evenly, or one device"):
        collectives.to_device(jnp.arange(3), over(2))
    for place in (over(3), jax.devices()[1]):
        assert collectives.to_device(jnp.arange(3), place).tolist() == [0, 1, 2]
