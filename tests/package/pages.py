"""Runs the Python blocks of a page of the manual, as a reader would: `python pages.py PAGE...`."""

import doctest
import re
import sys
from pathlib import Path

FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def run_blocks(page):
    text, scope = page.read_text(), {"__name__": "__main__"}
    for block in re.finditer(r"^```py(?:thon|con)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        source, line = block[1], text.count("\n", 0, block.start(1))
        if source.startswith(">>>"):
            session = doctest.DocTestParser().get_doctest(source, scope, page.name, str(page), line)
            runner = doctest.DocTestRunner(optionflags=FLAGS)
            assert not runner.run(session, clear_globs=False).failed
            scope.update(session.globs)
        else:
            exec(compile("\n" * line + source, str(page), "exec"), scope)
    return scope


if __name__ == "__main__":
    for path in sys.argv[1:]:
        run_blocks(Path(path))
