"""Finds out who waits for whom, and on which line, when a call does not end."""
