"""Which route and engine a call takes, since values cannot show a silent fallback."""

import pickle

import numpy as np
import pytest

import collectives
from collectives import CollectiveOps, Dispatcher, RouteError, dispatch, emulated
from tests.support.calls import OPERATIONS, arguments
from tests.support.members import MIXES, members


def ones(mix, dtype="f4", length=6):
    return members([np.ones(length, dtype)] * 3, MIXES[mix])


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    ("mix", "route", "backend", "engine"),
    [
        ("numpy", "native", "numpy", "host"),
        ("torch", "native", "torch", "host"),
        ("jax-one", "native", "jax", "host"),
        ("jax-many", "native", "jax", "lax"),
        ("mixed", "emulated", None, "host"),
    ],
)
def test_routes(operation, mix, route, backend, engine):
    if operation in ("broadcast", "scatter", "gather"):
        engine = "host"  # plain copies
    given = arguments(operation, ones(mix), MIXES[mix])
    with collectives.trace() as calls:
        how = dispatch.explain(operation, *given)
        assert not calls
        getattr(dispatch, operation)(*given)
    assert (how.route, how.backend, how.engine, how.host_bytes) == (route, backend, engine, 0)
    assert [(step.action, step.engine) for step in how.steps] == [(operation, engine)]
    assert [(call.route, call.engine, call.reason) for call in calls] == [
        (route, engine, how.reason)
    ]


@pytest.mark.parametrize(
    ("operation", "tensors", "options", "reason"),
    [
        ("all_reduce", ones("jax-many"), {"deterministic": True}, "deterministic"),
        ("all_reduce", ones("jax-many", "i4"), {"op": "mean"}, "wraps"),
        ("reduce_scatter", ones("jax-many", length=4), {}, "differing sizes"),
        ("all_gather", ones("jax-many", length=0), {}, "empty"),
        ("all_reduce", ones("jax-one"), {}, "distinct devices"),
    ],
)
def test_lax_declines_with_a_reason(operation, tensors, options, reason):
    how = dispatch.explain(operation, tensors, **options)
    assert (how.route, how.engine) == ("native", "host")
    assert "lax declined" in how.reason
    with pytest.raises(RouteError, match=f"lax declined: .*{reason}"):
        getattr(Dispatcher(engines=["lax"]), operation)(tensors, **options)


def test_deterministic_keeps_lax_where_nothing_rounds():
    assert (
        dispatch.explain("all_reduce", ones("jax-many", "i4"), deterministic=True).engine == "lax"
    )


def test_forced_routes():
    for how in (
        dispatch.explain("all_reduce", ones("jax-many"), route="emulated"),
        emulated.explain("all_reduce", ones("jax-many")),
    ):
        assert (how.route, how.backend, how.engine) == ("emulated", "jax", "host")
    with pytest.raises(RouteError, match="mix torch, jax and numpy"):
        dispatch.all_reduce(ones("mixed"), route="native")


def test_a_dispatcher_without_host_does_not_fall_back():
    with pytest.raises(RouteError, match="Add 'host'"):
        Dispatcher(engines=["device"]).all_reduce(ones("mixed"))
    with pytest.raises(RouteError, match="no loaded plugin has an engine 'laxx'"):
        Dispatcher(engines=["laxx"]).all_reduce(ones("jax-many"))


def test_a_cast_is_a_step_before_a_native_engine():
    how = dispatch.explain("all_reduce", ones("jax-many", "i4"), dtype="float32")
    assert [step.action for step in how.steps] == ["cast", "all_reduce"]
    assert "2. all_reduce (lax): sum float32[6] on jax:cpu:2, jax:cpu:0, jax:cpu:3" in str(how)


def test_dispatchers_are_collective_ops_and_can_be_pickled():
    assert isinstance(dispatch, CollectiveOps)
    assert not isinstance(np, CollectiveOps)
    assert repr(pickle.loads(pickle.dumps(emulated))) == "Dispatcher(engines=['host'])"


@pytest.mark.parametrize("mix", MIXES)
def test_a_shift_past_the_end_needs_no_engine(mix):
    assert dispatch.shift(ones(mix), 3, wrap=False) == [None] * 3
    assert dispatch.explain("shift", ones(mix), -3, wrap=False).steps == ()


def test_numbers_say_so_when_emulation_is_forced():
    assert dispatch.explain("all_reduce", [1, 2]).route == "native"
    assert dispatch.explain("all_reduce", [1, 2], route="emulated").route == "emulated"
    assert dispatch.all_reduce([2**70, 1], route="emulated") == [2**70 + 1] * 2
