"""The conformance kit, which holds a plugin to the meaning of every operation.

From pytest::

    @pytest.mark.parametrize("check", collectives.testing.checks("mlx"), ids=str)
    def test_conformance(check):
        check()

From a shell: `collectives check mlx`.
"""

from collectives.testing.kit import Check, Outcome, checks
from collectives.testing.subject import ConformanceError

__all__ = ["Check", "ConformanceError", "Outcome", "checks"]
