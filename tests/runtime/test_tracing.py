import logging
import threading

import numpy as np
import pytest
import torch

import collectives
from collectives import Dispatcher, MismatchError, dispatch
from tests.support.accelerator import Accelerator

MIXED = [np.ones(256, np.float32), torch.ones(256)]


def test_a_trace_records_what_explain_says():
    with Accelerator() as sim, collectives.trace() as calls:
        members = [sim.tensor(np.ones(8), 0), sim.tensor(np.ones(8), 1)]
        dispatch.all_gather(members)
        dispatch.all_reduce([*members, np.ones(8)])
        explanation = dispatch.explain("all_reduce", [*members, np.ones(8)])
    assert [(c.operation, c.route, c.engine, c.bytes, c.host_bytes) for c in calls] == [
        ("all_gather", "native", "device", 128, 0),
        ("all_reduce", "emulated", "host", 192, sim.host_bytes),
    ]
    assert calls[1].reason == explanation.reason
    assert all(call.seconds > 0 for call in calls)


def test_a_trace_prints_as_a_table():
    with collectives.trace() as calls:
        dispatch.all_reduce(MIXED)
    header, row = str(calls).splitlines()
    assert header.split() == ["operation", "route", "engine", "bytes", "ms", "reason"]
    assert row.split()[:4] == ["all_reduce", "emulated", "host", "2,048"]
    assert row[header.index("reason") :] == "the members mix numpy and torch"


def test_traces_nest_and_end_even_on_an_error():
    with collectives.trace() as outer:
        with pytest.raises(MismatchError), collectives.trace() as inner:
            dispatch.shift(MIXED)
            dispatch.all_reduce([np.ones(1), np.ones(2)])
        dispatch.gather(MIXED)
    dispatch.reduce(MIXED)
    assert [call.operation for call in inner] == ["shift"]
    assert [call.operation for call in outer] == ["shift", "gather"]


def test_a_trace_sees_the_backward_pass_and_no_other_thread():
    begun = threading.Event()
    other = threading.Thread(target=lambda: begun.wait(30) and dispatch.shift(MIXED))
    other.start()
    with collectives.trace() as calls:
        begun.set()
        other.join(30)
        dispatch.all_gather([torch.ones(2, requires_grad=True)] * 2)[0].sum().backward()
    assert [call.operation for call in calls] == ["all_gather", "reduce_scatter"]


def test_nothing_is_recorded_without_a_trace(monkeypatch):
    made = []
    monkeypatch.setattr(collectives.CallRecord, "__init__", lambda *fields: made.append(fields))
    dispatch.all_reduce(MIXED)
    assert not made
    with collectives.trace():
        dispatch.all_reduce(MIXED)
    assert made


def test_a_fallback_is_logged_once_for_each_signature(caplog):
    fresh = Dispatcher()
    with caplog.at_level(logging.INFO, "collectives"), Accelerator(local=False) as sim:
        for _ in range(2):
            fresh.all_reduce(MIXED)
            fresh.shift([sim.tensor([1]), sim.tensor([2])])
            fresh.all_reduce(MIXED, route="emulated")
            fresh.all_reduce(MIXED[:1])
    assert caplog.messages == [
        "all_reduce falls back to host emulation: the members mix numpy and torch",
        "shift falls back to host emulation: device declined: the sim backend has no local "
        "operations",
    ]
