"""Call sites: the line of the user's program that a call of the library comes from."""

import os
import sys
from types import CodeType, FrameType
from typing import TypeAlias

from collectives.plugins.registry import registry

Site: TypeAlias = tuple[CodeType, int]  # the offset of an instruction in that code


class _LibraryModules(dict[str, bool]):
    """Whether a module is part of Python, of this library, of a plugin or of its framework."""

    def __missing__(self, module: str) -> bool:
        packages = {"collectives", "collectives_c10d", *sys.stdlib_module_names}
        for plugin in registry.plugins():
            names = plugin.framework, plugin.entry_point and plugin.entry_point.module
            packages.update(name.partition(".")[0] for name in names if name)
        self[module] = found = str(module).partition(".")[0] in packages
        return found


in_library = _LibraryModules()


def users_frame(frame: FrameType) -> FrameType:
    """The innermost frame from this one outwards that is the user's; failing that, the last."""
    while in_library[frame.f_globals.get("__name__", "")] and frame.f_back:
        frame = frame.f_back
    return frame


def users_site() -> Site:
    frame = users_frame(sys._getframe())
    return frame.f_code, frame.f_lasti


def line_of(code: CodeType, offset: int) -> int:
    line = next((line for start, stop, line in code.co_lines() if start <= offset < stop), None)
    return line or code.co_firstlineno


def site_text(code: CodeType, offset: int) -> str:
    """As "train.py:41". The folder is left out, since it may differ from machine to machine."""
    return f"{os.path.basename(code.co_filename)}:{line_of(code, offset)}"
