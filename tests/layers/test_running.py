"""Schedules on ranks, against slices of the whole array."""

import numpy as np
import pytest
import torch

import collectives
from collectives import ArgumentError, Mesh, MismatchError, UnsupportedError
from collectives.layers import Junction, ParallelMapping, Place, Schedule, Stage, rms_norm
from tests.support.members import dtype_of, member, values


@pytest.mark.parametrize("device", ["numpy", "torch:cpu"])
def test_every_rank_recovers_its_rows(run_ranks, device):
    tokens, shares = [0, 200, 0, 1], [0, 0, 100, 100, 0, 0, 1, 0]
    whole = np.random.default_rng(0).standard_normal((201, 256)).astype(dtype_of("bfloat16"))
    parts = np.split(whole, np.cumsum(shares)[:-1])

    def job(world):
        mapping = ParallelMapping(world, attention={"tp": 2, "cp": 1}, dense={"tp": 4})
        stages = [
            mapping.stage("attention", lambda x: x / 2),
            mapping.stage("dense", lambda x: x / 4),
        ]
        schedule = Schedule(stages, takes=mapping.place("attention", over=()))
        assert len(whole[schedule.takes.rows(tokens)]) == shares[world.rank]
        return schedule(member(parts[world.rank], device), counts=tokens)[0]

    run = run_ranks(job, 8)
    assert run.operations == ["all_gather", "reduce_scatter"] * 2
    for result, part in zip(run.results, parts):
        np.testing.assert_array_equal(values(result), part, strict=True)


def blocks(world, sizes, weights, scale):
    """A residual network of linear maps, the k-th split over groups of `sizes[k]` ranks."""
    stages = []
    for size, weight in zip(sizes, weights):
        mapping = ParallelMapping(world, dense={"tp": size})
        own = slice(world.rank % size, None, size)
        stages += [
            rms_norm(scale),
            mapping.stage("dense", lambda x, o=own, w=weight: x[:, o] @ w[o]),
        ]
    return [*stages, rms_norm(scale)]


def unsharded(x, weights, scale):
    for weight in weights:
        x = x + torch.rms_norm(x, [7], scale, 1e-6) @ weight
    return torch.rms_norm(x, [7], scale, 1e-6), x


def parameters(layers, rows):
    generator = torch.Generator().manual_seed(0)
    shapes = [(rows, 7), (layers, 7, 7), (7,)]
    return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]


SIZES = [2, 3, 3, 6, 1, 1, 2, 2, 6, 6]


@pytest.mark.parametrize("told", [True, False], ids=["counts", "no counts"])
def test_one_schedule_serves_any_counts(run_ranks, told):
    x, weights, scale = parameters(len(SIZES), 12)
    expected = unsharded(x, weights, scale)

    def job(world):
        schedule = Schedule(blocks(world, SIZES, weights, scale))
        for counts in ([4, 4, 4], [0, 1, 0], [0, 0, 0], np.array([7, 0, 2])):
            got = schedule(x[schedule.takes.rows(counts)], counts=counts if told else None)
            places = schedule.gives, schedule.final_residual
            for tensor, whole, place in zip(got, expected, places):
                torch.testing.assert_close(tensor, whole[place.rows(counts)])
        return [step for step in schedule.steps if step.groups]

    run = run_ranks(job, 6)
    fused = {"norm": "all_reduce_rms_norm"}
    calls = [fused.get(step.subject, step.operation) for step in run.results[0]]
    assert run.operations == (calls if told else ["all_gather", *calls]) * 4


def test_counts_are_not_asked_for_where_rows_stay(run_ranks):
    x, weights, scale = parameters(2, 5)

    def job(world):
        schedule = Schedule(blocks(world, [2, 2], weights, scale))
        return schedule(x[schedule.takes.rows([0, 2, 3])])[0]

    run = run_ranks(job, 6)
    assert run.operations == ["all_reduce_rms_norm"] * 2
    torch.testing.assert_close(torch.cat(run.results[1::2]), unsharded(x, weights, scale)[0])


@pytest.mark.parametrize("cut", [2, 4])
def test_a_schedule_goes_on_where_another_stopped(run_ranks, cut):
    x, weights, scale = parameters(3, 9)

    def job(world):
        stages, counts = blocks(world, [2, 2, 4], weights, scale), [6, 3]
        first = Schedule(stages[:cut], gives=stages[cut - 1].gives)
        second = Schedule(stages[cut:], takes=first.gives, residual=first.final_residual)
        term, residual = first(x[first.takes.rows(counts)], counts=counts)
        return second(term, counts=counts, residual=residual)[0]

    results = run_ranks(job, 4).results
    torch.testing.assert_close(torch.cat(results[::2]), unsharded(x, weights, scale)[0])


def test_gradients_are_the_unsharded_models(run_ranks):
    leaves = x, weights, scale = [each.requires_grad_() for each in parameters(len(SIZES), 5)]
    counts = [0, 0, 3, 0, 1, 1]

    def job(world):
        shares = Place(Mesh(6, group=world), "S[0]")
        schedule = Schedule(blocks(world, SIZES, weights, scale), takes=shares)
        y, _ = schedule(x[shares.rows(counts)], counts=counts)
        return world.all_reduce(torch.autograd.grad(y.sin().sum(), leaves))

    expected = torch.autograd.grad(unsharded(*leaves)[0].sin().sum(), leaves)
    torch.testing.assert_close(run_ranks(job, 6).results[0], expected)


