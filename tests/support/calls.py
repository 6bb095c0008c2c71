"""Running any operation beside the oracle."""

import numpy as np

from collectives.testing import oracle
from tests.support.members import assert_bits, assert_results, member, members

ONE_SENDER = ("broadcast", "scatter")
ROOTED = ("reduce", "gather")
FOLDS = ("all_reduce", "reduce", "reduce_scatter")
MOVES = ("all_gather", "gather", "all_to_all", "broadcast", "scatter", "shift")
OPERATIONS = FOLDS + MOVES


def arguments(operation, tensors, devices):
    return (tensors[0], devices) if operation in ONE_SENDER else (tensors,)


def as_list(operation, results):
    return [results] if operation in ROOTED else results


def receiving(operation, devices, options):
    return [devices[options.get("root", 0)]] if operation in ROOTED else devices


def expected_results(operation, arrays, devices, options):
    meaning = {k: v for k, v in options.items() if k not in ("route", "deterministic", "out")}
    results = getattr(oracle, operation)(*arguments(operation, arrays, devices), **meaning)
    return as_list(operation, results)


def check(ops, operation, arrays, devices, layout="dense", use_out=False, **options):
    """Run one call, and compare its results and its untouched inputs with the oracle's."""
    tensors = members(arrays, devices, layout)
    expected = expected_results(operation, arrays, devices, options)
    places = receiving(operation, devices, options)
    if use_out:
        out = [
            None if x is None or "jax" in device else member(np.zeros_like(x), device, layout)
            for x, device in zip(expected, places)
        ]
        options["out"] = out[0] if operation in ROOTED else out
    results = getattr(ops, operation)(*arguments(operation, tensors, devices), **options)
    results = as_list(operation, results)
    assert_results(results, expected, places, any_nan=operation in FOLDS)
    if use_out:
        assert all(entry is None or entry is result for entry, result in zip(out, results))
    for tensor, array in zip(tensors, arrays):
        assert_bits(tensor, array)
    return results
