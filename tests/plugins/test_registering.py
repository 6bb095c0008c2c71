import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import collectives
from collectives import (
    ArgumentError,
    Backend,
    Device,
    Dispatcher,
    PluginError,
    RouteError,
    TensorSpec,
    UnsupportedError,
    dispatch,
    hookimpl,
)
from collectives.plugins.registry import registry
from tests.plugins.boxes import Box, BoxBackend, Offer, Stacker, variant
from tests.support.accelerator import Accelerator

PAIR = [np.float32([1, 4]), np.float32([3, 2])]


def test_the_required_methods_are_enough_beside_other_backends(plug):
    plug(Offer(BoxBackend()))
    box, tensor = dispatch.all_reduce([Box(PAIR[0]), torch.tensor(PAIR[1])])
    assert (box.array.tolist(), tensor.tolist()) == ([4, 6], [4, 6])
    assert isinstance(collectives.to_device(tensor, "box"), Box)
    assert "box" in map(str, collectives.devices())


def test_caches_follow_a_backend():
    plugin, members = Offer(BoxBackend()), list(map(Box, PAIR))
    for _ in range(2):
        with pytest.raises(UnsupportedError, match=r"member 0: no backend takes the type .*Box"):
            dispatch.all_reduce(members)
        with pytest.raises(ArgumentError, match="names no backend"):
            dispatch.broadcast(PAIR[0], ["box"])
        collectives.register(plugin, "boxes")
        assert dispatch.all_reduce(members)[0].array.tolist() == [4, 6]
        assert isinstance(dispatch.broadcast(PAIR[0], ["box"])[0], Box)
        collectives.unregister("boxes")


def test_caches_follow_an_engine():
    engine, forced = Stacker(), Dispatcher(["stacker"])
    plugin = Offer(engine)
    assert dispatch.explain("all_gather", PAIR).engine == "host"
    collectives.register(plugin)
    try:
        assert dispatch.all_gather(PAIR)[1].tolist() == [1, 4, 3, 2]
        assert forced.all_gather(PAIR)[1].tolist() == [1, 4, 3, 2]
    finally:
        collectives.unregister(plugin)
    dispatch.all_gather(PAIR)
    assert engine.runs == 2
    with pytest.raises(RouteError, match="no loaded plugin has an engine 'stacker'"):
        forced.all_gather(PAIR)


def test_an_engine_is_asked_once_for_each_signature(plug):
    plug(Offer(engine := Stacker()))
    for _ in range(3):
        assert dispatch.all_reduce(PAIR, "max")[0].tolist() == [3, 4]
    assert (len(engine.offers), engine.runs) == (1, 3)


def test_a_declining_engine_gives_its_reason(plug):
    plug(Offer(Stacker()))
    doubles = [np.ones(2), np.ones(2)]
    assert (
        "stacker declined: it only likes float32" in dispatch.explain("all_gather", doubles).reason
    )
    with pytest.raises(RouteError, match="it only likes float32"):
        Dispatcher(["stacker"]).all_gather(doubles)


def test_an_engine_is_offered_only_what_it_declares(plug):
    plug(Offer(engine := Stacker()))
    dispatch.all_reduce(PAIR, "sum")
    dispatch.all_reduce(PAIR, "max", deterministic=True)
    dispatch.all_to_all(PAIR)
    dispatch.all_gather([PAIR[0], PAIR[1][:1]])
    dispatch.all_gather([PAIR[0], torch.ones(2)])
    dispatch.all_gather([torch.ones(2), torch.ones(2)])
    dispatch.all_gather(PAIR, dtype="float64")
    assert engine.offers == []


def test_an_engine_that_fails_is_not_retried_elsewhere(plug):
    plug(Offer(variant(Stacker, run=lambda self, leaf, tensors: 1 / 0)))
    with pytest.raises(ZeroDivisionError):
        dispatch.all_gather(PAIR)


def test_an_engine_that_drops_a_result_is_named(plug):
    plug(Offer(variant(Stacker, run=lambda self, leaf, tensors: tensors[:1])))
    with pytest.raises(PluginError, match="the stacker engine gave 1 results for 2"):
        dispatch.all_gather(PAIR)


def hooked(**hooks):
    return types.new_class("Plugin", exec_body=lambda body: body.update(hooks))()


class Unfinished(Backend):
    name, owns, describe, to_host = "half", BoxBackend.owns, BoxBackend.describe, BoxBackend.to_host


def transport(name):
    part = variant(collectives.Transport, name=name, wrap=lambda self, handle, timeout: None)
    offer = hookimpl(lambda self: [part])
    return hooked(collectives_transports=offer, collectives_framework=hookimpl(lambda self: "none"))


