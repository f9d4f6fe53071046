"""Region sizes by importance sampling, for grids that are too large to scan."""
