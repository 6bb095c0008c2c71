"""What must work in any installation: `python main_job.py DEVICE...`, outside the checkout."""

import importlib.util
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import collectives
from collectives import Mesh, dispatch
from collectives.sync import Publisher, Subscriber

devices = [sys.argv[1], "numpy"]
state = {"w": collectives.to_device(np.float32([1, 2]), devices[0])}


def as_lists(tensors):
    return [collectives.to_device(x, "numpy").astype("f4").tolist() for x in tensors]


def sync():
    with (
        tempfile.TemporaryDirectory() as address,
        ThreadPoolExecutor() as threads,
        Publisher(address, timeout=20) as publisher,
        Subscriber(address, timeout=20, device=devices[0]) as subscriber,
    ):
        update = threads.submit(subscriber.pull)
        publisher.wait_for(1)
        publisher.push(state)
        return as_lists(update.result().tensors.values())


if __name__ == "__main__":
    assert "site-packages" in collectives.__file__
    installed = {device.backend for device in collectives.devices()}
    assert installed == {name.partition(":")[0] for name in [*sys.argv[1:], "numpy"]}, installed

    for dtype in ("float32", "bfloat16"):
        members = dispatch.broadcast(np.float32([1, 2]), devices, dtype=dtype)
        trees = dispatch.all_reduce([{"w": x} for x in members])
        assert as_lists(tree["w"] for tree in trees) == [[2, 4]] * 2

    sharded = collectives.distribute(np.float32([1, 2]), Mesh((2,), devices=devices), "S[0]")
    assert as_lists(sharded.redistribute("R").shards) == [[1, 2]] * 2

    def total(world):
        return as_lists(
            [world.all_reduce(collectives.to_device(np.float32([1]), devices[world.rank]))]
        )

    assert collectives.launch(total, 2, transport="threads", timeout=60) == [[[2]]] * 2

    if any(map(importlib.util.find_spec, ("_collectives_shm", "torch"))):  # one links processes
        assert sync() == [[1, 2]]
