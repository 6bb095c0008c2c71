"""`Reference` and `concat`: what a subscriber's `views` function computes with."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, NoReturn

import numpy as np

from collectives.core.dtypes import DType, Kind, as_dtype, kind_of
from collectives.core.errors import ArgumentError, MismatchError, OutOfRangeError, UnsupportedError
from collectives.core.request import parse_int
from collectives.core.specs import Shape, Tree
from collectives.runtime.trees import flatten
from collectives.sync.blocks import Axis, Block, Window, clip, divide
from collectives.sync.manifest import MOST_DIMS, Source

MOST_BLOCKS = 1 << 16
_WHAT_WORKS = (
    "A reference takes integer and slice indexing, .T, transpose, reshape, astype and "
    "collectives.sync.concat. Do anything else to the tensor that pull gives."
)


class Term(NamedTuple):
    """One block of a reference, with the dtypes that its elements are cast to, in order."""

    source: Source
    casts: tuple[DType, ...]
    block: Block


class _NoSuchAttribute(UnsupportedError, AttributeError):
    pass


class Reference:
    """A lazy view of the publisher's tensors. Its methods mean what NumPy's do, and move no data.

    A subscriber's `views` function gets one for each tensor or number of the state.
    """

    __slots__ = ("_name", "_terms", "dtype", "shape")
    __array_ufunc__ = None  # so that NumPy's operators come here, and are refused by key
    shape: Shape
    dtype: DType
    _name: str
    _terms: tuple[Term, ...]

    def __init__(self) -> None:
        raise UnsupportedError("a Reference comes from the argument of a subscriber's views.")

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return len(self.shape)

    @property
    def T(self) -> "Reference":
        """The dims in reverse order."""
        return self.transpose()

    def __len__(self) -> int:
        return self.shape[0] if self.shape else self._refuse("has no dims, and so no length")

    def __iter__(self) -> Iterator["Reference"]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<Reference {self.dtype}{list(self.shape)} to {self._name}>"

    def __deepcopy__(self, memo: object) -> "Reference":
        return self  # it never changes

    def __getitem__(self, index: object) -> "Reference":
        entries = list(index) if isinstance(index, tuple) else [index]
        used = sum(entry is not None and entry is not ... for entry in entries)
        gaps = [at for at, entry in enumerate(entries) if entry is ...] or [len(entries)]
        if used > self.ndim or gaps[1:]:
            raise OutOfRangeError(f"{self._title} cannot take the index {index!r}.")
        entries[gaps[0] : gaps[0] + 1] = [slice(None)] * (self.ndim - used)
        result, dim = self, 0
        for entry in entries:
            if entry is None:
                result = result._placed([*range(dim), None, *range(dim, result.ndim)])
            else:
                result = result._taken(dim, self._range(entry, result.shape[dim]))
            if entry is None or isinstance(entry, slice):
                dim += 1
            else:
                result = result._without(dim)
        return result

    def transpose(self, *axes: int | Sequence[int]) -> "Reference":
        """The dims in the order of `axes`, which names each once; by default in reverse order."""
        order = self._integers(axes, "axes") if axes else list(range(self.ndim))[::-1]
        order = [dim + self.ndim * (dim < 0) for dim in order]
        if sorted(order) != list(range(self.ndim)):
            raise ArgumentError(
                f"{self._title} cannot be transposed by {axes}. Name every dim once, as in NumPy."
            )
        if len(axes) == 2 and order == [0, 1]:
            message = f"transpose{axes} leaves {self._name} as it is, as in NumPy. To swap, use .T."
            warnings.warn(message, stacklevel=2)
        return self._placed(order)

    def reshape(self, *shape: int | Sequence[int]) -> "Reference":
        """The same elements in row-major order, in `shape`. One length may be -1."""
        lengths, size = self._integers(shape, "shape"), math.prod(self.shape)
        if lengths.count(-1) == 1 and (rest := -math.prod(lengths)) > 0:
            lengths[lengths.index(-1)] = size // rest
        if math.prod(lengths) != size or min(lengths, default=0) < 0:
            raise ArgumentError(f"{self._title} cannot be reshaped to {lengths}.")
        strides = [math.prod(self.shape[dim + 1 :]) for dim in range(self.ndim)]

        def flat(block: Block) -> list[Block]:
            start, axes = block.target
            first = sum(i * stride for i, stride in zip(start, strides))
            axes = tuple(Axis(length, 0, step * strides[dim]) for length, dim, step in axes)
            return [Block(block.source, Window((first,), axes))]

        result = self._mapped((size,), flat)
        for dim, length in enumerate(lengths):
            result = result._divided(dim, length, math.prod(lengths[dim + 1 :]))
        return result._without(len(lengths))

    def astype(self, dtype: object) -> "Reference":
        """The values cast to `dtype`: a name, or any framework's dtype."""
        try:
            wanted = as_dtype(dtype)
        except UnsupportedError as error:
            raise UnsupportedError(f"{self._title} cannot be cast: {error}") from None
        if kind_of(self.dtype) is Kind.COMPLEX and kind_of(wanted) is not Kind.COMPLEX:
            self._refuse(f"would lose its imaginary part as {wanted}")
        terms = [term._replace(casts=_then(term, wanted)) for term in self._terms]
        if any(len(term.casts) > 2 for term in terms):
            self._refuse("cannot be cast a third time")
        return _made(self._name, self.shape, wanted, terms)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _NoSuchAttribute(f"{self._title} has no .{name}. {_WHAT_WORKS}")

    def _has_no_values(self, *args: object, **kwargs: object) -> NoReturn:
        self._refuse("has no values to compute with")

    __array__ = __bool__ = __float__ = __int__ = __neg__ = __abs__ = __pow__ = _has_no_values
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __setitem__ = _has_no_values
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _has_no_values
    __floordiv__ = __mod__ = __and__ = __or__ = __xor__ = __invert__ = _has_no_values
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __jax_array__ = _has_no_values
    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: Tree = (), kwargs: Tree = None
    ) -> NoReturn:
        leaves, _ = flatten([args, kwargs], "the arguments")
        next(each for each in leaves if isinstance(each, Reference))._has_no_values()

    @property
    def _title(self) -> str:
        return f"the view of {self._name}, of shape {self.shape},"

    def _refuse(self, fault: str) -> NoReturn:
        raise UnsupportedError(f"{self._title} {fault}. {_WHAT_WORKS}")

    def _integers(self, given: Sequence[object], name: str) -> list[int]:
        if len(given) == 1 and isinstance(given[0], list | tuple):
            given = given[0]
        return [parse_int(each, f"each of the {name} for {self._name}") for each in given]

    def _range(self, entry: object, length: int) -> range:
        try:
            if isinstance(entry, slice):
                return range(length)[entry]
            is_array = getattr(entry, "ndim", 0) or as_dtype(getattr(entry, "dtype", int)) == "bool"
            at = None if is_array else parse_int(entry, "an index")
        except (TypeError, ValueError):
            at = None
        if at is None:
            self._refuse(f"cannot take the index {entry!r}")
        if not -length <= at < length:
            raise OutOfRangeError(f"{self._title} has no index {at} in a dim of length {length}.")
        return range(at % length, at % length + 1)

    def _mapped(self, shape: Shape, change: Callable[[Block], Iterable[Block]]) -> "Reference":
        terms = (
            Term(source, casts, each.simplified())
            for source, casts, block in self._terms
            for each in change(block)
        )
        return _made(self._name, shape, self.dtype, terms)

    def _placed(self, order: Sequence[int | None]) -> "Reference":
        """With these of its dims. None is a new one, and those left out must have length 1."""

        def place(block: Block) -> list[Block]:
            start = tuple(0 if dim is None else block.target.start[dim] for dim in order)
            axes = tuple(each._replace(dim=order.index(each.dim)) for each in block.target.axes)
            return [Block(block.source, Window(start, axes))]

        return self._mapped(tuple(1 if dim is None else self.shape[dim] for dim in order), place)

    def _without(self, dim: int) -> "Reference":
        return self._placed([each for each in range(self.ndim) if each != dim])

    def _resized(self, dim: int, *lengths: int) -> Shape:
        return *self.shape[:dim], *lengths, *self.shape[dim + 1 :]

    def _divided(self, dim: int, outer: int, inner: int) -> "Reference":
        return self._mapped(self._resized(dim, outer, inner), lambda each: divide(each, dim, inner))

    def _taken(self, dim: int, indices: range) -> "Reference":
        if indices == range(self.shape[dim]):
            return self
        if not indices:
            return _made(self._name, self._resized(dim, 0), self.dtype, ())
        first, last = indices[0], indices[-1]
        low, high = min(first, last), max(first, last) + 1

        def take(block: Block) -> Iterator[Block]:
            for (source, (start, axes)), inside in clip(block, dim, low, high):
                if inside:
                    start = (*start[:dim], abs(start[dim] - first), *start[dim + 1 :])
                    if last < first:
                        axes = tuple(a._replace(step=-a.step) if a.dim == dim else a for a in axes)
                    yield Block(source, Window(start, axes))

        result = self._mapped(self._resized(dim, high - low), take)
        if high - low > len(indices):
            result = result._divided(dim, len(indices), abs(indices.step))
            result = result._taken(dim + 1, range(1))._without(dim + 1)
        return result


