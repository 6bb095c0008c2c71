"""Subscribers and publishers that come, go and stall, at moments that the test chooses."""

import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import collectives
from collectives import ArgumentError, PeerError
from collectives.sync import Publisher, Subscriber, transfer
from tests.sync.support import TIMEOUT, free_address, on_ranks, our_threads, soon, synced, update

ROUNDS = 1 << 20  # float32s, which take several rounds on `shm`


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as made:
        yield made


def test_either_side_may_start_first_and_both_waits_end(tmp_path):
    with Subscriber(tmp_path, timeout=0.1) as early:
        assert early.pull(wait=False) is None
        with pytest.raises(PeerError, match=r"no publisher was joined within 0\.1 s \(nobody"):
            early.pull()
    with Publisher(tmp_path, timeout=0.1) as publisher:
        assert publisher.push(1) == 0
        with pytest.raises(PeerError, match=r"0 of 1 subscribers joined within 0\.1 s"):
            publisher.wait_for(1)
        with pytest.raises(ArgumentError, match="past the limit of 1,024"):
            publisher.wait_for(1025)
    with (
        Subscriber(tmp_path, timeout=0.5) as early,
        Publisher(tmp_path, timeout=TIMEOUT) as publisher,
    ):
        publisher.wait_for(1)
        with pytest.raises(PeerError, match=r"no version came within 0\.5 s"):
            early.pull()
        assert update(publisher, early, 5) == (0, 5)
    for call in early.pull, lambda: publisher.push(1):
        with pytest.raises(ArgumentError, match="is closed"):
            call()


def test_a_server_that_polls_between_requests(tmp_path, threads):
    with Publisher(tmp_path, timeout=TIMEOUT) as publisher, Subscriber(tmp_path) as subscriber:
        publisher.wait_for(1)
        assert subscriber.pull(wait=False) is None
        pushed, found = threads.submit(publisher.push, 7), []
        soon(lambda: found.append(subscriber.pull(wait=False)) or found[-1])
        assert (found[-1], pushed.result()) == ((0, 7), 1)
        assert subscriber.pull(wait=False) is None
        publisher.close()
        assert subscriber.pull(wait=False) is None


def test_one_that_does_not_pull_delays_only_the_return_of_push(tmp_path, threads, caplog):
    with (
        Publisher(tmp_path, timeout=1) as publisher,
        Subscriber(tmp_path) as idle,
        Subscriber(tmp_path) as eager,
    ):
        publisher.wait_for(2)
        pushed = threads.submit(publisher.push, 1)
        assert eager.pull() == (0, 1)
        assert "dropped" not in caplog.text
        assert pushed.result() == 1
        assert "did not take the version within 1 s" in caplog.text
        eager.close()
        late = threads.submit(idle.pull)  # which joins again, and never sees the stale version
        soon(lambda: publisher.push(2, "next") == 1)
        assert late.result() == ("next", 2)
    assert caplog.text.count("dropped") == 1


def test_a_publisher_that_closes_and_one_that_takes_its_place(threads):
    address = free_address()
    with Subscriber(address, timeout=TIMEOUT) as subscriber:
        for state in 1, [2, 3]:
            with Publisher(address, timeout=TIMEOUT) as publisher:
                assert update(publisher, subscriber, state) == (0, state)
        with pytest.raises(PeerError, match="closed or died, and this pull wrote nothing"):
            subscriber.pull()
        waiting = threads.submit(subscriber.pull)
        soon(subscriber._pulling.locked)
        with pytest.raises(ArgumentError, match="another thread is pulling"):
            subscriber.pull()
    assert "the subscriber is closed" in str(waiting.exception())


def at_piece(monkeypatch, method, number, action):
    """Call `action` once, before that piece is read by a publisher, or written by a subscriber."""
    original, calls = getattr(transfer._OnHost, method), iter(range(10**6))

    def hooked(*args):
        if next(calls) == number:
            action()
        original(*args)

    monkeypatch.setattr(transfer._OnHost, method, hooked)


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_a_publisher_that_fails_midway(tmp_path, monkeypatch, threads, transport):
    out = np.zeros(6 * ROUNDS, "float32")
    with (
        Publisher(tmp_path, timeout=TIMEOUT, transport=transport) as publisher,
        Subscriber(tmp_path, out=out, timeout=TIMEOUT) as subscriber,
    ):
        at_piece(monkeypatch, "read", 5, lambda: 1 / 0)
        with pytest.raises(PeerError, match=r"middle of version 0\. Now `out` is mixed"):
            update(publisher, subscriber, out + 1)
        assert (out.min(), out.max()) == (0, 1)
        update(publisher, subscriber, np.full_like(out, 2))
        assert (out.min(), out.max()) == (2, 2)


