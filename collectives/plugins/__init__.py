"""What a plugin implements, the hooks that it offers them through, and the registry."""