MALFORMED = {
    "'shm', which is built in": lambda: transport("shm"),
    "it has no hook": lambda: object(),
    "Register an instance": lambda: Offer,
    "collectives_backend'": lambda: hooked(collectives_backend=hookimpl(lambda self: [])),
    "verbose": lambda: hooked(collectives_backends=hookimpl(lambda self, verbose: [])),
    "must return a list": lambda: hooked(collectives_backends=hookimpl(lambda self: BoxBackend())),
    "must return a name": lambda: hooked(collectives_framework=hookimpl(lambda self: np)),
    "from_host": lambda: hooked(collectives_backends=hookimpl(lambda self: [Unfinished()])),
    "an instance of a collectives.Backend": lambda: Offer(BoxBackend),
    r"name is 'Box'": lambda: Offer(variant(BoxBackend, name="Box")),
    r"from_host must be a method of \(array, device\)": lambda: Offer(
        variant(BoxBackend, from_host=lambda self, array: Box(array))
    ),
    "local must be an instance": lambda: Offer(variant(BoxBackend, local=object())),
    "needs write too": lambda: Offer(variant(BoxBackend, check_writable=lambda self, x: None)),
    "priority must be a number": lambda: Offer(variant(Stacker, priority="high")),
    "operations has 'allreduce'": lambda: Offer(variant(Stacker, operations=["allreduce"])),
    "backends must be a collection": lambda: Offer(variant(Stacker, backends="numpy")),
    "must declare its reductions": lambda: Offer(variant(Stacker, reductions=())),
    "already has 'numpy' among its backends": lambda: Offer(variant(BoxBackend, name="numpy")),
    "already has 'host' among its engines": lambda: Offer(variant(Stacker, name="host")),
    "already has 'box' among": lambda: Offer(BoxBackend(), BoxBackend()),
}


@pytest.mark.parametrize("named", MALFORMED)
def test_a_malformed_plugin_is_refused_and_leaves_no_trace(named):
    catalog, plugins = registry.wake(), registry.plugins()
    with pytest.raises(PluginError, match=rf"(?s)^plugin '\w+': .*{named}"):
        collectives.register(MALFORMED[named]())
    assert (registry.catalog, registry.plugins()) == (catalog, plugins)


def test_a_dormant_plugin_holds_the_names_of_its_transports(plug):
    plug(transport("pigeon"))
    with pytest.raises(PluginError, match="already has 'pigeon' among its transports"):
        collectives.register(transport("pigeon"))


def test_a_plugin_registers_once(plug):
    plugin = plug(Offer())
    for again in (plugin,), (Offer(), "numpy"):
        with pytest.raises(PluginError, match="registered already"):
            collectives.register(*again)


@pytest.mark.parametrize("stranger", [None, "nothing", Offer()])
def test_unregistering_a_stranger_lists_the_plugins(stranger):
    with pytest.raises(PluginError, match=r"is not a registered plugin\. These are: .*numpy"):
        collectives.unregister(stranger)


def test_of_two_owners_the_higher_priority_wins_and_a_tie_is_an_error(plug):
    plug(Offer(BoxBackend()))
    assert str(collectives.device_of(Box(1))) == "box"
    plug(Offer(variant(BoxBackend, name="crate")))
    with pytest.raises(PluginError, match="'box' and 'crate' both own Box"):
        dispatch.all_reduce([Box(1)])
    plug(Offer(variant(BoxBackend, name="chest", priority=1)))
    assert str(collectives.device_of(Box(1))) == "chest"


def test_a_plugin_sleeps_until_its_framework_is_imported(plug, monkeypatch):
    plug(variant(Offer, collectives_framework=hookimpl(lambda self: "boxlib"), __init__=_with_box))
    assert "box" not in registry.wake().backends
    monkeypatch.setitem(sys.modules, "boxlib", types.ModuleType("boxlib"))
    assert dispatch.all_reduce([Box(1), Box(2)])[0].array == 3


def _with_box(self):
    Offer.__init__(self, BoxBackend())


def test_threads_register_and_call_at_once():
    def churn(number):
        for _ in range(10):
            with Accelerator(f"sim{number}", chips=1, local=False) as sim:
                total, _ = dispatch.all_reduce([np.array([number]), sim.tensor([1])])
                assert total.tolist() == [number + 1]

    before, interval = set(registry.wake().backends), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(churn, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert set(registry.catalog.backends) == before


@pytest.mark.parametrize(
    "spec",
    [
        TensorSpec([2], np.dtype("float32"), Device("box")),
        TensorSpec((2,), "float32", Device("box")),
        TensorSpec((2,), np.dtype("float32"), "box"),
        TensorSpec((2,), np.dtype("float32"), Device("crate")),
        None,
    ],
)
def test_a_malformed_spec_is_named_at_the_first_call(plug, spec):
    plug(Offer(variant(BoxBackend, describe=lambda self, tensor: spec)))
    for _ in range(2):
        with pytest.raises(PluginError, match=r"OddBoxBackend\.describe must give a TensorSpec"):
            dispatch.all_reduce([Box(PAIR[0]), PAIR[1]])


def test_outputs_of_a_backend_whose_to_host_copies_do_not_seem_to_overlap(plug):
    backend = variant(
        BoxBackend,
        to_host=lambda self, tensor: tensor.array.copy(),
        check_writable=lambda self, tensor: None,
        write=lambda self, out, value: np.copyto(out.array, value.array),
    )
    plug(Offer(backend))
    boxes = [Box(array.copy()) for array in PAIR]
    dispatch.all_reduce(boxes, out=boxes)
    assert [box.array.tolist() for box in boxes] == [[4, 6]] * 2


def test_an_engine_that_neither_takes_a_call_nor_declines_is_named(plug):
    plug(Offer(variant(Stacker, prepare=lambda self, call: None)))
    with pytest.raises(PluginError, match="the stacker engine's prepare gave None"):
        dispatch.all_gather(PAIR)
