"""The building blocks of graphs, which the front ends share."""
