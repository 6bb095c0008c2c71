"""Long-lived ranks for tests, and what their functions share. It imports no framework."""

import time
from functools import partial

import numpy as np

import collectives
from collectives.launcher.rank_pool import RankPool

DEADLINE = 60
MIXED = ("torch:cpu", "jax:cpu:0", "numpy")
# Elements of float32: within any frame, and several rounds of any link with a ragged end.
SMALL, LARGE = 7, 1_300_003


class Ranks:
    """`ranks(3).run(fn)`. A crew that a failure has ended is replaced."""

    def __init__(self, transport, algorithm="auto"):
        self._algorithm = algorithm
        self.transport, self._pools = transport, {}

    def __call__(self, size):
        if size not in self._pools or self._pools[size].closed:
            self._pools[size] = RankPool(size, self.transport, DEADLINE)
            self._pools[size].run(partial(_force, self._algorithm))
        return self._pools[size]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for crew in self._pools.values():
            crew.close()


def _force(algorithm, world):
    world.algorithm = algorithm


def values(seed, shape, dtype="float32"):
    """Distinct values that every rank can make, so that each knows the answer."""
    dtype, random = collectives.as_dtype(dtype), np.random.default_rng(seed)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.asarray(random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype))
    reals = random.standard_normal(shape, "float32")
    return np.asarray(reals + 1j * reals.T.reshape(shape) if dtype.kind == "c" else reals).astype(
        dtype
    )


def members(world, shape, dtype="float32"):
    """Every rank's input. `shape` may be a function of the rank."""
    shapes = (shape(rank) if callable(shape) else shape for rank in range(world.size))
    return [values(rank, its_shape, dtype) for rank, its_shape in enumerate(shapes)]


def assert_same(result, expected, device=None):
    """The same bits, shape and dtype."""
    if expected is None:
        assert result is None
        return
    if device:
        assert str(collectives.device_of(result)) == device
    result = collectives.to_device(result, "numpy")
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert result.tobytes() == expected.tobytes(), (result, expected)


def error_of(call, kind=collectives.CollectiveError):
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__} was raised")


def assert_usable(world):
    assert world.all_reduce(world.rank) == sum(range(world.size))


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
