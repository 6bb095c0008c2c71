"""Publishers and subscribers on threads of the test's process."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import collectives
from collectives.sync import Publisher, Subscriber

TIMEOUT = 30


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def update(publisher, subscriber, state, version=None):
    """One push and its pull. The trainer must not be disturbed by what the pull raises."""
    with ThreadPoolExecutor(1) as threads:
        pulled = threads.submit(subscriber.pull)
        publisher.wait_for(1)
        served = publisher.push(state, version)
        assert served == (pulled.exception() is None)
        return pulled.result()


def synced(address, state, views=None, out=None, **options):
    """What one subscriber gets of one state."""
    with (
        Publisher(address, timeout=TIMEOUT) as publisher,
        Subscriber(address, views, out, TIMEOUT, **options) as subscriber,
    ):
        return update(publisher, subscriber, state).tensors


def on_ranks(train, ranks, *serves):
    """The results of `train(world)` on threads, and then of each `serve()`."""
    with ThreadPoolExecutor(len(serves) or 1) as threads:
        served = [threads.submit(serve) for serve in serves]
        trained = collectives.launch(train, ranks, "threads", timeout=TIMEOUT)
        return [trained, *(each.result() for each in served)]


def assert_same_bits(found, expected):
    found = np.asarray(collectives.to_device(found, "numpy"))
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert found.tobytes() == expected.tobytes()


def soon(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def our_threads():
    return [each for each in threading.enumerate() if each.name.startswith("collectives")]
