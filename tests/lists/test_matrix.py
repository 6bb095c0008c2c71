"""Every operation, dtype, layout, mix of backends and route, against the oracle."""

import itertools

import pytest

from collectives import Dispatcher, RouteError, dispatch
from tests.support.calls import FOLDS, MOVES, check
from tests.support.members import DTYPES, LAYOUTS, MIXES, random_bits, random_values, reductions
from tests.support.soak import always

pytestmark = pytest.mark.usefixtures("x64")

OPTIONS = {
    "all_reduce": {},
    "reduce": {"root": 1},
    "reduce_scatter": {"dim": -1},
    "all_gather": {"dim": 1},
    "gather": {"root": 2, "stack": True},
    "all_to_all": {"split_dim": 1, "concat_dim": 0},
    "broadcast": {},
    "scatter": {"dim": 0},
    "shift": {"offset": -1},
}
SHAPE = (4, 6)
COMPILED = always(["bool", "int32", "bfloat16", "float32", "complex64"], DTYPES)
device_only = Dispatcher(engines=["device"])


def calls(rng, dtype, every_reduction=FOLDS):
    for operation in MOVES:
        yield operation, [random_bits(rng, SHAPE, dtype) for _ in range(3)], OPTIONS[operation]
    for operation in FOLDS:
        for op in reductions(dtype)[: None if operation in every_reduction else 1]:
            arrays = [random_values(rng, SHAPE, dtype) for _ in range(3)]
            yield operation, arrays, {"op": op, **OPTIONS[operation]}


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_on_the_host(rng, dtype, mix):
    layouts = LAYOUTS[:1] if mix.startswith("jax") else LAYOUTS  # JAX chooses its own
    routes = ["emulated"] if mix == "jax-many" else ["auto", "emulated"]
    for operation, arrays, options in calls(rng, dtype):
        for turn, (layout, route) in enumerate(itertools.product(layouts, routes)):
            check(dispatch, operation, arrays, MIXES[mix], layout, turn % 2, route=route, **options)


@pytest.mark.parametrize("dtype", COMPILED)
def test_on_distinct_jax_devices(rng, dtype):
    # Each program is compiled, so the folds after the first share all_reduce's check.
    for operation, arrays, options in calls(rng, dtype, every_reduction=["all_reduce"]):
        check(dispatch, operation, arrays, MIXES["jax-many"], route="native", **options)


@pytest.mark.parametrize("op", ["prod", "mean", "min", "max"])
@pytest.mark.parametrize("operation", FOLDS[1:])
def test_other_folds_in_lax(rng, operation, op):
    arrays = [random_values(rng, SHAPE, "bfloat16") for _ in range(3)]
    lax_only = Dispatcher(engines=["lax"])
    check(lax_only, operation, arrays, MIXES["jax-many"], op=op, **OPTIONS[operation])


@pytest.mark.parametrize("dtype", DTYPES)
def test_device_engine_on_torch(rng, dtype):
    no_arithmetic = dtype.startswith("float8") or dtype in ("uint16", "uint32", "uint64")
    for (operation, arrays, options), layout in itertools.product(calls(rng, dtype), LAYOUTS[:3]):
        if no_arithmetic and operation in FOLDS:
            with pytest.raises(RouteError, match="does not compute"):
                check(device_only, operation, arrays, MIXES["torch"], **options)
        else:
            use_out = layout == "stepped"
            check(device_only, operation, arrays, MIXES["torch"], layout, use_out, **options)


@pytest.mark.parametrize("dtype", COMPILED)
def test_device_engine_on_jax(rng, dtype):
    devices = ["jax:cpu:1", "jax:cpu:0", "jax:cpu:1"]
    for operation, arrays, options in calls(rng, dtype, every_reduction=["all_reduce"]):
        check(device_only, operation, arrays, devices, **options)
