"""Run the conformance kit on a backend, an engine, a plugin or a list of devices."""

import argparse
from collections import Counter

from collectives.cli.info import check_engine
from collectives.cli.progress import showing
from collectives.core.errors import ArgumentError
from collectives.lists.choosing import engines_of
from collectives.lists.dispatcher import Dispatcher
from collectives.plugins.engine import Engine
from collectives.plugins.registry import registry
from collectives.testing import Check, checks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", help="a backend, an engine, a plugin, a device, or devices with commas between"
    )
    parser.add_argument("--engine", help="send the calls to this engine alone")
    parser.add_argument("-k", dest="word", default="", help="only checks whose names hold this")
    parser.add_argument("-v", "--verbose", action="store_true", help="list every check")


def run(options: argparse.Namespace) -> int:
    failed = False
    for devices, engine in _subjects(options.name, options.engine):
        ops = None if engine is None else Dispatcher([engine])
        every = checks(devices.split(",") if "," in devices else devices, ops)
        if engine is not None:
            check_engine(engine)  # now that naming the devices has loaded their plugins
        # A mixed list is the host engine's alone, and a backend's methods are no engine's.
        unrelated = () if engine is None else ("backend/", "mixed/")
        chosen = [c for c in every if options.word in c.name and not c.name.startswith(unrelated)]
        if not chosen:
            raise ArgumentError(f"no check has {options.word!r} in its name; -v lists them.")
        title = devices if engine is None else f"{engine} on {devices}"
        failed |= not _passes(title, chosen, options.verbose)
    return int(failed)


def _subjects(name: str, engine: str | None) -> list[tuple[str, str | None]]:
    """The devices, and the engine if it is to run alone, that a name stands for."""
    catalog = registry.wake(lambda plugin: name.partition(":")[0] == plugin.name)
    if name.partition(":")[0] in catalog.backends or "," in name:
        return [(name, engine)]
    catalog = registry.wake(lambda plugin: True)
    engines = [each for each in engines_of(catalog).values() if each.name == name]
    backends: list[str] = []
    for plugin in registry.plugins():
        if plugin.name == name and plugin.parts and not engines:
            backends = [backend.name for backend in plugin.parts.backends]
            engines = list(plugin.parts.engines)
    subjects: list[tuple[str, str | None]] = [(backend, engine) for backend in backends]
    subjects += [(device, each.name) for each in engines for device in _best_devices(each)]
    return subjects or [(name, engine)]  # whose error lists the backends, and plugins that failed


def _best_devices(engine: Engine) -> list[str]:
    """For each backend that the engine takes, its accelerators if it has any."""
    names = []
    for backend in registry.catalog.backends.values():
        if engine.name == "device" and backend.local is None:
            continue
        if engine.backends is None or backend.name in engine.backends:
            for device in sorted(backend.devices(), key=lambda device: device.on_host)[:1]:
                names.append(":".join(filter(None, (device.backend, device.kind))))
    return names


def _passes(title: str, chosen: list[Check], verbose: bool) -> bool:
    counts: Counter[str] = Counter()
    skips: Counter[str] = Counter()
    for done, check in enumerate(chosen):
        with showing(done, len(chosen), check):
            status, detail = check.outcome()
        counts[status] += 1
        if status == "skipped":
            skips[_reason(detail)] += 1
        if verbose or status == "failed":
            print(f"{status.upper():8}{check}{f': {detail}' if detail else ''}", flush=True)
    for reason, count in skips.most_common():
        print(f"skipped {count}: {reason}")
    print(
        "not checked: gradients, tracing and transports. A result that drops its gradient passes."
    )
    tally = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    print(f"{title}: {tally}" + ("" if counts["passed"] else ". Nothing was verified."))
    return counts["passed"] > 0 and not counts["failed"]


def _reason(detail: str) -> str:
    """An engine's reason for declining, without the operation before it or the advice after."""
    _, declined, reason = detail.rpartition(" declined: ")
    return f"declined: {reason.partition('. ')[0]}" if declined else detail
