"""A torch tensor that the program writes while a non-blocking call holds it."""

import numpy as np
import pytest
import torch

import collectives
from collectives import ArgumentError
from tests.groups.ranks import DEADLINE, LARGE, SMALL, assert_usable, error_of


def late(world, call):
    """On rank 0, `call` is in flight until the returned function lets rank 1 make its own."""
    if world.rank:
        world.recv(0, tag=9)
    future = call()
    return future, lambda: world.rank or world.send(0, 1, tag=9)


@pytest.mark.parametrize("length", [SMALL, LARGE])
@pytest.mark.parametrize("in_place", [True, False])
def test_it_is_an_error(ranks, length, in_place):
    def check(world):
        x = {"w": torch.ones(length), "b": torch.ones(2)}
        out = x if in_place else None
        future, release = late(world, lambda: world.all_reduce(x, out=out, async_op=True))
        if world.is_main:
            x["w"][0] += 1
        release()
        error = future.exception(DEADLINE)  # on rank 1 too, if the call had not started
        assert error is None or "x at ['w'] was written" in str(error)
        assert isinstance(error, ArgumentError) or world.rank
        assert_usable(world)

    ranks(2).run(check)


def test_before_its_turn_it_is_an_error_on_all_ranks_and_for_a_receiver():
    def check(world):
        x, y, side = torch.ones(2), torch.ones(2), world.split(0)
        if world.is_main:  # these hold up the queues, since rank 1 waits
            ahead = [world.barrier(async_op=True), world.send(0, 1, async_op=True)]
            behind = [world.all_gather(x, async_op=True), world.send(y, 1, async_op=True)]
            x.add_(1), y.add_(1)
            side.barrier()
            assert not any(future.result() for future in ahead)
            return [error_of(future.result) for future in behind]
        side.barrier(), world.barrier(), world.recv(0)
        return [error_of(lambda: world.all_gather(x)), error_of(lambda: world.recv(0))]

    for errors in collectives.launch(check, 2, timeout=DEADLINE):
        assert all("was written" in str(error) for error in errors)


@pytest.mark.parametrize("length", [SMALL, LARGE])
def test_the_librarys_own_writes_and_those_beside_a_view_are_none(ranks, length):
    def check(world):
        x, flat, strided = torch.ones(length), torch.ones(2 * length), torch.ones(length, 2).T

        def calls():
            chained = [x, x, strided, strided, flat[:length]]
            futures = [world.all_reduce(each, out=each, async_op=True) for each in chained]
            flat[length:] = 5
            return futures

        futures, release = late(world, calls)
        release()
        results = [future.result(DEADLINE) for future in futures]
        assert [result.unique().item() for result in results] == [4, 4, 4, 4, 2]

    ranks(2).run(check)


def test_the_advice_and_tensors_that_count_no_writes():
    def check(world):
        x = torch.ones(2)
        with torch.inference_mode():
            frozen = torch.ones(2)
        futures = [
            world.all_reduce(each, async_op=True) for each in (x.clone(), frozen, np.ones(2))
        ]
        x += 1
        return [future.result(DEADLINE).tolist() for future in futures]

    assert collectives.launch(check, 2, timeout=DEADLINE)[0] == [[2, 2]] * 3
