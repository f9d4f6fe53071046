"""Writes LLVM IR by tracing Python operators on integers and vectors."""
