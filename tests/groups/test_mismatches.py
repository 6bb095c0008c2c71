"""Ranks that disagree all get an error before anything is written, and the group goes on."""

from functools import partial

import numpy as np
import pytest

import collectives
from collectives import ArgumentError, MismatchError, OutOfRangeError, RouteError, UnsupportedError
from tests.groups.ranks import MIXED, assert_usable, error_of

X = np.ones((3, 3), "f4")

# What ranks 0 and 2 call, what rank 1 calls, and words of the message on every rank.
DISAGREEMENTS = {
    "operation": (
        lambda w: w.all_reduce(X),
        lambda w: w.all_gather(X),
        "ranks 0 and 2 called all_reduce, but rank 1 called all_gather",
    ),
    "barrier": (lambda w: w.barrier(), lambda w: w.split(0), "rank 1 called split"),
    "op": (lambda w: w.all_reduce(X), lambda w: w.all_reduce(X, "max"), "rank 1 passed op=max"),
    "root": (lambda w: w.broadcast(X), lambda w: w.broadcast(X, 1), "rank 1 passed root=1"),
    "dim": (lambda w: w.all_gather(X), lambda w: w.all_gather(X, 1), "rank 1 passed dim=1"),
    "stack": (lambda w: w.gather(X), lambda w: w.gather(X, stack=True), "stack=True"),
    "offset": (lambda w: w.shift(X), lambda w: w.shift(X, 2), "offset=2"),
    "cast": (lambda w: w.shift(X), lambda w: w.shift(X, dtype="f8"), "dtype=float64"),
    "route": (lambda w: w.shift(X), lambda w: w.shift(X, route="emulated"), "route=emulated"),
    "grad": (lambda w: w.all_reduce(X), lambda w: w.all_reduce(X, grad="replicated"), "grad="),
    "shape": (
        lambda w: w.all_reduce(X),
        lambda w: w.all_reduce(X.reshape(9)),
        "rank 1 (numpy) has shape (9,), but rank 0 (numpy) has shape (3, 3)",
    ),
    "large shape": (
        lambda w: w.all_reduce(X),
        lambda w: w.all_reduce(np.ones(10**6, "f4")),
        "shape",
    ),
    "dtype": (lambda w: w.all_reduce(X), lambda w: w.all_reduce(X.view("i4")), "is int32"),
    "key": (
        lambda w: w.all_reduce({"a": 1, "b": 2}),
        lambda w: w.all_reduce({"a": 1}),
        "rank 0 has a value at ['b'], but rank 1 does not",
    ),
    "leaf": (
        lambda w: w.all_reduce({"a": [X]}),
        lambda w: w.all_reduce({"a": [X[0]]}),
        "at ['a'][0]: rank 1 (numpy) has shape (3,)",
    ),
    "tree": (lambda w: w.all_reduce(X), lambda w: w.all_reduce([X]), "rank 1 passed a tree"),
    "weight": (
        lambda w: w.all_reduce(X, "mean"),
        lambda w: w.all_reduce(X, "mean", weight=2),
        "rank 1 passed a weight",
    ),
    "sizes": (
        lambda w: w.reduce_scatter(X, sizes=[1, 1, 1]),
        lambda w: w.reduce_scatter(X, sizes=[0, 2, 1]),
        "rank 1 passed sizes=[0, 2, 1]",
    ),
    "flag": (
        lambda w: w.all_reduce({"ok": True}, "mean"),
        lambda w: w.all_reduce({"ok": False}, "mean"),
        "rank 1 differs from rank 0 in the bool leaf at ['ok']",
    ),
    "ranks": (lambda w: w.new_group([0, 1]), lambda w: w.new_group([1, 0]), "ranks=[1, 0]"),
}


@pytest.mark.parametrize("case", DISAGREEMENTS)
def test_a_disagreement_says_who_passed_what(ranks, case):
    def check(world):
        usual, odd, _ = DISAGREEMENTS[case]
        messages = []
        for call in (usual, odd):  # so that each has a plan to guess
            call(world)
        for _ in range(2):
            call = odd if world.rank == 1 else usual
            messages.append(str(error_of(lambda call=call: call(world), MismatchError)))
        assert_usable(world)
        return messages

    for messages in ranks(3).run(check):
        assert all(DISAGREEMENTS[case][2] in message for message in messages), messages


class Key:
    def __repr__(self):
        return "a key"


def _read_only():
    out = X.copy()
    out.flags.writeable = False
    return out


