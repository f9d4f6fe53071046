"""The functions that users call. Each turns its arguments into a request, which `audit` runs."""
