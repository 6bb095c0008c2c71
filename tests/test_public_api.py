"""The public surface, which every later release must keep.

After adding to it on purpose, run `python -m tests.test_public_api` to extend public_api.txt. No
line ever leaves that file: a signature that has gained optional parameters stands there twice.
"""

import argparse
import ast
import enum
import functools
import importlib
import inspect
import re
import textwrap
import typing
from pathlib import Path

import collectives
from collectives import cli

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = [
    "collectives",
    "collectives.layers",
    "collectives.sync",
    "collectives.testing",
    "collectives.testing.fixtures",
    "collectives_c10d",
    "collectives_jax.interop",
    "collectives_torch.interop",
]
PROTOCOLS = re.compile(r"__(call|contains|enter|getitem|iter|len)__")


def is_ours(kind):
    return kind.__module__.startswith("collectives")


def signature(function):
    """Without the annotations, which may be reworded."""
    whole = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in whole.parameters.values()]
    public = [each for each in bare if each.name != "self" and not each.name.startswith("_")]
    return str(inspect.Signature(public))


def members(kind):
    found = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        found |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
        if "__init__" in vars(base) and not hasattr(base, "__dataclass_fields__"):
            found = dict.fromkeys(attributes_set_by(base.__init__)) | found
    return {name: found[name] for name in sorted(found) if name[0] != "_" or PROTOCOLS.match(name)}


def attributes_set_by(method):
    if not is_ours(method):
        return []
    tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
    stores = (node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", 0), ast.Store))
    return re.findall(r"^self\.(\w+)$", "\n".join(map(ast.unparse, stores)), re.MULTILINE)


def surface():
    """Each public name, what is pinned about it, and the object if that needs a docstring."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if typing.get_origin(value):
                yield path, ": a type alias", None
            elif inspect.isclass(value):
                yield from class_surface(path, value)
            elif inspect.isfunction(inspect.unwrap(value)):
                yield path, signature(value), value
            else:
                yield path, f": {type(value).__name__}", value
                if type(value).__name__ not in module.__all__:
                    yield from member_surface(path, type(value))


def class_surface(path, kind):
    if issubclass(kind, BaseException):
        yield path, f" < {', '.join(base.__name__ for base in kind.__bases__)}", kind
    elif issubclass(kind, enum.Enum):
        yield path, f" = {' | '.join(kind.__members__)}", kind
        return
    else:
        yield path, "" if getattr(kind, "_is_protocol", False) else signature(kind), kind
    yield from member_surface(path, kind)


def member_surface(path, kind):
    for name, member in members(kind).items():
        if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            method = getattr(kind, name)
            yield f"{path}.{name}", signature(method), None if name[0] == "_" else method
        else:
            computed = isinstance(member, property | functools.cached_property)
            yield f"{path}.{name}", "", member if computed else None


def flags():
    parser = cli._parser()
    (commands,) = (each for each in parser._actions if isinstance(each, argparse._SubParsersAction))
    for name, command in {"": parser, **commands.choices}.items():
        words = (word for each in command._actions for word in each.option_strings or [each.dest])
        yield " ".join(filter(None, ["$ collectives", name, *words]))


def listing():
    return [*(name + pinned for name, pinned, _ in surface()), *flags()]


def test_names_and_signatures_are_the_pinned_ones():
    now, pinned = listing(), PINNED.read_text().splitlines()
    assert [line for line in now if line not in pinned] == []
    gone = [line for line in pinned if line not in now]
    assert [old for old in gone if not any(extends(new, old) for new in now)] == []


def extends(new, old):
    """Whether `new` is the signature `old` with more optional parameters at its end."""
    start = old.removesuffix(")") + ", "
    added = new.removeprefix(start).removesuffix(")").split(", ")
    return new.startswith(start) and all(each == "*" or "=" in each for each in added)


def test_only_optional_parameters_extend_a_signature():
    assert extends("f(a, b=1, *, c=2)", "f(a)")
    assert not any(extends(new, "f(a, b=1)") for new in ("f(a)", "f(a, b=2, c=3)", "f(a, b=1, c)"))


def test_every_public_name_has_a_docstring():
    def documented(value):
        if not inspect.isclass(value):
            return inspect.getdoc(value)
        # Dataclasses and named tuples make up a docstring from their fields.
        return value.__doc__ and not value.__doc__.startswith(f"{value.__name__}(")

    assert not [name for name, _, value in surface() if value is not None and not documented(value)]


def test_no_public_name_hides_a_submodule():
    folder = Path(collectives.__file__).parent
    assert not {path.stem for path in folder.iterdir()} & set(collectives.__all__)


def test_type_checkers_see_every_public_name():
    imports = ast.walk(ast.parse(inspect.getsource(collectives)))
    seen = set()
    for node in (each for each in imports if isinstance(each, ast.ImportFrom)):
        star = node.names[0].name == "*"
        seen |= set(
            importlib.import_module(node.module).__all__ if star else [node.names[0].asname]
        )
    assert seen == set(collectives.__all__)


if __name__ == "__main__":
    lines, previous = PINNED.read_text().splitlines(), -1
    for line in listing():
        if line not in lines:
            lines.insert(previous + 1, line)
        previous = lines.index(line)
    PINNED.write_text("\n".join(lines) + "\n")
