"""Lets pickled explanations load."""

from collectives.runtime.plan import Explanation, Step

__all__ = ["Explanation", "Step"]
