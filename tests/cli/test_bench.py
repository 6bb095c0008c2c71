import importlib.util
import json
from pathlib import Path

import pytest

from collectives.cli import bench, measure
from collectives.cli.timing import Timing
from collectives.core.operations import OPERATIONS
from tests.cli.test_check import offered
from tests.plugins.boxes import Stacker, variant
from tests.support.accelerator import Accelerator

VERSION_1 = Path(__file__).with_name("bench_version_1.json")
SIM = "sim:chip:0,sim:chip:1,sim:chip:2,sim:chip:3"


@pytest.fixture
def untimed(monkeypatch):
    """Each contender runs twice and is said to take a microsecond."""

    def race(contenders, seconds, rounds):
        for run in [*contenders.values()] * 2:
            run()
        return dict.fromkeys(contenders, Timing(first=0.5, median=1e-6, spread=0.0, samples=2))

    monkeypatch.setattr(measure, "race", race)


@pytest.fixture
def rows_of(cli, tmp_path):
    def run(line, status=0):
        done = cli(f"bench {line} --json", tmp_path / "rows.json")
        assert done.status == status, done.err
        return json.loads((tmp_path / "rows.json").read_text())["rows"], done.out

    return run


def ways(rows):
    return [(row["route"], row["engine"], row["both_routes"]) for row in rows]


def test_a_real_run_compares_the_routes_and_can_be_read_back(cli, tmp_path):
    stored, picture = tmp_path / "run.json", tmp_path / "run.svg"
    line = "bench --devices jax:cpu:0,jax:cpu:1 --operations all_reduce --sizes 1K --seconds 0"
    ran = cli(line, "--json", stored)
    rows = json.loads(stored.read_text())["rows"]
    assert ways(rows) == [("native", "lax", False), ("emulated", "host", False)]
    assert ran.out.splitlines()[2].split()[:5] == ["size", "count", "type", "op", "time"]
    assert "two ways" not in ran.out
    assert cli("bench --read", stored, "--plot", picture) == ran
    assert "native: lax, float32" in picture.read_text()


def test_sizes_and_bandwidths_follow_nccl_tests(rows_of, untimed):
    rows, _ = rows_of("--devices numpy,numpy,numpy,numpy --operations all --sizes 4K")
    assert [row["operation"] for row in rows] == list(OPERATIONS)
    assert {(row["size"], row["wrong"], row["first_time"]) for row in rows} == {(4096, 0, 0.5)}
    assert [row["algbw"] for row in rows] == pytest.approx([4.096e9] * 9)
    factors = {row["operation"]: round(row["busbw"] / row["algbw"], 6) for row in rows}
    assert factors == dict.fromkeys(OPERATIONS, 0.75) | {
        "all_reduce": 1.5,
        "reduce": 1,
        "broadcast": 1,
    }
    whole = {row["operation"] for row in rows if row["count"] == 1024}
    assert whole == {"all_reduce", "reduce", "broadcast", "shift"}


def test_it_says_where_both_routes_are_one_engine(rows_of, untimed):
    rows, out = rows_of("--devices numpy,numpy numpy,torch --operations shift --sizes 1K")
    assert ways(rows) == [("native", "host", True), ("emulated", "host", False)]
    assert out.count("(the same on both routes)") == 1
    assert "No call had two ways to run" in out


def test_it_waits_for_every_result_and_compares_two_levels(rows_of, untimed):
    with Accelerator() as sim:
        waited = []
        sim.synchronize = waited.append
        rows, _ = rows_of(f"--devices {SIM},numpy --operations all_reduce --sizes 64 --dtypes bf16")
    assert ways(rows) == [("emulated", "device+host", False), ("emulated", "host", False)]
    assert waited == sim.devices() * 7  # the members, then three calls of each contender


def test_chosen_engines_are_timed_and_those_that_decline_say_why(rows_of, untimed):
    line = (
        "--devices torch,torch --engines device nccl --operations all_reduce --sizes 8 16 --op max"
    )
    rows, out = rows_of(line)
    assert [(row["engine"], row["op"]) for row in rows] == [("device", "max"), ("host", "max")] * 2
    assert out.count("nccl declined: not all members are on CUDA devices") == 1


