"""What stands in for a `Group` inside a transformation: it binds calls, where that makes them."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from collectives.core.dtypes import Kind, dtype_text, kind_of
from collectives.core.errors import ArgumentError, CollectiveError, UnsupportedError
from collectives.core.numbers import PYTHON
from collectives.core.operations import OPERATIONS
from collectives.core.specs import Tensor, TensorSpec, Tree
from collectives.core.statics import OPAQUE, passed_over, static_spec
from collectives.groups.communicator import Communicator
from collectives.groups.hangs.sites import line_of, users_site
from collectives.groups.messages import Messages
from collectives.groups.traced.collective import TracedCollective
from collectives.groups.traced.derivatives import differentiate, replicate
from collectives.groups.traced.messages import TracedBarrier, TracedRecv, TracedSend
from collectives.groups.traced.values import HOST, Context, Leaves, on_host
from collectives.plugins.backend import Backend
from collectives.plugins.registry import registry
from collectives.runtime.invocation import describe_leaf, parse_options
from collectives.runtime.trees import flatten, match, unflatten

_NO_SHAPE = (
    "a traced call must know its result's shape. Pass out=, as an array or a jax.ShapeDtypeStruct "
    "of the result, or a tree of them."
)


class RunsNow(Exception):
    """The call has no tracer, and is to be made as it would be outside the transformation."""


class _Value(NamedTuple):
    """An argument: its leaves, their specs as they were passed, and all that a call keeps of it."""

    tree: Tree
    leaves: list[Tensor]
    specs: list[TensorSpec]
    kept: Leaves
    all_leaves: Sequence[object] = ()  # with the static ones, if it has any

    @property
    def operands(self) -> list[Tensor]:
        return [self.leaves[leaf] for leaf in self.kept.tensors]

    @property
    def tracers(self) -> list[Tensor]:
        return [leaf for leaf, spec in zip(self.leaves, self.specs) if spec.traced]

    def build(self, leaves: Sequence[Tensor]) -> Tree:
        if self.kept.whole is not None:
            return unflatten(self.kept.whole, self.kept.placed(leaves, self.all_leaves), self.tree)
        structure = self.kept.structure
        return leaves[0] if structure is None else unflatten(structure, leaves, self.tree)


class TracedGroup:
    """It has what the methods of `Operations` use of a group, and the others that can be traced."""

    def __init__(self, communicator: Communicator, messages: Messages, backend: Backend) -> None:
        assert backend.transforms
        self._communicator, self._messages = communicator, messages
        self._backend, self._transforms = backend, backend.transforms
        self._context = Context(communicator, backend, backend.transforms, users_site())

    def _call(
        self, operation: str, x: Tree, out: Tree, async_op: bool, **arguments: object
    ) -> Tree:
        if operation == "barrier":
            self._require_tracing([], [])
            self._transforms.bind(TracedBarrier(self._context), [])
            return self._returned(None, async_op)
        dynamic = {name: arguments[name] for name in ("weights", "sizes") if name in arguments}
        dynamic = {name: value for name, value in dynamic.items() if _is_traced(value)}
        given, like = self._value(x, "x", operation), self._value(out, "out", operation)
        self._require_tracing([given], [like], bool(dynamic))
        stand_ins = {name: 1 if name == "weights" else None for name in dynamic}
        options = parse_options(operation, arguments | stand_ins)._replace(recorded=(), device=None)
        request, row = options.request, OPERATIONS[operation]
        if x is None and (row.senders != "one" or request.root == self._communicator.link.rank):
            raise ArgumentError("x is None, but this rank must give a tensor or a tree.")
        if out is None and (
            x is None or "sizes" in dynamic or (request.sizes and row.combine == "join")
        ):
            self._refuse(_NO_SHAPE, bool(given.tracers or dynamic))
        traced = TracedCollective(
            self._context,
            differentiate,
            options,
            given.kept,
            None if out is None else like.kept if x is None else _in_order_of(given, like),
            tuple(dynamic),
            facts=options.return_sizes,
        )
        self._check(traced.values.specs)
        results = traced.bind([*given.operands, *like.tracers, *dynamic.values()])
        if not traced.receives:
            return self._returned(None, async_op)
        model, count = like if x is None else given, len(traced.values.specs)
        value = model.build(self._inheriting(results[:count], given, request.dtype is None))
        if options.return_sizes:
            value = value, model.kept.build(results[count + 2 :])
        return self._returned(value, async_op)

    def send(self, x: Tree, dst: int, tag: int, async_op: bool) -> Tree:
        if x is None:
            self.run_once("a traced call cannot send None. Send a number in its place.")
        self._require_tracing([given := self._value(x, "x")], [])
        send = TracedSend(self._context, self._messages, given.kept, (dst,), tag)
        self._transforms.bind(send, given.operands)
        return self._returned(None, async_op)

    def recv(
        self, sources: tuple[int, ...], tag: int, out: Tree, async_op: bool, return_source: bool
    ) -> Tree:
        self._require_tracing([], [like := self._value(out, "out")])
        if out is None:
            self._refuse(_NO_SHAPE, False)
        recv = TracedRecv(self._context, self._messages, like.kept, sources, tag)
        *leaves, source = self._transforms.bind(recv, like.tracers)
        value = like.build(leaves)
        return self._returned((value, source) if return_source else value, async_op)

    def replicate(self, x: Tree) -> Tree:
        if not (given := self._value(x, "x")).tracers:
            raise RunsNow
        copies = replicate(self._context, given.kept, given.operands)
        by_leaf = dict(zip(given.kept.tensors, self._inheriting(copies, given, True)))
        return given.build([by_leaf.get(leaf, value) for leaf, value in enumerate(given.leaves)])

    def run_once(self, reason: str) -> NoReturn:
        """Leave a call that is never traced to run now, with a warning if that is not enough."""
        self._require_tracing([], [])
        self._refuse(reason, False)

    def _value(self, tree: Tree, name: str, operation: str = "") -> _Value:
        """A collective does not see the leaves that it leaves as they are."""
        if tree is None:
            return _Value(None, [], [], Leaves())
        try:
            leaves, structure = flatten(tree, name)
            stay = [bool(operation) and _stays(operation, leaf) for leaf in leaves]
            if any(stay) and not structure.is_leaf(strict=True):
                rest = structure.unflatten(None if it else leaf for it, leaf in zip(stay, leaves))
                value = self._value(rest, name)
                places = tuple(place for place, it in enumerate(stay) if not it)
                kept = value.kept._replace(whole=structure, places=places)
                return value._replace(tree=tree, kept=kept, all_leaves=leaves)
            specs = [self._transforms.template(leaf) or describe_leaf(leaf) for leaf in leaves]
        except CollectiveError:  # which the call itself will tell all ranks of, and say where
            raise RunsNow from None
        numbers = tuple(x if spec.device is PYTHON else None for x, spec in zip(leaves, specs))
        nested = None if structure.is_leaf(strict=True) else structure
        return _Value(tree, leaves, specs, Leaves(tuple(map(on_host, specs)), numbers, nested))

    def _require_tracing(
        self, inputs: Sequence[_Value], outs: Sequence[_Value], traced: bool = False
    ) -> None:
        """Raise `RunsNow` for a call on constants, unless it can run whenever the program does."""
        traced = traced or any(value.tracers for value in (*inputs, *outs))
        templates = (spec.device is self._transforms.device for out in outs for spec in out.specs)
        if not (traced or any(templates) or self._transforms.compiling()):
            raise RunsNow
        own = self._backend.name, PYTHON.backend
        for values, takes in (inputs, (*own, "numpy")), (outs, own):
            for spec in (spec for value in values for spec in value.specs):
                try:
                    if spec.device.backend not in takes:
                        raise UnsupportedError(f"a traced call cannot use a {spec.device} tensor.")
                    self._check([on_host(spec)])
                except UnsupportedError as error:
                    self._refuse(str(error), traced)

    def _check(self, specs: Sequence[TensorSpec]) -> None:
        for spec in specs:
            if kind_of(spec.dtype) is Kind.RAW:
                raise UnsupportedError(
                    f"a traced call cannot take {dtype_text(spec.dtype)}. Pass its bits, as "
                    "jax.random.key_data gives those of a key, or leave it out."
                )
            if spec.device is not PYTHON:
                self._backend.check_result(spec)

    def _refuse(self, reason: str, has_tracers: bool) -> NoReturn:
        if has_tracers:
            raise UnsupportedError(reason)
        code, offset = self._context.site
        warnings.warn_explicit(
            f"this call runs once now, and not when the compiled function does: {reason}",
            RuntimeWarning,
            code.co_filename,
            line_of(code, offset),
        )
        raise RunsNow

    def _inheriting(self, results: Sequence[Tensor], x: _Value, uncast: bool) -> list[Tensor]:
        backend, sources = self._backend, x.leaves if len(x.leaves) == len(results) else x.operands
        if len(sources) != len(results):
            return list(results)
        return [
            backend.inherit(result, [source], uncast and backend.is_weak(source))
            if backend.owns(source)
            else result
            for result, source in zip(results, sources)
        ]

    def _returned(self, value: Tree, async_op: bool) -> Tree:
        return self._communicator.queues.collectives.finished(value) if async_op else value


def _stays(operation: str, leaf: object) -> bool:
    dtype = getattr(leaf, "dtype", None)
    spec = static_spec(leaf) or (isinstance(dtype, np.dtype) and TensorSpec((), dtype, HOST))
    return bool(spec and passed_over(operation, (spec,)) == (OPAQUE,))


def _is_traced(value: object) -> bool:
    owner = registry.catalog.owner(value)
    return bool(owner and owner.describe(value).traced)


def _in_order_of(x: _Value, out: _Value) -> Leaves:
    """The templates in `out`, in the containers of `x`."""
    if x.kept.structure is None and out.kept.structure is None:
        return out.kept
    ours, theirs = (
        flatten(each.tree, "x")[1] if each.kept.structure is None else each.kept.structure
        for each in (x, out)
    )
    order = match(ours, theirs, ("x", "out"))
    return x.kept._replace(specs=tuple(out.kept.specs[i] for i in order if i is not None))
