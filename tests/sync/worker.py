"""A trainer rank or a server that goes on until it is killed. Every element is the version.

A server writes a line for each pull, and exits if it ever holds a mix that it was not told of.
"""

import contextlib
import itertools
import sys

import numpy as np

import collectives
from collectives.sync import Publisher, Subscriber, concat

SHAPE = (1024, 1024)


def train(address, transport, rank, size, first):
    rank, size, first = int(rank), int(size), int(first)
    world = collectives.connect(f"{address}-trainers-{first}", rank, size, 60)
    shard = np.empty((SHAPE[0] // size, SHAPE[1]), "int64")
    state = {"w": collectives.from_shards([shard], collectives.Mesh(-1, group=world), "S[0]")}
    with (
        contextlib.suppress(collectives.PeerError),  # another rank was killed
        Publisher(address, world, 60, "token", transport=transport) as publisher,
    ):
        for version in itertools.count(first):
            shard[...] = version
            publisher.wait_for(1)
            publisher.push(state | {"step": version}, version)


def serve(address):
    out, whole = {"w": np.full((1024, 1536), -1, "int32"), "step": -1}, -1

    def views(src):
        return {"w": concat([src["w"].T, src["w"][:, ::2]], 1).astype("int32"), "step": src["step"]}

    with Subscriber(address, views, out, 60, "token") as subscriber:
        while True:
            try:
                line = whole = subscriber.pull().version
            except collectives.PeerError as error:
                line, whole = ("mixed", None) if "`out` is mixed" in str(error) else ("gone", whole)
            assert whole is None or out["w"].min() == out["w"].max() == out["step"] == whole
            print(line, flush=True)


if __name__ == "__main__":
    {"train": train, "serve": serve}[sys.argv[1]](*sys.argv[2:])
