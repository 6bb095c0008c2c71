"""Meshes and placements."""

__all__: list[str] = []
