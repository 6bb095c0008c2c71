"""One all-reduce over a mixed list, beside the same call on each single framework."""

import jax
import numpy as np
import torch

from collectives import device_of, dispatch

jax.config.update("jax_num_cpu_devices", 3)  # so that JAX has several devices on any machine

rows = np.float32([[1, 2], [10, 20], [100, 200]])
on_jax = [jax.device_put(row, device) for row, device in zip(rows, jax.devices("cpu"))]
on_torch = [torch.tensor(row) for row in rows]
lists = {
    "mixed": [on_torch[0], on_jax[1], rows[2]],
    "torch": on_torch,
    "JAX": on_jax,
    "NumPy": list(rows),
}

for name, members in lists.items():
    how = dispatch.explain("all_reduce", members)
    print(f"{name}: {how.route}, on the {how.engine} engine\n  why: {how.reason}")
    for member, result in zip(members, dispatch.all_reduce(members)):
        print(f"  {device_of(result)!s:10} {member.tolist()!s:15} -> {result.tolist()}")
    print()
