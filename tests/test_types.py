"""What mypy says about a user's file: each mistake is flagged, and nothing else."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

from collectives import CollectiveOps, Dispatcher, Group

ROOT = Path(__file__).parent.parent
# `assert_type` pins what is inferred. A comment gives the code of the error on its line.
PROGRAM = """
from concurrent.futures import Future
from typing import Any, assert_type

import numpy as np
import torch
from torch import Tensor

import collectives
from collectives import CollectiveOps, Group, ReduceOp, dispatch


def on_lists(t: Tensor, a: np.ndarray, ops: CollectiveOps) -> None:
    assert_type(dispatch.all_reduce([t, t], out=[t, None], dtype=torch.float32), list[Tensor])
    assert_type(ops.reduce([a, a], ReduceOp.MAX, root=1, dtype="bf16"), np.ndarray)
    assert_type(ops.reduce_scatter([{"w": t}], sizes=t), list[dict[str, Tensor]])
    assert_type(dispatch.all_gather((t, t), route="native"), list[Tensor])
    assert_type(dispatch.gather([1, 2], stack=True), np.ndarray[Any, np.dtype[Any]])
    assert_type(dispatch.all_to_all([a, a], sizes=[[1, 1], [1, 1]]), list[np.ndarray])
    assert_type(dispatch.shift([a, a]), list[np.ndarray])
    assert_type(ops.shift([t, t], wrap=False), list[Tensor | None])
    assert_type(dispatch.broadcast(a, ["torch:cpu", t.device]), list[Any])
    dispatch.all_reduce([t, a], "mean", weights=[1, 2], out=[t, a])

    dispatch.all_reduce([t], route="natve")  # arg-type
    ops.gather([t], route="natve")  # call-overload
    dispatch.all_reduce([t], op=3)  # arg-type
    dispatch.all_reduce([a, a])[0].cuda()  # attr-defined
    dispatch.all_reduce([t, t]).sum()  # attr-defined


def on_a_group(
    world: Group, t: Tensor, a: np.ndarray, flag: bool, op: torch.distributed.ReduceOp
) -> None:
    assert_type(world.all_reduce(t, torch.distributed.ReduceOp.MAX, out=t), Tensor)
    assert_type(world.all_reduce(1.0, op, grad="replicated", async_op=True), Future[float])
    assert_type(world.reduce(t, "mean", weight=2, root=1), Tensor | None)
    assert_type(world.reduce_scatter(t, sizes=[1, 2], async_op=True), Future[Tensor])
    assert_type(world.all_gather(t, stack=True), Tensor)
    assert_type(world.all_gather(world.rank, stack=True), np.ndarray[Any, np.dtype[Any]])
    assert_type(world.all_gather(t, return_sizes=True), tuple[Tensor, Any])
    assert_type(world.gather(t, async_op=True), Future[Tensor | None])
    assert_type(world.all_to_all(t, return_sizes=True, async_op=True), Future[tuple[Tensor, Any]])
    assert_type(world.broadcast(t if world.is_main else None), Tensor)
    assert_type(world.broadcast(None), Any)
    assert_type(world.broadcast(a, device="torch:cpu"), Any)
    assert_type(world.scatter(async_op=True), Future[Any])
    assert_type(world.scatter(a, device="torch:cpu", async_op=True), Future[Any])
    assert_type(world.shift(t), Tensor)
    assert_type(world.shift(t, wrap=False), Tensor | None)
    assert_type(world.barrier(async_op=True), Future[None])
    assert_type(world.send(t, 1, async_op=True), Future[None])
    assert_type(world.recv(0, out=t, async_op=True), Future[Any])
    assert_type(world.replicate(t), Tensor)
    assert_type(collectives.launch(lambda w: w.all_reduce(t), 2), list[Tensor])
    assert_type(world.all_gather(a, out=a, async_op=True), Future[np.ndarray])
    assert_type(world.broadcast(a if flag else None), np.ndarray)
    assert_type(world.shift(a), np.ndarray)
    world.all_reduce(t, async_op=flag)
    world.all_gather(t, return_sizes=flag, async_op=flag)
    world.broadcast(None, async_op=flag)
    world.barrier(async_op=flag)

    world.all_reduce(t, route="natve")  # call-overload
    world.all_gather(t, grad="replicate")  # call-overload
    world.all_reduce(a).cuda()  # attr-defined
    world.reduce(t).sum()  # union-attr
    world.all_reduce(t, async_op=True).sum()  # attr-defined
    world.all_reduce(t).result()  # attr-defined
    torch.relu(world.shift(t, async_op=True))  # arg-type
    world.recv(0, async_op=True) + 1  # operator
"""


def calls_with_every_argument():
    """The overloads must take all that the implementations do."""
    names = [name for name in vars(CollectiveOps) if not name.startswith("_")]
    yield "def in_full(value: Any) -> None:"
    for kind in (CollectiveOps, Dispatcher, Group):
        for name in names + ["barrier", "send", "recv"] * (kind is Group):
            _, *parameters = inspect.signature(getattr(kind, name)).parameters
            arguments = ", ".join(f"{each}=value" for each in parameters)
            yield f"    collectives.{kind.__name__}.{name}(value, {arguments})"


@pytest.mark.timeout(300)  # with an empty cache, mypy reads all of torch
def test_mypy_flags_the_mistakes_and_nothing_else(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM + "\n".join(calls_with_every_argument()))
    command = [sys.executable, "-m", "mypy", str(program)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    found = re.findall(r"^.*?(\w+\.py):(\d+): error: .*\[([\w-]+)\]$", done.stdout, re.MULTILINE)
    expected = [
        (program.name, str(number), line.partition("  # ")[2])
        for number, line in enumerate(PROGRAM.splitlines(), 1)
        if "  # " in line
    ]
    assert found == expected, done.stdout + done.stderr
