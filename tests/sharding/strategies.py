"""Awkward shapes, meshes and placements for the property tests."""

from hypothesis import strategies as st

from collectives import Partial, Replicate, Shard, split_sizes

shapes = st.lists(st.sampled_from([0, 1, 2, 3, 5, 7, 8, 11]), max_size=3).map(tuple)
mesh_shapes = st.lists(st.sampled_from([2, 3, 1]), min_size=1, max_size=3).map(tuple)


@st.composite
def _shares(draw, length, parts):
    cuts = sorted(draw(st.lists(st.integers(0, length), min_size=parts - 1, max_size=parts - 1)))
    return [stop - start for start, stop in zip([0, *cuts], [*cuts, length])]


@st.composite
def placements(draw, shape, mesh_shape, partial=True):
    """Half of the Shards have explicit sizes."""
    blocks, drawn = [[length] for length in shape], []
    for parts in mesh_shape:
        choice = draw(st.sampled_from([*range(len(shape)), Replicate(), *[Partial()] * partial]))
        if isinstance(choice, int):
            explicit = draw(st.booleans())
            split = (lambda *args: draw(_shares(*args))) if explicit else split_sizes
            blocks[choice] = [size for block in blocks[choice] for size in split(block, parts)]
            choice = Shard(choice, blocks[choice] if explicit else None)
        drawn.append(choice)
    return drawn
