"""The kernel's tiled transposes, which most views of a stacked layer come down to."""

import itertools

import numpy as np
import pytest

from collectives.engines.host.program import whole_arrays


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64", "complex128"])
def test_every_edge_of_a_tile_and_of_a_task(dtype):
    rng = np.random.default_rng(0)
    sizes = [
        *itertools.product([2, 7, 16, 33, 70], repeat=2),
        (1031, 517),
        (3, 90_001),
        (90_001, 3),
    ]
    for (rows, columns), step in itertools.product(sizes, [1, -1]):
        source = rng.integers(1, 2**63, (columns, rows + 3)).astype(dtype)[::step, 1:-2].T
        memory = np.zeros((rows + 2, columns + 5), dtype)
        expected, place = memory.copy(), (slice(1, -1), slice(3, -2))
        expected[place][::step] = source
        copy = whole_arrays(source.dtype, source.shape, None, 1, False)
        copy.run([source], [memory[place][::step]])
        np.testing.assert_array_equal(memory, expected)