def concat(references: Iterable[Reference], dim: int = 0) -> Reference:
    """Join `references` of one dtype along `dim`. Their other dims must agree.

    >>> from collectives.sync import concat
    >>> def views(src):
    ...     return {"qkv": concat([src["q"], src["k"], src["v"]])}
    """
    parts = list(references) if isinstance(references, Iterable) else []
    if not parts or not all(isinstance(each, Reference) for each in parts):
        raise UnsupportedError(f"concat takes one or more references, but got {references!r:.200}.")
    first, dim = parts[0], parse_int(dim, "dim")
    if not -first.ndim <= dim < first.ndim:
        raise OutOfRangeError(f"concat: {first._title} has no dim {dim}.")
    dim, start, terms = dim % first.ndim, 0, []
    for each in parts:
        if each.ndim != first.ndim or each._resized(dim) != first._resized(dim):
            raise MismatchError(
                f"concat: {each._title} does not fit {first._title} along dim {dim}."
            )
        if each.dtype != first.dtype:
            raise MismatchError(
                f"concat: the view of {each._name} is {each.dtype}, but that of {first._name} is "
                f'{first.dtype}. Cast one, as with .astype("{first.dtype}").'
            )
        for source, casts, block in each._terms:
            terms.append(Term(source, casts, block._replace(target=block.target.moved(dim, start))))
        start += each.shape[dim]
    return _made(first._name, first._resized(dim, start), first.dtype, terms)


