"""How the payload of an agreed call crosses the link, and where its results land."""
