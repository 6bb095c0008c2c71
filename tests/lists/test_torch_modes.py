"""Under each of torch's modes and transforms, a call gives the right value or is refused."""

import contextlib
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import collectives
from collectives import Dispatcher, Mesh, UnsupportedError, dispatch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
sizes = pytest.mark.parametrize("size", [4, 1 << 16], ids=["fresh", "pooled"])
CPU = "torch:cpu"


def launch(fn):
    return collectives.launch(fn, 2, transport="threads", timeout=30)


def calls(size):
    """By name: a call on tensors that are made now, and its result."""
    array = np.arange(size, dtype="float32")
    x, y, mesh = torch.tensor(array), torch.tensor(array + 1), Mesh(2, [CPU] * 2)
    on_device, halves = Dispatcher(engines=["device"]), collectives.distribute(x, mesh, "S[0]")
    signed, out = (x * 1j).conj(), torch.zeros(size)
    return {
        "all_gather": (lambda: dispatch.all_gather([x, y])[1], [*array, *array + 1]),
        "device engine": (lambda: on_device.reduce([x, y]), 2 * array + 1),
        "lazy sign": (lambda: dispatch.reduce([signed, signed]), -2j * array),
        "out": (lambda: dispatch.reduce([x, y], out=out), 2 * array + 1),
        "from torch": (lambda: collectives.to_device(x, "numpy"), array),
        "to_device": (lambda: collectives.to_device(array, CPU), array),
        "broadcast": (lambda: dispatch.broadcast({"a": array}, [CPU])[0]["a"], array),
        "empty": (lambda: collectives.empty(size, "float32", CPU).copy_(x), array),
        "distribute": (lambda: collectives.distribute(array, mesh, "R").shards[1], array),
        "full": (halves.full, array),
    }


def within(make_mode):
    def run(call):
        with make_mode():
            return call()

    return run


def transformed(transform):
    """The call runs inside the transform, and has nothing to do with its argument."""

    def run(call):
        results = []
        with warnings.catch_warnings(action="ignore"):
            transform(lambda x: (results.append(call()), x.sum())[1], torch.ones(2))
        return results[0]

    return run


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class HalfFactories(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        halved = {"dtype": torch.half} if func is torch.empty else {}
        return func(*args, **(kwargs or {}) | halved)


class MetaFactories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        moved = {"device": "meta"} if func is torch.ops.aten.empty.memory_format else {}
        return func(*args, **(kwargs or {}) | moved)


def exported(function, x):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: function(x)})
    return torch.export.export(module(), (x,), strict=False)


ACCEPTED = {
    "inference": within(torch.inference_mode),
    "no_grad": within(torch.no_grad),
    "autocast": within(partial(torch.autocast, "cpu")),
    "default device": within(partial(torch.device, "meta")),
    "deterministic": within(deterministic),
    "function mode": within(HalfFactories),
    "dispatch mode": within(MetaFactories),
    "flop counter": within(partial(FlopCounterMode, display=False)),
    "vmap": transformed(lambda f, x: torch.vmap(f)(x)),
}
REFUSED = {
    "fake": within(partial(FakeTensorMode, allow_non_fake_inputs=True)),
    "strictly fake": within(FakeTensorMode),
    "functional": within(FunctionalTensorMode),
    "grad": transformed(lambda f, x: torch.func.grad(f)(x)),
    "jvp": transformed(lambda f, x: torch.func.jvp(f, (x,), (x,))),
    "functionalize": transformed(lambda f, x: torch.func.functionalize(f)(x)),
    "jit.trace": transformed(torch.jit.trace),
    "make_fx": transformed(lambda f, x: make_fx(f)(x)),
    "make_fx before dispatch": transformed(lambda f, x: make_fx(f, pre_dispatch=True)(x)),
    "export": transformed(exported),
}


@sizes
@pytest.mark.parametrize("mode", ACCEPTED)
def test_modes_that_give_the_right_value(mode, size):
    for name, (call, expected) in calls(size).items():
        np.testing.assert_array_equal(ACCEPTED[mode](call), expected, name)


@sizes
@pytest.mark.parametrize("mode", REFUSED)
def test_modes_that_are_refused_whether_or_not_the_plan_is_cached(mode, size):
    for name, (call, expected) in calls(size).items():
        for _ in range(2):
            with pytest.raises(UnsupportedError, match="outside"):
                REFUSED[mode](call)
            np.testing.assert_array_equal(call(), expected, name)
    assert REFUSED[mode](lambda: dispatch.reduce([np.ones(1)] * 2)) == 2


