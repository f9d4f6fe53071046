"""Other libraries' models, from their files or from Python code."""
