"""The command line: `collectives info`, `check` and `bench`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import collectives
from collectives.core.errors import ArgumentError, CollectiveError


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if a check failed or a result was wrong, or 2 if the command cannot run."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if not arguments or arguments[0] in ("--json", "--import"):
        arguments.insert(0, "info")
    options = _parser().parse_args(arguments)
    try:
        for module in options.imports:
            _import(module)
        status: int = options.run(options)
    except (CollectiveError, OSError) as error:
        print(f"collectives {options.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status


def _parser() -> argparse.ArgumentParser:
    # Here, so that the benchmarks can import `timing` without them.
    from collectives.cli import bench, check, info

    parser = argparse.ArgumentParser("collectives", description="With no command, runs info.")
    parser.add_argument("--version", action="version", version=collectives.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in {"info": info, "check": check, "bench": bench}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="import this first: an array library, or a module that registers a plugin",
        )
        command.set_defaults(run=module.run)
    return parser


def _import(module: str) -> None:
    try:
        importlib.import_module(module)
    except Exception as error:  # a module may raise anything
        raise ArgumentError(f"cannot import {module!r}: {error}") from error
