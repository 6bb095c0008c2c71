"""List the backends, devices, engines, transports and plugins, and the kernel."""

import argparse
import json
import platform
from typing import Any

import collectives
from collectives.core.errors import ArgumentError
from collectives.core.numbers import PYTHON
from collectives.engines.host import program
from collectives.lists.choosing import engines_of
from collectives.plugins.backend import Backend
from collectives.plugins.engine import Engine
from collectives.plugins.registry import Plugin, registry
from collectives.runtime.tracing import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def run(options: argparse.Namespace) -> int:
    facts = gather()
    print(json.dumps(facts, indent=2) if options.json else _text(facts))
    return 0


def gather() -> dict[str, object]:
    """This imports the framework of every plugin."""
    from collectives.transports.lookup import known_transports

    catalog = registry.wake(lambda plugin: True)
    return machine() | {
        "backends": [_backend(b) for b in catalog.backends.values() if b.name != PYTHON.backend],
        "engines": list(map(_engine, engines_of(catalog).values())),
        "transports": [
            *(transport.name for transport in known_transports()),
            "threads",
            "simulated",
        ],
        "plugins": [_plugin(plugin) for plugin in registry.plugins()],
    }


def check_engine(name: str) -> None:
    if name not in (known := engines_of(registry.wake())):
        raise ArgumentError(f"no engine {name!r} is loaded. These are: {', '.join(known)}.")


def machine() -> dict[str, object]:
    kernel = program.kernel  # type: ignore[attr-defined]
    return {
        "collectives": collectives.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "kernel": kernel and {"instruction_set": kernel.variant(), "threads": kernel.threads()},
    }


def _backend(backend: Backend) -> dict[str, object]:
    facts: dict[str, object] = {"name": backend.name, "version": None, "devices": [], "error": None}
    try:
        facts["version"] = backend.version()
        facts["devices"] = list(map(str, backend.devices()))
    except Exception as error:  # a broken driver is what people run this command to find
        facts["error"] = f"{type(error).__name__}: {error}"
    return facts


def _engine(engine: Engine) -> dict[str, object]:
    return {
        "name": engine.name,
        "priority": engine.priority,
        "backends": None if engine.backends is None else list(engine.backends),
        "operations": sorted(engine.operations),
    }


def _plugin(plugin: Plugin) -> dict[str, object]:
    status = "not installed" if plugin.absent else "failed" if plugin.error else "loaded"
    return {"name": plugin.name, "status": status, "error": plugin.error}


def _text(facts: dict[str, Any]) -> str:
    kernel = "not compiled, so the host engine runs on NumPy, which is slower"
    if facts["kernel"]:
        kernel = "{instruction_set}, up to {threads} threads".format_map(facts["kernel"])
    backends = [
        (each["name"], each["version"] or "-", each["error"] or " ".join(each["devices"]) or "-")
        for each in facts["backends"]
    ]
    engines = [
        (each["name"], str(each["priority"]), " ".join(each["backends"] or ["any"]))
        for each in facts["engines"]
    ]
    plugins = [(each["name"], each["status"], each["error"] or "") for each in facts["plugins"]]
    sections = [
        "collectives {collectives}, Python {python}, {platform}".format_map(facts),
        f"kernel: {kernel}\ntransports: {' '.join(facts['transports'])}",
        table([("backend", "version", "devices"), *backends]),
        table([("engine", "priority", "backends"), *engines], right_aligned=(1,)),
        table([("plugin", "status", ""), *plugins]),
    ]
    return "\n\n".join(sections)