def waited(method, *args, async_op, **options):
    result = method(*args, async_op=async_op, **options)
    return result.result() if async_op else result


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("mode", ["fake", "grad", "functionalize", "make_fx", "jit.trace"])
def test_a_rank_that_is_refused_tells_the_others_and_the_group_goes_on(mode, async_op):
    def run(world):
        x, array = torch.arange(3.0) + world.rank, np.arange(3.0)
        under = REFUSED[mode] if world.rank else lambda call: call()
        for call in (
            partial(waited, world.all_reduce, x),
            partial(waited, world.broadcast, array, device=CPU if world.rank else None),
        ):
            for _ in range(2):
                with pytest.raises(UnsupportedError, match="outside"):
                    under(partial(call, async_op=async_op))
                call(async_op=async_op)
        if world.is_main:
            world.send(array, 1)
        else:
            with pytest.raises(UnsupportedError, match="outside"):
                under(partial(waited, world.recv, 0, device=CPU, async_op=async_op))
            assert world.recv(0, device=CPU).tolist() == [0, 1, 2]
        return waited(world.all_reduce, x, async_op=async_op).tolist()

    assert launch(run) == [[1, 3, 5]] * 2


def state(x):
    storage = x.untyped_storage()
    kind = type(x), x.device, x.dtype, x.is_inference(), x.requires_grad, x._is_view()
    return *kind, x.is_inference() or x._version, storage.resizable(), storage.nbytes() / x.nbytes


@sizes
@pytest.mark.parametrize("mode", ["inference", "no_grad", "autocast", "deterministic", "vmap"])
def test_a_result_is_in_the_state_of_a_sum_by_torch(mode, size):
    x = torch.arange(float(size))
    for under in (ACCEPTED[mode], lambda call: call()) * 2:  # the same pooled block, in turns
        assert state(under(lambda: dispatch.reduce([x, x]))) == state(under(lambda: x + x))


@sizes
def test_a_non_blocking_result_is_in_its_callers_mode(size):
    def run(world):
        with torch.inference_mode():
            future = world.all_reduce(torch.ones(size), async_op=True)
        return future.result().is_inference(), world.all_reduce(torch.ones(size)).is_inference()

    assert launch(run) == [(True, False)] * 2


@sizes
def test_empty_is_filled_where_torch_fills_it(size):
    collectives.empty(size, "float32", CPU).zero_()
    with deterministic():
        assert collectives.empty(size, "float32", CPU).isnan().all()


@sizes
@pytest.mark.parametrize("policy", ["MUST_SAVE", "PREFER_RECOMPUTE"])
@pytest.mark.parametrize("on_ranks", [False, True])
def test_selective_checkpointing(on_ranks, policy, size):
    def gradient(add):
        def model(x):
            return (add(x * 2) * add(x * 3)).sum()

        def choose(context, op, *args, **kwargs):
            return checkpoint.CheckpointPolicy[policy]

        x = torch.arange(float(size), requires_grad=True)
        contexts = partial(checkpoint.create_selective_checkpoint_contexts, choose)
        # Two threads in torch.get_rng_state can deadlock: it may yield the GIL under its own lock.
        options = {"use_reentrant": False, "preserve_rng_state": False}
        checkpoint.checkpoint(model, x, context_fn=contexts, **options).backward()
        assert torch.equal(x.grad, 48 * x)

    collectives.pool.release()  # so that the second pass finds blocks that the first had to make
    if on_ranks:
        launch(lambda world: gradient(world.all_reduce))
    else:
        gradient(lambda x: dispatch.reduce([x, x]))


def test_tensors_that_a_transform_wraps_or_cannot_differentiate_are_refused():
    leaf = torch.ones(3, requires_grad=True)
    for attempt in (
        lambda: torch.func.functionalize(lambda x: dispatch.reduce([x, x]))(torch.ones(3)),
        lambda: dispatch.reduce([torch._to_functional_tensor(torch.ones(3))] * 2),
        lambda: torch.vmap(lambda x: x + dispatch.reduce([leaf, leaf]))(torch.ones(2)),
        lambda: torch.autograd.grad(
            dispatch.reduce([leaf, leaf]), leaf, torch.eye(3), is_grads_batched=True
        ),
    ):
        with pytest.raises(UnsupportedError, match=r"torch\.func"):
            attempt()


def test_a_backward_pass_under_a_fake_mode_is_refused():
    total = dispatch.reduce([torch.ones(3, requires_grad=True)] * 2)
    with pytest.raises(UnsupportedError, match="FakeTensorMode"):
        REFUSED["fake"](partial(total.backward, torch.ones(3)))


def test_the_gradient_of_a_maximum_under_autocast_to_another_half():
    x, y = (torch.tensor(each, dtype=torch.half, requires_grad=True) for each in ([1, 4], [3, 2]))
    with torch.autocast("cpu", torch.bfloat16):
        dispatch.reduce([x, y], "max").sum().backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([0, 1], [1, 0])
