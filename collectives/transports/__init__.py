"""The built-in transports, `threads` and `shm`, and the lookup of all transports by name."""