# What ranks 0 and 2 call, what rank 1 calls, and the error on every rank.
BAD_ARGUMENTS = {
    "op": (lambda w: w.all_reduce(X), lambda w: w.all_reduce(X, "summ"), ArgumentError),
    "type": (lambda w: w.all_reduce(X), lambda w: w.all_reduce({"a": object()}), UnsupportedError),
    "keys alike": (
        lambda w: w.all_reduce({"a": X}),
        lambda w: w.all_reduce({Key(): X, Key(): X}),
        UnsupportedError,
    ),
    "none": (lambda w: w.all_reduce(X), lambda w: w.all_reduce(None), ArgumentError),
    "grad": (lambda w: w.all_reduce(X), lambda w: w.all_reduce(X, grad="once"), ArgumentError),
    "dim": (lambda w: w.all_gather(X), lambda w: w.all_gather(X, "0"), UnsupportedError),
    "device": (lambda w: w.broadcast(X), lambda w: w.broadcast(device="cuda:0"), ArgumentError),
    "out shape": (lambda w: w.all_gather(X), lambda w: w.all_gather(X, out=X + 1), MismatchError),
    "out tree": (lambda w: w.broadcast(X), lambda w: w.broadcast(out=[X + 1]), MismatchError),
    "out keys": (
        lambda w: w.broadcast({"a": X}),
        lambda w: w.broadcast(out={"b": X + 1}),
        MismatchError,
    ),
    "read-only": (
        lambda w: w.all_reduce(X, out=X + 1),
        lambda w: w.all_reduce(X, out=_read_only()),
        UnsupportedError,
    ),
    "overlapping": (
        lambda w: w.all_reduce(X, out=X + 1),
        lambda w: w.all_reduce(X, out=np.ndarray((3, 3), "f4", X + 1, strides=(0, 4))),
        ArgumentError,
    ),
    "weight": (
        lambda w: w.all_reduce(X, "mean", weight=1),
        lambda w: w.all_reduce(X, "mean", weight=-1),
        ArgumentError,
    ),
    "sizes": (
        lambda w: w.all_to_all(X, sizes=[1, 1, 1]),
        lambda w: w.all_to_all(X, sizes=[1, 1, 2]),
        ArgumentError,
    ),
    "color": (lambda w: w.split(None), lambda w: w.split("red"), UnsupportedError),
    "ranks": (lambda w: w.new_group([0]), lambda w: w.new_group([3]), OutOfRangeError),
}


@pytest.mark.parametrize("case", BAD_ARGUMENTS)
def test_a_bad_argument_on_one_rank_reaches_the_others(ranks, case):
    def check(world):
        good, bad, kind = BAD_ARGUMENTS[case]
        good(world)
        error = error_of(lambda: (bad if world.rank == 1 else good)(world), kind)
        assert_usable(world)
        return str(error)

    first, _, last = ranks(3).run(check)
    assert "rank 1" in first and first == last


def test_mistakes_that_all_ranks_make(ranks):
    def check(world):
        error_of(lambda: world.reduce(X, root=3), OutOfRangeError)
        error_of(lambda: world.broadcast(X, -1), OutOfRangeError)
        error_of(lambda: world.all_gather(X, 2), OutOfRangeError)
        error_of(lambda: world.all_reduce(X, weight=1), ArgumentError)
        error_of(lambda: world.all_reduce(X, "mean", weight=0), ArgumentError)
        error_of(lambda: world.all_reduce(X > 0), UnsupportedError)
        error_of(lambda: world.broadcast(X if world.rank else None), ArgumentError)
        error_of(lambda: world.new_group([1, 1]), ArgumentError)
        assert_usable(world)

    ranks(3).run(check)


def test_a_dim_may_be_counted_from_either_end(ranks):
    shapes = ranks(2).run(lambda world: world.all_gather(X, [1, -1][world.rank]).shape)
    assert shapes == [(3, 6), (3, 6)]


@pytest.mark.parametrize("length", [4, 400_000])
def test_out_is_untouched_after_a_mismatch(ranks, length):
    def check(world):
        x = np.ones(length, "f4")
        world.all_reduce(x, out=x)
        odd = np.ones(length + 1, "f4") if world.rank == 1 else x
        error_of(lambda: world.all_reduce(odd, out=odd), MismatchError)
        assert (x == 3).all()

    ranks(3).run(check)


def test_jax_refuses_tracers_and_64_bits_on_every_rank(ranks):
    def check(world):
        on_jax, device = world.rank == 1, MIXED[world.rank]
        error = error_of(lambda: world.broadcast(np.array([2**40 + 7]), device=device))
        assert "jax_enable_x64" in str(error)
        call = partial(world.explain, "all_reduce")
        if on_jax:
            import jax

            call = jax.jit(call)
        assert "outside the transformed function" in str(error_of(lambda: call(X)))
        mixed = collectives.to_device(X, device)
        assert "mix" in str(error_of(lambda: world.all_reduce(mixed, route="native"), RouteError))
        assert_usable(world)

    ranks(3).run(check)
