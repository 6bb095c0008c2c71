import numpy as np
import pytest

from collectives import ArgumentError, OutOfRangeError, UnsupportedError
from collectives.layers import ParallelMapping


@pytest.mark.parametrize(("layer", "middle"), [("attention", "cp"), ("moe", "ep")])
def test_coordinates_and_groups_on_three_axes(layer, middle):
    mapping = ParallelMapping(16, **{layer: {"tp": 2, middle: 2, "dp": 4}})
    assert mapping.coordinates(layer, 7) == {"tp": 1, middle: 1, "dp": 1}
    assert mapping.coordinates(layer, 14) == {"tp": 0, middle: 1, "dp": 3}
    assert mapping.ranks(layer, "tp", rank=7) == (6, 7)
    assert mapping.ranks(layer, middle, rank=7) == (5, 7)
    assert mapping.ranks(layer, "dp", rank=7) == (3, 7, 11, 15)
    assert mapping.ranks(layer, "tp", middle, rank=7) == (4, 5, 6, 7)


def test_dense_groups():
    mapping = ParallelMapping(8, dense={"tp": 4})
    assert mapping.ranks("dense", "tp", rank=5) == (4, 5, 6, 7)
    assert mapping.ranks("dense", "dp", rank=5) == (1, 5)


@pytest.mark.parametrize(
    ("world", "given", "sizes"),
    [
        (24, {"tp": 2, "dp": 4}, (2, 3, 4)),
        (24, {"tp": 2, "cp": None, "dp": 4}, (2, 3, 4)),
        (8, None, (8, 1, 1)),
        (8, {"dp": 2}, (4, 1, 2)),
        (8, {"tp": np.int64(2)}, (2, 4, 1)),
    ],
)
def test_the_first_size_left_out_takes_the_rest(world, given, sizes):
    assert ParallelMapping(world, attention=given).attention.shape == sizes[::-1]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"tp": 4, "dp": 4}, "tp 4 × dp 4 takes 16 ranks, but the world has 8"),
        ({"tp": 2, "dp": 2}, "takes 4 ranks"),
        ({"tp": 3}, "takes 3 ranks"),
        ({"tp": 16}, "takes 16 ranks"),
        ({"tp": 0}, "at least 1"),
        ({"ep": 2}, "no axis 'ep'"),
        ({"tp": 2.0}, "tp must be an integer"),
        ((2, 4), "must be a dict"),
    ],
)
def test_sizes_that_do_not_fit(sizes, message):
    with pytest.raises((ArgumentError, UnsupportedError), match=f"^dense: .*{message}"):
        ParallelMapping(8, dense=sizes)


def test_questions_without_an_answer():
    mapping = ParallelMapping(4)
    with pytest.raises(ArgumentError, match="say which rank"):
        mapping.coordinates("dense")
    with pytest.raises(ArgumentError, match="one of attention, dense, moe"):
        mapping.stage("mlp", abs)
    with pytest.raises(ArgumentError, match="no axis named 'ep'"):
        mapping.place("dense", "ep")
    with pytest.raises(UnsupportedError, match="over must be"):
        mapping.place("dense", None)
    with pytest.raises(UnsupportedError, match="a name such as 'tp', but is 0"):
        mapping.ranks("dense", 0, rank=0)
    with pytest.raises(OutOfRangeError):
        mapping.ranks("dense", "tp", rank=4)
    with pytest.raises(ArgumentError, match="has no group"):
        mapping.group("dense", "tp")
    with pytest.raises(ArgumentError, match="at least one rank"):
        ParallelMapping(0)


def test_it_prints_as_the_call_that_makes_it():
    mapping = ParallelMapping(8, attention={"tp": 2}, moe={"ep": 4})
    again = eval(repr(mapping))
    assert (again.attention, again.dense, again.moe) == (
        mapping.attention,
        mapping.dense,
        mapping.moe,
    )


def test_each_rank_gets_its_groups(run_ranks):
    def job(world):
        mapping = ParallelMapping(world, moe={"tp": 2, "ep": 2})
        groups = [mapping.group("moe", *axes) for axes in (["ep"], ["tp", "ep"], ["dp"])]
        return mapping.coordinates("moe"), [group.all_reduce(world.rank) for group in groups]

    assert run_ranks(job, 8).results[6] == ({"tp": 0, "ep": 1, "dp": 1}, [4 + 6, 22, 2 + 6])
