"""Labels once the cells that no split of a forest tells apart, and counts them by weight."""
