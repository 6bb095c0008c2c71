"""The exact steps of schedules, with no ranks and no data."""

import pickle

import pytest

from collectives import ArgumentError, Mesh, MismatchError, UnsupportedError
from collectives.layers import Junction, ParallelMapping, Place, Schedule, Stage, rms_norm

NORM = rms_norm(None)
PLAIN_NORM = Junction(NORM.fn, name="norm")


def steps(schedule):
    """Each step, with the group of rank 0."""
    return [f"{step} {step.groups[0]}" if step.groups else str(step) for step in schedule.steps]


def layer(attention, dense, norm=NORM, world=8, **places):
    mapping = ParallelMapping(world, attention={"tp": attention, "cp": 1}, dense={"tp": dense})
    stages = [mapping.stage(name, abs) for name in ("attention", "dense")]
    return Schedule([norm, stages[0], norm, stages[1], norm], **places)


def test_the_same_groups_all_reduce_inside_the_norm():
    assert steps(layer(2, 2)) == [
        *("norm", "attention", "all_reduce + norm (0, 1)"),
        *("dense", "all_reduce + norm (0, 1)"),
    ]


def test_a_norm_that_cannot_absorb_the_sum_follows_it():
    assert steps(layer(2, 2, PLAIN_NORM))[1:4] == ["attention", "all_reduce value (0, 1)", "norm"]


@pytest.mark.parametrize(("attention", "dense", "world"), [(2, 4, 8), (4, 2, 8), (2, 3, 6)])
def test_other_groups_scatter_on_the_producers_and_gather_on_the_consumers(attention, dense, world):
    first, second = tuple(range(attention)), tuple(range(dense))
    assert steps(layer(attention, dense, world=world)) == [
        *("norm", "attention", "slice residual", f"reduce_scatter value {first}"),
        *("norm", f"all_gather value {second}", "dense", f"reduce_scatter value {second}"),
        *("norm", f"all_gather value {first}"),
    ]


def test_a_group_of_one_costs_nothing():
    assert steps(layer(1, 1)) == ["norm", "attention", "norm", "dense", "norm"]
    assert steps(layer(1, 1, world=1)) == ["norm", "attention", "norm", "dense", "norm"]
    assert steps(layer(1, 2)) == [
        *("norm", "attention", "norm", "all_gather value (0, 1)"),
        *("dense", "reduce_scatter value (0, 1)", "norm"),
    ]


def test_a_scattered_residual_is_gathered_once_for_an_all_reduce():
    mesh = Mesh((4, 2))
    stage = Stage(abs, Place(mesh, "S[0], R"), Place(mesh, "S[0], P"))
    schedule = Schedule([stage, NORM, stage, NORM], residual=Place(Mesh(8), "S[0]"))
    assert steps(schedule) == [
        *("abs", "all_gather residual (0, 1)", "all_reduce + norm (0, 1)"),
        *("abs", "all_reduce + norm (0, 1)"),
    ]


def test_a_partial_waits_for_the_next_schedules_norm():
    mapping = ParallelMapping(4, attention={"tp": 2, "cp": 1}, dense={"tp": 2})
    pending = mapping.place("dense", partial=True)
    first = Schedule([NORM, mapping.stage("dense", abs)], gives=pending)
    stages = [NORM, mapping.stage("attention", abs)]
    second = Schedule(stages, takes=first.gives, residual=first.final_residual)
    assert steps(first) == ["norm", "dense"]
    assert steps(second) == ["all_reduce + norm (0, 1)", "attention", "all_reduce value (0, 1)"]


def test_groups_are_compared_by_their_members_and_not_by_their_axes():
    mapping = ParallelMapping(8, dense={"tp": 4}, moe={"tp": 2, "ep": 2})
    experts = mapping.stage("moe", abs, over=("tp", "ep"))
    assert steps(Schedule([mapping.stage("dense", abs), NORM, experts])) == [
        *("dense", "all_reduce + norm (0, 1, 2, 3)", "moe", "all_reduce value (0, 1, 2, 3)")
    ]


def test_context_parallel_ranks_keep_their_own_tokens():
    mapping = ParallelMapping(8, attention={"tp": 2, "cp": 2}, dense={"tp": 4})
    schedule = Schedule([mapping.stage("attention", abs), mapping.stage("dense", abs)])
    assert schedule.steps[1].groups == ((0, 1), (2, 3), (4, 5), (6, 7))
    assert schedule.steps[2].groups == ((0, 1, 2, 3), (4, 5, 6, 7))


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("S[0], S[1]", "S[0], S[1]", []),
        ("S[0], P", "S[0], P", []),
        ("S[0], S[1]", "S[0], R", ["all_gather"]),
        ("S[0], P", "S[0], S[1]", ["reduce_scatter"]),
        ("S[0], S[0]", "S[0], S[1]", ["all_to_all"]),
        ("R, R", "S[0], R", ["slice"]),
        ("R, S[0]", "R, R", ["all_gather"]),
        ("S[0], S[0]", "S[1], R", ["all_gather", "all_to_all"]),
        ("S[0], S[0]", "R, S[0]", ["all_gather", "slice"]),
        ("P[any], R", "R, R", ["all_reduce"]),
        ("P[xor], R", "S[0], R", ["reduce_scatter"]),
    ],
)
def test_other_placements(source, target, expected):
    mesh = Mesh((2, 2))
    schedule = Schedule([], takes=Place(mesh, source), gives=Place(mesh, target))
    assert [step.operation for step in schedule.steps] == expected


