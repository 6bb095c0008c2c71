"""docs/reference.md is made from the code: `make reference` writes it anew."""

import inspect
import re
import subprocess
import sys
from itertools import groupby
from pathlib import Path

from tests.test_public_api import MODULES, flags, surface

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/reference.md"
NO_DOCSTRING = {
    "dispatch": "The dispatcher with every engine.",
    "emulated": "The dispatcher with only the host engine.",
    "hookimpl": "Marks a hook of a [plugin](plugins.md).",
    "LinkRunner": "What `Link.prepare` returns.",
    "Parcels": "The peers and byte arrays of `Link.exchange`.",
}
OURS = {
    "COLLECTIVES_ALGORITHM": "Forces one of a group's [algorithms](groups.md#algorithms).",
    "COLLECTIVES_CHECK_CALL_SITES": "With `1`, ranks [compare the lines](faults.md#ranks-that-disagree) of their calls.",  # noqa: E501
    "COLLECTIVES_REPLAY": "With `0`, [small calls](routing.md#small-calls) take the Python path.",
    "COLLECTIVES_WARN_AFTER": "The seconds of a wait after which a [hang report](faults.md#finding-a-hang) is logged.",  # noqa: E501
}
OTHERS = {
    "OMP_NUM_THREADS": "Limits [the kernel's threads](routing.md#threads). `launch` sets it.",
    "GLOO_SOCKET_IFNAME": "The interface on which gloo [listens](transports.md#the-network).",
    "NCCL_SOCKET_IFNAME": "The same for NCCL. `launch` sets it to loopback.",
}
TORCHS = {
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "With `0`, torch does not find [the backend](torch-backend.md) by itself.",  # noqa: E501
}


def variables():
    """The names in capitals that are quoted in a file which reads the environment."""
    paths = (path for part in ("collectives", "backends") for path in (ROOT / part).rglob("*.*"))
    texts = (path.read_text() for path in paths if path.suffix in (".py", ".cpp"))
    reading = (text for text in texts if re.search(r"os\.environ|std::getenv", text))
    return sorted(
        {name for text in reading for name in re.findall(r'"(RANK|[A-Z2]+_[A-Z_]+)"', text)}
    )


def summary(value):
    """The first sentence of its docstring."""
    text = " ".join(
        ((value is not None and inspect.getdoc(value)) or "").partition("\n\n")[0].split()
    )
    return re.split(r"(?<=[\w)`]\.) (?=[A-Z`])", text)[0].replace("|", "\\|")


def module_of(path):
    return max((name for name in MODULES if path.startswith(f"{name}.")), key=len)


def section(module, entries):
    """A table of its functions and constants, and then one for each class with members."""
    rows = [(path.removeprefix(f"{module}."), pinned, value) for path, pinned, value in entries]
    plain, classes = [], []
    for name, its in groupby(rows, lambda row: row[0].partition(".")[0]):
        (_, pinned, value), *members = its
        if not members:
            plain.append(row(name, pinned, value))
            continue
        fields = [f"`{path.partition('.')[2]}`" for path, text, it in members if not (text or it)]
        methods = [
            row(path.partition(".")[2], text, it) for path, text, it in members if text or it
        ]
        classes += [f"### {name}", "", f"`{name}{pinned}`", "", summary(value), ""]
        classes += [f"Attributes: {', '.join(fields)}.", ""] * bool(fields) + table(methods)
    return [f"## {module}", "", *table(sorted(plain, key=lambda row: row[3].isupper())), *classes]


def row(name, pinned, value):
    code = f"`{name}{pinned}`".replace("|", "\\|")
    return f"| {code} | {NO_DOCSTRING.get(name) or summary(value)} |"


def table(rows, head="| Name | Summary |"):
    return [head, "|---|---|", *rows, ""] if rows else []


def page():
    lines = ["# Reference", "", "Every public name. `help()` has the whole of each docstring.", ""]
    for module, entries in groupby(surface(), lambda entry: module_of(entry[0])):
        lines += section(module, entries)
    lines += ["## Commands", "", "[The command line](cli.md) explains these.", "", "```text"]
    lines += [
        *(line.removeprefix("$ ") for line in flags()),
        "```",
        "",
        "## Environment variables",
        "",
    ]
    known = OURS | OTHERS
    rows = [f"| `{name}` | {text} |" for name, text in (known | TORCHS).items()]
    lines += table(rows, "| Name | Effect |")
    launchers = ", ".join(f"`{name}`" for name in variables() if name not in known)
    lines += [f"`init` reads those of [launchers](transports.md#under-a-launcher): {launchers}."]
    return "\n".join(lines) + "\n"


def test_it_is_up_to_date():
    assert PAGE.read_text() == page(), "Run `make reference`."


def test_each_of_our_variables_is_explained():
    assert [name for name in variables() if name.startswith("COLLECTIVES_")] == list(OURS)
    assert OTHERS.keys() <= set(variables())


def test_the_site_builds_with_every_page_and_no_broken_link(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, timeout=60)
    assert "examples/hang.py" in (tmp_path / "faults.html").read_text()
    assert (tmp_path / "examples/hang.py").exists()


if __name__ == "__main__":
    PAGE.write_text(page())
