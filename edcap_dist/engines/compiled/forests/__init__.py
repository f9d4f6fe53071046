"""Forests in kernels: painted over a box of cells, or walked for listed cells and behind steps that mix columns."""
