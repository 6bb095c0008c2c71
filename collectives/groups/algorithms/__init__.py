"""How the payload of an agreed call crosses a link. Every algorithm works on host arrays."""
