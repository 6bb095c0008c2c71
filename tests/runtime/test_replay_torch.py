"""The replay keeps to torch's rules for memory, modes and autograd."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from collectives import Dispatcher, MismatchError, UnsupportedError
from collectives.runtime import replay
from tests.runtime.test_replay import replayed

pytestmark = pytest.mark.skipif(replay.native is None, reason="the replay is off")


def freed():
    x = torch.ones(2)
    x.untyped_storage().resize_(0)
    return x


def test_torch_tensors_that_are_not_plain_memory_are_left_to_python():
    dispatch, plain = Dispatcher(), torch.tensor([1.0, 2.0])
    dispatch.all_reduce([plain, plain])
    with replayed():
        dispatch.all_reduce([plain, plain])
    negated = torch.tensor([1j, 2j]).conj().imag
    assert dispatch.all_reduce([plain, negated])[0].tolist() == [0, 0]
    assert dispatch.all_reduce([plain, torch._neg_view(plain)])[0].tolist() == [0, 0]
    assert dispatch.all_reduce([plain, plain.clone().requires_grad_()])[0].grad_fn
    for odd in (freed(), plain.to_sparse(), plain.to("meta")):
        with pytest.raises(UnsupportedError):
            dispatch.all_reduce([plain, odd])


def test_a_mode_of_another_thread_does_not_stop_the_replay():
    dispatch, x = Dispatcher(), torch.ones(2)

    def call():
        with replayed():
            dispatch.all_reduce([x, x])

    dispatch.all_reduce([x, x])
    with ThreadPoolExecutor(1) as thread, FlopCounterMode(display=False):
        thread.submit(call).result()


def test_a_replayed_write_is_seen_by_autograd():
    dispatch, weight, x = Dispatcher(), torch.ones(2, requires_grad=True), torch.ones(2)
    dispatch.all_reduce([x], out=[x])
    loss = (weight * x).sum()
    with replayed():
        dispatch.all_reduce([x], out=[x])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_refused_write_is_not():
    dispatch, out = Dispatcher(), torch.ones(3)
    dispatch.reduce([torch.ones(2)], out=torch.empty(2))
    loss = (torch.ones(3, requires_grad=True) * out).sum()
    with pytest.raises(MismatchError):
        dispatch.reduce([torch.ones(2)], out=out)
    loss.backward()
