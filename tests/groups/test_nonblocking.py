import threading

import numpy as np

import collectives
from collectives import MismatchError
from collectives.testing import oracle
from tests.groups.ranks import DEADLINE, assert_same, assert_usable, error_of, members

OPERATIONS = "all_reduce reduce reduce_scatter all_gather gather all_to_all broadcast scatter shift"


def test_every_operation_has_a_form_that_returns_a_future(ranks):
    def check(world):
        calls = [getattr(world, name) for name in OPERATIONS.split()]
        for length in (6, 200_000):
            x = members(world, length, "int32")[world.rank]
            futures = [call(x, async_op=True) for call in calls]
            barrier = world.barrier(async_op=True)
            for call, future in zip(calls, futures):
                assert_same(future.result(DEADLINE), call(x))
            assert barrier.done() and barrier.result() is None

    ranks(3).run(check)


def test_the_caller_goes_on_while_a_call_waits(ranks):
    def check(world):
        if not world.is_main:
            assert world.recv(0) == 1
            return world.all_reduce(2)
        future = world.all_reduce(1, async_op=True)
        assert not future.done() and not future.cancel()
        world.send(1, 1)
        return future.result(DEADLINE)

    assert ranks(2).run(check) == [3, 3]


def test_calls_keep_the_order_of_issue_whether_they_block_or_not(ranks):
    def check(world):
        xs = members(world, 1000, "int32")
        x = xs[world.rank]
        expected = oracle.fold(xs).astype("int64") * 3**19
        for step in range(20):
            world.all_reduce(x, out=x, async_op=(step + world.rank) % 3 > 0)
        world.synchronize()
        assert_same(x, expected.astype("int32"))

    ranks(3).run(check)


def test_an_error_reaches_whoever_waits_and_later_calls_go_on(ranks):
    def check(world):
        bad = world.all_reduce(np.ones(1 + world.rank), async_op=True)
        worse = world.all_reduce(1, "summ" if world.is_main else "sum", async_op=True)
        good = world.all_reduce(1, async_op=True)
        assert str(error_of(bad.result, MismatchError)).startswith("all_reduce: rank 1")
        error_of(worse.result, collectives.ArgumentError)
        assert good.result(DEADLINE) == 2

    ranks(2).run(check)


def test_a_callback_may_make_calls(ranks):
    def check(world):
        totals, done = [], threading.Event()

        def then(future):
            totals.append(world.all_reduce(future.result()))
            done.set()

        world.all_reduce(1, async_op=True).add_done_callback(then)
        assert done.wait(DEADLINE) and totals == [4]
        assert_usable(world)

    ranks(2).run(check)


def test_the_callers_modes_and_traces_hold_on_the_worker(ranks):
    def check(world):
        import torch

        weight = torch.ones(2, requires_grad=True)
        with torch.no_grad(), collectives.trace() as calls:
            future = world.all_reduce(weight, out=weight, async_op=True)
        assert future.result(DEADLINE) is weight and weight.tolist() == [3, 3]
        assert [call.operation for call in calls] == ["all_reduce"]

    ranks(3).run(check)
