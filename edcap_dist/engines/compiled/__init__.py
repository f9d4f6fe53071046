"""The compiled engine, and the labelling kernels that it writes from a graph."""
