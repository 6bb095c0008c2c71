"""The two engines that serve every backend: `host` and `device`."""
