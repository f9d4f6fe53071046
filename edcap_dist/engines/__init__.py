"""The ways to label a box of cells."""
