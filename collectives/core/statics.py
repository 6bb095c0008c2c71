"""Static leaves: those that hold no numbers, such as a name or an activation function.

Like Python numbers, they stay in Python, and their specs are on the `PYTHON` device.
"""

from enum import Enum
from functools import partial
from pathlib import PurePath

import numpy as np

from collectives.core.dtypes import holds_numbers, is_prng_key
from collectives.core.numbers import NUMBER_DTYPES, PYTHON
from collectives.core.operations import OPERATIONS
from collectives.core.specs import Specs, TensorSpec

TEXT, NONE, OPAQUE, KEY = (
    TensorSpec((), np.dtype([(name, "V0")]), PYTHON)
    for name in ("text or None", "None", "an object that holds no numbers", "a PRNG key")
)
"""A move carries `TEXT`. `OPAQUE` stays as each member gave it; so does `KEY`, if all agree.

`NONE` is a root's `x` that is None, which is a mistake if another rank holds a value.
"""
KEYS_DIFFER = (
    "{} differs from {} in the PRNG key{}, and keys cannot be reduced. Leave it out, or broadcast "
    "it first."
)


class Absent:
    """Stands in for the static leaves of an idle rank or a traced call, which gets None."""


def static_spec(value: object) -> TensorSpec | None:
    """For a value that no backend owns. Any other object might hold numbers, and is refused."""
    if value is None or isinstance(value, str | bytes):
        return TEXT
    kind = type(value)
    function = callable(value) and (hasattr(value, "__name__") or kind is partial)
    name = isinstance(value, Enum | PurePath | np.dtype | Absent)
    return OPAQUE if function or name or kind.__name__.lower() in ("dtype", "device") else None


def is_static(spec: TensorSpec) -> bool:
    return spec.device is PYTHON and not spec.dtype.itemsize


def is_python(value: object) -> bool:
    """Whether `value` is a number or static, and so can be replaced but not written."""
    return type(value) in NUMBER_DTYPES or static_spec(value) is not None


def passed_over(operation: str, specs: Specs) -> Specs:
    """The specs as a call on a tree sees them: what it leaves alone is `OPAQUE` or `KEY`."""
    combine = OPERATIONS[operation].combine if operation in OPERATIONS else None

    def seen(spec: TensorSpec) -> TensorSpec:
        if combine == "fold" and is_prng_key(spec.dtype) and not spec.traced:
            return KEY
        if combine == "fold":
            return spec if holds_numbers(spec.dtype) else OPAQUE
        return OPAQUE if not spec.dtype.itemsize and (combine or spec != TEXT) else spec

    changed = {spec: new for spec in set(specs) if (new := seen(spec)) is not spec}
    return tuple(changed.get(spec, spec) for spec in specs) if changed else specs
