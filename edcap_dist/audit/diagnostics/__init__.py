"""What a model does between and beyond the cells' centres, found by asking it about chosen points."""
