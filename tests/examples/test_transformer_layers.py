from functools import partial

import pytest

import collectives
from examples import transformer_layers as example

PAIR, FOUR = (0, 1), (0, 1, 2, 3)
FUSED = ("all_reduce", "norm", PAIR)


def regroup(producer, consumer):
    return [("reduce_scatter", "value", producer), ("all_gather", "value", consumer)]


# The collectives before the experts and after them, each with the group of rank 0.
EXPECTED = {
    (2, 4): (
        [*regroup(PAIR, FOUR), *regroup(FOUR, PAIR), ("all_gather", "residual", PAIR), FUSED],
        [FUSED],
    ),
    (4, 2): (
        [*regroup(FOUR, PAIR), *regroup(PAIR, FOUR), *regroup(FOUR, PAIR)],
        regroup(PAIR, FOUR),
    ),
    (2, 2): ([FUSED] * 3, [FUSED]),
}


def traced(steps):
    return ["all_reduce_rms_norm" if step == FUSED else step[0] for step in steps]


@pytest.mark.parametrize(("attention_tp", "dense_tp"), example.LAYOUTS)
def test_it_matches_the_unsharded_model_with_just_these_collectives(attention_tp, dense_tp):
    job = partial(example.run_rank, attention_tp=attention_tp, dense_tp=dense_tp)
    before, after = EXPECTED[attention_tp, dense_tp]
    for schedule, batches in collectives.launch(job, example.RANKS, timeout=100):
        steps = [(x.operation, x.subject, x.groups[0]) for x in schedule.steps if x.groups]
        assert steps == before + after
        assert len(batches) == 2
        for error, calls in batches:
            assert error < 1e-4
            operations = [call.operation for call in calls]
            assert operations == [*traced(before), "all_to_all", "all_to_all", *traced(after)]


def test_the_script(monkeypatch, capsys):
    monkeypatch.setattr(example, "LAYOUTS", example.LAYOUTS[-1:])
    example.main()
    output = capsys.readouterr().out
    assert output.count("all_reduce + norm") == 4
    assert output.count("of the unsharded model") == 2
