"""What a schedule is compiled from."""

from collections.abc import Callable
from dataclasses import dataclass

from collectives.core.errors import UnsupportedError
from collectives.core.specs import Tensor
from collectives.groups import Group
from collectives.layers.places import Place


@dataclass(frozen=True, init=False)
class Stage:
    """`fn(x, *args)` turns this rank's part of a value at `takes` into its part of one at `gives`.

    `gives` is `takes` by default, and `name` that of `fn`. The rows stay the same rows. `fn` runs
    on every rank, with or without rows, so it may call collectives of its own.
    """

    fn: Callable[..., Tensor]
    takes: Place
    gives: Place
    name: str

    def __init__(
        self,
        fn: Callable[..., Tensor],
        takes: Place,
        gives: Place | None = None,
        name: str | None = None,
    ) -> None:
        vars(self).update(fn=fn, name=_name_of(fn, name), takes=check_place(takes, "takes"))
        vars(self).update(gives=takes if gives is None else check_place(gives, "gives"))


@dataclass(frozen=True, init=False)
class Junction:
    """`fn(x, residual)` gives a new pair, row by row, so it runs wherever whole rows are.

    The residual is None until a junction has given one. If `fused(x, residual, group)` is given,
    it takes the place of an all-reduce of `x` over `group` followed by `fn`.
    """

    fn: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    fused: Callable[[Tensor, Tensor, Group], tuple[Tensor, Tensor]] | None
    name: str

    def __init__(
        self,
        fn: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
        fused: Callable[[Tensor, Tensor, Group], tuple[Tensor, Tensor]] | None = None,
        name: str | None = None,
    ) -> None:
        if fused is not None and not callable(fused):
            raise UnsupportedError(f"fused must be a function or None, but is {fused!r}.")
        vars(self).update(fn=fn, fused=fused, name=_name_of(fn, name))


def check_place(place: object, role: str) -> Place:
    if not isinstance(place, Place):
        raise UnsupportedError(
            f"{role} must be a Place, such as Place(mesh, 'S[0], R'), but is {place!r}."
        )
    return place


def _name_of(fn: object, name: str | None) -> str:
    if not callable(fn):
        raise UnsupportedError(f"fn must be a function, but is {fn!r}.")
    named = getattr(fn, "func", fn)  # as in functools.partial
    return str(name or getattr(named, "__name__", type(named).__name__))
