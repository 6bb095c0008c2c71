"""The router: from a call to its plan."""

from collections.abc import Sequence

from collectives.core.call import Call, Leaf
from collectives.core.numbers import PYTHON
from collectives.lists.choosing import Chooser, backends_of
from collectives.lists.hierarchical import Hierarchical, Levels, find_levels
from collectives.lists.steps import StepWriter, grouped
from collectives.plugins.catalog import Catalog
from collectives.runtime.plan import Explanation, Plan


def plan_call(
    engines: Sequence[str] | None, catalog: Catalog, call: Call, route: str
) -> tuple[Plan, Explanation]:
    chooser, plan = Chooser(catalog, engines), Plan(call)
    choices = {leaf: chooser.choose(call, leaf, route) for leaf in dict.fromkeys(call.leaves)}

    def levels_of(leaf: Leaf) -> Levels | None:
        may_split = route != "emulated" and len(backends_of(leaf)) > 1
        return find_levels(chooser, call, leaf) if may_split else None

    writer = StepWriter(chooser, plan)
    groups = grouped(plan.wires if call.receivers else (), levels_of)
    writer.write(call, groups.pop(None, []), choices)
    for levels, wires in groups.items():
        assert levels is not None
        Hierarchical(writer, call, levels).write(wires)

    # Python numbers beside tensors say nothing about how the tensors travel.
    telling = [leaf for leaf in choices if leaf.devices != (PYTHON,)] or list(choices)
    backends = {backend for leaf in telling for backend in backends_of(leaf)}
    emulated = [choices[leaf] for leaf in telling if choices[leaf].route == "emulated"]
    reasons = dict.fromkeys(each.reason for each in emulated or map(choices.__getitem__, telling))
    explanation = Explanation(
        operation=call.operation,
        route="emulated" if emulated else "native",
        backend=backends.pop() if len(backends) == 1 else None,
        engine="+".join(dict.fromkeys(choices[leaf].engine.name for leaf in telling)) or "host",
        reason="; ".join(reasons) or "the members hold no tensors",
        steps=plan.steps,
    )
    if emulated and route != "emulated":
        import logging  # slow to import

        logging.getLogger("collectives").info(
            "%s falls back to host emulation: %s", call.operation, explanation.reason
        )
    return plan, explanation
