"""Names that stored pickles refer to. The classes live in `collectives.runtime`."""
