"""The list API: one process holds every member."""
