import json
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import collectives
from collectives import PeerError
from tests.groups.ranks import error_of
from tests.groups.test_faults import signal_self_soon

pytestmark = pytest.mark.soak

CALLS, MOST = 100_000, 1 << 20
NOISE = np.random.default_rng(0).integers(-(2**31), 2**31, MOST + 4096, "i4")


def mixed_call(world, chance):
    """One call that every rank draws alike, checked. Half are of a few sizes that recur."""
    rank, size = world.rank, world.size
    power = chance.uniform(0, 20 if chance.random() < 0.1 else 14)
    length = 2 ** int(power) if chance.random() < 0.5 else int(2**power)
    xs = [NOISE[start : start + length] for start in chance.sample(range(4096), size)]
    x, root, kind = xs[rank], chance.randrange(size), chance.randrange(9)
    if kind == 0:
        result, expected = world.all_reduce(x), sum(xs)
    elif kind == 1:
        x = x.copy()
        result, expected = world.all_reduce(x, "max", out=x, async_op=True).result(), np.max(xs, 0)
    elif kind == 2:
        result, expected = world.reduce_scatter(x), np.array_split(sum(xs), size)[rank]
    elif kind == 3:
        xs = [each[i:] for i, each in enumerate(xs)]
        result, expected = world.all_gather(xs[rank]), np.concatenate(xs)
    elif kind == 4:
        pieces = [np.array_split(each, size)[rank] for each in xs]
        result, expected = world.all_to_all(x), np.concatenate(pieces)
    elif kind == 5:
        result, expected = world.broadcast(x if rank == root else None, root), xs[root]
    elif kind == 6:
        result, expected = world.reduce(x, root=root), sum(xs) if rank == root else None
    elif kind == 7:
        result, expected = world.shift({"x": x, "n": rank})["x"], xs[rank - 1]
    else:
        sending = world.send(x, (rank + 1) % size, async_op=True)
        result, expected = world.recv((rank - 1) % size), xs[rank - 1]
        sending.result()
    assert np.array_equal(result, expected), (kind, length)


def resident_mebibytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


@pytest.mark.timeout(3600)
def test_mixed_calls_of_random_sizes_stay_right_in_flat_memory():
    def run(world):
        collectives.pool.limit = 32 << 20  # so that it is full long before the first reading
        chance, readings = random.Random(0), []
        for _ in range(5):
            for _ in range(CALLS // 5):
                mixed_call(world, chance)
            readings.append(resident_mebibytes())
        return readings

    for readings in collectives.launch(run, 3, "shm", timeout=None):
        print("resident MiB:", readings)
        assert max(readings[1:]) < readings[0] + 32


@pytest.mark.parametrize("seed", range(100))
def test_a_kill_at_a_random_moment(seed, tmp_path, monkeypatch):
    """With no timeout, nothing but noticing the death can end a wait."""
    moment = random.Random(seed)
    size = moment.choice([2, 3, 3, 5])
    victim, delay = moment.randrange(size), moment.uniform(0, 0.1)

    def run(world):
        def calls():
            while True:
                mixed_call(world, chance)

        chance = random.Random(seed)
        pids = world.all_gather(os.getpid(), stack=True).tolist()
        start = time.monotonic()
        if world.rank == victim:
            signal_self_soon(signal.SIGKILL, delay)
        assert error_of(calls, PeerError).ranks == (victim,)
        (tmp_path / f"{world.rank}.seen").write_text(
            json.dumps([time.monotonic() - start - delay, pids])
        )

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(PeerError, match=f"rank {victim} was killed"):
        collectives.launch(run, size, "shm", timeout=None)
    left = list(tmp_path.iterdir())
    assert {path.name for path in left} == {f"{r}.seen" for r in range(size) if r != victim}
    seconds, pids = max(json.loads(path.read_text()) for path in left)
    print(f"noticed after {seconds:.3f} s")
    assert seconds < 10
    # A segment has no name, so only a process could keep one.
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)


def test_a_payload_past_two_gibibytes():
    def run(world):
        x = None
        if world.is_main:
            x = np.zeros(2**31 + 5, "u1")
            x[-1] = 9
        got = world.broadcast(x, out=x)
        return len(got), np.count_nonzero(got), got[-1]

    assert collectives.launch(run, 2, "shm") == [(2**31 + 5, 1, 9)] * 2
