"""Attacks. The model (victim), the search (a method), success (goals) and size (distances) are kept apart."""