def test_rows_that_a_rank_has_are_not_sent_to_it():
    places = {"takes": Place(Mesh((2, 4)), "S[0], R"), "gives": Place(Mesh((4, 2)), "S[0], R")}
    assert steps(Schedule([], **places)) == ["slice value"]


def test_rows_that_a_rank_has_are_not_gathered_again():
    mesh = Mesh((2, 2))
    schedule = Schedule([], takes=Place(mesh, "S[0], R"), gives=Place(mesh, "R, R"))
    assert steps(schedule) == ["all_gather value (0, 2)"]


def test_only_a_sum_is_fused():
    schedule = Schedule([NORM], takes=Place(Mesh(2), "P[max]"))
    assert steps(schedule) == ["all_reduce value (0, 1)", "norm"]


def test_a_junction_gets_whole_rows():
    schedule = Schedule([NORM], takes=Place(Mesh(2), "S[1]"))
    assert steps(schedule) == ["all_to_all value (0, 1)", "norm", "all_to_all value (0, 1)"]


def test_printing():
    assert str(layer(2, 8)).splitlines()[:8] == [
        "   step                  groups           value        residual",
        "   input                                  S[0]×4, R×2",
        "0  norm                                   S[0]×4, R×2  S[0]×4, R×2",
        "1  attention                              S[0]×4, P×2  S[0]×4, R×2",
        "2  slice residual                         S[0]×4, P×2  S[0]×8",
        "3  reduce_scatter value  (0 1) (2 3) ...  S[0]×8       S[0]×8",
        "4  norm                                   S[0]×8       S[0]×8",
        "5  all_gather value      (0 1 .. 7)       R×8          S[0]×8",
    ]


def test_a_place_is_a_value():
    place = Place(Mesh((2, 2)), "s0 r")
    assert {place: 1}[pickle.loads(pickle.dumps(Place(Mesh((2, 2)), "S[0], R")))] == 1


@pytest.mark.parametrize(
    ("taken", "between", "message"),
    [
        (Place(Mesh((2, 2)), "S[0], P"), [], "No collective makes a Partial"),
        (Place(Mesh((2, 2)), "S[0], P"), [NORM], "whole rows for 'norm'"),
        (Place(Mesh(8), "S[0]"), [], "the same ranks"),
        (Place(Mesh(4, ranks=[1, 0, 2, 3]), "S[0]"), [], "in the same order"),
    ],
)
def test_stages_that_cannot_be_joined_are_both_named(taken, between, message):
    first = Stage(abs, Place(Mesh(4), "S[0]"), name="first")
    names = r"stage 0 \('first'\) cannot be joined to stage \d \('second'\)"
    with pytest.raises(MismatchError, match=f"{names}.*{message}"):
        Schedule([first, *between, Stage(abs, taken, name="second")])


WHOLE = Place(Mesh(2), "R")
FAULTS = [
    (lambda: Place(Mesh(2), "R, R"), ArgumentError, "2 placements"),
    (lambda: Place(Mesh(2), "S[-1]"), ArgumentError, "Count dims from 0"),
    (lambda: Place(Mesh(2), "S[0, sizes=(1, 2)]"), ArgumentError, "counts with each call"),
    (lambda: Place(Mesh(2, ["numpy"] * 2), "R"), ArgumentError, "launch"),
    (lambda: Place(Mesh(2, ranks=[0, 0]), "R"), ArgumentError, "a rank of its own"),
    (lambda: WHOLE.rows([1, 2, 3], 0), ArgumentError, "3 counts for 2 ranks"),
    (lambda: WHOLE.rows([1, 2], 2), ArgumentError, "position is 2"),
    (lambda: WHOLE.rows([1, -2], 0), ArgumentError, "negative"),
    (lambda: WHOLE.rows([1, 2.0], 0), UnsupportedError, "integer"),
    (lambda: Stage(abs, "R"), UnsupportedError, "takes must be a Place"),
    (lambda: Stage(None, WHOLE), UnsupportedError, "fn must be a function"),
    (lambda: Junction(abs, "name"), UnsupportedError, "fused must be a function"),
    (lambda: Schedule([abs]), UnsupportedError, "stage 0 is"),
    (lambda: Schedule([NORM]), ArgumentError, "Pass takes="),
    (lambda: Schedule([Stage(abs, WHOLE, Place(Mesh(3), "R"))]), MismatchError, "what it gives"),
    (lambda: Schedule([], takes=WHOLE, residual=Place(Mesh(3), "R")), MismatchError, "residual"),
    (lambda: Schedule([], takes=WHOLE)(None), ArgumentError, "printed but not run"),
]


@pytest.mark.parametrize(("make", "error", "message"), FAULTS)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()
