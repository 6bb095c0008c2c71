"""The reductions, and the kinds of dtype that each takes."""

from enum import StrEnum

from collectives.core.dtypes import DType, Kind, dtype_text, kind_of
from collectives.core.errors import ArgumentError, UnsupportedError


class ReduceOp(StrEnum):
    """How members combine. Operations also take the names as strings, and torch's members."""

    SUM = "sum"
    PROD = "prod"
    MEAN = "mean"
    MIN = "min"
    MAX = "max"
    ANY = "any"
    ALL = "all"
    AND = "and"
    OR = "or"
    XOR = "xor"
    AVG = MEAN
    PRODUCT = PROD

    @classmethod
    def _missing_(cls, value: object) -> "ReduceOp":
        return parse_op(value)


_BY_NAME = {name.lower(): op for name, op in ReduceOp.__members__.items()}
_BY_NAME["average"] = ReduceOp.MEAN
_BY_TORCH_NAME = _BY_NAME | {"band": ReduceOp.AND, "bor": ReduceOp.OR, "bxor": ReduceOp.XOR}

ROUNDING = frozenset({ReduceOp.SUM, ReduceOp.PROD, ReduceOp.MEAN})
_ORDERING = frozenset({ReduceOp.MIN, ReduceOp.MAX})
_BITWISE = frozenset({ReduceOp.AND, ReduceOp.OR, ReduceOp.XOR})
_ON_BOOLS = {
    ReduceOp.MIN: ReduceOp.AND,
    ReduceOp.ALL: ReduceOp.AND,
    ReduceOp.MAX: ReduceOp.OR,
    ReduceOp.ANY: ReduceOp.OR,
}
_DEFINED = {
    Kind.FLOAT: ROUNDING | _ORDERING,
    Kind.INT: ROUNDING | _ORDERING | _BITWISE,
    Kind.BOOL: _BITWISE.union(_ON_BOOLS),
    Kind.COMPLEX: ROUNDING,
    Kind.RAW: frozenset(),
}
# A mean of integers is truncated, so a mean of bools needs floats.
_CAST_FOR = {ReduceOp.ANY: "bool", ReduceOp.ALL: "bool", ReduceOp.MEAN: "float32"}


def parse_op(op: object) -> ReduceOp:
    if isinstance(op, str) and (found := _BY_NAME.get(op) or _BY_NAME.get(op.strip().lower())):
        return found
    if type(op).__module__.startswith("torch.") and type(op).__qualname__.startswith("ReduceOp"):
        # A member of torch.distributed.ReduceOp has a name, and an instance has a member.
        name = str(getattr(getattr(op, "op", op), "name", "")).lower()
        if name in _BY_TORCH_NAME:
            return _BY_TORCH_NAME[name]
        if name == "premul_sum":
            raise ArgumentError("op is PREMUL_SUM. Multiply by the factor first, and use op='sum'.")
    raise ArgumentError(f"op is {op!r}, but must be one of {', '.join(ReduceOp)}.")


def fold_for(op: ReduceOp, dtype: DType) -> ReduceOp:
    """The fold that gives `op` on `dtype`. On bools, that is always `and`, `or` or `xor`."""
    kind = kind_of(dtype)
    if kind is Kind.RAW:
        raise UnsupportedError(
            f"{dtype_text(dtype)} can be moved and gathered, but not reduced. Convert it first."
        )
    if op not in _DEFINED[kind]:
        choices = ", ".join(repr(str(each)) for each in ReduceOp if each in _DEFINED[kind])
        example = _CAST_FOR.get(op, "int32")
        cast = "" if kind is Kind.COMPLEX else f', or cast first, as with dtype="{example}"'
        raise UnsupportedError(f"'{op}' is not defined for {dtype}. Use one of {choices}{cast}.")
    return _ON_BOOLS.get(op, op) if kind is Kind.BOOL else op
