"""Time the native route against the emulated one on your devices, and check every result."""

import argparse
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from collectives.cli import info, plot, results
from collectives.cli.measure import Case, measure
from collectives.cli.progress import showing
from collectives.cli.results import Row
from collectives.core.dtypes import as_dtype
from collectives.core.errors import ArgumentError, UnsupportedError
from collectives.core.operations import OPERATIONS
from collectives.core.reductions import parse_op
from collectives.core.specs import Device
from collectives.plugins.devices import devices, parse_devices
from collectives.plugins.registry import registry

_MEMBERS = 4  # of a default list, where a backend has only one device
_NOTHING_COMPARED = (
    "# No call had two ways to run. Routes differ on accelerators, and on several JAX devices:\n"
    "# without any, try JAX_NUM_CPU_DEVICES=4."
)
_MOST_BYTES, _MOST_SECONDS = 1 << 60, 1 << 20
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def many(flag: str, default: Sequence[Any], what: str, **more: Any) -> None:
        shown = f" (default: {' '.join(default)})" if default else ""
        parser.add_argument(flag, nargs="+", default=default, help=what + shown, **more)

    operations = ["all_reduce", "all_gather"]
    many("--operations", operations, "or 'all'", choices=[*OPERATIONS, "all"], metavar="NAME")
    many(
        "--devices",
        [],
        "lists such as torch:cuda:0,torch:cuda:1 (default: one for each backend, and a mixed one)",
        metavar="LIST",
    )
    many("--engines", [], "time each of these (default: the router's choice)", metavar="NAME")
    many("--dtypes", ["float32"], "such as bf16", metavar="DTYPE")
    many("--sizes", ["1K", "32K", "1M", "16M"], "in bytes, as in nccl-tests", metavar="SIZE")
    parser.add_argument("--op", default="sum", help="the reduction (default: sum)")
    parser.add_argument("--seconds", type=float, default=0.15, help="for each row (default: 0.15)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them: .png, .svg or .pdf")
    parser.add_argument("--read", type=Path, metavar="FILE", help="take them from a --json file")


def run(options: argparse.Namespace) -> int:
    _check_before_running(options)
    if options.read:
        machine, stored = results.read(options.read)
        rows = _printed(list(its) for _, its in itertools.groupby(stored, lambda row: row.case))
    else:
        rows = _printed(_measured(_cases(options), options.engines, options.seconds))
        versions = {name: each.version() for name, each in registry.catalog.backends.items()}
        machine = info.machine() | {"backends": {k: v for k, v in versions.items() if v}}
    if not rows:
        raise ArgumentError("there are no results.")
    if options.json:
        results.write(options.json, machine, rows)
    if options.plot:
        plot.draw(rows, options.plot)
    if len({row.case for row in rows}) == len(rows):
        print(f"\n{_NOTHING_COMPARED}")
    wrong = sum(row.wrong > 0 for row in rows)
    print(f"\n# FAILED: {wrong} of {len(rows)} rows are wrong" if wrong else "\n# No wrong results")
    return int(wrong > 0)


def _check_before_running(options: argparse.Namespace) -> None:
    if not 0 <= options.seconds < math.inf:
        raise ArgumentError(f"--seconds is {options.seconds}, but must be finite and not negative.")
    if options.seconds > _MOST_SECONDS:
        raise ArgumentError(f"--seconds is {options.seconds}, but the limit is {_MOST_SECONDS:,}.")
    for path in options.json, options.plot:
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ArgumentError(f"cannot write {path}. Name a file in a folder that exists.")
    if options.plot:
        plot.check_can_draw(options.plot)


def _cases(options: argparse.Namespace) -> list[Case]:
    operations = list(OPERATIONS) if "all" in options.operations else options.operations
    dtypes, sizes = list(map(as_dtype, options.dtypes)), list(map(_parse_size, options.sizes))
    op = str(parse_op(options.op))
    lists = [parse_devices(text.split(",")) for text in options.devices] or _default_lists()
    for name in options.engines:
        info.check_engine(name)
    return [
        Case(operation, members, dtype, size, op)
        for members, operation, dtype, size in itertools.product(lists, operations, dtypes, sizes)
    ]


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"0*([1-9]\d*)(?:([kmg])i?)?b?", text.lower())
    if match is None:
        raise ArgumentError(f"the size {text!r} is not a positive one like 4096, 64K or 16M.")
    unit = _UNITS[match[2] or ""]
    if float(match[1]) * unit > _MOST_BYTES:  # int refuses thousands of digits
        raise ArgumentError(f"the size {text!r} is too large: the limit is 2**60 bytes.")
    return int(match[1]) * unit


def _default_lists() -> list[tuple[Device, ...]]:
    """Each backend's accelerators, or else its host devices; and a list that mixes these."""
    lists = []
    for _, found in itertools.groupby(devices(), lambda device: device.backend):
        known = sorted(found, key=lambda device: device.on_host)
        alike = tuple(device for device in known if device.kind == known[0].kind)
        lists.append(alike if len(alike) > 1 else alike * _MEMBERS)
    if len(lists) > 1:
        each = math.ceil(_MEMBERS / len(lists))
        lists.append(tuple(device for members in lists for device in members[:each]))
    return lists


def _measured(cases: Sequence[Case], engines: Sequence[str], seconds: float) -> Iterator[list[Row]]:
    said = set()
    for done, case in enumerate(cases):
        with showing(done, len(cases), case):
            try:
                rows, notes = measure(case, engines, seconds)
            except UnsupportedError as refusal:
                rows, notes = [], [str(refusal)]
            except MemoryError:
                rows, notes = [], [f"there is not enough memory for a size of {case.size} bytes."]
        yield rows
        for note in notes:
            line = f"# {case.operation} on {' '.join(map(str, case.devices))}: {note}"
            if line not in said:
                said.add(line)
                print(line, flush=True)


def _printed(cases: Iterable[list[Row]]) -> list[Row]:
    """Each call's rows are printed as they come, and each run of them under its title."""
    printed: list[Row] = []
    for rows in cases:
        for row in rows:
            if not printed or printed[-1].title != row.title:
                print(f"\n# {row.title}\n{results.HEADER}")
            print(row.line(rows), flush=True)
            printed.append(row)
    return printed
