"""`plan_redistribute`: a plan for a tensor or a tree, made once with no data and run many times."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from collectives.core.errors import ArgumentError, MismatchError, UnsupportedError
from collectives.core.specs import Tensor, Tree
from collectives.lists.dispatcher import dispatch
from collectives.lists.protocol import CollectiveOps
from collectives.runtime.runner import entry_point
from collectives.runtime.tracing import table
from collectives.runtime.trees import Path, flatten, match, path_text, paths_of, unflatten
from collectives.sharding.leaves import is_plain, located
from collectives.sharding.moves import Move, plan_move
from collectives.sharding.participants import errors_reach
from collectives.sharding.planner import REDUCTIONS, Transition, peak_elements
from collectives.sharding.spec import ShardSpec
from collectives.sharding.steps import MeshPlanner
from collectives.sharding.tensor import ShardedTensor


@dataclass(frozen=True)
class MeshStep:
    """One step of a redistribution, and the bytes that all positions together receive in it.

    `operation` is a collective along the mesh `axes`, a ragged `exchange`, or one of the local
    `slice` and `to_partial`. `path` names the leaf of a tree.
    """

    operation: str
    axes: tuple[int, ...]
    bytes_moved: int
    detail: str
    path: str = ""


class Redistribution:
    """A plan from `plan_redistribute`. It prints as a table of its steps, and runs when called."""

    def __init__(self, source: Tree, target: Tree) -> None:
        sources, structure = flatten(source, "the source")
        targets, self._structure = flatten(target, "the target")
        match(self._structure, structure, ("the target", "the source"))
        in_source, in_target = paths_of(structure).leaves, paths_of(self._structure).leaves
        # In one order on all ranks, whatever that of their trees.
        self._paths, self._moves = [], []
        for path in sorted(in_target, key=path_text):
            ends, text = (sources[in_source[path]], targets[in_target[path]]), located(path)
            if not (path and all(map(is_plain, ends))):
                self._paths.append(path)
                self._moves.append(plan_move(_spec(ends[0], text), _spec(ends[1], text), text))

    @cached_property
    def steps(self) -> tuple[MeshStep, ...]:
        """The steps of each tensor in turn. A tensor that stays as it is has none."""
        return tuple(_described(move, step) for move in self._moves for step in move.steps)

    @property
    def bytes_moved(self) -> int:
        """The bytes that positions receive from other positions, added up."""
        return sum(step.bytes_moved for step in self.steps)

    @property
    def peak_bytes(self) -> int:
        """The most that a position holds of one tensor at once, beside its source."""
        peaks = (peak_elements(move.steps) * move.source.dtype.itemsize for move in self._moves)
        return max(peaks, default=0)

    def __str__(self) -> str:
        title = f"{len(self._moves)} tensors"
        if self._paths == [()]:
            source, target, _, _ = self._moves[0]
            other = "" if source.mesh == target.mesh else f" on {target.mesh}"
            title = f"{source} to ({target.placements}){other}"
        rows = [
            (
                f"  {number}.",
                f"{s.path} {s.operation}".strip(),
                s.detail,
                f"{s.bytes_moved:,} bytes",
            )
            for number, s in enumerate(self.steps, 1)
        ]
        lines = [f"{title}: {self.bytes_moved:,} bytes moved", table(rows, right_aligned=(0, 3))]
        return "\n".join(lines).rstrip()

    def __repr__(self) -> str:
        return f"<Redistribution of {len(self.steps)} steps and {self.bytes_moved:,} bytes>"

    def __getstate__(self) -> dict[str, object]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_planner", "_plain")
        }

    @cached_property
    def _planner(self) -> MeshPlanner:
        return MeshPlanner(self._moves)

    @cached_property
    def _plain(self) -> set[Path]:
        """The paths of the leaves that are not sharded."""
        return paths_of(self._structure).leaves.keys() - self._paths

    @entry_point
    def redistribute(self, x: Tree, out: Tree = None, *, ops: CollectiveOps = dispatch) -> Tree:
        """Run the plan on `x`, which is None on a rank that holds no source. All its ranks call.

        A leaf of `x` or `out` is a sharded tensor, a list of the shards held here, or the one shard
        held here. A None in `out` asks for new memory. The result is `out` if that has a place for
        everything, and otherwise sharded tensors. `ops` runs the collectives within one process.
        Plain leaves, such as numbers, are taken from this rank's `x`, and are not written to `out`.
        """
        planner, outs = self._planner, None
        if out is None and isinstance(x, ShardedTensor) and self._paths == [()]:
            source, target, _, _ = self._moves[0]
            if x.mesh is source.mesh and x._spec and x._spec._head == source._head:
                return ShardedTensor._of(target, planner.call(x._shards, None, ops))
        with errors_reach(planner.peers):
            shards, leaves = self._shards(x), self._plain_leaves(x)
            if out is not None:
                outs = [*chain(*self._entries(out, "out", [move.target for move in self._moves]))]
        given = [entry is not None for entry in outs or ()]
        results = planner.call(shards, outs if any(given) else None, ops)
        if any(given) and all(given):
            return out
        leaves |= {
            path: ShardedTensor._of(move.target, results[its.start : its.stop])
            for path, move, its in zip(self._paths, self._moves, planner.writes)
        }
        return unflatten(
            self._structure, [leaves.get(at) for at in paths_of(self._structure).leaves]
        )

    __call__ = redistribute
    del redistribute  # the name is for errors

    def _plain_leaves(self, x: Tree) -> dict[Path, object]:
        if not self._plain:
            return {}
        leaves, structure = flatten(x, "x")
        found = {at: leaves[k] for at, k in paths_of(structure).leaves.items() if at in self._plain}
        for path, leaf in found.items():
            if not is_plain(leaf):
                raise MismatchError(
                    f"x has a tensor{located(path)}, but the plan has no spec there."
                )
        return found

    def _shards(self, x: Tree) -> list[Tensor]:
        shards = self._entries(x, "x", [move.source for move in self._moves])
        for move, held in zip(self._moves, shards):
            if any(shard is None for shard in held):
                raise ArgumentError(
                    f"x{move.path} lacks a shard, but this rank holds the positions "
                    f"{move.source.mesh.positions} of {move.source.mesh}. Pass their shards."
                )
        return list(chain(*shards))

    def _entries(self, tree: Tree, name: str, specs: list[ShardSpec]) -> list[Sequence[Tensor]]:
        """For each leaf, a tensor or None for each position that is held here."""
        leaves, structure = flatten(tree, name)
        paths = paths_of(structure)
        left = {
            path: leaves[index] for path, index in paths.leaves.items() if path not in self._plain
        }

        def take(path: Path) -> Tree:
            if path in left:
                return left.pop(path)
            if not any(path[:depth] in paths.nones for depth in range(len(path) + 1)):
                raise MismatchError(
                    f"the plan has a tensor at {path_text(path)}, but {name} lacks it."
                )
            return None

        entries: list[Sequence[Tensor]] = []
        for path, move, spec in zip(self._paths, self._moves, specs):
            held = range(len(spec.mesh.positions))
            if path in left:
                entries.append(_shards_of(take(path), spec, name + move.path))
            else:
                listed = any((*path, k) in left or (*path, k) in paths.nones for k in held)
                entries.append([take((*path, k) if listed else path) for k in held])
        for path in left:
            raise MismatchError(f"{name} has a value at {path_text(path)}, but the plan does not.")
        return entries


@entry_point
def plan_redistribute(source: Tree, target: Tree) -> Redistribution:
    """Plan the move from one `ShardSpec` to another, or between two trees of them with equal keys.

    It needs no data, devices or communication. Where both trees have a plain leaf, such as a
    number, a string or a PRNG key, the plan passes on what it is called with.

    >>> mesh = collectives.Mesh((2, 2), names=("dp", "tp"))
    >>> specs = [collectives.ShardSpec((8, 8), "f32", mesh, p) for p in ("P, R", "S[0], S[1]")]
    >>> print(collectives.plan_redistribute(*specs))
    float32[8, 8] (P, R) on Mesh(dp=2, tp=2) to (S[0], S[1]): 256 bytes moved
      1.  slice           along tp                      0 bytes
      2.  reduce_scatter  sum, split dim 0, along dp  256 bytes
    """
    return Redistribution(source, target)


def _spec(leaf: object, path: str) -> ShardSpec:
    if isinstance(leaf, ShardedTensor):
        return leaf.spec
    if not isinstance(leaf, ShardSpec):
        raise UnsupportedError(
            f"a plan is made of ShardSpecs, but got {type(leaf).__name__}{path}."
        )
    return leaf


def _shards_of(leaf: object, spec: ShardSpec, name: str) -> Sequence[Tensor]:
    if isinstance(leaf, ShardedTensor):
        if leaf._spec not in (spec, None) or leaf.mesh != spec.mesh:
            raise MismatchError(f"{name} is {leaf._spec or leaf.mesh}, but the plan has {spec}.")
        if leaf.mesh.group is not spec.mesh.group:
            raise MismatchError(f"{name} is on a mesh of another group than the plan's.")
        return leaf._shards
    if len(spec.mesh.positions) != 1:
        raise ArgumentError(
            f"{name} is one {type(leaf).__name__}, but {len(spec.mesh.positions)} positions of "
            f"{spec.mesh} are held here. Pass a sharded tensor, or a list with a shard for each."
        )
    return [leaf]


def _described(move: Move, step: Transition) -> MeshStep:
    names = move.target.mesh.names if step.before.grid == move.target.mesh._grid else None
    names = move.source.mesh.names if step.after.grid == move.source.mesh._grid else names
    along = ", ".join(names[axis] if names else f"axis {axis}" for axis in step.axes)
    parts = [
        step.before.op if step.operation in REDUCTIONS else None,
        None if step.split_dim is None else f"split dim {step.split_dim}",
        None if step.concat_dim is None else f"join dim {step.concat_dim}",
        f"along {along}" if along else "between the meshes",
    ]
    moved = int(step.received.sum()) * move.source.dtype.itemsize
    detail, path = ", ".join(filter(None, parts)), move.path.removeprefix(" at ")
    return MeshStep(step.operation, step.axes, moved, detail, path)
