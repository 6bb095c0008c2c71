"""How ranks find that they make the same call: each one's offer, its text, and the comparison."""
