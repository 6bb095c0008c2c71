"""Gradients in torch, and calls inside `torch.compile`."""

import gc
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import collectives
from collectives import Dispatcher, GradientError, dispatch
from tests.support.calls import ONE_SENDER, arguments, as_list
from tests.support.scripts import run_python

device_only = Dispatcher(engines=["device"])
EVEN = [(3, 2)] * 3
CASES = [
    *[("all_reduce", EVEN, {"op": op}) for op in ("sum", "mean", "prod", "min", "max")],
    ("all_reduce", [()] * 3, {"op": "mean", "weights": [1, 0, 2.5]}),
    ("reduce", EVEN, {"op": "prod", "root": 2}),
    ("reduce", EVEN, {"op": "mean", "weights": [1, 2, 3]}),
    ("reduce_scatter", EVEN, {"dim": 1, "op": "mean"}),
    ("reduce_scatter", EVEN, {"op": "max", "sizes": [0, 1, 2]}),
    ("all_gather", [(2, 1), (2, 0), (2, 3)], {"dim": -1}),
    ("all_gather", [()] * 3, {"stack": True}),
    ("gather", [(1, 2), (2, 2), (0, 2)], {"root": 2}),
    ("gather", EVEN, {"stack": True, "dim": 1}),
    ("all_to_all", [(2, 1), (2, 3), (2, 0)], {"split_dim": 0, "concat_dim": 1}),
    ("all_to_all", [(3,), (1,), (2,)], {"sizes": [[2, 0, 1], [0, 0, 1], [1, 0, 1]]}),
    ("broadcast", EVEN, {}),
    ("scatter", EVEN, {"dim": 1}),
    ("shift", EVEN, {"offset": 2}),
    ("shift", EVEN, {"offset": -2, "wrap": False}),
]


def leaves(shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, dtype=dtype, generator=generator).requires_grad_() for shape in shapes
    ]


def check_twice(function, inputs):
    assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize(("operation", "shapes", "options"), CASES)
@pytest.mark.parametrize("way", ["host", "emulated", "device", "mixed", "trees", "device-trees"])
def test_to_second_order(way, operation, shapes, options):
    ops = device_only if "device" in way else dispatch
    devices = ["torch:cpu", "numpy" if way == "mixed" else "torch:cpu", "torch:cpu"]
    constant = leaves(shapes)[1].detach().numpy() + 0.25

    def function(*inputs):
        tensors = [constant if place == "numpy" else x for x, place in zip(inputs * 3, devices)]
        if "trees" in way:
            tensors = [
                {"x": x, "square": x * x, "count": torch.ones(x.shape).int()} for x in tensors
            ]
        route = "emulated" if way == "emulated" else "auto"
        if "weights" in options and way == "device-trees":
            tensors = [{**tree, "count": None} for tree in tensors]
        results = getattr(ops, operation)(
            *arguments(operation, tensors, devices), route=route, **options
        )
        results = as_list(operation, results)
        if "trees" in way:
            results = [tree[key] for tree in results if tree for key in ("x", "square")]
        return tuple(result for result in results if isinstance(result, torch.Tensor))

    check_twice(function, leaves(shapes[:1] if operation in ONE_SENDER else shapes))


@pytest.mark.parametrize("ops", [dispatch, device_only])
@pytest.mark.parametrize("op", ["sum", "mean", "prod"])
def test_complex(ops, op):
    check_twice(lambda *xs: tuple(ops.all_reduce(xs, op)), leaves(EVEN, torch.complex128))
    check_twice(lambda *xs: ops.reduce(xs, op, dtype="complex128"), leaves(EVEN))


@pytest.mark.parametrize("zeros", [[0], [0, 2]])
def test_prod_at_zeros(zeros):
    inputs = leaves(EVEN)
    for member in zeros:
        inputs[member].data[0] = 0
    check_twice(lambda *xs: tuple(dispatch.all_reduce(xs, "prod")), inputs)


def scalars(*given, dtype=None):
    return [torch.tensor(float(x), dtype=dtype, requires_grad=True) for x in given]


@pytest.mark.parametrize(
    ("op", "scale", "expected"), [("sum", 1, 2), ("mean", 1, 1), ("sum", 4, 5)]
)
def test_backward_from_every_result(op, scale, expected):
    inputs = [torch.tensor(x, requires_grad=True) for x in ([2.0, 5.0], [4.0, 1.0])]
    first, second = dispatch.all_reduce(inputs, op)
    (first + scale * second).sum().backward()
    assert [x.grad.tolist() for x in inputs] == [[expected] * 2] * 2


