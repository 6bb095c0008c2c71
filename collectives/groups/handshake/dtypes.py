"""Dtypes as JSON values, for another rank."""

import json
from functools import lru_cache

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from collectives.core.dtypes import DType, Kind, as_dtype, kind_of
from collectives.core.errors import UnsupportedError

_MOST_ITEM_BYTES = 1 << 26


@lru_cache(maxsize=256)  # NumPy works out a name anew each time
def write_dtype(dtype: DType) -> str:
    if kind_of(dtype) is not Kind.RAW:
        return dtype.name
    if dtype.type.__module__ == "ml_dtypes":
        return f"ml_dtypes.{dtype.name}"
    try:
        if read_dtype(text := json.dumps([dtype_to_descr(dtype)])) == dtype:
            return text
    except (TypeError, ValueError):
        pass
    raise UnsupportedError(
        f"the dtype {dtype} cannot be described to another rank. Pass `x.tobytes()`."
    )


@lru_cache(maxsize=256)
def read_dtype(text: str) -> DType:
    if text.startswith("ml_dtypes."):
        import ml_dtypes  # slow to import

        if not issubclass(scalar := vars(ml_dtypes)[text.partition(".")[2]], np.generic):
            raise ValueError(f"{text} is no dtype")
        narrow: DType = np.dtype(scalar)
        return narrow
    if not text.startswith("["):
        return as_dtype(text)
    try:
        dtype = descr_to_dtype(*json.loads(text))
    except (SyntaxError, OverflowError, Warning) as error:
        raise ValueError(f"{text:.40} is no dtype") from error
    plain = dtype.isnative and not (dtype.hasobject or dtype.subdtype or dtype.kind == "T")
    if not plain or not 0 <= dtype.itemsize <= _MOST_ITEM_BYTES:
        raise ValueError(f"{dtype} is no dtype of plain bytes")
    return dtype
