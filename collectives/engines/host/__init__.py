"""The host engine: one pass over the members in host memory."""
