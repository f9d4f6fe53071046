"""Kernels that draw cells and give their probabilities. The same key draws the same cells on any device."""
