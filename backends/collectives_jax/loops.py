"""Keeps calls inside their loops.

Under `grad`, JAX hoists out of a `scan` whatever does not depend on the turn, effects or not. A
`recv` would then run once, where the program has it at every turn.
"""

from types import FunctionType, SimpleNamespace
from typing import Any

import jax
from jax._src.interpreters import partial_eval
from jax._src.lax.control_flow import loops


def keep_in_loops(kind: type) -> None:
    """Have JAX hoist nothing from a loop that has an effect of this class."""
    hoist: Any = getattr(loops, "_scan_known_hoisting", None)
    if hoist is None:  # JAX 0.12 hoists nothing
        return
    rules: Any = partial_eval.partial_eval_jaxpr_custom_rules
    under_remat = rules[loops.scan_p]
    # That rule hoists by one call in its midst, so this is a copy of it that calls another.
    tools = SimpleNamespace(**vars(partial_eval) | {"partial_eval_jaxpr_nounits": _hoist_nothing})
    plainly_under_remat = FunctionType(under_remat.__code__, vars(loops) | {"pe": tools})

    def has_effect(body: Any) -> bool:
        return any(isinstance(effect, kind) for effect in body.effects)

    def hoist_if_pure(body: Any, constants: Any, residuals: int, *more: int) -> Any:
        if has_effect(body):
            return body, constants, [False] * residuals, []
        return hoist(body, constants, residuals, *more)

    def split_under_remat(*args: Any) -> Any:
        return (plainly_under_remat if has_effect(args[-1]) else under_remat)(*args)

    loops._scan_known_hoisting = hoist_if_pure
    rules[loops.scan_p] = split_under_remat


def _hoist_nothing(body: Any, varying: list[bool], instantiate: object) -> Any:
    """What runs before the loop, its body, which results vary, and the body's constants."""
    constant = [not varies for varies in varying]
    avals = [aval for aval, stays in zip(body.in_avals, constant) if stays]
    stand_ins = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
    passing_on = jax.make_jaxpr(lambda *constants: constants)(*stand_ins)
    nameless = passing_on.jaxpr.replace(debug_info=body.jaxpr.debug_info.with_unknown_names())
    loop = partial_eval.move_binders_to_front(body, constant)
    return passing_on.replace(jaxpr=nameless), loop, [True] * len(body.out_avals), avals
