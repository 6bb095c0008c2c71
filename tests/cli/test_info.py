import json
import subprocess
import sys
from pathlib import Path

import jax
import pytest
import torch

import collectives
from collectives import hookimpl
from collectives.engines.host import program
from tests.support.accelerator import Accelerator


def by_name(entries):
    return {entry["name"]: entry for entry in entries}


def test_the_json_has_every_part(cli):
    facts = json.loads(cli("info --json").out)
    backends = by_name(facts["backends"])
    assert backends["torch"]["version"] == torch.__version__
    assert backends["jax"]["version"] == jax.__version__
    assert "jax:cpu:3" in backends["jax"]["devices"]
    assert {"nccl", "lax", "host", "device"} <= set(by_name(facts["engines"]))
    assert {"threads", "shm", "gloo"} <= set(facts["transports"])
    assert by_name(facts["plugins"])["numpy"]["status"] == "loaded"
    kernel = program.kernel
    assert facts["kernel"] == {"instruction_set": kernel.variant(), "threads": kernel.threads()}


def test_the_text_says_why_a_plugin_or_its_devices_failed(cli):
    class Broken:
        collectives_framework = hookimpl(lambda self: "not_imported")
        collectives_backends = hookimpl(lambda self: 1 / 0)

    class Unplugged(Accelerator):
        def devices(self):
            raise OSError("no driver")

    collectives.register(Broken(), "broken")
    try:
        with Unplugged():
            status, out, _ = cli("info")
    finally:
        collectives.unregister("broken")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0
    assert "broken failed ZeroDivisionError: division by zero" in lines
    assert "sim - OSError: no driver" in lines
    assert f"kernel: {program.kernel.variant()}, up to {program.kernel.threads()} threads" in lines


def test_a_missing_kernel_is_said(cli, monkeypatch):
    monkeypatch.setattr(program, "kernel", None)
    assert "kernel: not compiled" in cli("").out


def test_the_module_runs_info_where_the_frameworks_are_missing(tmp_path):
    for name in "torch", "jax", "mlx":
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError('gone', name={name!r})")
    command = [sys.executable, "-m", "collectives", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    facts = json.loads(done.stdout)
    assert by_name(facts["plugins"])["torch"]["status"] == "not installed"
    assert set(by_name(facts["backends"])) == {"numpy", "array_api"}


def test_the_script_is_installed():
    script = Path(sys.executable).with_name("collectives")
    printed = subprocess.check_output([script, "--version"], text=True, timeout=60)
    assert printed.strip() == collectives.__version__


def test_an_unknown_command_is_a_usage_error(cli):
    with pytest.raises(SystemExit, match="2"):
        cli("frobnicate")
