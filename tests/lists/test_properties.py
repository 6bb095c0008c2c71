"""Seeded random calls: awkward shapes, ragged and empty shares, any layout, any bits."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from collectives import Dispatcher, dispatch
from tests.support.calls import FOLDS, OPERATIONS, ROOTED, check
from tests.support.members import LAYOUTS, random_bits, random_values, reductions

SMALL = ["bool", "int8", "uint8", "int16", "int32", "bfloat16", "float16", "float32", "complex64"]


@st.composite
def shares(draw, length, parts):
    cuts = sorted(draw(st.lists(st.integers(0, length), min_size=parts - 1, max_size=parts - 1)))
    return np.diff([0, *cuts, length]).tolist()


@st.composite
def calls(draw, places, most_members=5):
    operation = draw(st.sampled_from(OPERATIONS))
    devices = draw(st.lists(st.sampled_from(places), min_size=1, max_size=most_members))
    count, dtype, options = len(devices), draw(st.sampled_from(SMALL)), {}
    joins = operation in ("all_gather", "gather")
    stack = joins and draw(st.booleans())
    needs_dim = not stack and operation not in ("all_reduce", "reduce", "broadcast", "shift")
    lengths = st.sampled_from([0, 1, 1, 2, 3, 5, 7, 70])
    shape = draw(st.lists(lengths, min_size=int(needs_dim), max_size=3))
    dims = st.integers(-len(shape) - stack, len(shape) + stack - 1)
    shapes = [list(shape) for _ in devices]

    if operation in FOLDS:
        options["op"] = draw(st.sampled_from(reductions(dtype)))
    if operation in ROOTED:
        options["root"] = draw(st.integers(0, count - 1))
    if operation == "shift":
        options |= {"offset": draw(st.integers(-7, 7)), "wrap": draw(st.booleans())}
    if operation in ("reduce_scatter", "scatter"):
        options["dim"] = dim = draw(dims)
        options["sizes"] = draw(st.none() | shares(shape[dim], count))
    if joins or operation == "all_to_all":
        joined = draw(dims)
        for each in () if stack else shapes:
            each[joined] = draw(lengths)
    if joins:
        options |= {"dim": joined, "stack": stack}
    if operation == "all_to_all":
        split = draw(dims)
        rows = [draw(shares(each[split], count)) for each in shapes]
        rows = rows if (split - joined) % len(shape) == 0 else rows[:1] * count
        sizes = draw(st.sampled_from([None, rows]))
        options |= {"split_dim": split, "concat_dim": joined, "sizes": sizes}
    return operation, devices, dtype, shapes, options


def run(ops, call, seed, layout, use_out, make=random_values, **extra):
    operation, devices, dtype, shapes, options = call
    rng = np.random.default_rng(seed)
    make = make if operation in FOLDS else random_bits
    arrays = [make(rng, tuple(shape), dtype) for shape in shapes]
    check(ops, operation, arrays, devices, layout, use_out, **options, **extra)


seeds, layouts = st.integers(0, 2**16), st.sampled_from(LAYOUTS)


@settings(max_examples=400)
@given(calls(["numpy", "torch:cpu", "jax:cpu:1"]), seeds, layouts, st.booleans())
def test_host(call, seed, layout, use_out):
    # NumPy's complex product is not the reference's in its last bits.
    make = random_values if call[2] == "complex64" else random_bits
    if call[4].get("op") in ("min", "max"):  # nor is its choice between -0 and +0
        make = random_values
    run(dispatch, call, seed, layout, use_out, make)


@settings(max_examples=200)
@given(calls(["torch:cpu"]), seeds, layouts, st.booleans())
def test_device_engine(call, seed, layout, use_out):
    run(Dispatcher(engines=["device"]), call, seed, layout, use_out)


@settings(max_examples=50)
@given(calls([f"jax:cpu:{i}" for i in range(4)], most_members=3), seeds)
def test_jax_off_the_host(call, seed):
    run(Dispatcher(engines=["lax", "device"]), call, seed, "dense", False)
