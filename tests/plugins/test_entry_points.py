"""Plugins that arrive as installed packages, each time in a new interpreter."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

PRELUDE = """
import sys, numpy as np, collectives
from collectives import dispatch, hookimpl
from tests.plugins.boxes import Box, BoxBackend

def error_of(function, *arguments):
    try:
        function(*arguments)
    except collectives.CollectiveError as error:
        return str(error)
"""
HOOK = """
@hookimpl
def collectives_backends():
    return [BoxBackend()]
"""


@pytest.fixture
def run(tmp_path):
    def run_with_installed(script, **modules):
        """Each keyword is a module, and an entry point of the same name. Gives what was printed."""
        metadata = tmp_path / "strangers-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Name: strangers\nVersion: 1\n")
        entries = "".join(f"{name} = {name}\n" for name in modules)
        (metadata / "entry_points.txt").write_text(f"[collectives]\n{entries}")
        for name, source in modules.items():
            (tmp_path / f"{name}.py").write_text(PRELUDE + dedent(source))
        done = subprocess.run(
            [sys.executable, "-c", PRELUDE + dedent(script)],
            env=os.environ | {"PYTHONPATH": str(tmp_path)},
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines(), done.stderr

    return run_with_installed


def test_a_failure_costs_that_plugin_alone_and_shows_where_it_matters(run):
    (total, by_type, by_name), log = run(
        """
        print(dispatch.all_reduce([Box([1]), np.array([2])])[1])
        print(error_of(dispatch.all_reduce, [object()]))
        print(error_of(collectives.to_device, np.ones(1), "abacus"))
        """,
        abacus="raise OSError('libbeads.so is missing')",
        aborts="sys.exit('no licence')",
        boxes=HOOK,
    )
    assert total == "[3]"
    for text in by_type, by_name, log:
        assert text.count("'abacus' failed to load: OSError: libbeads.so is missing") == 1
        assert "'aborts' failed to load: SystemExit: no licence" in text


def test_no_framework_is_imported_until_it_is_named(run):
    lines, log = run(
        """
        dispatch.all_reduce([np.ones(1)])
        print([name for name in ("torch", "jax", "mlx.core", "colorsys") if name in sys.modules])
        print(type(collectives.to_device(np.ones(1), "box")).__name__, "colorsys" in sys.modules)
        """,
        box="""
        @hookimpl
        def collectives_framework():
            return "colorsys"

        @hookimpl
        def collectives_backends():
            import colorsys
            return [BoxBackend()]
        """,
    )
    assert (lines, log) == (["[]", "Box True"], "")


def test_a_framework_that_is_not_installed_is_no_fault_until_it_is_named(run):
    (error,), log = run(
        'print(error_of(collectives.to_device, np.ones(1), "ghost"))',
        ghost="""
        @hookimpl
        def collectives_framework():
            return "ghostlib.core"

        @hookimpl
        def collectives_backends():
            import ghostlib.core
        """,
    )
    assert "'ghost' failed to load: ModuleNotFoundError: No module named 'ghostlib'" in error
    assert log == ""


def test_the_first_to_load_keeps_a_name_and_the_other_can_take_over(run):
    lines, log = run(
        """
        print(collectives.device_of(Box(1)))
        collectives.unregister("boxes_a")
        print(error_of(collectives.device_of, Box(1)) is not None)
        collectives.register(sys.modules["boxes_b"])
        print(collectives.device_of(Box(1)))
        """,
        boxes_b=HOOK,
        boxes_a=HOOK,
    )
    assert lines == ["box", "True", "box"]
    assert "'boxes_b' failed to load: PluginError: 'boxes_a' already has 'box'" in log


@pytest.mark.parametrize("first", ["import boxes", ""])
def test_a_plugin_may_call_the_library_while_it_loads(run, first):
    lines, log = run(
        f"{first}\nprint(dispatch.all_reduce([Box([1]), np.array([2])])[1])",
        boxes="""
        dispatch.all_reduce([np.ones(1)])

        @hookimpl
        def collectives_backends():
            dispatch.all_gather([np.ones(1)])
            return [BoxBackend()]
        """,
    )
    assert (lines, log) == (["[3]"], "")


def test_a_thread_may_import_a_plugin_while_another_discovers_it(run):
    lines, log = run(
        """
        import threading
        importing = threading.Event()
        thread = threading.Thread(target=__import__, args=["boxes"])
        thread.start()
        importing.wait()
        dispatch.all_reduce([np.ones(1)])
        thread.join()
        print(collectives.device_of(Box(1)))
        """,
        boxes="import __main__, time\n__main__.importing.set()\ntime.sleep(0.3)\n"
        "dispatch.all_gather([np.ones(1)])\n" + HOOK,
    )
    assert (lines, log) == (["box"], "")
