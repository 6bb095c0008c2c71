"""Groups of ranks."""

__all__: list[str] = []