def test_a_replicated_output_counts_once_for_each_rank_that_holds_it(run_ranks):
    leaves = x, weights, scale = [each.requires_grad_() for each in parameters(2, 5)]

    def job(world):
        y, _ = Schedule(blocks(world, [2, 2], weights, scale))(x)
        return world.all_reduce(torch.autograd.grad(y.sin().sum() / world.size, leaves))

    expected = torch.autograd.grad(unsharded(*leaves)[0].sin().sum(), leaves)
    torch.testing.assert_close(run_ranks(job, 2).results[0], expected)


def test_stages_get_the_calls_arguments_on_a_mesh_of_some_ranks(run_ranks):
    def job(world):
        mesh = Mesh(2, group=world, ranks=[2, 0])
        stage = Stage(np.multiply, Place(mesh, "S[0]"))
        schedule = Schedule([stage], gives=Place(mesh, "R"))
        assert schedule.steps[1].groups == ((2, 0),)
        if world.rank == 1:
            with pytest.raises(ArgumentError, match="this is no rank of"):
                schedule(np.ones(1))
            return None
        return schedule(np.array([world.rank + 1]), 10)[0].tolist()

    assert run_ranks(job, 3).results == [[30, 10], None, [30, 10]]


def misuse(stages=(), takes="R", gives=None):
    def make(world):
        def place(text):
            return text and Place(Mesh(2, group=world), text)

        built = [
            each if isinstance(each, Junction) else Stage(each, place(takes)) for each in stages
        ]
        return Schedule(built, takes=place(takes), gives=place(gives))

    return make


X = np.ones((4, 2))
FAULTS = [
    (
        misuse(),
        X,
        [1, 2],
        MismatchError,
        r"the input has 4 rows at position \d, which should hold 3",
    ),
    (misuse(), [1.0], [1], UnsupportedError, "the input must be a tensor of rows, but is a list"),
    (misuse([np.transpose]), X, [4], MismatchError, "the result of 'transpose' has 2 rows"),
    (misuse([np.sum]), X, [4], UnsupportedError, r"step 0 \(sum\): .* has no dims"),
    (misuse([Junction(lambda x, r: x)]), X, [4], UnsupportedError, "must return a tuple"),
    (misuse([Junction(lambda x, r: (x, x, x))]), X, [4], UnsupportedError, "a tuple of 3"),
    (misuse([Junction(lambda x, r: (x, r))]), X, [4], UnsupportedError, "the residual from"),
    (misuse([Junction(lambda x, r: (x[:1], x))]), X, [4], MismatchError, "value from .* 1 rows"),
    (misuse([rms_norm(np.ones(3))]), X, [4], MismatchError, r"step 0 \(norm\): .*the scale is"),
    (misuse(takes="R", gives="S[1]"), X[:, 0], [4], collectives.OutOfRangeError, "dim 1"),
    (misuse(takes="P", gives="S[1]"), X[:, 0], [4], collectives.OutOfRangeError, "dim 1"),
]


@pytest.mark.parametrize(("make", "x", "counts", "error", "message"), FAULTS)
def test_bad_calls(run_ranks, make, x, counts, error, message):
    with pytest.raises(error, match=message):
        run_ranks(lambda world: make(world)(x, counts=counts), 2)


@pytest.mark.parametrize(("takes", "gives"), [("P", "S[0]"), ("S[0]", "R")])
def test_ranks_whose_counts_differ_get_an_error(run_ranks, takes, gives):
    def job(world):
        schedule, counts = misuse((), takes, gives)(world), [[1, 3], [3, 1]][world.rank]
        with pytest.raises(MismatchError, match="step 0"):
            schedule(X[schedule.takes.rows(counts)], counts=counts)

    run_ranks(job, 2)


def test_replicas_of_different_lengths_get_an_error(run_ranks):
    def job(world):
        with pytest.raises(MismatchError, match="4 rows at position 0 and 3 at position 1"):
            misuse(gives="S[0]")(world)(X[world.rank :])

    run_ranks(job, 2)


def test_one_ranks_bad_input_is_an_error_on_all_that_wait_for_its_count(run_ranks):
    def job(world):
        with pytest.raises(UnsupportedError, match="must be a tensor of rows"):
            misuse(takes="S[0]", gives="R")(world)(None if world.rank else X)
        return world.all_reduce(1)

    assert run_ranks(job, 2).results == [2, 2]


def test_a_residual_must_be_declared_and_passed(run_ranks):
    def job(world):
        whole = Place(Mesh(1, group=world), "R")
        for declared, passed in [(None, X), (whole, None)]:
            with pytest.raises(ArgumentError, match="compiled with residual="):
                Schedule([], takes=whole, residual=declared)(X, residual=passed)
        with pytest.raises(MismatchError, match="the residual has 1 rows"):
            Schedule([], takes=whole, residual=whole)(X, residual=X[:1])

    run_ranks(job, 1)


def test_meshes_of_different_groups_are_not_joined(run_ranks):
    def job(world):
        ours, theirs = (Place(Mesh(2, group=group), "R") for group in (world, world.split(0)))
        with pytest.raises(MismatchError, match="of one group"):
            Schedule([Stage(abs, ours), Stage(abs, theirs)])

    run_ranks(job, 2)
