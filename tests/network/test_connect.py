"""`connect`: how separately started processes meet, and which transport they then choose."""

import os
import signal
import socket
import sys
import threading
import time

import numpy as np
import pytest

import collectives
from collectives import ArgumentError, MismatchError, OutOfRangeError, UnsupportedError
from collectives.launcher.addresses import parse_address
from collectives.transports import shm
from tests.network.processes import PROMPTLY, blamed, listening, state
from tests.support.soak import always

needs_shm = pytest.mark.skipif(bool(shm.unavailable()), reason=str(shm.unavailable()))


def meeting(address, size, transport="auto", timeout=60):
    """A function for each rank, which gives the transport that they proved to work."""

    def meet(rank):
        with collectives.connect(address, rank, size, timeout, transport) as world:
            assert (world.rank, world.local_rank, world.timeout) == (rank, rank, timeout)
            assert world.all_gather(np.array([rank])).tolist() == list(range(size))
            return world.transport

    return meet


@needs_shm
@pytest.mark.parametrize("transport", ["auto", "shm", " SHM "])
def test_ranks_that_share_memory_use_it_and_keep_no_port(processes, address, transport):
    def meet(rank):
        socket.gethostname = lambda: f"container-{rank}"
        state.world = collectives.connect(address, rank, 3, 60, transport)
        return state.world.transport, state.world.all_reduce(rank), listening()

    assert processes(3).run(meet) == [("shm", 3, set())] * 3


def without_the_extension(rank):
    shm.unavailable = lambda: "it is not installed"


def failing_to_map(rank):
    def open_and_fail(self, meeting, real=shm.SharedMemory.open):
        real(self, meeting).close()
        raise OSError("out of memory")

    shm.SharedMemory.open = open_and_fail


def as_another_user(rank):
    another = os.geteuid() + 1
    os.geteuid = lambda: another


@pytest.mark.parametrize("hindrance", [without_the_extension, failing_to_map, as_another_user])
@pytest.mark.parametrize("hindered", [0, 2])
def test_if_one_rank_cannot_share_memory_all_fall_back(processes, address, hindrance, hindered):
    ranks = processes(3)
    ranks.run(hindrance, [hindered])
    assert ranks.run(meeting(address, 3)) == ["gloo"] * 3
    for error in ranks.attempt(meeting(address, 3, "shm"), within=PROMPTLY):
        assert isinstance(error, UnsupportedError)
        assert "cannot all share memory" in str(error)


@pytest.mark.parametrize("host", ["localhost", "tcp://127.0.0.1", "[::1]"])
def test_the_forms_of_an_address(processes, port, host):
    ranks = processes(2)
    probe = ranks.attempt(
        lambda _: socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    )
    if "::" in host and any(probe):
        pytest.skip("needs IPv6")
    assert ranks.run(meeting(f"{host}:{port}", 2, "gloo")) == ["gloo"] * 2


def test_it_listens_at_the_address_given_and_nowhere_else(processes, port):
    address, ranks = f"127.0.0.5:{port}", processes(2)

    def wait_for_the_other(rank):
        def join():
            state.world = collectives.connect(address, 0, 2, 60, "gloo")

        state.joining = threading.Thread(target=join)
        state.joining.start()
        while not listening():
            time.sleep(0.01)
        time.sleep(0.2)
        return listening()

    def finish(rank):
        if rank:
            state.world = collectives.connect(address, 1, 2, 60, "gloo")
        else:
            state.joining.join()
        state.world.split(0).barrier()
        return listening()

    assert ranks.run(wait_for_the_other, [0]) == [{"127.0.0.5"}]
    assert ranks.run(finish) == [{"127.0.0.5"}, {"127.0.0.1"}]


def test_a_local_launch_listens_on_loopback_only():
    def hosts(world):
        world.split(0).barrier()
        return world.transport, listening()

    assert collectives.launch(hosts, 2, "gloo") == [("gloo", {"127.0.0.1"})] * 2


def test_ranks_may_come_before_rank_0(processes, address):
    ranks, meet = processes(3), meeting(address, 3, "gloo")
    ranks.start(meet, [2])
    time.sleep(0.3)
    ranks.start(meet, [0, 1])
    assert ranks.outcomes() == ["gloo"] * 3


@pytest.mark.parametrize("at", ["port", "file", "folder"])
def test_an_address_can_be_used_again_at_once(processes, request, tmp_path, at):
    paths = {"file": tmp_path / "meeting", "folder": tmp_path}
    address = paths.get(at) or request.getfixturevalue("address")

    def meet(rank):
        worlds = [collectives.connect(address, rank, 3, 30, "gloo") for _ in range(8)]
        return [world.all_reduce(index) for index, world in enumerate(worlds)]

    assert processes(3).run(meet) == [[3 * index for index in range(8)]] * 3
    assert not list(tmp_path.iterdir())


def test_two_jobs_that_each_have_a_world_are_joined(processes, address, tmp_path):
    def work(rank):
        import torch
        import torch.distributed as dist

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        job, x = rank // 2, torch.tensor([10.0**rank])
        dist.init_process_group("gloo", f"file://{tmp_path}/{job}", rank=rank % 2, world_size=2)
        before = dist.get_pg_count(), dist.group.WORLD, sys.excepthook, dict(os.environ)
        with collectives.connect(address, rank, 4, 60, "gloo") as both:
            everywhere = both.split(0).all_reduce(x)
        assert before == (dist.get_pg_count(), dist.group.WORLD, sys.excepthook, dict(os.environ))
        dist.all_reduce(x)
        return everywhere.item(), x.item(), "jax" in sys.modules

    assert processes(4).run(work) == [(1111, 11, False)] * 2 + [(1111, 1100, False)] * 2


