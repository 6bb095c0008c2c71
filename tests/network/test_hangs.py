"""The programs that hang, on gloo and MPI; and the blame for faults at random moments."""

import os
import random
import signal
import socket
import threading
from functools import partial

import numpy as np
import pytest

import collectives
from collectives import PeerError
from tests.groups import hangs
from tests.groups.ranks import DEADLINE, wait_until
from tests.network.processes import PROMPTLY, forked, state


@pytest.mark.parametrize("case", hangs.SIZES, ids=lambda case: case.__name__)
def test_programs_that_hang(joined, case, tmp_path):
    def run(rank):
        with state.world:
            case(state.world, tmp_path)

    joined(hangs.SIZES[case]).run(run)


def test_a_forked_child_does_not_hide_its_parents_death_on_gloo(on_gloo, tmp_path):
    def fork(rank):
        if rank == 1 and os.fork() == 0:
            try:
                wait_until((tmp_path / "over").exists)
            finally:
                os._exit(0)

    ranks = on_gloo(2)
    ranks.run(lambda rank: setattr(state, "sub", state.world.split(0)))
    ranks.run(fork)
    assert ranks.run(lambda rank: state.sub.all_reduce(1)) == [2, 2]
    ranks.signal(1, signal.SIGKILL)
    try:
        for call in (lambda rank: state.sub.barrier(), lambda rank: state.world.recv(1)):
            (error,) = ranks.attempt(call, [0], PROMPTLY)
            assert error.ranks == (1,) and "died" in str(error)
    finally:
        (tmp_path / "over").touch()


def test_a_datagram_without_the_token_gets_no_answer(on_gloo):
    def ask(rank):
        address, token = state.world._communicator.recorder._survey._channel._peers[1]
        answers = state.world._communicator.recorder._survey._answers
        with socket.socket(type=socket.SOCK_DGRAM) as stranger:
            for number, prefix in (7, bytes(len(token))), (5, token):
                stranger.sendto(prefix + np.array([0, number], "<u4").tobytes(), address)
        wait_until(lambda: answers)
        return address[0], answers[1][0]

    assert on_gloo(2).run(ask, [0]) == [("127.0.0.1", 5)]


def test_the_store_waits_as_long_as_the_user_does(processes, port):
    def reach(rank):
        from collectives_torch.rendezvous import dial, serve

        stores = serve("127.0.0.1", port, 1000), dial("127.0.0.1", port, 1000)
        return [store.timeout.total_seconds() for store in stores]

    assert processes(1).run(reach) == [[1000, 1000]]


class Injected(Exception):
    pass


def train(world, seed, fault, victim, rank):
    """Rows, columns, messages and non-blocking calls, until one rank meets its fault."""
    chance, row, column = random.Random(seed), world.split(rank // 2), world.split(rank % 2)
    world.barrier()
    if fault == "suspend":
        world.timeout = row.timeout = column.timeout = 1.0
    if rank == victim:

        def interrupt(*_):
            raise Injected

        signal.signal(signal.SIGUSR1, interrupt)
        number = {"kill": signal.SIGKILL, "suspend": signal.SIGSTOP, "raise": signal.SIGUSR1}[fault]
        threading.Timer(0.02 + seed % 97 / 1000, os.kill, (os.getpid(), number)).start()
    while True:
        x = np.ones(chance.choice([1, 3000, 400_000]), "f4")
        futures = [world.all_reduce(x, async_op=True)] if chance.random() < 0.5 else []
        if chance.random() < 0.5:
            futures.append(world.recv((rank - 1) % 4, async_op=True))
            futures.append(world.send(x, (rank + 1) % 4, async_op=True))
        for group in chance.sample([row, column], 2):
            chance.choice([group.all_reduce, group.all_gather, group.shift])(x)
        for future in futures:
            future.result()


def meet_fault(path, transport, seed, fault, victim, rank):
    """Every other rank handles its error inside the block, and so leaves as if all were well."""
    world = collectives.connect(path, rank, 4, DEADLINE, transport)

    def run():
        with world:
            try:
                train(world, seed, fault, victim, rank)
            except PeerError as error:
                heard.append(error)
                if (seed + rank) % 2:
                    raise

    heard = []
    try:
        run()
    except (PeerError, Injected) as error:
        heard.append(error)
    return [(getattr(error, "ranks", None), str(error)) for error in heard]


def inject(parent, folder, transport, seed):
    chance = random.Random(seed)
    fault, victim = (
        chance.choice(["kill", "kill", "raise", "raise", "suspend"]),
        chance.randrange(4),
    )
    with forked(parent, 4) as ranks:
        ranks.start(partial(meet_fault, folder / str(seed), transport, seed, fault, victim))
        for heard in ranks.outcomes([rank for rank in range(4) if rank != victim], PROMPTLY):
            assert isinstance(heard, list), (seed, fault, heard)
            assert {blamed for blamed, _ in heard} == {(victim,)}, (seed, fault, victim, heard)


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_a_few_faults_at_random_moments_name_the_right_rank(parent, tmp_path, transport):
    for seed in range(3):
        inject(parent, tmp_path, transport, seed)


@pytest.mark.soak
@pytest.mark.parametrize("batch", range(50))
@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_1000_faults_at_random_moments_name_the_right_rank(parent, tmp_path, transport, batch):
    for seed in range(10 * batch, 10 * batch + 10):
        inject(parent, tmp_path, transport, seed)
