"""Advice about types, dtypes and reductions works when it is followed to the letter."""

import array
import decimal
import itertools
import re
import types
from concurrent.futures import Future

import array_api_strict as xp
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import torch
from torch.distributed import ReduceOp as TorchOp

import collectives
from collectives import ArgumentError, Mesh, Partial, as_dtype, dispatch, distribute, to_device
from tests.advice.following import message_of, plain
from tests.support.scripts import run_python

VALUES = np.array([1, 2])


def only(*methods):
    forwarded = {name: staticmethod(getattr(VALUES, name)) for name in methods}
    return type("Stranger", (), forwarded)()


def finished():
    future = Future()
    future.set_result(VALUES)
    return future


STRANGERS = {
    "dlpack": (lambda: only("__dlpack__"), [2, 4]),
    "dlpack_device": (lambda: only("__dlpack__", "__dlpack_device__"), [2, 4]),
    "array": (lambda: only("__array__"), [2, 4]),
    "interface": (
        lambda: types.SimpleNamespace(__array_interface__=VALUES.__array_interface__),
        [2, 4],
    ),
    "buffer": (lambda: array.array("f", [1, 2]), [2, 4]),
    "memoryview": (lambda: memoryview(VALUES), [2, 4]),
    "bytearray": (lambda: bytearray([1, 2]), [2, 4]),
    "namespace": (lambda: types.SimpleNamespace(w=VALUES), {"w": [2, 4]}),
    "set": (lambda: {8, 1}, [2, 16]),
    "range": (lambda: range(1, 3), [2, 4]),
    "keys": (lambda: {1: 0}.keys(), [2]),
    "generator": (lambda: (x for x in [VALUES]), [[2, 4]]),
    "decimal": (lambda: decimal.Decimal("1.5"), 3),
    "sparse": (lambda: scipy.sparse.csr_array([[0, 2]]), [[0, 4]]),
    "future": (finished, [2, 4]),
    "sharded": (lambda: distribute(VALUES, Mesh(2, ["numpy"] * 2), "S[0]"), [2, 4]),
    "module": (lambda: torch.nn.PReLU(), {"weight": [0.5]}),
}


def on_list(members, *arguments, **options):
    return dispatch.all_reduce(members, *arguments, **options)[0]


def on_ranks(members, *arguments, **options):
    def run(world):
        try:
            return world.all_reduce(members[world.rank], *arguments, **options)
        except collectives.CollectiveError as error:
            return error

    results = collectives.launch(run, len(members), transport="threads", timeout=20)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results[0]


both = pytest.mark.parametrize("reduce", [on_list, on_ranks])


@both
@pytest.mark.parametrize("name", STRANGERS)
def test_a_value_that_no_backend_owns(name, reduce):
    make, expected = STRANGERS[name]
    message = message_of(lambda: reduce([make(), make()]))
    assert "no backend takes the type" in message
    code = re.search("`(.*?)`", message)[1]
    members = [eval(code, {"np": np, "x": make()}) for _ in range(2)]
    assert plain(reduce(members)) == expected


def member(text, values):
    device, dtype = text.split()
    return to_device(np.array(values).astype(as_dtype(dtype)), device)


def advised_dtype(call):
    return re.search(r'dtype="(\w+)"', message_of(call))[1]


@both
@pytest.mark.parametrize(
    ("members", "op", "dtype", "total"),
    [
        ("jax f32, numpy f64", "sum", "float32", 3),
        ("numpy i64, jax i32", "sum", "int32", 3),
        ("jax u32, jax i32", "xor", "int32", 3),
        ("jax f32, jax i32", "sum", "float32", 3),
        ("jax complex64, torch f64", "sum", "complex64", 3),
        ("torch f32, numpy f64", "sum", "float64", 3),
        ("numpy u64, numpy i64", "or", "int64", 3),
        ("torch bf16, numpy complex64", "sum", "complex64", 3),
        ("torch bf16, numpy i64", "sum", "float64", 3),
        ("numpy f16, numpy f32, numpy complex64", "sum", "complex64", 6),
    ],
)
def test_members_of_different_dtypes(members, op, dtype, total, reduce):
    members = [member(text, [i]) for i, text in enumerate(members.split(", "), 1)]
    assert advised_dtype(lambda: reduce(members, op)) == dtype
    assert plain(reduce(members, op, dtype=dtype)) == [total]


def test_advice_that_narrows_says_so():
    assert "changes any value" in message_of(lambda: on_list([jnp.ones(1), np.ones(1)]))
    assert "changes any value" not in message_of(lambda: on_list([torch.ones(1), np.ones(1)]))


def test_no_pair_of_dtypes_is_advised_one_that_loses_values():
    names = ["bool", "int8", "u16", "i32", "float8_e4m3fn", "float8_e5m2", "bf16", "f16", "f64"]
    for first, second in itertools.combinations(names, 2):
        members = [member(f"numpy {first}", [0]), member(f"numpy {second}", [111])]
        dtype = advised_dtype(lambda members=members: dispatch.all_gather(members))
        assert dispatch.all_gather(members, dtype=dtype)[0][1] == float(members[1][0])


@both
@pytest.mark.parametrize(
    ("values", "op", "expected"),
    [
        ([True, True], "sum", 2),
        ([True, False], "mean", 0.5),
        ([0.0, 0.5], "any", True),
        ([1, 256], "all", True),
        ([1.0, 3.0], "xor", 2),
    ],
)
def test_a_reduction_that_the_dtype_lacks(values, op, expected, reduce):
    members = [jnp.array([value]) for value in values]
    dtype = advised_dtype(lambda: reduce(members, op))
    assert plain(reduce(members, op, dtype=dtype)) == [expected]
    choices = message_of(lambda: reduce(members, op)).partition("Use one of")[2]
    for other in re.findall(r"'(\w+)'", choices):
        assert dispatch.explain("all_reduce", members, other).steps


def test_a_dtype_that_an_array_library_lacks():
    half, devices = np.array([1.5], np.float16), [collectives.device_of(xp.asarray(0))]
    dtype = advised_dtype(lambda: to_device(half, devices[0]))
    assert plain(to_device(half.astype(dtype), devices[0])) == [1.5]
    assert plain(dispatch.broadcast(half, devices, dtype=dtype)) == [[1.5]]


@both
@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "SUM": 16,
        "AVG": 8,
        "PRODUCT": 60,
        "MIN": 6,
        "MAX": 10,
        "BAND": 2,
        "BOR": 14,
        "BXOR": 12,
    }.items(),
)
def test_torchs_reductions(name, expected, reduce):
    op = getattr(TorchOp, name)
    for given in op, TorchOp(op):
        assert plain(reduce([np.array([6]), torch.tensor([10])], given)) == [expected]
        mesh = Mesh(2, ["numpy"] * 2)
        terms = collectives.from_shards([np.array([6]), np.array([10])], mesh, Partial(given))
        assert plain(terms) == [expected]


def test_other_things_are_no_reductions():
    with pytest.raises(ArgumentError, match="Multiply by the factor first, and use op='sum'"):
        dispatch.all_reduce([VALUES], TorchOp.PREMUL_SUM)
    for op in 0, TorchOp, torch.sum, types.SimpleNamespace(name="SUM"):
        with pytest.raises(ArgumentError, match="must be one of"):
            dispatch.all_reduce([VALUES], op)


def test_reductions_are_parsed_without_torch():
    run_python(
        """
        import contextlib, sys, collectives
        with contextlib.suppress(collectives.ArgumentError):
            collectives.Partial(object())
        assert "torch" not in sys.modules
        """
    )
