"""Starting ranks on this machine, as threads or as processes."""