def test_a_state_that_changes_after_push_gave_up_is_never_accepted(tmp_path, monkeypatch, threads):
    """Even if the link outlives the push, and carries every byte."""
    state, resume = np.zeros(ROUNDS, "float32"), threading.Event()
    at_piece(monkeypatch, "read", 7, lambda: resume.wait(TIMEOUT))  # the last one
    with (
        Publisher(tmp_path, timeout=0.5) as publisher,
        Subscriber(tmp_path, timeout=1.5) as subscriber,
    ):
        publisher.wait_for(1)
        (subscription,) = publisher._subscriptions.values()
        with monkeypatch.context() as patch:
            patch.setattr(subscription.connection, "hang_up", lambda: None)
            pulled = threads.submit(subscriber.pull)
            assert publisher.push(state) == 0
            state += 1
            resume.set()
            assert "in the middle of version 0. It gave nothing" in str(pulled.exception())


def test_when_one_rank_loses_a_subscriber_all_do(tmp_path, monkeypatch):
    at_piece(monkeypatch, "read", 3, lambda: 1 / 0)
    out = np.zeros(2 * ROUNDS, "float32")

    def train(world):
        mesh, counts = collectives.Mesh(2, group=world), []
        with Publisher(tmp_path, world, TIMEOUT) as publisher:
            for step in 1, 2:
                publisher.wait_for(1)
                shard = np.full(ROUNDS, step, "float32")
                counts.append(publisher.push(collectives.from_shards([shard], mesh, "S[0]"), step))
        return counts

    def serve():
        with Subscriber(tmp_path, out=out, timeout=TIMEOUT) as subscriber:
            with pytest.raises(PeerError, match="`out` is mixed"):
                subscriber.pull()
            return subscriber.pull().version

    assert on_ranks(train, 2, serve) == [[[0, 1], [0, 1]], 2]
    assert (out == 2).all()


def test_a_rank_that_waits_for_a_subscriber_outlasts_the_groups_timeout(tmp_path):
    def train(world):
        with Publisher(tmp_path, world, TIMEOUT) as publisher:
            publisher.wait_for(1)
            world.timeout = 0.8
            return publisher.push(np.ones(2))

    def serve():
        with Subscriber(tmp_path, lambda src: time.sleep(1.2) or src) as subscriber:
            subscriber.pull()

    assert on_ranks(train, 2, serve)[0] == [1, 1]


def test_an_interrupt_in_mid_transfer_says_so(tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    at_piece(monkeypatch, "write", 2, interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        synced(tmp_path, np.ones(ROUNDS), out=np.zeros(ROUNDS))
    assert "`out` is mixed" in caught.value.__notes__[0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_holds_no_port_and_disturbs_nobody():
    address, (wait, release) = free_address(), os.pipe()
    with Publisher(address, timeout=TIMEOUT) as publisher, Subscriber(address) as subscriber:
        update(publisher, subscriber, 1)
        if not (child := os.fork()):
            try:
                publisher.close()
                subscriber.close()
                os.read(wait, 1)
            finally:
                os._exit(0)
        try:
            assert update(publisher, subscriber, 2) == (1, 2)
            publisher.close()
            Publisher(address).close()
        finally:
            os.write(release, b"!")
            os.waitpid(child, 0)
    os.close(wait)
    os.close(release)


def test_closing_frees_the_port_before_a_forked_child_has_let_go():
    address = free_address()
    with Publisher(address) as publisher, publisher._listener._socket.dup():  # as a child holds it
        publisher.close()
        with Publisher(address, timeout=TIMEOUT) as second, Subscriber(address) as subscriber:
            assert update(second, subscriber, 1) == (0, 1)


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_no_thread_and_no_file_is_left(tmp_path, transport):
    synced(tmp_path, 1, transport=transport)
    gc.collect()
    before = len(our_threads()), len(os.listdir("/dev/fd"))
    for _ in range(3):
        synced(tmp_path, 1, transport=transport)
    soon(lambda: len(our_threads()) <= before[0] and len(os.listdir("/dev/fd")) <= before[1])
