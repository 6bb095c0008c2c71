"""`explain`, the algorithm in a trace, and the switch that forces one."""

import numpy as np
import pytest

import collectives
from collectives import ArgumentError, MismatchError
from collectives.testing import oracle
from tests.groups.ranks import DEADLINE, LARGE, SMALL, assert_same, assert_usable, error_of, members


@pytest.mark.parametrize(
    ("forced", "size", "operation", "length", "expected"),
    [
        ("auto", 3, "all_reduce", SMALL, "eager"),
        ("auto", 3, "all_reduce", LARGE, "two_shot"),
        ("auto", 2, "reduce", LARGE, "one_shot"),
        ("auto", 3, "reduce_scatter", LARGE, "one_shot"),
        ("auto", 3, "all_gather", LARGE, "all_to_all_v"),
        ("eager", 3, "all_reduce", LARGE, "two_shot"),  # it does not fit
        ("one_shot", 3, "all_reduce", SMALL, "one_shot"),
        ("one_shot", 3, "all_reduce", LARGE, "one_shot"),
        ("two_shot", 2, "reduce", SMALL, "two_shot"),
        ("two_shot", 3, "reduce_scatter", SMALL, "one_shot"),  # it has no second phase
        ("all_to_all_v", 3, "shift", SMALL, "all_to_all_v"),
    ],
)
def test_the_trace_has_the_algorithm_that_explain_names(forced, size, operation, length, expected):
    def check(world):
        world.algorithm, xs = forced, members(world, length)
        with collectives.trace() as calls:
            how = world.explain(operation, xs[world.rank])
            result = getattr(world, operation)(xs[world.rank])
        (call,) = calls
        assert (call.algorithm, call.route, call.reason) == (how.algorithm, how.route, how.reason)
        assert how.algorithm == expected and f"by {expected} on threads" in str(how)
        if operation != "reduce":
            assert_same(result, getattr(oracle, operation)(xs)[world.rank])

    collectives.launch(check, size, timeout=DEADLINE)


def test_explain_checks_and_compares_but_writes_nothing(ranks):
    def check(world):
        x, out = np.ones(2, "f4"), np.zeros(2, "f4")
        mixed = collectives.to_device(x, "torch:cpu") if world.rank else x
        how = world.explain("all_reduce", mixed, op="mean", out=None if world.rank else out)
        assert (how.route, how.engine, how.host_bytes) == ("emulated", world.transport, 0)
        assert "mix numpy and torch" in how.reason and how.steps and not out.any()
        error_of(lambda: world.explain("all_reduce", x[world.rank :]), MismatchError)
        error_of(lambda: world.explain("all_reduce", x, out=out[world.rank :]), MismatchError)
        error_of(lambda: world.explain("sum" if world.rank else "all_reduce", x), ArgumentError)
        call = (
            (lambda: world.explain("all_reduce", x)) if world.rank else lambda: world.all_reduce(x)
        )
        assert "rank 1 called explain on all_reduce" in str(error_of(call, MismatchError))
        assert_usable(world)

    ranks(2).run(check)


def test_the_switch(monkeypatch):
    def check(world):
        assert world.algorithm == world.split(0).algorithm == "two_shot"
        world.algorithm = ["one_shot", "auto"][world.rank]
        return str(error_of(lambda: world.all_reduce(1), MismatchError))

    monkeypatch.setenv("COLLECTIVES_ALGORITHM", " Two_Shot")
    assert "rank 0 set algorithm='one_shot'" in collectives.launch(check, 2, timeout=DEADLINE)[0]
    monkeypatch.setenv("COLLECTIVES_ALGORITHM", "ring")
    with pytest.raises(ArgumentError, match="COLLECTIVES_ALGORITHM is 'ring', but must be one of"):
        collectives.launch(check, 2, timeout=DEADLINE)
