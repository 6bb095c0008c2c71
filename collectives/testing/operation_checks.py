"""Checks of the operations, each against the oracle."""

import contextlib
from typing import Any
from unittest import SkipTest

import numpy as np

from collectives.core.dtypes import Kind, kind_of
from collectives.core.errors import MismatchError, UnsupportedError
from collectives.core.operations import OPERATIONS
from collectives.core.specs import Device, Tensor
from collectives.engines.host.pool import pool
from collectives.testing.backend_checks import overwrite, views
from collectives.testing.subject import (
    ConformanceError,
    Subject,
    backend_of,
    expect,
    read,
    require,
)

_REDUCTIONS = {
    Kind.FLOAT: ("sum", "prod", "mean", "min", "max"),
    Kind.INT: ("sum", "prod", "mean", "min", "max", "and", "or", "xor"),
    Kind.BOOL: ("any", "all", "xor"),
    Kind.COMPLEX: ("sum", "prod", "mean"),
}


def _variants(count: int) -> dict[str, list[dict[str, Any]]]:
    """Arguments for members of shape `(2 * count, count + 1, count)`, whose dim 1 cuts unevenly."""
    last, sizes = count - 1, [0] * (count - 1) + [2 * count]
    table = [[*sizes[i:], *sizes[:i]] for i in range(count)]
    cuts: list[dict[str, Any]] = [{}, {"dim": -1}, {"dim": 1}, {"sizes": sizes}]
    return {
        "all_reduce": [{}, {"op": "mean"}],
        "reduce": [{}, {"root": last, "op": "mean"}, {"root": last // 2, "op": "max"}],
        "reduce_scatter": [*cuts, {"dim": 2, "op": "mean"}],
        "all_gather": [{}, {"dim": -1}, {"dim": 1, "stack": True}],
        "gather": [{}, {"dim": 1, "root": last}, {"dim": -1, "stack": True}],
        "all_to_all": [{}, {"split_dim": 2, "concat_dim": 1}, {"split_dim": 1}, {"sizes": table}],
        "broadcast": [{}],
        "scatter": cuts,
        "shift": [{}, {"offset": -1}, {"offset": 2, "wrap": False}],
    }


def arguments(subject: Subject, operation: str) -> None:
    count = subject.count
    for options in _variants(count)[operation]:
        subject.compare(operation, subject.operands((2 * count, count + 1, count)), **options)


def moves(subject: Subject, name: str) -> None:
    arrays = subject.bits((subject.count, 67), subject.dtype(name))
    for operation in "all_gather", "all_to_all", "broadcast":
        subject.compare(operation, arrays)


def reductions(subject: Subject, name: str) -> None:
    dtype = subject.dtype(name)
    arrays = subject.operands((67,), dtype)
    for op in _REDUCTIONS[kind_of(dtype)]:
        subject.compare("all_reduce", arrays, op=op)


def odd_shapes(subject: Subject) -> None:
    for shape in (), (0, 3):
        subject.compare("all_reduce", subject.operands(shape))
        subject.compare("all_gather", subject.bits(shape), stack=True)
    subject.compare("all_gather", [x[:i] for i, x in enumerate(subject.bits((subject.count, 2)))])
    subject.compare("reduce_scatter", subject.operands((1, 2)))


def strided_members(subject: Subject) -> None:
    for _, arrays, tensors in views(subject.operands((8, 4)), subject.devices):
        for operation in "all_reduce", "all_gather":
            subject.compare(operation, arrays, tensors)


def nan_wins(subject: Subject) -> None:
    arrays = subject.operands((subject.count + 1,))
    for member, array in enumerate(arrays):
        array[member] = np.nan
    for op in "min", "max":
        subject.compare("all_reduce", arrays, op=op)


def half_mean(subject: Subject) -> None:
    """The sum of these overflows float16, and the mean must not."""
    arrays = [np.full(3, 40000, subject.dtype("float16"))] * subject.count
    subject.compare("all_reduce", arrays, op="mean")


def deterministic(subject: Subject) -> None:
    """Magnitudes so far apart that each order of summation gives other bits."""
    arrays = [x * (1 + 1000 * (i % 2)) for i, x in enumerate(subject.operands((64, 2)))]
    for operation, op in ("all_reduce", "sum"), ("reduce_scatter", "mean"):
        subject.compare(operation, arrays, op=op, deterministic=True)


def weights(subject: Subject) -> None:
    arrays, given = subject.operands((2 * subject.count,)), [3, 0, 0.5, 2] * subject.count
    for array in arrays[1::4]:
        array[...] = np.nan  # a member of weight 0 is ignored
    for operation in "all_reduce", "reduce_scatter":
        subject.compare(operation, arrays, op="mean", weights=given[: subject.count])


def casts(subject: Subject) -> None:
    arrays = [np.arange(i, i + 5, dtype=subject.dtype("int32")) for i in range(subject.count)]
    for operation in "all_reduce", "all_gather":
        subject.compare(operation, arrays, dtype="float32")


def trees(subject: Subject) -> None:
    count = subject.count
    leaves = {
        "weight": subject.operands((count, 3)),
        "bias": subject.operands((2 * count,)),
        "steps": subject.operands((count,), subject.dtype("int32")),
    }
    columns = {key: subject.tensors(arrays) for key, arrays in leaves.items()}
    orders = list(leaves), list(leaves)[::-1]
    members = [{key: columns[key][i] for key in orders[i % 2]} for i in range(count)]
    for operation in "all_reduce", "reduce_scatter", "all_gather", "broadcast":
        results = subject.call(operation, members)
        for key, arrays in leaves.items() if results else ():
            column = [result[key] for result in results or ()]
            subject.judge(f"{operation} at [{key!r}]", operation, arrays, column)


def outputs(subject: Subject) -> None:
    """In place, which gives the right answer or, from a backend that cannot write, a refusal."""
    arrays = subject.operands((subject.count, 3))
    for operation in "all_reduce", "all_to_all", "shift":
        tensors = subject.tensors(arrays)
        out = list(map(_if_writable, tensors, subject.devices))
        if all(entry is None for entry in out):
            raise SkipTest(f"{subject.devices[0].backend} tensors cannot be written")
        for result, entry in zip(subject.compare(operation, arrays, tensors, out=out), out):
            require(entry is None or result is entry, f"{operation} did not return its out.")


def _if_writable(tensor: Tensor, device: Device) -> Tensor:
    with contextlib.suppress(UnsupportedError):
        backend_of(device).check_writable(tensor)
        return tensor
    return None


def ownership(subject: Subject) -> None:
    """Write to each input and result in turn. No other may change."""
    for operation in OPERATIONS:
        arrays = subject.operands((subject.count, 2))
        tensors = subject.tensors(arrays)
        results = subject.compare(operation, arrays, tensors)
        held = [(f"input {i}", x, subject.devices[i]) for i, x in enumerate(tensors)]
        held += [(f"result {i}", x, subject.devices[i]) for i, x in enumerate(results)]
        held = [each for each in held if each[1] is not None]
        values = [read(tensor) for _, tensor, _ in held]
        for position, (written, tensor, device) in enumerate(held):
            if overwrite(tensor, device):
                for other, before in list(zip(held, values))[position + 1 :]:
                    require(
                        read(other[1]).tobytes() == before.tobytes(),
                        f"{operation}: {other[0]} shares memory with {written}.",
                    )


def results_last(subject: Subject) -> None:
    """Results that are large enough for the pool must outlive the calls after them."""
    shape = (pool.smallest // 4 + 3,)
    results = subject.compare("all_reduce", subject.operands(shape))
    values = list(map(read, results))
    for _ in range(2):
        subject.compare("all_reduce", subject.operands(shape))
    for result, device, before in zip(results, subject.devices, values):
        expect("after later calls, an earlier result", result, device, before)


def mismatches(subject: Subject) -> None:
    if subject.count < 2:
        raise SkipTest("one member cannot disagree")
    arrays = subject.operands((2, 3))
    if not subject.compare("all_reduce", arrays):  # a refusal says nothing if it refuses all
        return
    for odd in np.ones((3, 2), np.float32), np.ones((2, 3), subject.dtype("int32")):
        try:
            subject.call("all_reduce", subject.tensors([*arrays[1:], odd]))
        except MismatchError:
            continue
        raise ConformanceError(
            f"all_reduce took {odd.dtype}{list(odd.shape)} beside float32[2, 3]."
        )
