"""The handshake, in which the ranks find that they make the same call, or what they differ in."""
