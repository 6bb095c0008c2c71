"""The kernel gives the same bits when it is built for Arm, or by Clang."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
KERNEL = HERE.parent.parent / "collectives/engines/host/kernel"
X86 = {
    "avx2": ["-mavx2", "-mf16c"],
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
}

pytestmark = [
    pytest.mark.soak,
    pytest.mark.timeout(600),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="compares with an x86-64 build"),
]


def digests(folder, compiler, variants, emulator=()):
    for tool in (compiler, *emulator):
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")
    build = [compiler, "-std=c++17", "-O3", "-ffp-contract=off", "-Wall", "-Werror", f"-I{KERNEL}"]
    parts = [
        HERE / "fold_digest.cpp",
        *(KERNEL / f"{x}.cpp" for x in ("transfer", "threads", "variants")),
    ]
    for name, flags in {"baseline": [], **variants}.items():
        parts.append(folder / f"{name}.o")
        loops = [f"-DVARIANT={name}", *flags, "-c", KERNEL / "loops.cpp"]
        subprocess.run([*build, *loops, "-o", parts[-1]], check=True)
    subprocess.run([*build, *parts, "-static", "-pthread", "-o", folder / "digest"], check=True)
    return subprocess.check_output([*emulator, folder / "digest"], text=True).splitlines()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    lines = digests(tmp_path_factory.mktemp("gcc"), "g++", X86)
    assert len(lines) == 3 + 8 * 8 + 4 * 6
    return lines


def test_arm(reference, tmp_path):
    assert digests(tmp_path, "aarch64-linux-gnu-g++", {}, ["qemu-aarch64"]) == reference


def test_clang(reference, tmp_path):
    assert digests(tmp_path, "clang++", X86) == reference
