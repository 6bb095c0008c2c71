from collectives.groups.launching.outcomes import launched as launched
