"""The conformance kit, which holds a plugin to the meaning of every operation.

From pytest::

    @pytest.mark.parametrize("check", collectives.testing.checks("mlx"), ids=str)
    def test_conformance(check):
        check()

From a shell: `collectives check mlx`.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["Check", "ConformanceError", "Outcome", "checks"]

if TYPE_CHECKING:
    from collectives.testing.kit import Check, Outcome, checks
    from collectives.testing.subject import ConformanceError
else:

    def __getattr__(name: str) -> object:
        """Every pytest run imports this package for its fixtures, so the kit loads on first use."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = "subject" if name == "ConformanceError" else "kit"
        return getattr(importlib.import_module(f"{__name__}.{home}"), name)
