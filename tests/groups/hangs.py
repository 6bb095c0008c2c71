"""Programs that hang, each with a check of what its ranks were told. For any transport."""

import inspect
import re
import threading
import time
from functools import partial

import numpy as np

from collectives import PeerError
from tests.groups.ranks import error_of, wait_until

TIMEOUT = 1.0


def site(function, words):
    """The file and line of the first line of `function` that has these words."""
    lines, first = inspect.getsourcelines(function)
    number = first + next(k for k, line in enumerate(lines) if words in line)
    return f"{inspect.getfile(function).rpartition('/')[2]}:{number}"


def has_line(error, pattern):
    assert re.search(f"^  {pattern}$", re.sub(r"(?<=\S)  +", " ", str(error)), re.M), str(error)


def grid(world):
    row, column = world.split(world.rank // 2), world.split(world.rank % 2)
    for _ in range(3):  # so that the calls that hang are replayed
        row.all_reduce(1), column.all_reduce(1), world.all_reduce(1)
    world.timeout = row.timeout = column.timeout = TIMEOUT
    return row, column


def stay_away(world, folder):
    """Until the others have their errors. On `simulated`, to sleep would stop them too."""
    if world.transport != "simulated":
        wait_until(lambda: len(list(folder.glob("told *"))) == world.size - 1)


def told(world, folder, call):
    error = error_of(call, PeerError)
    (folder / f"told {world.rank}").touch()
    return error


def one_extra_call(world, folder):
    def step():
        if world.rank == 3:
            column.all_reduce(1)
        row.all_reduce(1)
        world.all_reduce(1)

    row, column = grid(world)
    error = error_of(step, PeerError)
    assert error.ranks == (1, 2, 3), str(error)
    assert re.search("deadlock.*: ranks 1, 2 and 3 wait for each other", str(error)), str(error)
    has_line(
        error, rf"rank 3 {site(step, 'column')} all_reduce #4 of group \(1, 3\), waits for rank 1"
    )
    has_line(
        error, rf"rank 2 {site(step, 'row')} all_reduce #4 of group \(2, 3\), waits for rank 3"
    )
    has_line(
        error,
        f"rank 1 {site(step, 'world.all')} all_reduce #6 of the world, waits for ranks 2 and 3",
    )


def a_chain(world, folder):
    row, column = grid(world)
    if world.rank == 3:
        return stay_away(world, folder)
    error = told(world, folder, lambda: (row.all_reduce(1), column.all_reduce(1)))
    assert error.ranks == (3,), str(error)
    last = f"all_reduce #5 of the world at {site(grid, 'all_reduce')}"
    return has_line(error, f"rank 3 in no call; last call: {last}")


def a_bystander(world, folder):
    world.barrier()
    world.timeout = TIMEOUT
    if world.rank == 1:
        return stay_away(world, folder)
    sent = world.rank == 2 and world.send(np.ones(1 << 20), 0, async_op=True)
    time.sleep(TIMEOUT / 4)  # so that the send is the first to time out
    errors = [told(world, folder, lambda: world.all_reduce(1))]
    errors += [sent.exception()] if sent else []
    assert {error.ranks for error in errors} == {(1,)}, errors
    return None


def a_sleeper_with_a_receive_posted(world, folder):
    world.barrier()
    world.timeout = TIMEOUT
    if world.rank == 2:
        posted = world.recv(0, async_op=True)
        stay_away(world, folder)
        return posted.exception()
    error = told(world, folder, lambda: world.recv(world.rank + 1, async_op=True).result())
    if world.transport != "simulated":  # where it waits for its receive instead
        assert error.ranks == (2,), str(error)
    return has_line(error, r"rank 1 hangs.py:\d+ recv of the world, waits for rank 2")


def a_rank_gives_up_and_leaves(world, folder):
    row, column = grid(world)
    column.timeout = None
    if world.rank == 3:
        return stay_away(world, folder)
    if world.rank == 2:
        told(world, folder, row.barrier)
        return world.close()
    error = told(world, folder, column.barrier if world.rank == 0 else lambda: world.recv(0))
    assert error.ranks == (3,), str(error)
    return None


def both_leave_with_a_receive_posted(world, folder):
    world.barrier()
    posted, start = world.recv(1 - world.rank, async_op=True), time.monotonic()
    world.close()
    assert time.monotonic() - start < 20 and posted.exception(0)


def a_late_message_still_reaches_a_rank_that_is_leaving(world, folder):
    if world.is_main:
        posted = world.recv(1, async_op=True)
        world.close()
        assert posted.result(0) == 7
    else:
        time.sleep(0.3)
        world.send(7, 0)


def many_receives(world, folder):
    world.barrier()
    before, tags = threading.active_count(), range(300)
    if not world.is_main:
        world.barrier()
        for tag in reversed(tags):
            world.send(np.full(1 + tag * 100, tag), 0, tag)
        return
    counts, posted = [], [world.recv(1, tag, async_op=True) for tag in tags]
    counts.append(threading.active_count())
    world.barrier()
    for tag in reversed(tags):
        assert (posted[tag].result() == np.full(1 + tag * 100, tag)).all()
        counts.append(threading.active_count())
    assert max(counts) < before + 6


SIZES = {
    one_extra_call: 4,
    a_chain: 4,
    a_bystander: 3,
    a_sleeper_with_a_receive_posted: 3,
    a_rank_gives_up_and_leaves: 4,
    both_leave_with_a_receive_posted: 2,
    a_late_message_still_reaches_a_rank_that_is_leaving: 2,
    many_receives: 2,
}


def program(case, folder):
    return partial(_run, case, folder)


def _run(case, folder, world):
    case(world, folder)
