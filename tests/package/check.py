"""Installs the package as users do, into new environments outside the checkout: `make package`.

The git URL installs what is committed.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.network.processes import isolated

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
DEVICES = {"numpy": "numpy", "torch": "torch:cpu", "jax": "jax:cpu:0"}
PAGES = {
    "README.md": {"torch", "jax"},
    "docs/weight-sync.md": {"torch", "jax"},
    "docs/jax.md": {"jax"},
    "docs/groups.md": {"torch"},
    "docs/values.md": {"torch"},
}
NO_COMPILER = {"CC": "/no/compiler", "CXX": "/no/compiler"}


def pinned(name):
    lines = (ROOT / "requirements-dev.txt").read_text().splitlines()
    return next(line for line in lines if line.startswith(f"{name}=="))


def check(work, source, frameworks=(), compiler=True):
    def run(program, *arguments, **environment):
        command = [work / "env/bin" / program, *arguments]
        command = isolated(command) if program == "torchrun" else command
        done = subprocess.run(
            command,
            cwd=work,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=900,
        )
        if done.returncode:
            raise SystemExit(f"{command} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    subprocess.run([sys.executable, "-m", "venv", "--clear", work / "env"], check=True)
    if frameworks:
        run("pip", "install", *map(pinned, frameworks))
    # With its cache, pip would reuse another check's build.
    run("pip", "install", "--no-cache-dir", source, **({} if compiler else NO_COMPILER))
    job, pages = (shutil.copy(HERE / name, work) for name in ("main_job.py", "pages.py"))
    run("python", job, *(DEVICES[name] for name in frameworks or ["numpy"]))
    if "torch" in frameworks:  # the entry point, with no import of ours
        assert "[1.0, 1.0, 1.0, 1.0]" in run(
            "torchrun", "--nproc-per-node", "2", ROOT / "examples/ddp.py"
        )
    for page, needs in PAGES.items():
        if needs <= set(frameworks):
            run("python", pages, ROOT / page)
    kernel = json.loads(run("collectives", "info", "--json"))["kernel"]
    assert bool(kernel) == compiler, kernel
    run("collectives", "check", (*frameworks, "numpy")[0])
    run("python", "-m", "collectives", "bench", "--sizes", "1K")


def main(work):
    subprocess.run(
        [sys.executable, "-m", "build", "--outdir", work, ROOT],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    (wheel,), (sdist,), url = work.glob("*.whl"), work.glob("*.tar.gz"), f"git+{ROOT.as_uri()}"
    for name, options in {
        "the wheel, with NumPy alone": {"source": wheel},
        "the wheel, with torch alone": {"source": wheel, "frameworks": ["torch"]},
        "the wheel, with JAX alone": {"source": wheel, "frameworks": ["jax"]},
        "the sdist": {"source": sdist},
        "the sdist, with no compiler": {"source": sdist, "compiler": False},
        "the git URL, with both frameworks": {"source": url, "frameworks": ["torch", "jax"]},
        "the git URL, with both and no compiler": {
            "source": url,
            "frameworks": ["torch", "jax"],
            "compiler": False,
        },
    }.items():
        check(work, **options)
        print(f"works from {name}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
