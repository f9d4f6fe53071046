"""A module for each command, with its `perform`. Only the chosen one is imported."""