def reference_to(source: Source) -> Reference:
    terms = [] if 0 in source.shape else [Term(source, (), Block.whole(source.shape))]
    return _made(source.name, source.shape, source.dtype, terms)


def terms_of(reference: Reference) -> tuple[Term, ...]:
    return reference._terms


def _made(name: str, shape: Shape, dtype: DType, terms: Iterable[Term]) -> Reference:
    made = Reference.__new__(Reference)
    made._name, made.shape, made.dtype = name, shape, dtype
    made._terms = tuple(islice(terms, MOST_BLOCKS + 1))
    if len(made._terms) > MOST_BLOCKS:
        made._refuse(f"falls into more than {MOST_BLOCKS:,} strided boxes")
    if len(shape) > MOST_DIMS + 1:  # `reshape` has one more on its way
        made._refuse(f"has more than {MOST_DIMS} dims")
    return made


def _then(term: Term, dtype: DType) -> tuple[DType, ...]:
    """The casts of `term` and one more, without those that change no value."""
    chain = [term.source.dtype, *term.casts]
    if chain[1:] and kind_of(chain[-2]) is kind_of(chain[-1]) and _is_exact(chain[-2], chain[-1]):
        chain.pop()
    return tuple(chain[1:] if chain[-1] == dtype else [*chain[1:], dtype])


def _is_exact(before: DType, after: DType) -> bool:
    return before.itemsize < after.itemsize >= 4 and bool(np.can_cast(before, after))
