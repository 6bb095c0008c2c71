import threading

import numpy as np
import pytest

import collectives
from collectives import MismatchError, PeerError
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


def test_containers_may_be_reused_as_soon_as_a_call_is_issued(ranks):
    def check(world):
        if world.rank == 1:  # so that none of rank 0's calls can have run yet
            world.recv(0, tag=9)
        world.barrier(async_op=True)
        xs, bucket, sizes, state = [np.full(2, n) for n in range(4)], [], [2, 0], {"n": 1}
        for x in xs:
            bucket.append(x)
            if len(bucket) == 2:
                last = world.all_reduce(bucket, out=bucket, async_op=True)
                bucket.clear()
        share = world.reduce_scatter(np.ones(2), sizes=sizes, async_op=True)
        sizes.reverse()
        world.all_reduce(state, out=state, async_op=True)
        if world.is_main:
            message = {}
            for message["step"] in range(3):
                world.send(message, 1, async_op=True)
            world.send(0, 1, tag=9)
        else:
            assert [world.recv(0)["step"] for _ in range(3)] == [0, 1, 2]
        world.synchronize()
        assert [x[0] for x in xs] == [0, 2, 4, 6] and last.result() is bucket
        assert len(share.result()) == [2, 0][world.rank] and state == {"n": 2}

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


def test_synchronize_raises_an_error_that_no_future_was_asked_for(ranks):
    def check(world):
        x = np.ones(1 + world.rank)
        world.all_reduce(x, out=x, async_op=True)
        error_of(world.synchronize, MismatchError)
        world.synchronize()
        error_of(world.all_reduce(x, async_op=True).result, MismatchError)
        world.synchronize()

    ranks(2).run(check)


def test_so_do_close_and_launch():
    with pytest.raises(MismatchError, match="nobody asked its future"):
        collectives.launch(lambda w: w.all_reduce(np.ones(1 + w.rank), async_op=True), 2)


def test_close_does_not_repeat_a_failure_that_has_been_heard_of():
    def run(world):
        if world.is_main:
            first, _ = (world.barrier(async_op=True) for _ in range(2))
            return error_of(first.result, PeerError).ranks
        return None

    assert collectives.launch(run, 2, timeout=DEADLINE) == [(1,), None]


def test_a_failure_ends_the_receives_of_every_tag():
    def run(world):
        futures = [world.recv(1, tag, async_op=True) for tag in range(4) if world.is_main]
        world.barrier()
        return [future.exception(DEADLINE).ranks for future in futures]

    before = set(threading.enumerate())
    assert collectives.launch(run, 2, timeout=None) == [[(1,)] * 4, []]
    assert set(threading.enumerate()) <= before
