"""Estimates of the regions' sizes by importance sampling, for grids that no scan can finish."""
