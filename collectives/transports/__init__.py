"""The built-in transports (`threads`, `simulated` and `shm`), and the lookup of all by name."""
