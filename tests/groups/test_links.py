"""What the library asks of a link, and what it makes of the bytes that come over one."""

import json
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import collectives
from collectives import Declined, Group, Link, PeerError, PluginError, RouteError, Transport
from collectives.core.request import Request
from collectives.groups.handshake import frames, headers
from collectives.groups.handshake.descriptions import Descriptions
from collectives.runtime.invocation import CallOptions
from collectives.testing import oracle
from collectives.transports import wire
from collectives.transports.threads import Hub, ThreadLink
from tests.groups.ranks import DEADLINE, assert_same, error_of, members
from tests.groups.test_operations import check_every_operation


class Counting(ThreadLink):
    """With the defaults that a network transport has, but for rounds that are quicker to fill."""

    frame_bytes, round_bytes = Link.frame_bytes, 20_000
    frame, share = Link.frame, Link.share
    exchanges = messages = sent = 0

    def exchange(self, sends, receives, timeout, channel=0):
        for parcels in (sends, receives):
            assert len({peer for peer, _ in parcels} - {self.rank}) == len(parcels)
            assert all(a.size and a.dtype == "u1" and a.strides == (1,) for _, a in parcels)
        assert channel or sum({id(a): a.size for _, a in sends}.values()) <= self.round_bytes
        self.exchanges += 1
        self.messages += len(sends)
        self.sent += sum(array.size for _, array in sends)
        super().exchange(sends, receives, timeout, channel)


def run(fn, size, kind=Counting):
    hub = Hub(size)

    def rank(rank):
        with Group(kind(hub, rank), "test", DEADLINE) as world:
            return fn(world)

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(rank, range(size)))


@pytest.mark.parametrize("size", [2, 3, 6])
def test_every_operation_keeps_to_the_links_contract(size):
    run(lambda world: check_every_operation(world, (61, 203), dim=1), size)
    run(lambda world: check_every_operation(world, (2, 9001)), size)


def test_a_repeated_small_call_is_one_exchange():
    def count(world):
        x, tree = np.ones(256, "f4"), {f"metric{i}": 0.5 for i in range(100)}
        counts = []
        for call in (
            lambda: world.all_reduce(x),
            lambda: world.all_reduce(tree, "mean", weight=3),
            lambda: world.broadcast(x if world.is_main else None, out=x),
            lambda: world.all_gather(x[world.rank :]),
            world.barrier,
        ):
            call()
            before = world._communicator.link.exchanges
            call()
            counts.append(world._communicator.link.exchanges - before)
        return counts

    assert run(count, 3) == [[1] * 5] * 3


@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_large_all_reduce_sends_at_most_twice_its_payload(size):
    def sent(world):
        xs = members(world, 250_000)
        assert_same(world.all_reduce(xs[world.rank]), oracle.fold(xs))
        return world._communicator.link.sent

    assert max(run(sent, size)) < 2 * 10**6


class Summing(Counting):
    """Offers a sum of its own, whose result shows that it ran."""

    unwilling = ()

    def prepare(self, call):
        if call.operation != "all_reduce" or self.rank in self.unwilling:
            return Declined("only sums")
        return lambda tensors, out, timeout: [tensor * 0 - 1 for tensor in tensors]


def test_a_links_own_collective_runs_only_where_it_may():
    def check(world):
        x, out = np.ones(2, "f4"), np.ones(4, "f4")[::2]
        for _ in range(2):
            assert world.all_reduce(x)[0] == -1
            assert world.all_reduce(x, out=out) is out and out[0] == -1
            assert world.all_reduce({"b": x, "a": x[:1]})["a"].tolist() == [-1]
            for options in ({"deterministic": True}, {"dtype": "f8"}, {"route": "emulated"}):
                assert world.all_reduce(x, **options)[0] == 2
            assert world.all_reduce(x, "mean", weight=2)[0] == 1
            assert world.all_reduce({"x": x, "n": 1})["n"] == 2

    run(check, 2, Summing)


