"""Every example in the docstrings, the README and the manual runs."""

import doctest
import importlib
import inspect
import re
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import collectives
from tests.package.pages import FLAGS, run_blocks
from tests.support.scripts import run_python

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [
    ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    for root, pattern in [(ROOT, "collectives/**/*.py"), (ROOT / "backends", "**/*.py")]
    for path in sorted(root.glob(pattern))
    if ">>>" in path.read_text()
]


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    scope = {"collectives": collectives, "dispatch": collectives.dispatch}
    scope |= {"np": np, "torch": torch, "jax": jax, "jnp": jnp}
    failed, tried = doctest.testmod(importlib.import_module(name), globs=scope, optionflags=FLAGS)
    assert tried
    assert not failed


COLLECTIVES = [name for name in vars(collectives.CollectiveOps) if not name.startswith("_")]
GROUP_ONLY = ["barrier", "send", "recv", "replicate", "synchronize", "new_group", "split"]
GROUP_ONLY += ["all_gather_object", "gather_object", "scatter_object"]
OPERATIONS = [getattr(collectives.Dispatcher, name) for name in COLLECTIVES]
OPERATIONS += [getattr(collectives.Group, name) for name in COLLECTIVES + GROUP_ONLY]


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda each: each.__qualname__)
def test_an_operation_names_every_argument_and_has_an_example(operation):
    prose, _, example = operation.__doc__.partition(">>>")
    _, *parameters = inspect.signature(operation).parameters
    assert set(parameters) <= set(re.findall(r"\w+", " ".join(prose.split("`")[1::2])))
    assert f".{operation.__name__}(" in example


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_blocks(page)


def test_the_readmes_trainer_feeds_its_server(tmp_path):
    readme, address = run_blocks(ROOT / "README.md"), str(tmp_path / "weights")
    q, weights = jnp.arange(6.0).reshape(3, 2), {"qk": torch.zeros(4, 3, dtype=torch.bfloat16)}
    with ThreadPoolExecutor() as threads:
        trained = threads.submit(readme["trainer"], address, {"q": q, "k": -q})
        readme["server"](address, weights)
        trained.result()
    assert weights["qk"].tolist() == [[0, 2, 4], [1, 3, 5], [0, -2, -4], [-1, -3, -5]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_demo():
    output = run_python((ROOT / "examples/demo.py").read_text()).stdout
    assert output.count("-> [111.0, 222.0]") == 12
    assert "mixed: emulated, on the host engine" in output
    assert "JAX: native, on the lax engine" in output


def test_the_guide_to_finding_a_hang_has_real_output(capsys):
    runpy.run_path(str(ROOT / "examples/hang.py"))
    assert f"```text\n{capsys.readouterr().out}```" in (ROOT / "docs/faults.md").read_text()
