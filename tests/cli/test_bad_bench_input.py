"""A bad size or file gives a message, never a traceback."""

import json
from pathlib import Path

import pytest

STORED = json.loads((Path(__file__).parent / "bench_version_1.json").read_text())
QUICK = "bench --devices numpy,numpy --operations all_reduce --seconds 0"


@pytest.mark.parametrize(
    "size", ["9" * 14 + "G", "9" * 5000, str(1 << 63), "1.5M", "²", ""], ids=len
)
def test_a_bad_size(cli, size):
    done = cli(QUICK, "--sizes", size)
    assert (done.status, done.err.startswith("collectives bench: the size")) == (2, True)


def test_a_size_that_does_not_fit_is_left_out(cli):
    done = cli(QUICK, "--sizes", 1 << 59, "1K")
    assert (done.status, "not enough memory" in done.out) == (0, True)


def test_too_many_seconds(cli):
    assert "the limit is" in cli(QUICK, "--seconds", "1e308").err


@pytest.mark.parametrize(
    "content",
    [b"", b"[" * 100_000, b"\xff\x00\xfe", b"[]", b"null", b" " * (1 << 26) + b"1"],
    ids=len,
)
def test_a_file_of_something_else(cli, tmp_path, content):
    (path := tmp_path / "run.json").write_bytes(content)
    done = cli("bench --read", path)
    assert (done.status, str(path) in done.err) == (2, True)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("wrong", "0"), ("size", "1K"), ("size", -1), ("time", 10**400), ("algbw", float("nan"))],
        *[("devices", "numpy"), ("dtype", None), ("route", 1), ("engine", "\ud800")],
    ],
    ids=lambda value: ascii(value)[:10],
)
def test_a_damaged_row_is_named(cli, tmp_path, field, value):
    rows = [STORED["rows"][0] | {field: value}]
    (path := tmp_path / "run.json").write_text(json.dumps(STORED | {"rows": rows}))
    done = cli("bench --read", path)
    assert (done.status, f"a row's {field} is" in done.err) == (2, True)


def test_a_module_that_fails_to_import(cli, tmp_path, monkeypatch):
    (tmp_path / "unfinished.py").write_text("def f(:")
    monkeypatch.syspath_prepend(tmp_path)
    assert "cannot import 'unfinished'" in cli("bench --import unfinished").err
