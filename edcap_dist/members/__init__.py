"""Member networks and their training."""
