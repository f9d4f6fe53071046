"""Forests in kernels: painted over a box of cells, or walked where their input is not the grid's."""
