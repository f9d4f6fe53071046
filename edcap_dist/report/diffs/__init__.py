"""What changed between two models: the `figures`, the same in `words`, and the `diff` that users get."""
