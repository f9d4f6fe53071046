"""Calling a model of any kind as it is, with no graph."""