def test_a_timeout_names_who_never_came_and_frees_the_port(processes, address):
    def fail(rank):
        try:
            collectives.connect(address, rank, 4, 60 if rank else 2)
        except collectives.PeerError as error:
            state.error = error  # and with it, every frame of its traceback
            return error

    ranks = processes(2)
    assert blamed(ranks.attempt(fail, within=PROMPTLY)) == [(2, 3), (2, 3)]
    assert ranks.run(meeting(address, 2, "gloo")) == ["gloo"] * 2


def test_a_rank_that_finds_nobody_says_where_it_looked(processes, address):
    (error,) = processes(2).attempt(meeting(address, 2, timeout=0.3), [1], PROMPTLY)
    assert blamed([error]) == [(0,)]
    assert f"nobody answers at {address}" in str(error)


def test_a_server_that_is_no_rank_is_a_timeout(processes, address, port):
    def listen(rank):
        state.server = socket.create_server(("127.0.0.1", port))

    ranks = processes(2)
    ranks.run(listen, [0])
    assert blamed(ranks.attempt(meeting(address, 2, timeout=1), [1], PROMPTLY)) == [(0,)]
    (error,) = ranks.attempt(meeting(address, 2), [0], PROMPTLY)
    assert isinstance(error, ArgumentError)
    assert f"rank 0 cannot listen at {address}" in str(error)


@pytest.mark.parametrize(
    ("seats", "words"),
    [
        ([(0, 2, "auto"), (1, 3, "auto")], "rank 1 passed size=3, but rank 0 passed size=2"),
        ([(0, 2, "auto"), (2, 3, "auto")], "rank 2 passed size=3, but rank 0 passed size=2"),
        ([(0, 3, "auto"), (1, 3, "auto"), (1, 3, "auto")], "two processes passed rank=1"),
        ([(0, 2, "gloo"), (1, 2, "auto")], "rank 1 passed transport='auto', but rank 0 passed"),
    ],
)
def test_ranks_that_disagree_about_the_meeting_all_hear_of_it(processes, address, seats, words):
    def meet(index):
        rank, size, transport = seats[index]
        collectives.connect(address, rank, size, 60, transport)

    for error in processes(len(seats)).attempt(meet, within=PROMPTLY):
        assert isinstance(error, MismatchError)
        assert words in str(error)


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_a_meeting(processes, address, rank):
    def interrupted(rank):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        collectives.connect(address, rank, 2, None)

    assert isinstance(processes(2).attempt(interrupted, [rank], PROMPTLY)[0], KeyboardInterrupt)


@pytest.mark.parametrize("attempt", always([0], range(3)))  # chance decides which end dials
def test_ranks_that_meet_but_cannot_connect_keep_to_a_deadline(processes, address, attempt):
    def meet(rank):
        from collectives_torch import gloo_start

        gloo_start._LEAST_SECONDS = 1
        if rank:
            gloo_start.GatheringStore.get = lambda *_: time.sleep(60)
        collectives.connect(address, rank, 2, 2)

    errors = processes(2).attempt(meet, within=PROMPTLY)
    assert blamed(errors) == [(1,), (0,)]
    assert "gloo could not connect them" in str(errors[1])


def test_without_torch_a_host_address_says_what_it_needs(processes, address):
    def meet(rank):
        sys.modules["torch"] = None
        collectives.connect(address, 0, 2)

    (error,) = processes(1).attempt(meet)
    assert isinstance(error, UnsupportedError)
    assert "it needs torch" in str(error)


def test_a_missing_folder_is_an_error_at_once(processes, tmp_path):
    (error,) = processes(1).attempt(meeting(tmp_path / "no" / "such", 2, "gloo"), within=PROMPTLY)
    assert isinstance(error, ArgumentError)


@pytest.mark.parametrize(
    ("address", "parsed"),
    [
        ("node-3.cluster:29500", ("node-3.cluster", 29500)),
        (" tcp://10.0.0.1:1 ", ("10.0.0.1", 1)),
        ("[fd00::1]:65535", ("fd00::1", 65535)),
        ("/run/a:1", ("/run/a:1", None)),
        ("./a:1", (os.path.abspath("a:1"), None)),
    ],
)
def test_addresses(address, parsed):
    assert parse_address(address) == parsed


@pytest.mark.parametrize(
    "address",
    [
        *("host:", "host:0", "host:65536", "host:http", "::1:80", "env://", "file:///tmp/a"),
        *(":80", "*:80", "0.0.0.0:80", "0:80", "[::]:80", "127.0.0.1", "localhost"),
    ],
)
def test_addresses_that_name_no_one_place(address):
    with pytest.raises(ArgumentError, match="address is"):
        parse_address(address)


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"address": ("localhost", 80)}, UnsupportedError, "'host:port' or a file path"),
        ({"address": ""}, UnsupportedError, "'host:port' or a file path"),
        ({"rank": 2}, OutOfRangeError, "rank is 2"),
        ({"rank": "0"}, collectives.CollectiveError, "rank"),
        ({"size": 0}, ArgumentError, "at least one rank"),
        ({"timeout": 0}, ArgumentError, "timeout is 0"),
        ({"transport": "tcp"}, ArgumentError, "'gloo'"),
        ({"transport": "mpi"}, UnsupportedError, "mpiexec"),
    ],
)
def test_bad_arguments(tmp_path, arguments, kind, words):
    with pytest.raises(kind, match=f"(?s)^connect: .*{words}"):
        collectives.connect(**{"address": tmp_path, "rank": 0, "size": 2, "timeout": 5} | arguments)
