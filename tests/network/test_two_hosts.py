"""Two hosts, as network namespaces on one cable, under torchrun. One rank is torch and one JAX."""

import contextlib
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

import collectives
from collectives.testing import oracle
from tests.groups.ranks import assert_same, members
from tests.groups.test_operations import check_every_operation
from tests.network.processes import PROMPTLY, blamed, isolated, launched, listening, running, state
from tests.support.soak import always

ADDRESSES, DEVICES = ("192.0.2.1", "192.0.2.2"), ("torch:cpu", "jax:cpu:0")
pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("nsenter"), reason="needs root and nsenter"
)


class Host:
    """A namespace that lasts as long as the process that holds it."""

    def __init__(self, stack):
        command = isolated(["sh", "-c", "echo && exec sleep 600"])
        holder = stack.enter_context(running(command, stdout=subprocess.PIPE))
        assert holder.stdout.readline() == "\n"
        self.pid, self.enter = holder.pid, ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]

    def run(self, command, check=True):
        return subprocess.run([*self.enter, *command.split()], check=check, timeout=30)


@pytest.fixture(scope="module")
def hosts():
    with contextlib.ExitStack() as stack:
        first, second = both = Host(stack), Host(stack)
        cable = f"ip link add name cable type veth peer name cable netns {second.pid}"
        if first.run(cable, check=False).returncode:
            pytest.skip("needs veth devices")
        for host, address in zip(both, ADDRESSES):
            host.run(f"ip address add {address}/24 dev cable")
            host.run("ip link set cable up")
        yield both


@pytest.fixture(scope="module")
def job(hosts):
    def commands(*script):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
        torchrun += ["--nproc-per-node=1", f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
        return [
            [*host.enter, *torchrun, f"--node-rank={n}", *script] for n, host in enumerate(hosts)
        ]

    with launched(2, commands) as ranks:
        yield ranks


@pytest.fixture
def ranks(job):
    job.run(lambda rank: setattr(state, "world", collectives.init(timeout=60)))
    yield job
    job.run(lambda rank: state.world.close())


def test_they_have_one_host_name_but_fall_back_to_gloo_together(ranks):
    found = ranks.run(lambda rank: (state.world.transport, state.world.local_rank, listening()))
    assert found == [("gloo", 0, {address}) for address in ADDRESSES]


def test_every_operation(ranks):
    def check(rank):
        for shape in (4, 3), (300, 701):
            check_every_operation(state.world, shape, "bfloat16", 1, DEVICES[rank])

    ranks.run(check)


def test_connect_joins_them_too(ranks):
    def meet(rank):
        with collectives.connect(f"{ADDRESSES[0]}:29600", rank, 2, 60) as world:
            return world.transport, world.all_reduce(rank + 1)

    assert ranks.run(meet) == [("gloo", 3)] * 2


def test_what_is_still_on_a_slow_cable_arrives_after_its_sender_has_left(hosts, ranks):
    def work(rank):
        with state.world as world:
            xs = members(world, 200_000)
            assert_same(world.all_gather(xs[rank]), oracle.gather(xs))

    throttle = "tc qdisc add dev cable root tbf rate 8mbit burst 16kb latency 2s"
    if not shutil.which("tc") or hosts[0].run(throttle, check=False).returncode:
        pytest.skip("needs tc and its token bucket filter")
    try:
        ranks.run(work)
    finally:
        hosts[0].run("tc qdisc delete dev cable root")


@pytest.mark.parametrize("length", always([4 << 20], [4, 4 << 20]))
def test_cutting_the_cable_in_mid_run_is_an_error_on_both(hosts, ranks, length):
    def warm_up(rank):
        state.x = collectives.to_device(np.ones(length, "f4"), DEVICES[rank])
        state.world.all_reduce(state.x)
        state.world.timeout = 2

    def train(rank):
        for _ in range(10**6):
            assert state.world.all_reduce(state.x)[-1] == 2

    ranks.run(warm_up)
    ranks.start(train)
    time.sleep(0.5)
    hosts[1].run("ip link set cable down")
    try:
        errors = ranks.outcomes(within=PROMPTLY)
    finally:
        hosts[1].run("ip link set cable up")
        hosts[0].run("ip neighbour flush dev cable")
    assert blamed(errors) == [(1,), (0,)]
