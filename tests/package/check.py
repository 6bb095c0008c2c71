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

ROOT = Path(__file__).parent.parent.parent
NO_COMPILER = {"CC": "/no/compiler", "CXX": "/no/compiler"}


def pinned(name):
    lines = (ROOT / "requirements-dev.txt").read_text().splitlines()
    return next(line for line in lines if line.startswith(f"{name}=="))


def check(work, source, device="numpy", framework=None, compiler=True):
    def run(program, *arguments, **environment):
        command = [work / "env/bin" / program, *arguments]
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
    wanted = [source, *([pinned(framework)] if framework else [])]
    uncached = [] if framework else ["--no-cache-dir"]  # or pip would reuse another check's build
    run("pip", "install", *uncached, *wanted, **({} if compiler else NO_COMPILER))
    run("python", shutil.copy(Path(__file__).with_name("main_job.py"), work), device)
    kernel = json.loads(run("collectives", "info", "--json"))["kernel"]
    assert bool(kernel) == compiler, kernel
    run("collectives", "check", framework or "numpy")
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
        "the wheel, with torch alone": {
            "source": wheel,
            "device": "torch:cpu",
            "framework": "torch",
        },
        "the wheel, with JAX alone": {"source": wheel, "device": "jax:cpu:0", "framework": "jax"},
        "the sdist": {"source": sdist},
        "the sdist, with no compiler": {"source": sdist, "compiler": False},
        "the git URL": {"source": url},
        "the git URL, with no compiler": {"source": url, "compiler": False},
    }.items():
        check(work, **options)
        print(f"works from {name}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
