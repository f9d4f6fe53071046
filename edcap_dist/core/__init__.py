"""The grid, the criterion, the options and the errors. Every other package builds on these."""
