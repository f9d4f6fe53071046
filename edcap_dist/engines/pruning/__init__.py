"""Branch and bound: a box whose label sound bounds can prove is counted without being visited."""
