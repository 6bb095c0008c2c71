"""The built-in backends pass the kit, and backends that are broken on purpose do not."""

import re
from unittest import SkipTest

import numpy as np
import pytest

from collectives import ArgumentError, Dispatcher, UnsupportedError, dispatch, emulated
from collectives.core.operations import OPERATIONS
from collectives.testing import ConformanceError, checks
from tests.plugins.boxes import Box, BoxBackend, Offer, Stacker, variant
from tests.plugins.kit import OPERATIONS_ONLY, assert_conforms, having, outcomes
from tests.support.accelerator import Accelerator, ChipLocal

JAX_LACKS = ("int64", "float64", "complex128", "outputs")


def test_numpy_conforms():
    assert_conforms("numpy")


def test_torch_conforms():
    declined = (
        "engine-nccl",
        "device/reductions[uint",
        "device/reductions[float8",
        "device/determ",
    )
    assert_conforms("torch:cpu", skipping=declined)


def test_jax_conforms_on_one_device():
    assert_conforms("jax:cpu:1", dispatch, skipping=JAX_LACKS)


def test_jax_conforms_on_lax():
    some = ("all_reduce", "all_gather", "all_to_all", "moves[bfloat16]", "nan_wins", "weights")
    assert_conforms("jax:cpu", only=tuple(f"engine-lax/{name}" for name in some))


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_jax_conforms_on_every_engine():
    """XLA takes minutes to compile it all."""
    assert_conforms("jax:cpu", skipping=(*JAX_LACKS, "engine-"))


def test_the_required_methods_conform(plug):
    plug(Offer(BoxBackend()))
    assert_conforms("box", skipping=["members/outputs", "mixed/outputs"])


@pytest.mark.parametrize("local", [True, False])
def test_an_accelerator_conforms(local):
    with Accelerator(local=local):
        assert_conforms("sim", skipping=["engine-device/deterministic"])


def narrowing(self, array, device):
    narrow = {"int64": "int32", "float64": "float32"}.get(array.dtype.name, array.dtype)
    with np.errstate(all="ignore"):
        return Box(array.astype(narrow).astype(array.dtype))  # and it hides that it did


def ignoring_strides(self, tensor):
    array = tensor.array
    if array.base is None or not array.size:
        return array
    return array.base.ravel()[: array.size].view(array.dtype).reshape(array.shape)


def reusing_a_buffer(self, array, device):
    if array.nbytes < 1 << 16 or array.base is None:
        return Box(array)
    kept = vars(self).setdefault("kept", np.empty_like(array))
    kept[...] = array
    return Box(kept)


def quieting_nans(self, array, device):
    return Box(np.where(array != array, np.nan, array) if array.dtype == "f4" else array)


@pytest.mark.parametrize(
    ("members", "check", "fault"),
    [
        ({"from_host": narrowing}, "backend/round_trip[int64]", "wrong elements"),
        ({"from_host": narrowing}, "mixed/moves[float64]", "wrong elements"),
        ({"to_host": ignoring_strides}, "backend/strides", r"the view x\[::2, :\] has"),
        ({"to_host": ignoring_strides}, "members/strided_members", "wrong elements"),
        ({"from_host": reusing_a_buffer}, "members/results_last", "an earlier result"),
        ({"from_host": quieting_nans}, "backend/round_trip[float32]", "nan .bytes 0000c07f"),
        ({"owns": lambda self, x: not isinstance(x, np.ndarray)}, "backend/describe", "claims"),
    ],
)
def test_a_broken_backend_is_caught(plug, members, check, fault):
    plug(Offer(variant(BoxBackend, **members)))
    (found,) = [each for each in checks("box") if each.name == check]
    with pytest.raises(ConformanceError, match=fault):
        found()


def test_a_backend_whose_copy_aliases_its_input_is_caught():
    class Aliasing(ChipLocal):
        def copy(self, tensor, device):
            return type(tensor)(tensor._memory, device)

    sim = Accelerator()
    sim.local = Aliasing(sim)
    with sim:
        failed = having("failed", outcomes("sim", only=("members/ownership", "alone/ownership")))
    assert "shares memory with" in failed["members/ownership"]
    assert "result 0 shares memory with input 0" in failed["alone/ownership"]


def stacker(run):
    return Offer(BoxBackend(), variant(Stacker, backends=["box"], run=run))


def rightly(self, leaf, tensors):
    return list(map(Box, Stacker.run(self, leaf, [tensor.array for tensor in tensors])))


@pytest.mark.parametrize(
    ("run", "check", "fault"),
    [
        (lambda self, leaf, xs: rightly(self, leaf, xs[::-1]), "all_gather", "result 0 has"),
        (lambda self, leaf, xs: rightly(self, leaf, xs)[:1] * len(xs), "ownership", "shares"),
        (
            lambda self, leaf, xs: [Box(np.fmax.reduce([x.array for x in xs])) for _ in xs],
            "nan_wins",
            "should have nan",
        ),
    ],
    ids=["wrong order", "one result for all", "drops NaN"],
)
def test_a_broken_engine_is_caught_even_behind_a_better_one(plug, run, check, fault):
    plug(stacker(run))
    plug(Offer(variant(Stacker, name="better", priority=1, backends=["box"], run=rightly)))
    found = outcomes("box", only=tuple(f"engine-{e}/{check}" for e in ("better", "stacker")))
    assert found[f"engine-better/{check}"].status == "passed"
    assert re.search(fault, having("failed", found)[f"engine-stacker/{check}"])


class Forwarding:
    """A `CollectiveOps` that is no `Dispatcher`."""


for name in OPERATIONS:
    setattr(Forwarding, name, staticmethod(getattr(emulated, name)))


def test_any_collective_ops_can_be_checked():
    assert_conforms("numpy", Forwarding(), OPERATIONS_ONLY)

    def backwards(tensors, offset=1, **options):
        return emulated.shift(tensors, -offset, **options)

    broken = variant(Forwarding, shift=staticmethod(backwards))
    assert "members/shift" in having("failed", outcomes("numpy", broken, OPERATIONS_ONLY))
    with pytest.raises(ArgumentError, match="ops must be a CollectiveOps"):
        checks("numpy", np)


def test_what_does_not_apply_is_skipped_and_never_passed(plug):
    def refuse(self, spec):
        raise UnsupportedError("it holds nothing")

    plug(Offer(variant(BoxBackend, check_result=refuse)))
    found = outcomes("box", only="members/moves")
    assert found["members/moves[int8]"] == ("skipped", "box refuses int8")
    assert found["members/moves[float32]"].status == "failed"
    (check,) = [c for c in checks("numpy", Dispatcher(["lax"])) if c.name == "members/shift"]
    with pytest.raises(SkipTest, match="no native engine takes numpy"):
        check()
