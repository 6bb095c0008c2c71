"""A column- then row-parallel MLP on 2 processes, beside DTensor in the same ones.

python -m benchmarks.sharded_mlp [shm | gloo ...]
"""

import sys
import tempfile
from functools import partial

import collectives
from benchmarks.ranks import run_race, start_gloo
from benchmarks.report import print_table, timed

SIZES = [(8, 64, 256), (64, 512, 2048)]  # batch, width and hidden width
PLACEMENTS = {"x": "R", "up": "S[1]", "up_bias": "S[0]", "down": "S[0]", "down_bias": "R"}


def mlp(relu, x, up, up_bias, down, down_bias):
    return relu(x @ up + up_bias) @ down + down_bias


def contenders(wholes, mesh, device_mesh, backward):
    """Each gives the whole output, or the gradient of this rank's shard of `up`."""
    import torch

    from collectives_torch.interop import to_dtensor

    ours, theirs = {}, {}
    for name, placements in PLACEMENTS.items():
        ours[name] = collectives.distribute(wholes[name], mesh, placements)
        theirs[name] = to_dtensor(ours[name], device_mesh).clone()
    if not backward:
        return {
            "ours": lambda: mlp(lambda h: h.map(torch.relu), **ours).full(),
            "DTensor": lambda: mlp(torch.relu, **theirs).full_tensor(),
        }
    our_leaves = [ours[name].shards[0].requires_grad_() for name in ("up", "down")]
    their_leaves = [theirs[name].requires_grad_() for name in ("up", "down")]

    def our_step():
        loss = mlp(lambda h: h.map(torch.relu), **ours).full().square().sum()
        return torch.autograd.grad(loss, our_leaves)[0]

    def their_step():
        loss = mlp(torch.relu, **theirs).full_tensor().square().sum()
        return torch.autograd.grad(loss, their_leaves)[0].to_local()

    return {"ours": our_step, "DTensor": their_step}


def rows_of(folder, world):
    import torch
    from torch.distributed.device_mesh import init_device_mesh

    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist = start_gloo(world, folder)
    mesh, device_mesh = collectives.Mesh(2, group=world), init_device_mesh("cpu", (2,))
    rows = []
    for batch, width, hidden in SIZES:
        shapes = (batch, width), (width, hidden), (hidden,), (hidden, width), (width,)
        wholes = {name: torch.randn(shape) / 16 for name, shape in zip(PLACEMENTS, shapes)}
        up = wholes["up"].clone().requires_grad_()
        output = mlp(torch.relu, **wholes | {"up": up})
        gradient = torch.autograd.grad(output.square().sum(), up)[0].chunk(2, 1)[world.rank]
        row = [f"{batch}×{width}×{hidden}"]
        for backward, expected in ((False, output.detach()), (True, gradient)):
            ways = contenders(wholes, mesh, device_mesh, backward)
            for name, run in ways.items():
                result = run()
                assert type(result) is torch.Tensor, f"{name} has not waited for its result"
                torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-3)
            ours, theirs = run_race(world, ways, 0.25, 7).values()
            row += [timed(ours), timed(theirs), f"{theirs.median / ours.median:.2g}×"]
        rows.append(row)
    dist.destroy_process_group()
    return rows


def main(transports):
    for transport in transports or ("shm", "gloo"):
        with tempfile.TemporaryDirectory() as folder:
            rows = collectives.launch(partial(rows_of, folder), 2, transport)[0]
        columns = [
            title for name in ("forward", "with backward") for title in (name, "DTensor", "ratio")
        ]
        title = f"A float32 MLP on 2 processes, on {transport}"
        print_table(title, ["batch×width×hidden", *columns], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
