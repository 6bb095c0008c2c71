"""What the first release stored opens whole, and still works."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import collectives
from collectives import cli
from tests.stored import samples
from tests.stored.samples import WHOLE

FOLDER = Path(__file__).with_name("version_1")


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def test_the_text_of_specs():
    text = (FOLDER / "specs.txt").read_text()
    assert collectives.parse_specs(text) == samples.named_specs()
    assert collectives.format_specs(collectives.parse_specs(text)) + "\n" == text


def test_benchmark_results(capsys):
    assert cli.main(["bench", "--read", str(FOLDER / "bench.json")]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    results = json.loads((FOLDER / "bench.json").read_text())["rows"]
    assert results
    for result in results:
        shown = {str(result["size"]), f"{result['time'] * 1e6:.1f}", result["engine"]}
        assert any(shown <= set(row) for row in rows), result


def test_meshes_placements_specs_and_explanations():
    assert load("values") == samples.values()
    assert str(load("values")["explanation"]) == str(samples.values()["explanation"])


def test_sharded_tensors():
    for placements, tensor in load("tensors").items():
        assert tensor.spec == samples.spec(placements)
        assert [str(collectives.device_of(x)) for x in tensor.shards] == [*tensor.mesh.devices]
        np.testing.assert_array_equal(tensor.full(), WHOLE)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [("fresh", "S[0], S[1]", "S[1], S[0]"), ("used", "P, S[1]", "S[0], R")],
)
def test_plans(name, before, after):
    plan, anew = load("plans")[name], samples.plans()[name]
    assert (str(plan), plan.steps, plan.peak_bytes) == (str(anew), anew.steps, anew.peak_bytes)
    moved = plan(collectives.distribute(WHOLE, samples.mixed_mesh(), before))
    assert moved.spec == samples.spec(after)
    np.testing.assert_array_equal(moved.full(), WHOLE)


def test_the_plan_of_a_tree():
    def placed(placements):
        return collectives.distribute(WHOLE, samples.mixed_mesh(), placements)

    moved = load("plans")["tree"]({"w": placed("S[0], R"), "more": [placed("RR"), placed("PP")]})
    leaves = [moved["w"], *moved["more"]]
    assert [str(leaf.placements) for leaf in leaves] == ["R, S[1]", "R, R", "R, R"]
    for leaf in leaves:
        np.testing.assert_array_equal(leaf.full(), WHOLE)


def test_traces_and_dispatchers():
    (call,) = trace = load("trace")
    assert (call.operation, call.engine, call.bytes) == ("all_gather", "host", 240)
    assert "all_gather  native" in str(trace)
    assert repr(call).startswith("CallRecord(operation='all_gather'")
    assert load("dispatcher").explain("all_reduce", [WHOLE]).route == "emulated"
