"""The norm as its formula, in float64."""

import ml_dtypes
import numpy as np

from tests.support.members import dtype_of, values

FLOATS = ["bfloat16", "float16", "float32", "float64"]


def norm_inputs(count, shape, dtype):
    """Tensors, residuals and scales, all different."""
    rng = np.random.default_rng(count)
    shapes = [shape, shape, shape[-1:]]
    return [[rng.standard_normal(s).astype(dtype_of(dtype)) for _ in range(count)] for s in shapes]


def reference_norm(tensors, residuals, scales, eps=1e-6):
    total = sum(tensor.astype("f8") for tensor in tensors)
    added = [total + residual.astype("f8") for residual in residuals]
    roots = [np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + eps) for x in added]
    return [x / root * scale.astype("f8") for x, root, scale in zip(added, roots, scales)], added


def assert_rounded_once(tensor, exact, dtype):
    """Within half a unit in the last place, but for what computing in float32 or float64 costs."""
    actual = values(tensor)
    assert (actual.shape, actual.dtype) == (exact.shape, dtype_of(dtype))
    half_unit = float(ml_dtypes.finfo(actual.dtype).eps) / 2
    slack = 1e-14 if dtype == "float64" else 3e-6
    np.testing.assert_allclose(actual.astype("f8"), exact, rtol=half_unit, atol=slack)
