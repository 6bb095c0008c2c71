"""`shift(..., fill=)` on ranks.

The ranks shift round the whole ring, and those with no sender drop what came. So every rank has a
result, and can take part in a backward pass.
"""

from collections.abc import Callable

from collectives.core.errors import CollectiveError
from collectives.core.request import parse_int
from collectives.core.specs import Tree
from collectives.groups.communicator import Communicator
from collectives.lists.dispatcher import emulated
from collectives.runtime.autograd import with_zero_gradient
from collectives.runtime.fill import check_fill, filled_like
from collectives.runtime.invocation import describe_one
from collectives.runtime.plan import Explanation
from collectives.runtime.tracing import nested_calls


def shift_with_fill(
    communicator: Communicator,
    ring: Callable[[Tree, Tree, bool], Tree],
    x: Tree,
    offset: int,
    wrap: bool,
    fill: complex,
    out: Tree,
    dtype: object,
    async_op: bool,
) -> Tree:
    """`ring(x, out, async_op)` makes the call with `wrap=True`."""
    try:
        check_fill(fill, wrap, x, dtype)
        has_sender = (
            0 <= communicator.link.rank - parse_int(offset, "offset") < communicator.link.size
        )
        traced = any(spec.traced for spec in describe_one(x, "x")[1])
        filled = None if has_sender or traced else filled_like(x, fill, dtype)
    except CollectiveError as error:
        communicator.fail_call(error)
    if has_sender:
        return ring(x, out, async_op)
    arrived, queue = ring(x, out if traced else None, async_op), communicator.queues.collectives
    if isinstance(arrived, Explanation):
        return arrived
    if not async_op:
        return _in_place_of(arrived, filled, fill, out)
    if arrived.done() and not arrived.exception():
        return queue.finished(_in_place_of(arrived.result(), filled, fill, out))
    entry = communicator.begin("shift")
    return queue.submit(entry, lambda: _in_place_of(arrived.result(), filled, fill, out))


def _in_place_of(arrived: Tree, filled: Tree, fill: complex, out: Tree) -> Tree:
    """`filled`, tied to the gradients of what `arrived`, or written to `out`."""
    tensors, specs, _, _ = describe_one(arrived, "x")
    if any(spec.traced for spec in specs):
        return filled_like(arrived, fill)
    if out is not None:
        with nested_calls():
            return emulated.shift([filled], out=[out])[0]
    leaves, _, forest, _ = describe_one(filled, "x")
    tied = [
        with_zero_gradient(leaf, source) if spec.needs_gradient else leaf
        for leaf, source, spec in zip(leaves, tensors, specs)
    ]
    return forest.build(0, tied) if forest else tied[0]
