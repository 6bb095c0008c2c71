"""Plain functions applied to sharded tensors: shard by shard, or on the whole."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from collectives.core.errors import ArgumentError, MismatchError
from collectives.sharding.creation import distribute, from_shards
from collectives.sharding.mesh import Mesh
from collectives.sharding.placements import PlacementsLike
from collectives.sharding.spec import ShardSpec
from collectives.sharding.team import refusals, team_of
from collectives.sharding.tensor import ShardedTensor

Declared = PlacementsLike | Sequence[PlacementsLike]


def local_map(
    fn: Callable[..., Any],
    out_placements: Declared,
    in_placements: Sequence[PlacementsLike | None] | None = None,
) -> Callable[..., Any]:
    """`fn` made to take and give sharded tensors. It runs once for each position that is held here.

    `in_placements` has an entry for each positional argument: the placements that `fn` needs it in,
    or None to leave it as it is. Arguments that are not sharded go to every call. `out_placements`
    says what the result is; if `fn` returns a tuple, it has an entry for each. A rank outside the
    mesh runs nothing, and gets None.

    >>> mesh = collectives.Mesh(2, devices=["numpy"] * 2)
    >>> x = collectives.distribute(np.arange(4), mesh, "R")
    >>> collectives.local_map(np.dot, "P", ["S[0]", "S[0]"])(x, x).full()
    array(14)
    """

    @functools.wraps(fn)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        mesh = _mesh_of("local_map", [*args, *kwargs.values()])
        if not mesh.positions:
            return None
        wanted = [None] * len(args) if in_placements is None else in_placements
        inputs = [*map(_placed, args, _one_each("local_map", wanted, len(args), "arguments"))]
        with refusals(team_of([mesh])):
            results = [
                fn(*(_at(k, arg) for arg in inputs), **{n: _at(k, v) for n, v in kwargs.items()})
                for k in range(len(mesh.positions))
            ]
        if not isinstance(results[0], tuple):
            return from_shards(results, mesh, out_placements)  # type: ignore[arg-type]
        declared = _one_each("local_map", out_placements, len(results[0]), "results")
        return tuple(from_shards(x, mesh, its) for x, its in zip(zip(*results), declared))

    return mapped


def global_map(fn: Callable[..., Any], out_placements: Declared) -> Callable[..., Any]:
    """`fn`, written for whole tensors, made to take and give sharded ones.

    Each rank gathers the arguments, runs `fn` once, and keeps its parts of the results, which are
    declared as in `local_map`.
    """

    @functools.wraps(fn)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        mesh = _mesh_of("global_map", [*args, *kwargs.values()])
        if not mesh.positions:
            return None
        inputs, options = [*map(_whole, args)], {k: _whole(kwargs[k]) for k in sorted(kwargs)}
        with refusals(team_of([mesh])):
            result = fn(*inputs, **options)
        if not isinstance(result, tuple):
            return distribute(result, mesh, out_placements)  # type: ignore[arg-type]
        declared = _one_each("global_map", out_placements, len(result), "results")
        return tuple(distribute(x, mesh, its) for x, its in zip(result, declared))

    return mapped


def _mesh_of(operation: str, arguments: list[Any]) -> Mesh:
    meshes = [each.mesh for each in arguments if isinstance(each, ShardedTensor)]
    if not meshes:
        raise ArgumentError(f"{operation}: no argument is a sharded tensor. Distribute one first.")
    for mesh in meshes:
        if mesh != meshes[0] or mesh.group is not meshes[0].group:
            raise MismatchError(
                f"{operation}: the arguments are on different meshes, {meshes[0]} and {mesh}. "
                "Redistribute them to one."
            )
    return meshes[0]


def _one_each(operation: str, declared: Any, count: int, what: str) -> Sequence[Any]:
    if not isinstance(declared, list | tuple) or len(declared) != count:
        raise ArgumentError(
            f"{operation}: there are {count} {what}, but their placements are {declared!r}. Pass a "
            "list with an entry for each."
        )
    return declared


def _placed(argument: Any, placements: PlacementsLike | None) -> Any:
    if placements is None:
        return argument
    if not isinstance(argument, ShardedTensor):
        raise ArgumentError(
            f"local_map: an argument is declared as '{placements}', but is a "
            f"{type(argument).__name__}. Distribute it, or declare it as None."
        )
    spec = argument.spec
    with refusals(team_of([spec.mesh])):
        wanted = ShardSpec(spec.shape, spec.dtype, spec.mesh, placements)
    return argument if wanted == spec else argument.redistribute(wanted.placements)


def _at(index: int, argument: Any) -> Any:
    return argument.shards[index] if isinstance(argument, ShardedTensor) else argument


def _whole(argument: Any) -> Any:
    return argument.full() if isinstance(argument, ShardedTensor) else argument