def test_ties_share_the_gradient_with_constants_too():
    inputs = scalars(3, 3, 1)
    constant = np.array(3, "f4")
    result = dispatch.reduce([*inputs, constant, jnp.float32(3)], "max")
    constant[...] = 9  # too late to matter
    result.backward()
    assert [x.grad for x in inputs] == [0.25, 0.25, 0]


def test_unused_results_and_members_without_gradients():
    inputs = [*scalars(1, 2), torch.tensor(3.0)]
    dispatch.shift(inputs)[1].backward()
    assert [x.grad for x in inputs] == [1, 0, None]


def test_a_member_with_no_rows():
    inputs = leaves([(2, 4), (1, 4)])
    results = dispatch.all_to_all(inputs, sizes=[[2, 0], [1, 0]])
    sum(result.sum() for result in results).backward()
    assert [len(result) for result in results] == [3, 0]
    assert all((x.grad == 1).all() for x in inputs)


def test_gradients_come_back_in_each_members_dtype_without_overflow():
    inputs = scalars(1, 2, dtype=torch.float16)
    torch.autograd.backward(dispatch.all_reduce(inputs, "mean"), [torch.tensor(40000.0).half()] * 2)
    assert [x.grad for x in inputs] == [40000, 40000]
    half, double = scalars(2, dtype=torch.bfloat16) + scalars(3, dtype=torch.float64)
    dispatch.reduce([half, double], "prod", dtype="float32").backward()
    assert (half.grad, half.grad.dtype, double.grad) == (3, torch.bfloat16, 2)


def test_results_may_be_changed_in_place_and_take_sparse_gradients():
    (table,) = leaves([(4, 2)])
    first, second = dispatch.broadcast(table, ["torch:cpu"] * 2)
    looked_up = torch.nn.functional.embedding(torch.tensor([1]), second, sparse=True)
    (first.mul_(2).sum() + looked_up.sum()).backward()
    assert table.grad[:, 0].tolist() == [2, 3, 2, 2]


def test_backward_is_a_traced_call_and_holds_no_tensor():
    inputs = leaves(EVEN)
    with collectives.trace() as calls:
        results = dispatch.all_gather(inputs)
        loss, gone = results[0].sum(), weakref.ref(results[1])
        gc.disable()
        del results
        gc.enable()
        assert gone() is None
        loss.backward()
    assert [call.operation for call in calls] == ["all_gather", "reduce_scatter"]


@pytest.mark.parametrize("ops", [dispatch, device_only])
def test_writes_are_seen_by_autograd(ops):
    (weight,) = scalars(2)
    saved = torch.tensor(3.0)
    loss = weight * saved
    ops.all_reduce([saved, torch.tensor(1.0)], out=[saved, None])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_is_refused_where_a_gradient_is_needed():
    parameters = [torch.nn.Parameter(torch.ones(2)) for _ in range(2)]
    for out in (parameters, [torch.zeros(2), None]):
        with pytest.raises(GradientError, match="does not support automatic differentiation"):
            dispatch.all_reduce(parameters, out=out)
    with torch.no_grad():
        dispatch.all_reduce(parameters, out=parameters)
    assert parameters[0].tolist() == [2, 2]


def test_a_forward_mode_tangent_is_not_dropped():
    with forward_ad.dual_level(), pytest.raises(GradientError, match="forward-mode"):
        dispatch.all_reduce([forward_ad.make_dual(torch.ones(2), torch.ones(2))])


COMPILED = """
import numpy as np, torch
from collectives import dispatch

@torch.compile(backend="aot_eager")
def step(a, b, c):
    first, second, third = dispatch.all_reduce([a * 2, b, c], "mean")
    trees = dispatch.all_gather([{"x": first}, {"x": second.sin()}])
    return trees[0]["x"].sum(), third

for value in (1.0, 4.0):
    a = torch.full((int(value),), value, requires_grad=True)
    loss, third = step(a, torch.ones_like(a), np.zeros(len(a), "f4"))
    loss.backward()
    mean = (2 * a.detach() + 1) / 3
    torch.testing.assert_close(loss, (mean + mean.sin()).sum())
    torch.testing.assert_close(a.grad, (1 + mean.cos()) * 2 / 3)
    assert third.tolist() == mean.tolist()
"""


def test_inside_torch_compile_even_as_the_first_call():
    run_python(COMPILED)
