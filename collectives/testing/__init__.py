"""Tools for testing plugins and parallel code."""
