"""Plain functions applied to sharded tensors: shard by shard, or on the whole."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from collectives.core.errors import ArgumentError, GradientError, MismatchError, UnsupportedError
from collectives.core.specs import Tensor, Tree
from collectives.plugins.registry import registry
from collectives.sharding.checks import check_same_mesh, is_tensor
from collectives.sharding.creation import distribute, from_shards
from collectives.sharding.mesh import Mesh
from collectives.sharding.participants import check_usable, errors_reach, participants_of
from collectives.sharding.placements import PlacementsLike
from collectives.sharding.spec import ShardSpec
from collectives.sharding.tensor import ShardedTensor

Declared = PlacementsLike | Sequence[PlacementsLike]


def local_map(
    fn: Callable[..., Tree],
    out_placements: Declared,
    in_placements: Sequence[PlacementsLike | None] | None = None,
) -> Callable[..., Any]:
    """`fn` made to take and give sharded tensors. It runs once for each position that is held here.

    `in_placements` has an entry for each positional argument: the placements that `fn` needs it in,
    or None to leave it as it is. Arguments that are not sharded go to every call, and containers
    are not looked into. `out_placements` says what the result is; if `fn` returns a tuple, it has
    an entry for each. A rank outside the mesh runs nothing, and gets None.

    >>> mesh = collectives.Mesh(2, devices=["numpy"] * 2)
    >>> x = collectives.distribute(np.arange(4), mesh, "R")
    >>> collectives.local_map(np.dot, "P", ["S[0]", "S[0]"])(x, x).full()
    array(14)
    """

    @functools.wraps(fn)
    def mapped(*args: object, **kwargs: object) -> object:
        mesh = _mesh_of("local_map", [*args, *kwargs.values()])
        if not mesh.positions:
            return None
        wanted = [None] * len(args) if in_placements is None else in_placements
        inputs = [*map(_placed, args, _one_each("local_map", wanted, len(args), "arguments"))]
        with errors_reach(participants := participants_of([mesh])):
            if participants and participants.has_peers:
                _refuse_plain_gradients([*enumerate(args), *kwargs.items()])
            results = [
                fn(*(_at(k, arg) for arg in inputs), **{n: _at(k, v) for n, v in kwargs.items()})
                for k in range(len(mesh.positions))
            ]
            columns = _by_result("local_map", results, out_placements)
        return _like(results[0], [from_shards(x, mesh, its) for x, its in columns])

    return mapped


def global_map(fn: Callable[..., Tree], out_placements: Declared) -> Callable[..., Any]:
    """`fn`, written for whole tensors, made to take and give sharded ones.

    Each rank gathers the arguments, runs `fn` once, and keeps its parts of the results, which are
    declared as in `local_map`.
    """

    @functools.wraps(fn)
    def mapped(*args: object, **kwargs: object) -> object:
        mesh = _mesh_of("global_map", [*args, *kwargs.values()])
        if not mesh.positions:
            return None
        inputs, options = [*map(_whole, args)], {k: _whole(kwargs[k]) for k in sorted(kwargs)}
        with errors_reach(participants_of([mesh])):
            result = fn(*inputs, **options)
            columns = _by_result("global_map", [result], out_placements)
        return _like(result, [distribute(x, mesh, its) for (x,), its in columns])

    return mapped


def _mesh_of(operation: str, arguments: list[object]) -> Mesh:
    meshes = [each.mesh for each in arguments if isinstance(each, ShardedTensor)]
    if not meshes:
        raise ArgumentError(f"{operation}: no argument is a sharded tensor. Distribute one first.")
    for mesh in meshes:
        check_same_mesh(meshes[0], mesh, f"{operation}: the arguments")
    check_usable(meshes[0])
    return meshes[0]


def _refuse_plain_gradients(arguments: list[tuple[int | str, object]]) -> None:
    for name, value in arguments:
        if is_tensor(value) and ((spec := registry.describe(value)).needs_gradient or spec.traced):
            raise GradientError(
                f"local_map: argument {name!r} {'may need' if spec.traced else 'needs'} a gradient "
                "but is not sharded, so each rank would get only its own part of that. Use "
                "distribute if the ranks hold the same values, and from_shards if not."
            )


def _by_result(
    operation: str, returned: list[Tree], declared: object
) -> list[tuple[Sequence[Tensor], Any]]:
    """For each result: what every call returned for it, and its placements."""
    several = isinstance(returned[0], tuple)
    rows = [each if several and isinstance(each, tuple) else (each,) for each in returned]
    for row in rows:
        if len(row) != len(rows[0]):
            raise MismatchError(f"{operation}: fn gave {len(rows[0])} results, then {len(row)}.")
        for value in row:
            if not is_tensor(value):
                raise UnsupportedError(
                    f"{operation}: fn must return a tensor or a tuple of tensors, but a result is "
                    f"of type {type(value).__name__}."
                )
    each = _one_each(operation, declared, len(rows[0]), "results") if several else [declared]
    return list(zip(zip(*rows), each))


def _like(returned: object, results: list[ShardedTensor]) -> object:
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _one_each(operation: str, declared: object, count: int, what: str) -> Sequence[Any]:
    if not isinstance(declared, list | tuple) or len(declared) != count:
        raise ArgumentError(
            f"{operation}: there are {count} {what}, but their placements are {declared!r}. Pass a "
            "list with an entry for each."
        )
    return declared


def _placed(argument: object, placements: PlacementsLike | None) -> object:
    if placements is None:
        return argument
    if not isinstance(argument, ShardedTensor):
        raise ArgumentError(
            f"local_map: an argument is declared as '{placements}', but is a "
            f"{type(argument).__name__}. Distribute it, or declare it as None."
        )
    spec = argument.spec
    with errors_reach(participants_of([spec.mesh])):
        wanted = ShardSpec(spec.shape, spec.dtype, spec.mesh, placements)
    return argument if wanted == spec else argument.redistribute(wanted.placements)


def _at(index: int, argument: object) -> object:
    return argument.shards[index] if isinstance(argument, ShardedTensor) else argument


def _whole(argument: object) -> object:
    return argument.full() if isinstance(argument, ShardedTensor) else argument
