import contextlib
import sys

import pytest

import collectives
from tests.plugins.boxes import Box, BoxBackend, Offer, Stacker, variant


@contextlib.contextmanager
def offered(*parts):
    collectives.register(Offer(*parts), "offer")
    try:
        yield
    finally:
        collectives.unregister("offer")


def test_a_backend_that_conforms(cli):
    status, out, _ = cli("check mlx -k round_trip")
    assert status == 0
    assert "skipped 1: mlx refuses complex128" in out
    assert out.endswith("mlx: 14 passed, 0 failed, 3 skipped\n")


def test_a_backend_that_does_not(cli):
    with offered(variant(BoxBackend, from_host=lambda self, array, device: Box(array + 1))):
        status, out, _ = cli("check box -k describe")
    assert status == 1
    assert out.startswith("FAILED  backend/describe: ConformanceError: from_host's tensor has 6")


@pytest.mark.parametrize("line", ["stacker", "offer", "numpy --engine stacker"])
def test_an_engine_runs_alone(cli, line):
    with offered(engine := Stacker()):
        status, out, _ = cli(f"check {line} -k moves -v")
    assert (status, engine.runs) == (0, 1)
    assert "PASSED  members/moves[float32]\n" in out
    assert "skipped 16: declined: it only likes float32" in out
    assert out.endswith("stacker on numpy: 1 passed, 0 failed, 16 skipped\n")


def test_an_engine_that_declines_everything_has_not_passed(cli):
    status, out, _ = cli("check torch:cpu --engine nccl")
    assert status == 1
    assert "Nothing was verified" in out


def test_a_call_that_needs_no_engine_verifies_none(cli):
    status, out, _ = cli("check numpy --engine lax -k alone/shift")
    assert status == 1
    assert "Nothing was verified" in out


def test_the_librarys_own_engines_have_names_too(cli):
    status, out, _ = cli("check device -k alone/all_reduce")
    assert status == 0
    assert "device on torch:cpu: 1 passed" in out


def test_a_list_of_devices(cli):
    assert cli("check torch:cpu,jax:cpu:1,numpy -k members/shift")[:2] == (
        0,
        "not checked: gradients, tracing and transports. A result that drops its gradient passes.\n"
        "torch:cpu,jax:cpu:1,numpy: 1 passed, 0 failed, 0 skipped\n",
    )


def test_an_array_library_with_no_plugin(cli):
    assert cli("check array_api:array_api_strict --import array_api_strict -k shift").status == 0


def test_progress_shows_on_a_terminal_only(cli, monkeypatch):
    assert cli("check numpy -k members/shift").err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert cli("check numpy -k members/shift").err.startswith("[1/1] members/shift\r")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("tensorflow", "names no backend. The backends are"),
        ("jax --engine warp", "no engine 'warp' is loaded"),
        ("numpy -k nonsense", "no check has 'nonsense'"),
        ("numpy --import not_there", "cannot import 'not_there'"),
    ],
)
def test_bad_arguments(cli, line, said):
    status, _, err = cli(f"check {line}")
    assert status == 2
    assert said in err