def test_a_links_own_collective_needs_every_rank():
    class Divided(Summing):
        unwilling = (1,)

    totals = run(lambda w: [w.all_reduce(np.ones(n))[0] for n in (1, 1, 9000, 9000)], 3, Divided)
    assert totals == [[3] * 4] * 3


def test_route_native_says_why_not():
    def check(world):
        x = collectives.to_device(np.ones(2, "f4"), ["numpy", "torch:cpu"][world.rank])
        return str(error_of(lambda: world.all_gather(x, route="native"), RouteError))

    assert "mix numpy and torch" in run(check, 2, Summing)[0]


def _frame(header, stamp=frames.NO_PLAN, lengths=None):
    return stamp + struct.pack("<III", *(lengths or (len(header), 0, 0))) + header


def _header():
    options = CallOptions(Request("all_reduce", op=collectives.ReduceOp.SUM))
    tree, device = {"a": [np.ones(2)], "b": 1}, collectives.Device("numpy")
    return Descriptions(0, 2).describe(options, tree, None, device)[1].header


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        (_frame(b"[]", b"COLL\1".ljust(24, b"\0")), "another format"),
        (_frame(b"", lengths=(2**31, 0, 0)), "out of range"),
        (_frame(b"", lengths=(0, 100, 4090)), "out of range"),
        (_frame(b"\x80\x04N."), "malformed header"),
        (_frame(b"[" * 1000), "malformed header"),
        (_frame(_header()[:-8] + struct.pack("<q", -2)), "malformed header"),
        (_frame(_header()[:-8] + struct.pack("<q", 2**62)), "malformed header"),
        (_frame(_header()[:-8]), "malformed header"),
        (_frame(_header() + b"1"), "malformed header"),
        (_frame(_header().replace(b"float64", b"object")), "malformed header"),
    ],
    ids=range(10),
)
def test_a_malformed_frame_is_the_senders_fault(frame, words):
    def check(world):
        if world.is_main:
            return error_of(lambda: world.all_reduce(1), PeerError)
        world._communicator.link.frame().data[: len(frame)] = frame
        return world._communicator.link.share(len(frame), DEADLINE)

    error, _ = run(check, 2)
    assert error.ranks == (1,) and words in str(error)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=5,
)


@given(st.data(), JSON)
def test_any_change_to_a_header_is_read_or_refused(data, value):
    kind, _, lengths = _header().partition(b"\0")
    fields = node = json.loads(kind)
    while True:
        index = data.draw(st.integers(0, len(node) - 1))
        if not (isinstance(node[index], list) and node[index] and data.draw(st.integers(0, 3))):
            break
        node = node[index]
    node[index] = value
    try:
        with wire.reading(4):
            header = headers.read_header(json.dumps(fields).encode() + b"\0" + lengths)
    except PeerError as error:
        assert error.ranks == (4,)
    else:
        assert all(type(n) is int and n >= 0 for spec in header.specs for n in spec.shape)


def plugin_of(transport, framework=None):
    class Plugin:
        @collectives.hookimpl
        def collectives_framework(self):
            return framework

        @collectives.hookimpl
        def collectives_transports(self):
            return [transport]

    return Plugin()


def test_a_dormant_plugins_transport_can_be_launched():
    class Own(Transport):
        name = "own"

        def open(self, meeting):
            from collectives.transports.shm import SharedMemory

            return SharedMemory().open(meeting)

    plugin = plugin_of(Own(), "a_framework_that_is_never_imported")
    collectives.register(plugin)
    try:
        assert collectives.launch(lambda w: (w.transport, w.all_reduce(1)), 2, "own")[1] == (
            "own",
            2,
        )
    finally:
        collectives.unregister(plugin)


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"name": "idle"}, "opens no link"),
        ({"name": "shm", "open": lambda self, meeting: None}, "built in"),
        ({"name": "odd", "open": lambda self: None}, r"open must be a method of \(meeting\)"),
        ({"open": lambda self, meeting: None}, "lower-case word"),
    ],
)
def test_a_malformed_transport_is_refused(members, words):
    with pytest.raises(PluginError, match=words):
        collectives.register(plugin_of(type("Bad", (Transport,), members)()))
