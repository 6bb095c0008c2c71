"""Four ranks in a grid. One makes a call too many, and the error says who is stuck where."""

import collectives


def train(world):
    row, column = world.split(world.rank // 2), world.split(world.rank % 2)
    for step in range(10):
        loss = 1 / (step + world.rank + 1)
        if loss < 0.1:  # the mistake: the ranks' losses differ
            column.all_reduce(loss)
        row.all_reduce(loss)
        world.barrier()


try:
    collectives.launch(train, 4, "simulated")
except collectives.PeerError as error:
    print(error)
