"""A classifier as a small acyclic graph, and what that graph means."""