def test_a_dtype_that_one_list_refuses_does_not_end_the_run(rows_of, untimed):
    rows, out = rows_of("--devices jax,jax numpy --dtypes f64 --operations shift --sizes 8")
    assert [row["devices"] for row in rows] == [["numpy"]]
    assert "jax_enable_x64" in out


@pytest.mark.parametrize("operation", ["all_gather", "all_reduce"])
@pytest.mark.parametrize("when", [1, 3], ids=["first call", "last call"])
def test_a_wrong_result_fails_the_run(rows_of, untimed, when, operation):
    def run(self, leaf, tensors):
        results = Stacker.run(self, leaf, tensors)
        results[1][-1] += self.runs == when
        return results

    with offered(variant(Stacker, run=run)):
        rows, out = rows_of(
            f"--devices numpy,numpy --operations {operation} --op max --sizes 1M", 1
        )
    assert [(row["engine"], row["wrong"]) for row in rows] == [("stacker", 1), ("host", 0)]
    assert "FAILED: 1 of 2 rows" in out


def test_the_default_lists_prefer_accelerators_and_end_in_a_mixed_one():
    with Accelerator():
        *single, mixed = (",".join(map(str, each)) for each in bench._default_lists())
    assert {SIM, "numpy,numpy,numpy,numpy"} <= set(single)
    assert {"sim:chip:0", "numpy"} <= set(mixed.split(","))


def test_a_native_row_has_its_speedup_over_the_emulated_one(cli, tmp_path):
    document = json.loads(VERSION_1.read_text())
    (native,) = document["rows"]
    document["rows"] += [native | {"route": "emulated", "time": 0.0025}, native | {"size": 8}]
    (path := tmp_path / "both.json").write_text(json.dumps(document))
    rows = [line.split() for line in cli("bench --read", path)[1].splitlines() if "lax" in line]
    assert [row[-3:-1] for row in rows] == [["2.50x", "native"], ["-", "emulated"], ["-", "native"]]


def test_version_1_always_opens(cli):
    status, out, _ = cli("bench --read", VERSION_1)
    assert status == 0
    row = "1000000 250000 float32 sum 1000.0 5% 1.000 1.000 0 50000 - native lax"
    assert row in " ".join(out.split())


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"version": 1', '"version": 2', "is of version 2, and this release reads up to 1"),
        ("collectives-bench", "other", "its format is 'other'"),
        ('"time"', '"when"', "it has no 'time'"),
        ("0.001", '"soon"', "is not from 'collectives bench --json'"),
        ("]\n}", "", "is not from 'collectives bench --json'"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(cli, tmp_path, old, new, said):
    path = tmp_path / "spoilt.json"
    path.write_text(VERSION_1.read_text().replace(old, new))
    status, _, err = cli("bench --read", path)
    assert status == 2
    assert str(path) in err and said in err


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--sizes 0", "the size '0'"),
        ("--sizes 3X", "the size '3X'"),
        ("--devices numpy --sizes 999999999G", "no results"),
        ("--dtypes float7", "float7"),
        ("--op median", "median"),
        ("--devices cuda:0", "ambiguous"),
        ("--devices numpy --engines warp", "no engine 'warp'"),
        ("--devices numpy --dtypes bool --operations reduce", "no results"),
        ("--seconds nan", "--seconds"),
        ("--json no/such/folder.json", "cannot write"),
        ("--plot run.txt", "must end in"),
        ("--read no-such-file.json", "no-such-file.json"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_timed(cli, monkeypatch, line, said):
    monkeypatch.delattr(measure, "race")
    status, _, err = cli(f"bench {line}")
    assert status == 2
    assert said in err


def test_a_plot_without_matplotlib_names_the_extra(cli, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "collectives-dispatch[plot]" in cli("bench --plot run.png").err
