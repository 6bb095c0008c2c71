"""Whatever bytes a peer gives, the decoder returns values or raises one of our errors."""

import json
import random
import struct
import sys

import numpy as np
import pytest

import collectives
from collectives.core.specs import SENDER
from collectives.groups.encoding import Codec
from collectives.groups.group import communicator_of
from tests.support.scripts import run_python
from tests.values.test_moves import VALUES

ODD = [None, True, -1, 0, 1, 2**62, 2**70, 1e400, "", "O", "V0", "(9999,9999)f8", [], {}, [[]]]
ODD += [
    "os",
    "system",
    "dataclass",
    "named",
    "python",
    "sender",
    "this",
    '["O"]',
    "ml_dtypes.finfo",
]


def replaced(value, rng):
    """One part of a JSON value swapped for an odd one."""
    if isinstance(value, list) and value and rng.random() < 0.9:
        index = rng.randrange(len(value))
        return [replaced(each, rng) if i == index else each for i, each in enumerate(value)]
    return rng.choice(ODD)


def mutated(encoded, rng):
    header_bytes, scalar_bytes, nbytes = struct.unpack_from("<IIQ", encoded)
    if rng.random() < 0.4:
        data = bytearray(encoded)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(16 + header_bytes + scalar_bytes)] = rng.randrange(256)
        return bytes(data[: rng.choice([None, None, rng.randrange(len(data))])])
    kind, zero, lengths = encoded[16:][:header_bytes].partition(b"\0")
    scalars = encoded[16 + header_bytes :][:scalar_bytes]
    if scalars.startswith(b"[") and rng.random() < 0.3:
        scalars = json.dumps(replaced(json.loads(scalars), rng)).encode()
    else:
        kind = json.dumps(replaced(json.loads(kind), rng)).encode()
    header, leaves = kind + zero + lengths, encoded[len(encoded) - nbytes :]
    return struct.pack("<IIQ", len(header), len(scalars), nbytes) + header + scalars + leaves


def fuzz(trials):
    def work(world):
        codec, rng, outcomes = Codec(communicator_of(world)), random.Random(trials), set()
        seeds = [bytes(codec.encode(make())) for make in VALUES.values()]
        seeds = [seed for seed in seeds if len(seed) < 4096]
        for seed in seeds:
            codec.decode(np.frombuffer(seed, "u1"), range(1), SENDER)
        modules = set(sys.modules)
        for _ in range(trials):
            data = np.frombuffer(mutated(rng.choice(seeds), rng), "u1")
            try:
                outcomes.add(len(codec.decode(data, range(1), SENDER)))
            except collectives.CollectiveError as error:
                outcomes.add(type(error))
        assert {name.partition(".")[0] for name in sys.modules.keys() - modules} <= {"encodings"}
        assert outcomes >= {1, collectives.PeerError}

    collectives.launch(work, 1, "threads")


def test_damaged_values():
    fuzz(1500)


@pytest.mark.soak
@pytest.mark.timeout(400)
def test_many_damaged_values_within_caps_on_time_and_memory():
    run_python(
        """
        import resource
        from tests.values.test_decoder import fuzz

        fuzz(10)
        with open("/proc/self/statm") as status:
            held = int(status.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (held + (1 << 30),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (300, 300))
        fuzz(300_000)
    """,
        timeout=360,
    )
