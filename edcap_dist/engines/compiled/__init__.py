"""Kernels compiled from a graph through LLVM, for the CPU and the GPU."""
