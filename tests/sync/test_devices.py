"""Tensors off the host, on pretend CUDA devices and a stand-in for NCCL."""

import tempfile

import numpy as np
import pytest
import torch

import collectives
from collectives.sync import Publisher, Subscriber, concat, reads, transfer
from tests.network import pretend_group
from tests.network.processes import forked, nursery, state
from tests.sync.support import TIMEOUT, assert_same_bits, synced

W = np.arange(2 * 24 * 16, dtype="float32").reshape(2, 24, 16) / 7
BF16 = collectives.as_dtype("bfloat16")


def pretend(rank):
    state.cuda = pretend_group.install(2)
    reads.BATCH_BYTES = transfer.BATCH_BYTES = 256  # so that boxes are cut, and batches are many


@pytest.fixture(scope="module", params=["pretend", pytest.param("cuda", marks=pytest.mark.gpu(2))])
def ranks(request):
    if request.param == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs 2 CUDA devices")
    with nursery() as parent, forked(parent, 2) as processes:
        processes.run(pretend if request.param == "pretend" else lambda rank: None)
        yield processes


def views(src, join=concat):
    w = src["w"]
    fused = join([w[0].T[:, 4:12], w[1].reshape(4, 6, 16)[:, ::3].reshape(8, 16).T])
    return {"fused": fused.astype(BF16), "wide": src["half"].astype("float32"), "one": w[1, 2, 3]}


def with_host_bytes(src, join=concat):
    return views(src, join) | {"flipped": src["w"][1, ::-1].T, "host": src["host"][0].T}


@pytest.mark.parametrize(
    ("transport", "function", "new"),
    [("auto", views, False), ("nccl", with_host_bytes, True), ("shm", with_host_bytes, False)],
)
def test_between_gpus(ranks, transport, function, new):
    def arrays(step):
        return {"w": W + step, "half": (W + step).astype("float16"), "host": W - step}

    def run(rank, address):
        log = getattr(state, "cuda", None) and state.cuda.log
        if rank == 0:
            with Publisher(address, timeout=TIMEOUT) as publisher:
                publisher.wait_for(1)
                for step in range(2):
                    given = arrays(step)
                    given |= {
                        k: collectives.to_device(given[k], "torch:cuda:0") for k in ("w", "half")
                    }
                    given["w"] = given["w"] * 1  # which is still queued
                    before = len(log or ())
                    assert publisher.push(given) == 1
                    crossings = None if log is None else len(log) - before
                return crossings
        expected = [function(arrays(step), np.concatenate) for step in range(2)]
        zeros = {key: np.zeros_like(x) for key, x in expected[0].items()}
        out = (
            None if new else {k: collectives.to_device(x, "torch:cuda:1") for k, x in zeros.items()}
        )
        options = {"transport": transport, "device": "torch:cuda:1" if new else None}
        with Subscriber(address, function, out, TIMEOUT, **options) as subscriber:
            for wanted in expected:
                before = len(log or ())
                found = subscriber.pull().tensors
                crossings = None if log is None else len(log) - before
                assert new or found is out
                for key, x in wanted.items():
                    assert str(found[key].device) == "cuda:1"
                    assert_same_bits(found[key], np.asarray(x))
        return crossings

    with tempfile.TemporaryDirectory() as address:
        sent, received = ranks.run(lambda rank: run(rank, address))
    if sent is not None:
        assert bool(sent) == bool(received) == (function is with_host_bytes)


def test_a_backend_with_no_views_of_its_devices(tmp_path):
    """JAX's pinned memory counts as a device, so the box around each window is downloaded."""
    import jax

    def on_device(array):
        sharding = jax.numpy.ones(1).sharding.with_memory_kind("pinned_host")
        return jax.device_put(array, sharding)

    given = {"w": W, "half": W.astype("float16"), "host": W}
    expected = with_host_bytes(given, np.concatenate)
    state = {key: on_device(x) for key, x in given.items()}
    assert not collectives.device_of(state["w"]).on_host
    found = synced(
        tmp_path, state, with_host_bytes, {k: on_device(x * 0) for k, x in expected.items()}
    )
    for key, x in expected.items():
        assert found[key].sharding.memory_kind == "pinned_host"
        assert_same_bits(found[key], np.asarray(x))
