"""The front end for torch: dense modules are traced into graphs, and the rest run in torch."""
