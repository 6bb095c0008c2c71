"""The norm's kernel gives the same bits when it is built for Arm, or by Clang."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
FOLDERS = [HERE.parents[1] / "collectives" / x for x in ("layers/native", "engines/host/kernel")]

pytestmark = [
    pytest.mark.soak,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="compares with an x86-64 build"),
]


def digests(folder, compiler, *flags, emulator=()):
    for tool in (compiler, *emulator):
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")
    build = [compiler, "-std=c++17", "-O3", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror"]
    build += ["-DVARIANT=rows", *flags, *(f"-I{each}" for each in FOLDERS), "-static"]
    sources = [HERE / "norm_digest.cpp", FOLDERS[0] / "rows.cpp"]
    subprocess.run([*build, *sources, "-o", folder / "digest"], check=True)
    return subprocess.check_output([*emulator, folder / "digest"], text=True).splitlines()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    lines = digests(tmp_path_factory.mktemp("gcc"), "g++")
    assert len(set(lines)) == 8
    return lines


def test_arm(reference, tmp_path):
    assert digests(tmp_path, "aarch64-linux-gnu-g++", emulator=["qemu-aarch64"]) == reference


@pytest.mark.parametrize("flags", [[], ["-march=native"]], ids=["baseline", "this CPU"])
def test_clang(reference, tmp_path, flags):
    assert digests(tmp_path, "clang++", *flags) == reference
